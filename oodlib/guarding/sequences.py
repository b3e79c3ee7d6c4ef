"""Take the padding off sequences, so that it cannot change a verdict.

Many models heed a mask only in part: BERT counts positions from the first token, padding or not.
A model that needs one fixed length must therefore call its mask something else.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from typing import Any

import torch

from oodlib.extraction.batches import MASK, Inputs

#: The most inputs that go through the model at once, and that wait for others of their length.
BATCH, WAITING = 64, 1024


def named(inputs: Inputs) -> dict[str, torch.Tensor]:
    """Return a model's inputs by name. A lone tensor has the empty name."""
    return inputs if isinstance(inputs, dict) else {"": inputs}


def first(inputs: Inputs) -> torch.Tensor:
    """Return a model's main input."""
    return next(iter(named(inputs).values()))


def unpadded(batches: Iterable[Inputs], places: list[int]) -> Iterator[Inputs]:
    """Yield batches of at most :data:`BATCH`. Padded sequences are regrouped by their length.

    ``places`` gains where each of those came from.
    """
    for number, (padded, run) in enumerate(groupby(batches, _is_padded)):
        if number:
            raise ValueError(f"Batches must agree, but only some have an {MASK}.")
        if padded:
            yield from _regrouped(_sequences(run), places)
        else:
            yield from (part for inputs in run for part in _split(inputs))


def _split(inputs: Inputs) -> Iterable[Inputs]:
    if not isinstance(inputs, dict):
        return inputs.split(BATCH)
    parts = zip(*(tensor.split(BATCH) for tensor in inputs.values()), strict=True)
    return (dict(zip(inputs, part, strict=True)) for part in parts)


def _is_padded(inputs: Inputs) -> bool:
    mask = named(inputs).get(MASK)
    return mask is not None and first(inputs).shape[:2] == mask.shape


def _sequences(batches: Iterable[Any]) -> Iterator[dict[str, torch.Tensor]]:
    for inputs in batches:
        along = [name for name, tensor in inputs.items() if tensor.shape[:2] == inputs[MASK].shape]
        for i, mask in enumerate(inputs[MASK]):
            if not len(kept := mask.nonzero()):
                raise ValueError(f"An input is all padding: its {MASK} holds only zeros.")
            span = slice(int(kept[0]), int(kept[-1]) + 1)
            yield {k: v[i, span] if k in along else v[i] for k, v in inputs.items()}


def _regrouped(rows: Iterator[dict[str, torch.Tensor]], places: list[int]) -> Iterator[Inputs]:
    numbered = enumerate(rows)
    while waiting := list(islice(numbered, WAITING)):
        groups = defaultdict(list)
        for place, row in waiting:
            groups[*((k, v.shape) for k, v in row.items())].append((place, row))
        for group in groups.values():
            where, alike = zip(*group, strict=True)
            places += where
            yield from _split(
                {name: torch.stack([row[name] for row in alike]) for name in alike[0]}
            )
