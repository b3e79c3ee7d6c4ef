"""Calibration images that are also training images, where no ids reveal them."""

import pytest
import torch

from oodlib import Activations, detectors


def fit(train, calibration, field="features"):
    detector = detectors.create("knn", k=1) if field == "features" else detectors.create("energy")
    return detector.fit(Activations(**{field: train}), Activations(**{field: calibration}))


def test_knn_calibrated_on_its_own_fitting_set_is_refused():
    points = [[-1], [1], [9], [11]]
    with pytest.raises(ValueError, match="4 of these calibration images"):
        fit(points, points)


@pytest.mark.parametrize("field", ["features", "logits"])
@pytest.mark.parametrize(("width", "dtype"), [(2, torch.float32), (32, torch.bfloat16)])
def test_one_shared_row_is_found_among_many(field, width, dtype, rng):
    train, calibration = torch.randn(2, 500, width, generator=rng).to(dtype)
    fit(train, calibration, field)
    calibration[7] = train[300]
    with pytest.raises(ValueError, match="1 of these calibration images"):
        fit(train, calibration.double(), field)


@pytest.mark.parametrize(
    ("train", "calibration"),
    [
        ([[-1], [1], [9], [11]], [[1], [9]]),
        ([[0.1, 0.7], [0.3, 0.2]], [[0.3, 0.2]]),
        ([[0.0] * 16, [1.0] * 16], [[0.0] * 16]),
        ([[0, 0.123456789], [1, 2]], [[0, 0.123456789]]),
    ],
)
def test_rows_that_can_match_by_chance_are_let_through(train, calibration):
    fit(train, calibration)


def test_the_logits_of_dead_features_are_let_through(rng):
    train, calibration = torch.randn(2, 50, 10, generator=rng)
    train[:3] = calibration[0] = torch.randn(10, generator=rng)  # the head's bias
    fit(train, calibration, "logits")


def test_ids_overrule_the_rows(rng):
    features = torch.randn(20, 8, generator=rng)
    train, other = (Activations(features=features, ids=torch.arange(20) + n) for n in (0, 20))
    detectors.create("knn", k=1).fit(train, other)
