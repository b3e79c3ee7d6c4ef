import numpy as np
import pytest
import torch
from scipy.special import log_softmax, softmax
from scipy.stats import entropy

from oodlib import models
from oodlib.data import ImageSet
from oodlib.data.pools import mix
from oodlib.training import Batch, MaximumDiscrepancy, Recipe, TwoHeads, loop

RECIPE = Recipe(epochs=1, learning_rate=0.03, batch_size=32, shift=0, flip=False)


def colours(count, shades, seed):
    """Noisy squares, with a class for each shade."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % len(shades)
    noise = torch.randint(40, (count, 3, 8, 8), generator=generator)
    pixels = (200 * torch.tensor(shades)[labels, :, None, None] + noise).byte()
    ids = torch.randint(2**62, (count,), generator=generator)
    return ImageSet("colours", pixels, labels, ids, tuple(map(str, shades)))


KNOWN = [(1, 0, 0), (0, 1, 0), (0, 0, 1), (0, 0, 0)]
UNKNOWN = [(1, 1, 1)]


@pytest.fixture
def model():
    return TwoHeads(models.create("tiny", 4), seed=0).eval()


@pytest.fixture
def batch():
    known = colours(8, KNOWN, 0)
    return Batch(known.images / 255, known.labels, RECIPE, torch.Generator().manual_seed(0))


def logits_of(model, images):
    features = model.classifier.features(images).detach().numpy()
    heads = model.classifier.head, model.second
    return [features @ h.weight.detach().numpy().T + h.bias.detach().numpy() for h in heads]


def test_the_first_head_is_the_classifiers_and_the_second_differs_by_seed(batch):
    classifier = models.create("tiny", 4).eval()
    one, again, other = (TwoHeads(classifier, seed) for seed in (0, 0, 1))
    assert torch.equal(one(batch.images), classifier(batch.images))
    assert torch.equal(one.second.weight, again.second.weight)
    assert not torch.equal(one.second.weight, other.second.weight)
    assert one.discrepancy(classifier.features(batch.images)).min() > 0


def test_the_score_is_the_l1_distance_between_the_softmaxes(model, batch):
    first, second = (softmax(z, axis=1) for z in logits_of(model, batch.images))
    found = model.discrepancy(model.classifier.features(batch.images))
    np.testing.assert_allclose(found, np.linalg.norm(first - second, 1, axis=1), atol=1e-6)


@pytest.mark.parametrize(("margin", "met"), [(1.2, False), (0.1, True)])
def test_both_losses_match_scipy(model, batch, margin, met):
    model.second.bias.data[0] += 2  # a confident second head, so the gap is positive
    pool = colours(1, UNKNOWN, 1)
    known = logits_of(model, batch.images)
    supervised = sum(-log_softmax(z, axis=1)[range(8), batch.labels].mean() for z in known)
    first, second = (entropy(softmax(z[0])) for z in logits_of(model, pool.images / 255))
    assert (first - second > margin) == met
    losses = [loss.item() for loss in MaximumDiscrepancy(pool, margin)(model, batch)]
    expected = [supervised, supervised + max(0, margin - (first - second))]
    assert losses == pytest.approx(expected, abs=1e-5)


def test_the_second_head_reaches_the_features_in_step_b_only(model, batch):
    model.classifier.head.weight.data.zero_()  # so the first head passes no gradient down
    stem = model.classifier.stem[0].weight
    losses = MaximumDiscrepancy(colours(4, UNKNOWN, 1))(model, batch)
    in_a, in_b = (torch.autograd.grad(loss, stem)[0].abs().sum() for loss in losses)
    assert in_a == 0 < in_b


class Plain(torch.nn.Module):
    """No batch normalisation, which on flat colours tells the pool's batch by its mean."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.hidden, self.head = torch.nn.Linear(3, 64), torch.nn.Linear(64, 4)

    def features(self, images):
        return self.hidden(4 * images.mean((2, 3)) - 2).relu()


def test_outliers_in_the_pool_make_the_heads_disagree_on_new_ones(tmp_path):
    def mean_scores(shades):
        model = TwoHeads(Plain(), seed=0)
        tests = colours(16, KNOWN, 3), colours(16, UNKNOWN, 4)
        pool = mix([colours(16, KNOWN, 1), colours(16, shades, 2)], scored=tests)
        state = tmp_path / str(len(shades))
        loop.run(model, colours(1600, KNOWN, 0), RECIPE, MaximumDiscrepancy(pool), 0, state)
        features = (model.cpu().classifier.features(images.images / 255) for images in tests)
        return [model.discrepancy(found).mean() for found in features]

    (known, unknown), (_, never_seen) = mean_scores(UNKNOWN), mean_scores(KNOWN)
    assert unknown > 2 * max(known, never_seen)


def test_bad_input_is_named(model, batch):
    pool = colours(4, UNKNOWN, 1)
    with pytest.raises(ValueError, match="pool is empty"):
        MaximumDiscrepancy(pool[:0])
    with pytest.raises(ValueError, match="margin must be above 0"):
        MaximumDiscrepancy(pool, 0)
    with pytest.raises(TypeError, match="TwoHeads"):
        next(MaximumDiscrepancy(pool)(model.classifier, batch))
