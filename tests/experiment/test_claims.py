from pathlib import Path

import numpy as np
import pytest

from oodlib.book import report
from oodlib.experiment import claims
from oodlib.experiment.recording import Run
from oodlib.results import Results


def found(difference, outcome="win", seed_min=0.0):
    ends = {"low": difference - 0.001, "high": difference + 0.001, "seed_max": 1}
    return {"difference": difference, "outcome": outcome, "seed_min": seed_min} | ends


@pytest.fixture
def run(tmp_path):
    return Run("demo", {"output_dir": str(tmp_path / "out"), "seeds": [0, 1, 2]})


def finished(run):
    run.finish()
    return Results(run.folder)


@pytest.mark.parametrize(
    ("figures", "given", "verdict"),
    [
        (found(0.003), {}, "reproduced"),
        (found(0.003), {"size": 0.028}, "weaker"),
        (found(0.014), {"size": 0.028}, "reproduced"),
        (found(-0.02, "loss"), {"size": 0.028}, "not reproduced"),
        (found(0.02, "tie"), {"size": 0.028}, "inconclusive"),
        (found(0.0, "tie"), {"size": 0.028}, "not reproduced"),
        (found(0.02), {"conditions": {"a": np.True_, "b": True}}, "reproduced"),
        (found(0.02), {"conditions": {"a": True, "b": np.False_}}, "not tested"),
        (found(-0.02, "loss"), {"conditions": {"a": False}}, "not tested"),
        (found(0.02), {"conditions": {"a": np.nan}}, "not tested"),
        ("It needs training.", {"source": "ours"}, "not tested"),
        (found(0.02), {"source": "ours"}, "held"),
        (found(-0.02, "loss"), {"source": "ours"}, "failed"),
        (found(0.02, "tie"), {"source": "ours"}, "inconclusive"),
        (found(0.0, "tie"), {"margin": 0.01}, "no effect"),
        (found(0.003), {"margin": 0.01}, "no effect"),
        (found(-0.003, "loss"), {"margin": 0.01}, "no effect"),
        (found(0.0095), {"margin": 0.01}, "reproduced"),
        (found(-0.0095, "loss"), {"margin": 0.01}, "not reproduced"),
        (found(0.006), {"margin": 0.01, "size": 0.009}, "reproduced"),
        (found(0.003), {"margin": 0.01, "conditions": {"a": False}}, "not tested"),
        (found(0.003), {"margin": 0.01, "source": "ours"}, "failed"),
        (found(0.02), {"toy": True}, "illustrated"),
        (found(-0.02, "loss"), {"toy": True}, "not reproduced"),
    ],
)
def test_the_verdict(run, figures, given, verdict):
    run.claim("A wins.", "", "A less B", figures, "", **given)
    assert claims.read(finished(run)).verdict.item() == verdict


@pytest.mark.parametrize("size", [2.8, 0, -0.01, np.nan])
def test_a_size_in_points_or_of_the_wrong_sign_is_refused(run, size):
    with pytest.raises(ValueError, match="size is a share"):
        run.claim("A wins.", "", "A less B", found(0.02), "", size=size)


def test_a_card_shows_the_whole_record(run):
    conditions = {"it <learns>": True, "the rival is trained": False}
    run.claim("A.", "", "Gain", found(0.02), "", source="a2020", size=0.028, conditions=conditions)
    run.claim("B.", "", "Loss", found(0.02, seed_min=1), "", source="ours")
    first, second = report.claims(finished(run)).data.split("</div>")[:2]
    assert "Gain: 2.0 [1.9," in first and "against a published 2.8" in first
    assert "met</dt><dd>it &lt;learns&gt;" in first
    assert "falls short of what a test needs: “the rival is trained”." in first
    assert "luck of training" in second and "luck of training" not in first
    assert "our own prediction" in second and "Conditions" not in second


def test_a_card_shows_no_figure_and_no_interval_that_was_not_measured(run):
    run.claim("A.", "", "Gain", "It was skipped.", "", size=0.028)
    run.claim("B.", "", "Time", found(0.02) | {"low": 0.02, "high": 0.02}, "")
    first, second = report.claims(finished(run)).data.split("</div>")[:2]
    assert "Gain: not measured, against a published 2.8" in first
    assert "Time: 2.0" in second and "[" not in second


def test_a_run_of_the_first_protocol_says_so(run):
    old = Results(Path(__file__).parents[1] / "fixtures" / "format1" / "results")
    assert "but not the training seeds" in report.banner(old).data
    assert "reproduced" in report.claims(old).data and "nan" not in report.claims(old).data
    assert "protocol 1" not in report.banner(finished(run)).data
