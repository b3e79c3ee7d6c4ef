"""The order of a classifier's logits: how often it recurs, and how likely it is.

A *ranking* lists classes from the largest logit down. Rank 0 is the predicted class.
"""

from collections.abc import Sequence

import scipy
import torch


def observed(logits: torch.Tensor) -> torch.Tensor:
    """Return each image's ranking, ``(n, C)``. Tied classes keep their order, as in ``argmax``."""
    return logits.argsort(dim=1, descending=True, stable=True)


def ends(classes: int, top: int, bottom: int) -> list[int]:
    """Return the first ``top`` and the last ``bottom`` ranks, each rank once."""
    if top < 1 or bottom < 0:
        raise ValueError(f"Keep 1 or more top ranks and 0 or more bottom ones, not {top, bottom}.")
    return [rank for rank in range(classes) if rank < top or rank >= classes - bottom]


def correct_rows(logits: torch.Tensor, labels: torch.Tensor) -> list[torch.Tensor]:
    """Return, for each class, the row numbers of the images that were rightly given that class."""
    classes = logits.shape[1]
    if labels.min() < 0 or labels.max() >= classes:
        raise ValueError(f"With {classes} logits, labels must be from 0 to {classes - 1}.")
    right = logits.argmax(1) == labels
    if not right.any():
        raise ValueError("No image is classified correctly. Do the labels number the logits?")
    rows, found = right.nonzero()[:, 0], labels[right].long()
    return list(rows[found.argsort(stable=True)].split(found.bincount(minlength=classes).tolist()))


def probabilities(logits: torch.Tensor) -> torch.Tensor:
    """Return the rank probability matrix: ``[i, j]`` is the share of images with class i at rank j.

    Each row and each column sums to one. With no images, every entry is zero.
    """
    count, classes = logits.shape
    cells = observed(logits) * classes + torch.arange(classes)
    counts = cells.flatten().bincount(minlength=classes**2).view(classes, classes)
    return counts.double() / max(count, 1)


def assign(matrix: torch.Tensor) -> torch.Tensor:
    """Give each column (a rank) its own row (a class), so that the entries have the largest sum."""
    return torch.from_numpy(
        scipy.optimize.linear_sum_assignment(matrix.T.numpy(), maximize=True)[1]
    )


def canonical(logits: torch.Tensor, labels: torch.Tensor, ranks: Sequence[int]) -> torch.Tensor:
    """Return each class's canonical ranking at the given ``ranks``, as ``(C, len(ranks))``.

    It is the best assignment in the rank probability matrix of the class's correctly classified
    images. A class with no such image comes first in its own ranking, and the rest is arbitrary.
    """
    rows = []
    for label, correct in enumerate(correct_rows(logits, labels)):
        matrix = probabilities(logits[correct])
        matrix[label, 0] = 1
        rows.append(assign(matrix[:, list(ranks)]))
    return torch.stack(rows)


def log_likelihood(logits: torch.Tensor, rankings: torch.Tensor) -> torch.Tensor:
    r"""Return the Plackett-Luce log-probability of each image's row of ``rankings``.

    The model draws the listed classes one by one, each by a softmax over those still left:
    :math:`\sum_i [z_{\pi_i} - \log \sum_{j \ge i} e^{z_{\pi_j}}]`. ListMLE is its negative.
    """
    listed = logits.gather(1, rankings)
    return (listed - listed.flip(1).logcumsumexp(1).flip(1)).sum(1)
