"""The one way from known inputs to a calibrated detector, whatever kind the inputs are of."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import nn

from oodlib.activations import Activations
from oodlib.detectors import Detector, sharing
from oodlib.extraction import class_order
from oodlib.guarding import blindness, fitting, messages
from oodlib.guarding.album import Album
from oodlib.guarding.fitting import Plan
from oodlib.guarding.known import Known


class Adapter(Protocol):
    """Turns one kind of input into activations. Its fields are stored with the guard."""

    @property
    def model(self) -> nn.Module | None: ...

    @property
    def noun(self) -> str:
        """What messages call the inputs."""

    def read(self, given: Any, identified: bool = False) -> Activations:
        """Return a row for each input, in order. If ``identified``, their ids are digests."""


@dataclass(frozen=True, eq=False)
class Material:
    """What an adapter's ``prepare`` makes of the user's inputs.

    Attributes:
        known: With ids. Without ``unseen``, they are distinct and in random order.
        unseen: The calibration inputs, if the user gave them apart.
        classes: The names of the logits or, if there are none, of the labels.
        with_head: Without ``unseen`` and logits, gives the adapter under a new head.
        patterned: The model's response to made-up inputs, with which to tell a blind detector.
        unreadable: How many files were left out.
        album: Names for ``known``. Without one, the inputs go by their numbers.
    """

    adapter: Adapter
    known: Activations
    unseen: Activations | None
    classes: Sequence[str]
    with_head: Callable[[fitting.Head], Adapter] | None = None
    patterned: Activations | None = None
    unreadable: int = 0
    album: Album | None = None


@dataclass(frozen=True, eq=False)
class Fit:
    """The parts of a guard, and what there is to say of how they were made.

    Attributes:
        training: How many inputs only fitted the detector.
        right: Whether the head is right, on each input that the guard did not fit it on.
    """

    adapter: Adapter
    detector: Detector
    classes: list[str]
    known: Known
    album: Album
    training: int
    new_head: bool
    right: torch.Tensor


@sharing()  # so that the inputs are surveyed once
def fit(material: Material, plan: Plan) -> Fit:
    """Divide the inputs, give them a head if need be, fit, calibrate, and try the result."""
    adapter, patterned, detector = material.adapter, material.patterned, plan.detector
    names = list(map(str, material.classes))
    train, held, right, new_head = material.known, material.unseen, torch.empty(0), False
    if train.logits is not None:
        train = _numbered_as_outputs(train, names, "labels" in detector.fit_needs)
    with messages.worded(adapter.noun):
        if held is None and train.logits is None:
            train, held, right = fitting.divide(train, plan, names)
            if material.with_head and held.weight is not None:
                head = held.weight, held.bias
                adapter, new_head = material.with_head(head), True
                patterned = patterned and fitting.with_head(patterned, *head)
        elif held is None:
            train, held = fitting.split(train, plan)
            if held.labels is not None and not held.classes:
                right = held.logits.argmax(1) == held.labels
        fitted, scores = fitting.fit_and_calibrate(plan, train, held)
        blindness.check(fitted, scores, different := held[fitting.distinct(held)], patterned)
    known = Known.of(plan, train, different, scores)
    album = _album(material, train, held)
    names = [] if held.logits is None else names
    return Fit(adapter, fitted, names, known, album, len(train), new_head, right)


def _album(material: Material, train: Activations, held: Activations) -> Album:
    """Label the known inputs as the guard numbers its classes, or else by their predictions."""
    parts = []
    for part in (train, held):
        if part.logits is not None and (part.labels is None or part.classes):
            part = replace(part, labels=part.logits.argmax(1), classes=None)
        kept = {name: getattr(part, name) for name in ("features", "labels", "classes", "ids")}
        parts.append(Activations(**kept))
    if any(part.labels is None or (part.labels < 0).any() for part in parts):
        parts = [replace(part, labels=None, classes=None) for part in parts]
    both = Activations.concatenate(parts)
    if (album := material.album) is None:
        names = [f"training input {row}" for row in range(len(train))]
        return Album.of(both, names + [f"calibration input {row}" for row in range(len(held))])
    order = both.ids.argsort()[album.rows.ids.argsort().argsort()]
    return replace(album, rows=replace(album.rows, labels=both[order].labels, classes=None))


def output_names(
    train: Activations, of_data: Any = None, of_model: Sequence[str] = ()
) -> list[str]:
    """Name the logits as the data set, the model or the text labels do, if those fit."""
    outputs, labels = 0 if train.logits is None else train.logits.shape[1], train.classes or ()
    if hasattr(of_data, "__len__") and len(of_data) == outputs:
        return list(of_data)
    if len(of_model) == outputs and set(labels) <= set(of_model):
        return list(of_model)
    return list(labels if len(labels) == outputs else map(str, range(outputs)))


def as_classes(found: Activations) -> Activations:
    """Read labels of -1 and +1 as two classes."""
    if found.labels is not None and not found.classes and found.labels.unique().tolist() == [-1, 1]:
        return replace(found, labels=found.labels.clamp(min=0), classes=("-1", "1"))
    return found


def _numbered_as_outputs(train: Activations, names: list[str], needed: bool) -> Activations:
    """Give each text label the number of the output that has its name, and check the order."""
    if len(names) != (outputs := train.logits.shape[1]):
        raise ValueError(f"classes has {len(names)} names, but the model has {outputs} outputs.")
    if train.classes == ("-1", "1") and outputs == 2:
        train = replace(train, classes=None)
    if unknown := [label for label in train.classes or () if label not in names]:
        if needed:
            raise ValueError(
                f"The label {unknown[0]!r} names none of the model's {outputs} outputs. Pass "
                "classes=[...], with a name for each output in the model's order."
            )
        return train
    if train.classes:
        numbers = torch.tensor([names.index(label) for label in train.classes])
        labels = numbers[train.labels].where(train.labels >= 0, -1)
        train = replace(train, labels=labels, classes=None)
    if fault := class_order.fault(train):
        warnings.warn(
            f"{fault} The guard may name the wrong class. Are the classes numbered as the outputs "
            'are? Names sorted as text put "10" before "2".',
            stacklevel=4,
        )
    return train
