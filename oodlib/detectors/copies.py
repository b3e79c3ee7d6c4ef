"""Find the images that two sets of activations share, with or without their ids."""

from collections import Counter

import scipy
import torch

from oodlib.activations import Activations
from oodlib.detectors.linalg import CHUNK


def shared_images(train: Activations, other: Activations) -> int:
    """Count the images of ``other`` that are also in ``train``.

    If both have ids, those decide. Otherwise an image is known by its row of features, or of
    logits, or of its last block: the first of these that both have. That cannot see an image that
    was augmented or padded differently the second time.
    """
    if train.ids is not None and other.ids is not None:
        return int(torch.isin(other.ids, train.ids).sum())
    ours, theirs = train.rows(), other.rows()
    for name in ("features", "logits", *reversed([f"blocks/{block}" for block in train.blocks])):
        if name in ours and name in theirs and ours[name].numel() and theirs[name].numel():
            return _shared_rows(ours[name], theirs[name])
    return 0


def near_copies(train: torch.Tensor, other: torch.Tensor) -> list[int]:
    """List the rows of ``other`` that differ from one of ``train`` by little more than rounding.

    One input gives such rows when it is padded or batched in two ways. In a few dimensions,
    different inputs come that close by chance, as do rows of few digits, so those do not count.
    """
    spread = train[:: len(train) // CHUNK + 1].double().std(0)
    if (width := int((spread > 0).sum())) < 16:
        return []
    # Eight random mixtures of the standardised features keep distances, and suit a k-d tree.
    mixtures = torch.randn(len(spread), 8, generator=torch.Generator().manual_seed(0))
    mixtures = (mixtures / spread[:, None] / width**0.5).where(spread[:, None] > 0, 0)
    ours, theirs = (
        torch.cat([rows.double() @ mixtures for rows in matrix.split(CHUNK)]).numpy()
        for matrix in (train, other)
    )
    near = scipy.spatial.KDTree(ours).query(theirs, distance_upper_bound=1e-3)[0] < 1e-3
    return [row for row in near.nonzero()[0].tolist() if _is_distinctive(other[row])]


def _shared_rows(train: torch.Tensor, other: torch.Tensor) -> int:
    """Count identical rows, but not those that different images could give.

    Such a row holds few digits, or comes more than once in ``train``, as a dead network's does.
    """
    if train.shape == other.shape and torch.equal(train, other):
        return len(other)
    tops, other_tops = train.amax(1).double(), other.amax(1).double()
    suspects = torch.isin(tops, other_tops).nonzero()[:, 0].tolist()
    counts = Counter(_digest(train[i]) for i in suspects)
    rows = (other[i] for i in torch.isin(other_tops, tops).nonzero()[:, 0].tolist())
    return sum(counts[_digest(row)] == 1 and _is_distinctive(row) for row in rows)


def _digest(row: torch.Tensor) -> int:
    return hash(row.double().numpy().tobytes())


def _is_distinctive(row: torch.Tensor) -> bool:
    """Whether a row holds eight different numbers, or two that need all their digits."""
    values = row.double().unique()
    short = (values == values.half()) | (values == values.bfloat16())
    short |= torch.isclose(values, values.round(decimals=3), rtol=1e-7, atol=0)  # typed by hand
    return len(values) >= 8 or int((~short).sum()) >= 2
