import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

from oodlib.studies import boundary as study
from oodlib.studies import boundary_figures as figures

MEASURES = ["accuracy", "flagged", "right but flagged", "wrong and passed"]
STEPS = [("clean", "clean"), ("blur", "2"), ("noise", "0.5"), ("noise", "0.1")]
# Each digit of a value tells one of its labels.
RATES = pd.DataFrame(
    {
        "id": known,
        "slide": slide,
        "step": step,
        "harm": "harmful",
        "detector": name,
        "measure": what,
    }
    | dict.fromkeys(["value", "low", "high", "seed_min", "seed_max"], float(f"0.{i}{s}{d}{m}"))
    for i, known in enumerate("ba")
    for s, (slide, step) in enumerate(STEPS)
    for d, name in enumerate(["msp", "knn"])
    for m, what in enumerate(MEASURES)
)


def drawn():
    figure = plt.gcf()
    plt.close(figure)
    return figure.axes


def test_a_slide_starts_from_the_clean_images_and_keeps_its_order():
    figures.slide_curves(RATES, ["blur", "noise"])
    last = drawn()[3]
    curves = {line.get_label(): list(line.get_ydata()) for line in last.lines}
    assert [label.get_text() for label in last.get_xticklabels()] == ["ID", "0.5", "0.1"]
    assert curves["Accuracy"] == pytest.approx([10.00, 12.00, 13.00])
    assert curves["Flagged by KNN"] == pytest.approx([10.11, 12.11, 13.11])


def test_the_plane_puts_each_mistake_on_its_own_axis_and_panel():
    figures.mistake_plane(RATES)
    axes = drawn()
    assert (axes[1].get_title(), axes[2].get_ylabel()) == ("KNN", "a")
    assert list(axes[1].lines[0].get_xydata()[2]) == pytest.approx([2.12, 2.13])
    assert list(axes[2].lines[0].get_xydata()[2]) == pytest.approx([12.02, 12.03])


def test_the_share_is_of_the_wrong_answers_and_needs_some():
    rows = [("a", "accuracy", 0.6), ("a", "wrong and passed", 0.1)]
    rows += [("b", "accuracy", 1), ("b", "wrong and passed", 0)]
    pools = pd.DataFrame(rows, columns=["pool", "measure", "value"]).assign(id="x", detector="msp")
    np.testing.assert_allclose(figures.wrong_answers_passed(pools).share, [0.25, np.nan])


def test_a_control_takes_the_steps_of_its_slide_and_a_misspelt_slide_is_refused():
    assert study.slides({"rotation": [90, 45]}) == {
        "rotation": [90, 45],
        "rotation and back": [90, 45],
    }
    with pytest.raises(ValueError, match="rotaton"):
        study.slides({"rotaton": [90]})


def test_a_pool_keeps_one_column_for_each_image():
    right, flags = np.array([[True, True, False]]), np.array([[[1, 0, 0]], [[1, 1, 1]]], bool)
    steps = [study.Step("a", "blur", "1", right, {"msp": flagged}) for flagged in flags]
    assert study.pooled(steps, "msp", "right but flagged").tolist() == [[1, 0.5, 0]]
    assert study.pooled(steps, "msp", "wrong and passed").tolist() == [[0, 0, 0.5]]
