"""A run's per-image scores: what is stored, how it is found, and what is published."""

import pickle
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import rankdata
from sklearn.metrics import roc_auc_score

from oodlib import Activations, benchmark
from oodlib._utils import project, score_file
from oodlib.data import ImageSet
from oodlib.experiment.recording import Run
from oodlib.experiment.scoreboard import Scoreboard
from oodlib.results import Results
from oodlib.workflow import execution

PAIR = {"id": "a", "ood": "x"}


def board_of(seeds=(0, 1), shift=1.0, **labels):
    board, random = Scoreboard(), np.random.default_rng(0)
    for seed in seeds:
        for name in ("msp", "knn"):
            known, unknown = random.normal([[0], [shift]], size=(2, 50))
            board.add(known, unknown, range(100), **PAIR, detector=name, seed=seed, **labels)
    return board


def finished(folder, study="demo", seeds=(0, 1), **boards):
    run = Run(study, {"output_dir": str(folder), "seeds": list(seeds)})
    for name, board in (boards or {"metrics": board_of(seeds)}).items():
        run.table(name, board.metrics())
    run.finish()
    return Results(folder)


def auroc(scores):
    return roc_auc_score(scores.is_ood, scores.score)


@given(st.lists(st.floats(allow_nan=False), min_size=2), st.lists(st.integers(-40, 40)))
def test_shortening_keeps_the_order_and_six_digits(wild, steps):
    exact = np.r_[wild, 1 + 1e-7 * np.array(steps), 1e-300, 2e-300]
    rows = [score_file.Scored([], {}, 1, None, None, s) for s in (exact, exact[:-1].copy())]
    short, other = (row.score for row in score_file.shortened(rows))
    assert rankdata(short).tolist() == rankdata(exact).tolist()
    assert short[:-1].tolist() == other.tolist()
    np.testing.assert_allclose(short, exact, rtol=1e-6, atol=1e-300)


def test_scores_that_float32_would_tie_give_their_auroc(tmp_path):
    board, scores = Scoreboard(), 1 + 1e-12 * np.array([0, 1, 3, 2, 3, 4])
    board.add(
        scores[:3], scores[3:], range(7, 13), [4, 5, 6, 0, 0, 1], **PAIR, detector="d", seed=0
    )
    found = finished(tmp_path, metrics=board).scores()
    assert auroc(found) == pytest.approx(7.5 / 9)
    assert found.drop(columns="score").to_dict("list") == {
        "image_id": [7, 8, 9, 10, 11, 12],
        "label": [4, 5, 6, 0, 0, 1],
        "is_ood": [False] * 3 + [True] * 3,
    }


def test_every_scoreboard_is_kept_and_metrics_is_the_default(tmp_path):
    names = {"output_dir": str(tmp_path)}
    run = Run("demo", names)
    names["side"], names["empty"] = board_of(shift=3), Scoreboard()
    run.table("metrics", board_of().metrics().query("detector == 'msp'"))
    run.table("means", board_of(shift=2, size=0.1 + 0.2).summary(["size"]))
    run.finish()
    results = Results(tmp_path)
    for table, shift in {None: 1, "means": 2, "side": 3}.items():
        for row in board_of(shift=shift).metrics().itertuples():
            found = results.scores(table, detector=row.detector, seed=row.seed)
            assert auroc(found) == pytest.approx(row.auroc, abs=1e-12)
    entries = results.scored(size=results["means"]["size"][0], detector="knn")
    assert [(entry["table"], entry["seed"]) for entry in entries] == [("means", 0), ("means", 1)]
    assert len(results.scores(**entries[0])) == 100


def test_labels_come_from_the_images_that_the_run_used(tmp_path):
    run, board = Run("demo", {"output_dir": str(tmp_path)}), Scoreboard()
    for ids, labels in [([5, 6, 7], [2, 1, 0]), ([7], [1])]:
        pixels = torch.zeros(len(ids), 3, 1, 1)
        run.used_images("test", ImageSet("s", pixels, torch.tensor(labels), torch.tensor(ids), ()))
    board.add([0, 1], [2, 3], [6, 5, 7, 8], **PAIR, detector="numbers", seed=0)
    board.add([0, 1], [2, 3], list("abcd"), **PAIR, detector=("te", "xt"), seed=np.int8(0))
    run.table("metrics", board.metrics())
    run.finish()
    assert Results(tmp_path).scores(detector="numbers").label.tolist() == [1, 2, -1, -1]
    assert Results(tmp_path).scores(detector=("te", "xt"), seed=0).image_id.is_unique


def test_a_benchmarks_table_brings_its_scores_and_can_still_be_saved(tmp_path):
    logits = np.random.default_rng(0).normal(size=(3, 20, 4))
    train, test, ood = (Activations(logits=part, labels=part.argmax(1)) for part in logits)
    run = Run("demo", {"output_dir": str(tmp_path)})
    table = run.table("metrics", benchmark(train, test, {"x": ood}, ["msp", "energy"]))
    run.finish()
    found = Results(tmp_path).scores(detector=table.detector[0])
    assert auroc(found) == pytest.approx(table.auroc[0])
    assert found.label.tolist() == logits[1:].argmax(2).ravel().tolist()
    table.to_parquet(tmp_path / "mine.parquet")
    assert b"oodlib" not in pickle.dumps(table)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({"detector": "msp"}, "Also give seed ('0', '1')."),
        ({"seed": 0}, "Also give detector ('msp', 'knn')."),
        ({"detector": "kmn"}, "no scores for {'detector': 'kmn'}"),
        ({"table": "means"}, "in means. scored() lists"),
    ],
)
def test_a_choice_that_is_not_one_entry_says_what_to_give(tmp_path, labels, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        finished(tmp_path).scores(**labels)


def test_an_older_run_says_that_it_has_no_scores():
    with pytest.raises(ValueError, match="has no scores"):
        Results(Path(__file__).parent / "fixtures/format1/results").scores(detector="msp")


def test_changed_scores_are_neither_read_nor_replaced(tmp_path):
    finished(tmp_path)
    finished(tmp_path, seeds=[2])
    (path := tmp_path / score_file.NAME).write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"scores\.parquet is damaged"):
        Results(tmp_path).scores(detector="msp")
    with pytest.raises(FileExistsError, match=r"scores\.parquet"):
        Run("demo", {"output_dir": str(tmp_path)})


def test_the_id_scores_and_the_ids_are_stored_once(tmp_path):
    board, random = Scoreboard(), np.random.default_rng(0)
    known_ids, *ids = random.integers(2**63, size=(5, 2000))
    for name in range(20):
        known = random.normal(size=2000)
        for ood, unknown in enumerate(random.normal(1, size=(4, 2000))):
            labels = {"id": "a", "ood": ood, "detector": name, "seed": 0}
            board.add(known, unknown, np.r_[known_ids, ids[ood]], **labels)
    finished(tmp_path, metrics=board)
    assert (tmp_path / score_file.NAME).stat().st_size < 5 * 2000 * (8 + 20 * 3.5)


@pytest.fixture
def home(tmp_path, monkeypatch):
    (tmp_path / "notebooks").mkdir()
    (tmp_path / "notebooks" / "profiles.yml").touch()
    for study in ("pairs", "fusion", "safety"):
        (tmp_path / "notebooks" / f"{study}.ipynb").write_text('"parameters"')
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_publishing_keeps_the_first_seed_of_the_leaderboards_studies(home):
    board = board_of(seeds=(0, 1))
    board.add([0, 1], [2, 3], range(4), **PAIR, detector="pretrained", seed=0)
    runs, published = {}, {}
    for study in ("pairs", "fusion", "safety"):
        runs[study] = finished(home / study, study, [1, 0], metrics=board, side=board_of())
        published[study] = Results(execution.publish(runs[study].folder))
    kept = [("msp", 1), ("knn", 1), ("pretrained", 0)]
    assert {(e["detector"], e["seed"]) for e in published["fusion"].scored()} == {*kept}
    assert {entry["table"] for entry in published["fusion"].scored()} == {"metrics"}
    assert {entry["table"] for entry in published["pairs"].scored()} == {"metrics", "side"}
    for entry in published["pairs"].scored():
        pd.testing.assert_frame_equal(*(r["pairs"].scores(**entry) for r in (runs, published)))
    with pytest.raises(ValueError, match="first seed only"):
        published["pairs"].scores(detector="msp", seed=0)
    with pytest.raises(ValueError, match="keeps no scores of this study"):
        published["safety"].scores()


def test_scores_over_the_limit_are_left_out_and_it_is_said(home, monkeypatch):
    first = execution.publish(finished(home / "pairs", "pairs").folder) / score_file.NAME
    monkeypatch.setattr(execution, "SCORE_BYTES", first.stat().st_size + 100)
    execution.publish(home / "pairs")  # its own earlier scores do not count
    second = Results(execution.publish(finished(home / "fusion", "fusion").folder))
    assert first.exists() and not (second.folder / score_file.NAME).exists()
    assert len(second["metrics"]) == 4
    with pytest.raises(ValueError, match="The scores were not published"):
        second.scores()


def test_every_study_on_the_leaderboard_has_its_scores_published():
    sources = Results(project.published() / "leaderboard")["sources"]
    assert {*sources["study"]} - {*execution.SCORED} == {"screening"}  # whose scores are a pool's
