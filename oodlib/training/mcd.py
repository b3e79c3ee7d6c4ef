"""Maximum classifier discrepancy (Yu and Aizawa, 2019): two heads that learn to disagree."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from oodlib.data import ImageSet
from oodlib.models import ResNet
from oodlib.training.loop import Batch


class TwoHeads(nn.Module):
    """A copy of a trained classifier, with a second linear head on the same features.

    Two equal heads would get equal gradients from cross-entropy and never disagree. So the second
    head is the first plus seeded noise, drawn as ``nn.Linear`` draws new weights. Calling the
    network gives the first head's logits.
    """

    def __init__(self, classifier: ResNet, seed: int) -> None:
        super().__init__()
        self.classifier = copy.deepcopy(classifier)
        self.second = copy.deepcopy(classifier.head)
        generator = torch.Generator().manual_seed(seed)
        bound = self.second.in_features**-0.5
        with torch.no_grad():
            for values in self.second.parameters():
                noise = torch.empty(values.shape).uniform_(-bound, bound, generator=generator)
                values.add_(noise.to(values))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.classifier(images)

    def heads(self, features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the logits of the first head and of the second."""
        features = features.to(self.second.weight)
        return self.classifier.head(features).float(), self.second(features).float()

    @torch.no_grad()
    def discrepancy(self, features: torch.Tensor) -> torch.Tensor:
        """Return ``||p1 - p2||_1``, from 0 to 2, in float64. Higher is more OOD."""
        first, second = (logits.cpu().double().softmax(1) for logits in self.heads(features))
        return (first - second).abs().sum(1)


def entropy_gap(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Return ``H(p1) - H(p2)`` for each row of two heads' logits, in nats."""
    one, two = (-(z.softmax(1) * z.log_softmax(1)).sum(1) for z in (first, second))
    return one - two


@dataclass(frozen=True)
class MaximumDiscrepancy:
    """Two updates a batch, as in the authors' code. The labels of ``pool`` are never read.

    Step A minimises both heads' cross-entropy, and only the first head's reaches the features.
    Step B minimises both again, plus ``max(0, margin - mean[H(p1) - H(p2)])`` on as many images
    of the pool, which get a forward pass of their own. The gap cannot exceed the log of the
    number of classes, so with three classes or fewer the default margin is never met.
    """

    pool: ImageSet
    margin: float = 1.2

    def __post_init__(self) -> None:
        if not len(self.pool):
            raise ValueError("The pool is empty: MCD needs unlabelled images.")
        if not self.margin > 0:
            raise ValueError(f"margin must be above 0, not {self.margin!r}.")

    def __call__(self, model: nn.Module, batch: Batch) -> Iterator[torch.Tensor]:
        if not isinstance(model, TwoHeads):
            raise TypeError(f"MCD trains TwoHeads(classifier, seed), not {type(model).__name__}.")
        features = model.classifier.features(batch.images)
        first, second = model.classifier.head(features), model.second(features.detach())
        yield cross_entropy(first, batch.labels) + cross_entropy(second, batch.labels)

        first, second = model.heads(model.classifier.features(batch.images))
        supervised = cross_entropy(first, batch.labels) + cross_entropy(second, batch.labels)
        unlabelled = model.classifier.features(batch.draw(self.pool, len(batch.images)))
        gap = entropy_gap(*model.heads(unlabelled)).mean()
        yield supervised + (self.margin - gap).clamp(min=0)
