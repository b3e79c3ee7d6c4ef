import numpy as np
import pandas as pd
import pytest
from scipy import stats

from oodlib import training
from oodlib._utils import project
from oodlib.experiment import Run, Scoreboard, Setup
from oodlib.experiment.claims import least_defeat
from oodlib.studies import pairs, pairs_figures, published
from oodlib.training import loop

GAMES = pd.DataFrame(
    [
        ("x", "near", "msp", "knn", -0.2, 0.06),
        ("x", "near", "msp", "vim", -0.1, 0.06),
        ("x", "near", "knn", "msp", 0.2, 0.06),
        ("x", "near", "vim", "msp", 0.1, 0.06),
        ("x", "far", "knn", "msp", 0.3, 0.06),
        ("x", "far", "vim", "msp", 0.4, 0.5),
    ],
    columns=["id", "ood", "a", "b", "difference", "margin"],
).eval("low = difference - margin \n high = difference + margin")


def test_each_pair_has_its_own_winner():
    summary = pd.DataFrame({"ood": ["near", "near", "far", "far"], "auroc": [0.6, 0.5, 0.8, 0.9]})
    found = pairs_figures.winners(summary.assign(id="x", detector=["msp", "knn"] * 2))
    assert found[["ood", "detector"]].to_numpy().tolist() == [["near", "msp"], ["far", "knn"]]


def test_each_detector_must_be_beaten_somewhere():
    defeat = least_defeat(GAMES)
    assert (defeat.b, defeat.outcome) == ("knn", "loss")  # it wins every game
    turned = GAMES.assign(a=GAMES.b, b=GAMES.a, id="y")
    assert least_defeat(pd.concat([GAMES, turned])).outcome == "win"


def test_a_stretched_interval_needs_a_clearer_defeat():
    both_ways = pd.concat([GAMES, GAMES.assign(a=GAMES.b, b=GAMES.a, id="y")])
    defeat = least_defeat(both_ways, stretch=2)
    assert (defeat.b, defeat.outcome) == ("vim", "tie")
    assert (defeat.low, defeat.high) == pytest.approx((-0.6, 1.4))


def games(counts, margin=1e-9, pairs=5):
    """For each ID set, on how many pairs each of its networks is ahead, by 0.1."""
    rows = [
        (known, "net", seed, ood, 0.1 if ood < count else -0.1)
        for known, each in counts.items()
        for seed, count in enumerate(each)
        for ood in range(pairs)
    ]
    table = pd.DataFrame(rows, columns=["id", "network", "seed", "ood", "difference"])
    return table.assign(high=table.difference + margin)


def test_a_count_adds_each_id_sets_mean_with_welchs_interval():
    x, y = [1, 2, 2, 3, 2, 4], [3, 3, 2]
    found = pairs.pairs_ahead(games({"x": x, "y": y}))
    welch = stats.ttest_ind(x, np.negative(y), equal_var=False).confidence_interval()
    assert list(found) == pytest.approx([10, np.mean(x) + np.mean(y), *welch])


def test_a_count_of_leads_that_other_images_could_turn_is_unsure():
    assert list(pairs.pairs_ahead(games({"x": [8, 8]}, pairs=16))) == [16, 8, 8, 8]
    tosses = pairs.pairs_ahead(games({"x": [8]}, margin=1e9, pairs=16))
    assert tosses.high - 8 == pytest.approx(1.96 * stats.binom.std(16, 0.5))


def test_equal_detectors_share_a_pair():
    level = games({"x": [0]}, pairs=4).assign(difference=0.0, high=0.0)
    assert list(pairs.pairs_ahead(level)) == [4, 2, 2, 2]


def test_a_count_reads_the_same_from_either_side():
    row = {"data": "low", "a": "pod", "b": "msp", "pairs": 16, "ahead": 4, "low": 2, "high": 6}
    counts = pd.DataFrame([row]).set_index(["data", "a", "b"])
    assert pairs._ahead(counts, "low", "pod", "msp")["outcome"] == "loss"
    turned = {"difference": 0.25, "low": 0.125, "high": 0.375, "outcome": "win", "ahead": 12}
    assert pairs._ahead(counts, "low", "msp", "pod") == turned
    assert not pairs._ahead(counts, "full", "pod", "msp")


def test_reversals_count_only_within_one_architecture():
    winners = {"densenet_cifar10": "msp", "densenet_cifar100": "pod", "resnet20_cifar10": "pod"}
    board = Scoreboard()
    for network, winner in winners.items():
        for name in ("msp", "pod"):
            found = [2, 3] if name == winner else [-2, -1]
            labels = {"id": network.partition("_")[2], "ood": "x", "network": network}
            board.add([0, 1], found, range(4), detector=name, seed=0, **labels)
    found = pairs.clearest_defeats(board, [["msp", "pod"]]).set_index("architecture").outcome
    assert dict(found) == {"DenseNet": "win", "ResNet-20": "loss"}


@pytest.mark.parametrize("least", [0, 300, 10**6])
def test_low_data_is_a_share_of_the_images_but_no_fewer_than_the_least(least, tmp_path):
    given = {"pairs": {"digits": ["letters"]}, "seeds": [0], "output_dir": tmp_path / "run"}
    given |= {"low_data_share": 0.1, "low_data_images": least, "low_data_epochs_factor": 1}
    setup = Setup("tiny", 8, 1)
    whole = len(setup.load("digits", [])[0].train)
    [trial] = pairs.low_data_trials(Run("pairs", given), setup)
    assert len(trial.data.train) == pytest.approx(min(whole, max(least, whole / 10)), abs=5)


def test_gaps_that_change_only_with_the_pair_have_no_seed_noise():
    board = Scoreboard()
    for seed in (0, 1):
        for ood, winner in {"x": "msp", "y": "mahalanobis"}.items():
            for name in ("msp", "mahalanobis"):
                found = [2, 3] if name == winner else [0, 1]
                board.add([0, 1], found, range(4), id="a", ood=ood, detector=name, seed=seed)
    noise = pairs.seed_noise(board).iloc[0]
    assert noise.seed_share == 0
    assert noise.pair_sd == pytest.approx(0.25 * 2**0.5)


@pytest.mark.slow
def test_pods_published_fine_tuning_is_found_on_any_processor(with_real_data, monkeypatch):
    """Its key holds two mean distances between features, which each processor rounds its way."""
    monkeypatch.delattr(loop, "run")
    setup = Setup("wide", epochs=60, recipe={"learning_rate": 0.15, "weight_decay": 0.001})
    [trial] = setup.trials({"cifar10": []}, [0], share=0.1)
    [tuned] = setup.train([pairs._pod_job(setup, trial, published("tajwar_setup")["pod_steps"])])
    assert training.checkpoint(tuned).parent == project.checkpoints() / "wide"
