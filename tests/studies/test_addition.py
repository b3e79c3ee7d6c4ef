import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch

from oodlib.studies import addition
from oodlib.studies.addition_figures import side_by_side, training_course


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def summary(rows, columns):
    table = pd.DataFrame(rows, columns=[*columns, "detector", "auroc"])
    return table.assign(**dict.fromkeys(["low", "high", "seed_min", "seed_max"], table.auroc))


def test_every_panel_keeps_the_first_order_even_if_it_lacks_a_detector():
    rows = [("a", "msp", 0.6), ("a", "knn", 0.9), ("a", "vim", 0.7)]
    side_by_side(summary([*rows, ("b", "msp", 0.8), ("b", "knn", 0.4)], ["task"]))
    first, second = plt.gcf().axes
    assert [label.get_text() for label in first.get_yticklabels()] == ["KNN", "ViM", "MSP"]
    np.testing.assert_allclose(second.lines[0].get_xydata(), [[40, 0], [np.nan, 1], [80, 2]])


def test_a_course_averages_seeds_sorts_steps_and_leaves_an_unasked_question_empty():
    accuracy = pd.DataFrame(
        [(m, "seen", step, a) for m in "ab" for step, a in [(1, 0.2), (1, 0.4), (10, 1), (10, 1)]],
        columns=["model", "part", "step", "accuracy"],
    )
    rows = [("b", "wrong", 10, "msp", 0.9), ("b", "wrong", 1, "msp", 0.6)]
    training_course(accuracy, summary(rows, ["model", "question", "step"]))
    top, _, unasked, asked = plt.gcf().axes
    np.testing.assert_allclose(top.lines[0].get_xydata(), [[1, 30], [10, 100]])
    np.testing.assert_allclose(asked.lines[0].get_xydata(), [[1, 60], [10, 90]])
    assert "MSP" not in [line.get_label() for line in unasked.lines]


def test_a_training_is_reused_only_if_all_that_decides_it_is_the_same(tmp_path, monkeypatch):
    monkeypatch.setenv("OODLIB_CACHE", str(tmp_path))

    def train(steps=3, rate=0.1, decay=0.0, shift=0, scale=1, draws=0):
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 2)
        model.weight.data *= scale
        torch.rand(draws)
        data = torch.eye(4), (torch.arange(4) + shift) % 2
        return addition.train(model, data, steps, rate, decay)[steps], model.weight.grad is None

    (first, _), (again, reused) = train(), train()
    assert reused and again.equal(first)
    for name in ["rate", "decay", "shift", "draws", "scale", "steps"]:
        weights, reused = train(**{name: 2 if name == "scale" else 5})
        assert not reused and not weights.equal(first)
