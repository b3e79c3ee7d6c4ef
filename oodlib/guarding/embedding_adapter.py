"""A guard's inputs when it has no model: embeddings that were computed elsewhere."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch

from oodlib.activations import Activations
from oodlib.data.embeddings import check_alike, known_rows, read_embeddings, row_ids
from oodlib.guarding import fitting
from oodlib.guarding.album import Album
from oodlib.guarding.pipeline import Material, as_classes, output_names


@dataclass(frozen=True, eq=False)
class EmbeddingAdapter:
    """Takes ``Activations``, an array of features or a file, if they are of the calibrated kind.

    Attributes:
        features: Their width.
        logits: The width of the logits that came with them, or 0.
        options: The names of their columns, and how their file was read.
        head: The head that the guard fitted, if it did.
    """

    model: ClassVar[None] = None
    noun: ClassVar[str] = "rows"
    features: int
    logits: int
    options: dict[str, Any]
    head: fitting.Head | None = None

    def read(
        self, given: Any, identified: bool = False, classes: Sequence[str] = (), **roles: Any
    ) -> Activations:
        """For a file, ``classes`` number its labels, and ``roles`` go to ``read_embeddings``."""
        empty = torch.empty(0, self.features)
        like = Activations(features=empty, classes=tuple(classes) or None, options=self.options)
        name = str(given) if isinstance(given, str | os.PathLike) else "What was given"
        check_alike(found := _activations(given, identified, like=like, **roles), like, name)
        if not self.logits:
            return fitting.with_head(found, *self.head or (None, None))
        if (count := 0 if found.logits is None else found.logits.shape[1]) != self.logits:
            raise ValueError(
                f"{name} has {count} logits, but the guard was fitted with {self.logits}. Give "
                "them too, or fit a guard without them."
            )
        return found

    def with_head(self, head: fitting.Head) -> "EmbeddingAdapter":
        return replace(self, head=head)


def prepare(given: Any, unseen: Any = None, classes: Sequence[str] | None = None) -> Material:
    """Read the known embeddings and, if they are given apart, those that set the threshold.

    Labels get a head that names their class only where there are neither logits nor ``unseen``.
    """
    known = as_classes(_activations(given, True))
    count = 0 if known.logits is None else known.logits.shape[1]
    if classes is not None and not count:
        raise ValueError("classes names the logits, but these embeddings have none.")
    adapter = EmbeddingAdapter(known.features.shape[1], count, dict(known.options))
    names: Sequence[str] = output_names(known) if classes is None else classes
    if unseen is not None:
        return Material(adapter, known, adapter.read(unseen, True), names)
    rows = known_rows(known)
    album = Album.of(known, [f"row {row + 1}" for row in range(len(known))])
    if count:
        return Material(adapter, replace(rows, classes=known.classes), None, names, album=album)
    return Material(adapter, rows, None, rows.classes or (), adapter.with_head, album=album)


def _activations(given: Any, identified: bool, **options: Any) -> Activations:
    if isinstance(given, str | os.PathLike):
        given = read_embeddings(os.fspath(given), **options)
    elif isinstance(given, np.ndarray | torch.Tensor):
        given = Activations(features=given[None] if given.ndim == 1 else given)
    if not isinstance(given, Activations):
        raise TypeError(
            "A guard with no model takes Activations, an array of features or a file's name, not "
            f"{type(given).__name__}."
        )
    given.require(["features"], "A guard with no model")
    features = given.features.float()
    return replace(given, features=features, ids=row_ids(features) if identified else None)
