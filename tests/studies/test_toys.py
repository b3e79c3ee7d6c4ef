"""The toys against SciPy's densities, and against AUROCs worked out on paper."""

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from oodlib import Activations, detectors
from oodlib.studies import toys


def test_density_is_the_mean_of_scipys_gaussians():
    mixture = toys.Mixture(np.array([[0.0, 1.0], [3.0, -2.0]]), (0.5, 2.0))
    points = np.random.default_rng(0).normal(size=(50, 2))
    parts = [stats.multivariate_normal(c, np.diag([0.25, 4])).pdf(points) for c in mixture.centres]
    np.testing.assert_allclose(mixture.log_density(points), np.log(np.mean(parts, axis=0)))


def test_bayes_score_is_finite_where_both_densities_underflow():
    # Above the classes, the ratio is that of two unit Gaussians 3 apart: 3 y - 4.5.
    assert toys.ignored(90).bayes(np.array([[6.0, 100.0]])) == pytest.approx(295.5)


def test_balanced_samples_take_the_classes_in_turn():
    points, labels = toys.few(3).id.sample(3, np.random.default_rng(0), balanced=True)
    assert labels.tolist() == [0, 1, 0]
    assert np.sign(points[:, 0]).tolist() == [-1, 1, -1]


@pytest.mark.parametrize("toy", [toys.far(3), toys.between(1), toys.ignored(30), toys.few(3)])
def test_samples_and_densities_give_the_same_auroc(toy):
    rng, count = np.random.default_rng(0), 5000
    points = np.concatenate([toy.id.sample(count, rng)[0], toy.ood.sample(count, rng)[0]])
    sampled = roc_auc_score(np.repeat([0, 1], count), toy.bayes(points))
    assert toy.auroc(toy.bayes) == pytest.approx(sampled, abs=0.015)


@pytest.mark.parametrize("angle", [0, 45, 90])
def test_a_shift_gives_the_textbook_aurocs(angle):
    toy = toys.ignored(angle)
    towards_boundary = stats.norm.cdf(3 * np.cos(np.radians(angle)) / np.sqrt(2))
    assert toy.auroc(lambda p: -abs(p[:, 0])) == pytest.approx(towards_boundary, abs=1e-3)
    assert toy.auroc(toy.bayes) == pytest.approx(stats.norm.cdf(3 / np.sqrt(2)), abs=1e-3)
    distance = toy.auroc(lambda p: -toy.id.log_components(p).max(1))
    assert distance == pytest.approx(1 - np.exp(-9 / 4) / 2, abs=2e-3)


def test_the_halo_has_its_ceilings_in_two_directions_and_in_one():
    toy = toys.few(3)
    assert toy.auroc(toy.bayes) == pytest.approx(16 / 17, abs=3e-3)
    assert toy.auroc(lambda p: abs(p[:, 1])) == pytest.approx(2 / np.pi * np.arctan(4), abs=3e-3)


def test_the_margin_on_a_ring_fades_as_one_over_the_radius():
    def margin(points):
        logits = np.sort(toys.far(0).id.log_components(points))
        return logits[:, -2] - logits[:, -1]

    to_boundary = 3 * np.sqrt(3) / 2 - 1 / np.sqrt(2 * np.pi)  # its mean over ID points
    assert toys.far(12).auroc(margin) == pytest.approx(3 * to_boundary / (np.pi * 12), abs=0.01)


def test_the_id_density_peaks_between_the_classes():
    toy = toys.between(0)
    grid = toy.grid(41, margin=3)
    np.testing.assert_allclose(grid[toy.id.log_density(grid).argmax()], [0, 0], atol=1e-9)


def test_three_points_leave_mahalanobis_blind_in_one_direction():
    points, labels = toys.few(3).id.sample(3, np.random.default_rng(0), balanced=True)
    seen = points[2] - points[0]
    across = np.array([-seen[1], seen[0]]) / np.linalg.norm(seen)
    detector = detectors.create("mahalanobis", shrink=False)
    detector.fit(Activations(features=points, labels=labels))
    blind, sighted = detector.score(
        Activations(features=points[1] + 100 * np.array([across, seen]))
    )
    assert blind < 1e-9
    assert sighted > 1000


def test_too_few_training_points_are_refused():
    with pytest.raises(ValueError, match="3 points or more"):
        toys.few(2)
