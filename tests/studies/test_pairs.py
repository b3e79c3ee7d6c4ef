from pathlib import Path

import pandas as pd
import pytest
import yaml

from oodlib.experiment import Scoreboard
from oodlib.experiment.claims import least_defeat
from oodlib.studies import pairs, pairs_figures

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


def test_classifiers_are_averaged_over_seeds():
    models = pd.DataFrame({"data": ["low", "low", "full"], "train_images": [20, 20, 200]})
    models = models.assign(id="x", seed=[0, 1, 0], features=8, accuracy=[0.25, 0.75, 1])
    found = pairs_figures.classifiers(models)[["data", "accuracy", "per_feature"]]
    assert found.to_numpy().tolist() == [["low", 0.5, 2.5], ["full", 1, 25]]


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


def test_an_ood_set_is_judged_only_with_its_own_id_set():
    board = Scoreboard()
    for known in "ab":
        for ood in "xy":
            board.add([0, 1], [2, 3], range(4), id=known, ood=ood, detector="msp", seed=0)
    found = pairs.on_pairs(board, {"a": ["x"], "b": ["y"]}).summary()
    assert found[["id", "ood"]].to_numpy().tolist() == [["a", "x"], ["b", "y"]]
    assert len(board) == 4


@pytest.mark.parametrize("judged", [{"digits": ["photos", "letterz"]}, {"letterz": ["photos"]}])
def test_a_misspelt_judged_set_is_refused_by_name(judged):
    with pytest.raises(ValueError, match="judged set 'letterz'"):
        pairs.judged_pairs(judged, {"digits": ["letters", "photos"]})


def test_the_standard_profile_judges_whichever_pairs_a_user_gives(tmp_path, monkeypatch):
    monkeypatch.setenv("OODLIB_DATA", str(tmp_path))
    profiles = yaml.safe_load((Path(__file__).parents[2] / "notebooks/profiles.yml").read_text())
    standard = profiles["standard"]["pairs"]
    judged, own = standard["judged"], {"digits": ["letters", "./mine"]}
    assert pairs.judged_pairs(judged, standard["pairs"]) == judged
    assert pairs.judged_pairs(judged, own) == pairs.judged_pairs(None, own) == own
    assert pairs.judged_pairs(judged, {"cifar10": ["mnist", "celeba"]}) == {"cifar10": ["celeba"]}
    assert pairs.judged_pairs({"digits": ["./mine", "./left_out"]}, own) == {"digits": ["./mine"]}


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
