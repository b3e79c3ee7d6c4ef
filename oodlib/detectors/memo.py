"""Work that several detectors need, done once."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

import torch

Tensors = tuple[torch.Tensor, ...]
#: Beyond this many bytes of results, the oldest are forgotten.
LARGEST = 2**28
_results: ContextVar[dict[Any, Tensors] | None] = ContextVar("oodlib.sharing", default=None)


@contextmanager
def sharing() -> Iterator[None]:
    """Inside ``with sharing():``, detectors share one covariance and one search for neighbours.

    ``mahalanobis``, ``relative_mahalanobis``, ``hybrid_add``, ``vim`` and ``neco`` share the first.
    ``knn`` at any ``k`` up to 50, ``nearest_neighbour`` and ``fusion`` share the second. Scores are
    the same, to rounding. Activations are known by their contents, so they may be edited
    meanwhile. At most 256 MB is kept, until the block ends.
    """
    token = _results.set(_results.get() if active() else {})
    try:
        yield
    finally:
        _results.reset(token)


def active() -> bool:
    """Whether work is being shared."""
    return _results.get() is not None


def shared(work: Callable[..., Tensors]) -> Callable[..., Tensors]:
    """Let :func:`sharing` remember the results of a function of its positional arguments alone."""

    @wraps(work)
    def remembering(*arguments: Any) -> Tensors:
        if (results := _results.get()) is None:
            return work(*arguments)
        key = work, *map(_digest, arguments)
        results[key] = found = results.pop(key, None) or work(*arguments)
        while sum(tensor.nbytes for result in results.values() for tensor in result) > LARGEST:
            del results[next(iter(results))]
        return tuple(tensor.clone() for tensor in found)

    return remembering


def _digest(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    digest = hashlib.sha1(usedforsecurity=False)
    for rows in value.split(2048):
        digest.update(rows.flatten().contiguous().view(torch.uint8).numpy().data)
    return value.shape, value.dtype, digest.digest()
