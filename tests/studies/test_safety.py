"""Risks and precision against values worked by hand."""

import numpy as np
import pandas as pd
import pytest

from oodlib.studies.safety import risk_at
from oodlib.studies.safety_figures import mean_rates, precision


def test_the_lowest_scores_are_answered_first():
    risks = risk_at([0.25, 0.5, 0.75, 1], [4, 1, 3, 2], [1, 0, 0, 1], np.ones(4))
    assert risks == pytest.approx([0, 1 / 2, 1 / 3, 1 / 2])


@pytest.mark.parametrize("wrong", [[0, 1], [1, 0]])
def test_the_order_of_tied_images_does_not_matter(wrong):
    assert risk_at([0.5], [7, 7], wrong, [1, 1]) == pytest.approx([0.5])


def test_a_weight_counts_as_that_many_copies():
    rng = np.random.default_rng(0)
    scores, wrong, copies = rng.normal(size=30), rng.random(30) < 0.4, rng.integers(0, 4, 30)
    ordered = wrong.repeat(copies)[scores.repeat(copies).argsort()]
    answered = np.arange(1, len(ordered) + 1)
    risks = risk_at(answered / len(ordered), scores, wrong, copies)
    assert risks == pytest.approx(ordered.cumsum() / answered)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="coverage"):
        risk_at([0], [1], [0], [1])


@pytest.mark.filterwarnings("error")
def test_precision_is_the_share_of_flags_that_are_ood():
    # Of 1,000 inputs, 100 are OOD. Half of those are flagged, and 90 of the other 900.
    assert precision(0.5, 0.1, 0.1) == pytest.approx(50 / 140)
    assert np.isnan(precision(0, 0, 0.1))


def test_each_case_has_its_own_mean():
    rates = pd.DataFrame({"case": ["b", "a", "b"], "share": [0.25, 0.125, 0.75]})
    assert mean_rates(rates).to_numpy().tolist() == [["b", 0.5], ["a", 0.125]]
