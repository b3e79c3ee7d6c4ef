"""A guard's inputs when it has the user's model: tensors, dictionaries of them, or loaders."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils import data

from oodlib import calibration
from oodlib.activations import Activations
from oodlib.data import ImageSet
from oodlib.data.embeddings import row_ids
from oodlib.detectors import Detector
from oodlib.detectors.fusion import Fusion
from oodlib.detectors.kernel import KernelRidge
from oodlib.detectors.nearest import NearestNeighbour
from oodlib.detectors.perturbation import InputPerturbation
from oodlib.extraction import extract
from oodlib.extraction.batches import MASK, Inputs, in_order, unpack
from oodlib.guarding import blindness, messages
from oodlib.guarding.fitting import Plan
from oodlib.guarding.identity import Identity
from oodlib.guarding.pipeline import Material, as_classes, output_names
from oodlib.guarding.sequences import BATCH, first, named, unpadded
from oodlib.models import Pretrained

_DRAWING = data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler


@dataclass(frozen=True, eq=False)
class TensorAdapter:
    """Runs a model on inputs that are prepared as its calibration inputs were.

    Attributes:
        options: Those of ``extract``.
        build: If a name stands for the model, which earlier release's way to build it is meant.
    """

    model: nn.Module
    identity: Identity
    options: dict[str, Any]
    build: str | None = None

    @property
    def noun(self) -> str:
        return self.identity.noun

    def read(self, given: Any, identified: bool = False) -> Activations:
        self.identity.check_unchanged(self.model)
        checked = (self.identity.as_batch(unpack(x, self.model)[0]) for x in self._batches(given))
        return run(self.model, checked, identified, **self.options)

    def _batches(self, given: Any) -> Iterable[Any]:
        if isinstance(getattr(given := in_order(given), "sampler", None), _DRAWING):
            raise ValueError(
                "This loader draws its inputs at random, so no verdict could be matched with its "
                "input. Give one that reads them in order."
            )
        return _batches(given)


def prepare(
    model: nn.Module, train: Any, unseen: Any, plan: Plan, classes: Any, **layers: Any
) -> Material:
    """Read both loaders. ``layers`` are the user's options of ``extract``."""
    options = options_for(plan.detector) | {k: v for k, v in layers.items() if v is not None}
    examples: dict[torch.Size, Inputs] = {}
    held = run(model, _inputs(model, unseen, []), True, examples, **options)
    options["blocks"] = list(held.blocks)
    patterned = read_patterns(model, next(iter(examples.values())), options)
    identity = Identity.of(model, list(examples.values()), options.get("output"))
    with messages.worded(identity.noun):
        calibration.threshold_rank(len(held), plan.rate, plan.confidence)

    labels: list[Any] = []
    batches = map(identity.check_names, _inputs(model, train, labels))
    known = run(model, batches, True, None, **options | {"keep_images": False})
    try:
        known = as_classes(replace(known, labels=np.concatenate(labels) if labels else None))
    except (ValueError, TypeError):
        if "labels" in plan.detector.fit_needs:
            raise
    if classes is None:
        by_number = getattr(getattr(model, "config", None), "id2label", None) or {}
        by_number = model.class_names if isinstance(model, Pretrained) else by_number
        of_data = getattr(getattr(train, "dataset", train), "classes", None)
        classes = output_names(known, of_data, [by_number[n] for n in sorted(by_number)])
    adapter = TensorAdapter(model, identity, options)
    return Material(adapter, known, held, classes, patterned=patterned)


def options_for(detector: Detector) -> dict[str, Any]:
    """Return the options that have ``extract`` keep what a detector reads, and spare the rest."""
    needed = any("block" in name for name in (*detector.needs, *detector.fit_needs))
    pooled = Fusion, KernelRidge, NearestNeighbour
    return {
        "blocks": None if needed or isinstance(detector, pooled) else [],
        "keep_images": isinstance(detector, InputPerturbation) and detector.noise != 0,
        "energies": type(detector) not in pooled,
    }


def run(
    model: nn.Module,
    batches: Iterable[Inputs],
    identified: bool,
    examples: dict[torch.Size, Inputs] | None = None,
    **options: Any,
) -> Activations:
    """Return a row for each input, in order. ``examples`` gains a few inputs of each shape."""
    ids: list[int] = []
    places: list[int] = []

    def noted() -> Iterator[Inputs]:
        for inputs in unpadded(batches, places):
            tensors = named(inputs)
            if identified:
                rows = (tensors[name].detach().cpu().float() for name in sorted(tensors))
                ids.extend(row_ids(torch.cat([row[..., None].flatten(1) for row in rows], 1)))
            if examples is not None and (shape := first(inputs).shape[1:]) not in examples:
                count = 0 if examples else 16
                examples[shape] = {k: v[:count].detach().cpu().clone() for k, v in tensors.items()}
            yield inputs

    found = extract(model, noted(), check=False, **options)
    found = replace(found, ids=ids) if identified else found
    return found[np.argsort(places)] if places else found


def read_patterns(model: nn.Module, example: Inputs, options: Mapping[str, Any]) -> Activations:
    """Run a batch of patterns whose values are in the example's range.

    With that, ``extract`` also refuses a model whose output depends on its batch or on chance.
    """
    (name, main), *others = named(example).items()
    # Each channel or column has a range of its own, but the places of a sequence do not.
    axes = [axis for axis in range(main.ndim) if axis != 1 or MASK in named(example)]
    low, high = main.amin(axes, keepdim=True), main.amax(axes, keepdim=True)
    made = blindness.patterns(low, high, main.shape[1:])
    batch = {name: made} | {key: other[[0] * len(made)] for key, other in others}
    return extract(model, [batch.get("", batch)], **options)


def _inputs(model: nn.Module, loader: Any, labels: list[np.ndarray]) -> Iterator[Inputs]:
    """Yield the inputs of each batch, and append its labels to ``labels``."""
    for batch in _batches(in_order(loader)):
        inputs, answers = unpack(batch, model, strict=True)
        if answers is not None:
            values = answers.tolist() if hasattr(answers, "tolist") else answers
            labels.append(np.atleast_1d(np.array(values, object)))
        yield inputs


def _batches(given: Any) -> Iterator[Any]:
    if isinstance(given, ImageSet):
        given = given.batches(BATCH)
    elif isinstance(given, np.ndarray | torch.Tensor | Mapping | str | bytes):
        given = [given]
    for batch in given if isinstance(given, Iterable) else [given]:
        if isinstance(batch, str | bytes | os.PathLike | Image.Image | Activations):
            raise TypeError(
                "A guard around your own model takes tensors, dictionaries of them or a loader, "
                f"not {type(batch).__name__}: it does not know your transform. For image files, "
                "use Guard.fit('dinov2_small', FOLDER), and for embeddings, Guard.fit(None, ROWS)."
            )
        yield batch
