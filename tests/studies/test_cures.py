import math

import pytest
import torch
from scipy.stats import multivariate_normal

from oodlib import Activations, extract, metrics, training
from oodlib.data import ImageSet, load_ood
from oodlib.studies import cures
from oodlib.studies.cures import (
    ExtraClass,
    LastLayerLaplace,
    disagreement,
    extra_class_odds,
    total_uncertainty,
    with_extra_class,
)


def test_a_wider_head_keeps_the_old_logits(classifier, digits):
    after = extract(with_extra_class(classifier), digits.test[:20]).logits
    before = extract(classifier, digits.test[:20]).logits
    torch.testing.assert_close(after[:, :-1], before)
    assert after.argmax(1).equal(before.argmax(1))


def test_the_extra_class_takes_the_outliers_and_leaves_the_rest(classifier, digits):
    photos = load_ood("photos", digits)
    recipe = training.Recipe(epochs=1, batch_size=32, learning_rate=0.05, shift=1, flip=False)
    start, objective = with_extra_class(classifier), ExtraClass(photos.tuning)
    [model] = training.train_all([training.Job(start, digits.train[:800], recipe, objective, 0)])
    known, unknown = extract(model, digits.test[:100]), extract(model, photos.test[:100])
    assert (known.logits.argmax(1) == known.labels).double().mean() > 0.9
    assert (unknown.logits.argmax(1) == 10).double().mean() > 0.7
    assert metrics.auroc(extra_class_odds(known), extra_class_odds(unknown)) > 0.95


def test_sure_members_that_differ_and_unsure_members_that_agree():
    logits = torch.tensor([[[99.0, 0], [0, 0], [99, 0]], [[0, 99], [0, 0], [99, 0]]])
    assert total_uncertainty(logits).tolist() == pytest.approx([math.log(2), math.log(2), 0])
    assert disagreement(logits).tolist() == pytest.approx([math.log(2), 0, 0], abs=1e-12)


@pytest.mark.parametrize("count", [20, 2000])
def test_the_spread_of_the_logits_is_that_of_the_inverse_hessian(count, rng):
    # With a zero weight, every image has one prediction, and the Kronecker factors are exact.
    features, bias = torch.randn(count, 3, generator=rng), torch.tensor([1.0, -0.5])
    labels = torch.arange(count) % 2
    train = Activations(features=features, labels=labels, weight=torch.zeros(2, 3), bias=bias)
    heads = LastLayerLaplace(train, draws=20000, prior_precision=2.0)
    point = torch.tensor([2.0, -1.0, 0.5])
    logits = heads.logits(Activations(features=point[None]))[:, 0]
    gap, curvature = logits[:, 0] - logits[:, 1], bias.softmax(0).prod()
    precision = curvature * features.T @ features + torch.eye(3)
    expected = point @ precision.inverse() @ point + 1 / (curvature * count + 1)
    assert float(gap.var()) == pytest.approx(float(expected), rel=0.05)
    assert float(gap.mean()) == pytest.approx(1.5, abs=0.05)


@pytest.mark.parametrize("blend", [0.1, 1.0])
def test_the_mixture_gives_minus_the_log_density_for_each_feature(blend, rng):
    labels = (torch.arange(60) < 20).long()
    features = torch.randn(60, 3, generator=rng).double().cumsum(1) + labels[:, None]
    means = torch.stack([features[labels == label].mean(0) for label in (0, 1)])
    within = (features - means[labels]).T.cov(correction=0)
    covariance = (1 - blend) * within + blend * within.trace() / 3 * torch.eye(3)
    first, second = (multivariate_normal(mean, covariance).pdf(features) for mean in means)
    train = Activations(features=features, labels=labels)
    expected = -torch.from_numpy(2 / 3 * first + 1 / 3 * second).log() / 3
    torch.testing.assert_close(cures.mixture(train, blend)(train), expected, atol=1e-5, rtol=0)


@pytest.fixture
def pixels(rng):
    """Images of 2 by 2 pixels, each with its own brightness and its own amount of noise."""
    spread = 2 + 20 * torch.rand(600, 1, 1, 1, generator=rng).round()
    images = 128 + 10 * torch.randn(600, 1, 1, 1, generator=rng)
    images = images + spread * torch.randn(600, 3, 2, 2, generator=rng)
    return ImageSet("noise", images.byte(), torch.zeros(600).long(), torch.arange(600), ("a",))


def test_the_untrained_flow_is_the_gaussian_in_bits_per_dimension(pixels):
    found = cures.losses(cures.fit(cures.Flow(pixels, 2), pixels, 0), pixels.images)
    levels = pixels.images.flatten(1).double() + 0.5
    gaussian = multivariate_normal(levels.mean(0), levels.T.cov())
    expected = torch.from_numpy(-gaussian.logpdf(levels) / (12 * math.log(2)))
    torch.testing.assert_close(found.double(), expected, atol=0.06, rtol=0)


def test_the_flow_learns_what_a_gaussian_cannot_and_leaves_its_start_alone(pixels):
    start = cures.Flow(pixels[:400], 2, width=32).eval()
    trained = cures.fit(start, pixels[:400], 80)
    before, after = (cures.losses(m, pixels.images[400:]).mean() for m in (start, trained))
    assert after < before - 0.1


def test_a_denoiser_that_corrects_nothing_has_the_loss_in_closed_form():
    model = cures.Diffusion(8, width=2).eval()
    for parameter in model.parameters():
        parameter.data.zero_()
    # On white images, its error is sin(a) cos(a) - cos(a)^2 noise, whose mean square is cos(a)^2.
    found = cures.losses(model, torch.full((50, 3, 16, 16), 255, dtype=torch.uint8))
    assert float(found.mean()) == pytest.approx(0.5, abs=0.01)


def test_training_lowers_the_denoising_error_on_held_out_images(pixels):
    start = cures.Diffusion(8, width=16).eval()
    trained = cures.fit(start, pixels[:400], 80)
    before, after = (cures.losses(m, pixels.images[400:]).mean() for m in (start, trained))
    assert after < 0.85 * before


def test_negative_steps_are_refused(pixels):
    with pytest.raises(ValueError, match="steps"):
        cures.fit(cures.Diffusion(2), pixels, -1)
