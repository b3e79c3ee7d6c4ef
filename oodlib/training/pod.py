"""POD's fine-tuning (Tajwar et al., 2021): a network learns whether two images share a class."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.functional import softplus

from oodlib.models import ResNet
from oodlib.training.loop import Batch


class PairNetwork(nn.Module):
    """POD's fine-tuning: two images differ in class with the logit ``b + w . (f - f')^2``.

    We write ``w = scale^2``, so the logit is ``b`` plus a squared distance between this network's
    outputs, and the fine-tuned score is plain POD on them. ``within`` and ``between`` are the mean
    squared distances of same-class and of different-class features: at the start they get the
    logits -2 and 2.
    """

    oodlib_output = "logits"  # the field in which POD looks for the points

    def __init__(self, classifier: ResNet, within: float, between: float) -> None:
        super().__init__()
        if not between > within:
            raise ValueError("The classifier's features do not separate its classes at all.")
        weight = 4 / (between - within)
        self.classifier = classifier
        self.scale = nn.Parameter(torch.full((classifier.head.in_features,), weight**0.5))
        self.bias = nn.Parameter(torch.tensor(-2 - weight * within))

    @classmethod
    def of(cls, classifier: ResNet, features: torch.Tensor, labels: torch.Tensor) -> "PairNetwork":
        """Start from a classifier and the features of (up to 2,000 of) its training images."""
        distances = torch.cdist(features[:2000].double(), features[:2000].double()).square()
        same, different = _pair_kinds(labels[:2000])
        # Three digits, so that rounding on another processor does not change the cache key.
        within, between = (float(f"{distances[kind].mean():.3g}") for kind in (same, different))
        return cls(classifier, within, between)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.classifier.features(images).float() * self.scale


@dataclass(frozen=True)
class PairLoss:
    """Binary cross-entropy over all pairs in a batch. Each kind of pair has half of the weight."""

    def __call__(self, model: nn.Module, batch: Batch) -> Iterator[torch.Tensor]:
        assert isinstance(model, PairNetwork)
        points = model(batch.images)
        logits = model.bias + (points[:, None] - points[None]).square().sum(2)
        same, different = _pair_kinds(batch.labels)
        losses = softplus(logits[same]), softplus(-logits[different])
        yield torch.stack([loss.sum() / max(1, len(loss)) for loss in losses]).mean()


def _pair_kinds(labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Mask the same-class and the different-class pairs, each pair once."""
    same = labels[:, None] == labels[None]
    return same.triu(1), (~same).triu(1)
