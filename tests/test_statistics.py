import numpy as np
import pandas as pd
import pytest
from scipy import stats

from oodlib.statistics import judge_mean, outcome, share, tally, with_regret

VALUES = np.random.default_rng(0).normal(0.5, 1, 200)


def test_an_image_is_one_draw_however_many_seeds_share_it():
    found = judge_mean([VALUES] * 3)
    expected = stats.norm.interval(0.95, VALUES.mean(), stats.sem(VALUES))
    assert (found["low"], found["high"]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([VALUES], "win"),
        ([-VALUES], "loss"),
        ([VALUES - VALUES.mean() + 0.01], "tie"),
        ([VALUES + 5, VALUES - 1], "tie"),
        ([VALUES + 5, VALUES + 1, VALUES], "tie"),
        ([VALUES - 1, *[VALUES + 1] * 9], "win"),
    ],
)
def test_a_win_needs_both_the_images_and_the_seeds(values, expected):
    assert judge_mean(values)["outcome"] == expected


def test_with_no_luck_in_the_images_the_interval_is_students():
    seeds = [0.91, 0.45, 0.82]
    expected = stats.ttest_1samp(seeds, 0).confidence_interval(0.97)
    found = judge_mean(np.repeat(seeds, 2).reshape(3, 2))
    assert (found["low"], found["high"]) == pytest.approx(expected)


def test_seeds_that_disagree_widen_a_share():
    steady, unsteady = (share([np.arange(400) < n for n in ns]) for ns in ([200] * 2, [195, 205]))
    margin = np.hypot(steady["high"] - 0.5, stats.t.ppf(0.985, 1) * 0.0125)
    assert (unsteady["low"], unsteady["high"]) == pytest.approx((0.5 - margin, 0.5 + margin))


def test_a_flat_list_is_refused():
    with pytest.raises(ValueError, match="seeds"):
        judge_mean(VALUES)
    with pytest.raises(ValueError, match="seeds, images"):
        share([1, 0])


@pytest.mark.parametrize("hits", [0, 3, 40])
@pytest.mark.parametrize("seeds", [1, 3])
def test_a_share_has_wilsons_interval_and_copies_do_not_narrow_it(hits, seeds):
    found = share([np.arange(40) < hits] * seeds)
    expected = stats.binomtest(hits, 40).proportion_ci(method="wilson")
    assert [found["share"], found["low"], found["high"]] == pytest.approx([hits / 40, *expected])


def test_a_share_counts_only_the_images_in_each_seeds_mask():
    hits = [[1, 0, 1, 1], [1, 0, 0, 0]]
    found = share(hits, [[1, 1, 0, 0], [1, 1, 1, 1]])
    assert [found[k] for k in ("share", "seed_min", "seed_max", "count")] == [0.375, 0.25, 0.5, 3]
    assert share(hits, [0, 0, 1, 1])["share"] == 0.5


@pytest.mark.filterwarnings("error")
def test_half_a_hit_counts_as_half():
    assert share([[0.5, 0.5, 0.25, 0.75]]) == share([[1, 1, 0, 0]])


def test_a_share_of_no_images_is_nan():
    assert np.isnan(list(share([[1, 0]], [0, 0]).values())).all()


@pytest.mark.parametrize(
    ("margins", "expected"),
    [([1, 2], "win"), ([-1, -2], "loss"), ([0, 1], "tie"), ([-1, 1], "tie"), ([1, np.nan], "tie")],
)
def test_an_outcome_needs_every_margin_on_one_side(margins, expected):
    assert outcome(margins) == expected


def test_regret_takes_the_best_rival_of_each_pair_and_drops_no_row():
    columns = ["id", "ood", "auroc"]
    rivals = [("a", "x", 0.9), ("a", "x", 0.7), ("a", "y", 0.6), ("a", "y", 0.8), ("b", "x", 0.5)]
    own = [("a", "y", 0.7), ("a", "x", 0.95), ("b", "x", 0.5), ("b", "y", 0.9)]
    found = with_regret(pd.DataFrame(own, columns=columns), pd.DataFrame(rivals, columns=columns))
    np.testing.assert_allclose(found.best, [0.8, 0.9, 0.5, np.nan])
    np.testing.assert_allclose(found.regret, [0.1, -0.05, 0, np.nan])


GAMES = pd.DataFrame(
    [("z", "b", "win"), ("z", "b", "win"), ("z", "b", "tie"), ("a", "b", "loss")],
    columns=["a", "b", "outcome"],
)


def test_every_match_gets_all_three_counts_in_the_order_of_the_table():
    found = tally(GAMES)
    assert list(found) == ["a", "b", "win", "tie", "loss"]
    assert found.to_numpy().tolist() == [["z", "b", 2, 1, 0], ["a", "b", 0, 0, 1]]


def test_matches_can_be_pooled():
    assert tally(GAMES, ["b"]).to_numpy().tolist() == [["b", 2, 1, 1]]
