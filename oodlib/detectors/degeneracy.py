"""Checks that several detectors share. A list holds the reasons to doubt a fit."""

import torch

from oodlib.activations import Activations
from oodlib.detectors.linalg import CHUNK

#: The share of the training images that a fit may serve badly: the usual false-alarm rate.
TOLERATED = 0.05


def dominant_feature(features: torch.Tensor, normalised: bool) -> list[str]:
    """Check that a Euclidean distance, between rows ``normalised`` or not, reads most features."""
    sample = features[:: len(features) // CHUNK + 1].double()
    squares = (sample if normalised else sample - sample.mean(0)).square().sum(0)
    loud = 1 + int((squares.sort(descending=True).values.cumsum(0) <= 0.999 * squares.sum()).sum())
    if len(squares) == 1 or loud > max(1, int(squares.count_nonzero()) // 4):
        return []
    largest = int(squares.argmax())
    cause = f"Feature {largest} is so large that it drowns"
    if loud > 1:
        cause = f"Feature {largest} and {loud - 1} more are so large that they drown"
    return [
        f"{cause} all the others. Standardise the features, or use 'mahalanobis', which does not "
        "depend on their scales."
    ]


def small_classes(train: Activations, k: int, detector: str) -> list[str]:
    """Check that an image has ``k`` neighbours of its own class, true or else predicted."""
    if train.labels is None and train.logits is None:
        return []
    labels = train.logits.argmax(1) if train.labels is None else train.labels
    _, index, counts = labels.unique(return_inverse=True, return_counts=True)
    size = int(counts[index].sort().values[int(TOLERATED * len(index))])
    if k <= size:
        return []
    return [
        f"With k={k} and classes as small as {size} training images, an ID image's k-th neighbour "
        "is in another class, as far away as an OOD image's. "
        f"Use {detector!r} with k={max(1, size // 4)}."
    ]


def clearly_positive(top: torch.Tensor) -> bool:
    """Whether the training images' ``top`` logits suit a score that takes them to be positive."""
    return bool(top.mean() > top.std(correction=0) / 2)


def thin_classes(train: Activations, least: int) -> list[str]:
    """Check that the predicted classes have ``least`` correctly classified images to learn from."""
    predicted = train.logits.argmax(1)
    counts = predicted[predicted == train.labels].bincount(minlength=train.logits.shape[1])
    share = float((counts[predicted] < least).double().mean())
    if share <= TOLERATED:
        return []
    return [
        f"{share:.0%} of the training images are given a class that has fewer than {least} "
        "correctly classified ones to learn from. Check that the labels number the logits and "
        "give more images, or use 'energy', which learns nothing."
    ]
