"""One model under the protocol: the parts of its data, and its activations on each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import wraps
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from oodlib._utils import cache
from oodlib._utils.fingerprint import fingerprint
from oodlib.activations import Activations
from oodlib.data import IDData, ImageSet, OODData
from oodlib.detectors import Detector
from oodlib.detectors.perturbation import InputPerturbation
from oodlib.extraction import extract


def per_model(compute: Callable[[Any], Any]) -> Any:
    """Make a property of a trial that is kept until the trial's model is changed in place."""

    @wraps(compute)
    def get(trial: "Trial") -> Any:
        # A fingerprint is too slow to take at every look, and these change with nearly any edit.
        state = [value for module in trial.model.modules() for value in vars(module).values()]
        plain = [value for value in state if isinstance(value, int | float | str)]
        tensors = chain(trial.model.parameters(), trial.model.buffers())
        now = repr([plain, [(id(tensor), _margins(tensor)) for tensor in tensors]])
        kept = vars(trial).setdefault("_kept", {})
        if kept.get(compute.__name__, [None])[0] != now:
            kept[compute.__name__] = now, compute(trial)
        return kept[compute.__name__][1]

    return property(get)


def _margins(tensor: torch.Tensor) -> str:
    """Digest the sums of the rows and of the columns, which a reordering changes too."""
    matrix = torch.atleast_2d(tensor.detach()).flatten(1)
    return cache.digest({"sums": torch.cat([matrix.sum(0), matrix.sum(1)])})


@dataclass(frozen=True, eq=False)
class Trial:
    """One model, with its ID data and its OOD sets. :meth:`Setup.trials` makes them.

    Fit a detector on ``train``, set its threshold on ``calibration``, and score ``test`` and each
    of ``ood``. These activations are computed on first use, and cached.
    ``dataclasses.replace(trial, model=other)`` puts another model through the same trial.

    Attributes:
        id: The name of the ID set.
        seed: The seed that the model was trained with.
        model: The classifier, which takes pixels from 0 to 1.
        data: The ID images: ``train``, ``calibration`` and ``test``.
        ood_data: For each OOD set's name, its ``tuning`` and ``test`` images.
        about: Empty, unless the network is a setup's ``model``. Then its ``name``, the ``digest``
            of its weights, and ``notes`` on how it is used.
    """

    id: str
    seed: int
    model: nn.Module
    data: IDData
    ood_data: Mapping[str, OODData]
    about: Mapping[str, Any] = field(default_factory=dict, kw_only=True)

    def __repr__(self) -> str:
        return f"Trial({self.id!r} against {', '.join(self.ood_data)}, seed {self.seed})"

    @per_model
    def train(self) -> Activations:
        """Activations of the images that the model was trained on."""
        return self.activations(self.data.train)

    @per_model
    def calibration(self) -> Activations:
        """Activations of the held-out ID images."""
        return self.activations(self.data.calibration)

    @per_model
    def test(self) -> Activations:
        """Activations of the ID test images."""
        return self.activations(self.data.test)

    @per_model
    def ood(self) -> dict[str, Activations]:
        """Activations of each OOD set's test part."""
        return {name: self.activations(parts.test) for name, parts in self.ood_data.items()}

    @property
    def accuracy(self) -> float:
        """The share of ID test images whose largest logit is their label."""
        return self.test.accuracy

    @property
    def native(self) -> "Trial | None":
        """A backbone's trial under the ImageNet head that it came with. Otherwise ``None``."""
        return None

    def activations(self, images: ImageSet) -> Activations:
        """Run the model over any images, unless the cache holds the result."""

        def compute() -> cache.Tensors:
            found = extract(self.model, images)
            head = {k: v for k in ("weight", "bias") if (v := getattr(found, k)) is not None}
            # A file keeps no order, so each name starts with its place.
            return {f"{i:04} {k}": v for i, (k, v) in enumerate((found.rows() | head).items())}

        key = fingerprint((Trial.activations, self.model, images.digest))
        stored = cache.tensors("activations", key, compute)
        rows = {name[5:]: stored[name] for name in sorted(stored)}
        whole = Activations(weight=rows.pop("weight", None), bias=rows.pop("bias", None))
        whole = whole.with_rows(rows | {"images": images.images})
        text = getattr(self.model, "oodlib_text_encoder", None)
        return replace(whole, model=self.model, text_encoder=text)

    def score(self, detector: Detector, test: Activations) -> torch.Tensor:
        """Score with a detector fitted on ``train``. Scores that need more passes are cached."""
        if isinstance(detector, InputPerturbation):
            return self.sweep(detector, test, [detector.noise])[0]
        return detector.score(test)

    def sweep(
        self, detector: InputPerturbation, test: Activations, noises: Sequence[float]
    ) -> torch.Tensor:
        """Return ``detector.sweep(test, noises)``, unless the cache holds it."""
        plain = detector.sweep(test, [0])  # which also checks the detector and the images
        if not any(map(np.any, noises)):
            return plain.repeat(len(noises), 1)
        key = fingerprint((detector, test.model, dict(test.options), test.images, list(noises)))
        return cache.tensors("perturbed", key, lambda: {"s": detector.sweep(test, noises)})["s"]


def limit_tests(
    data: IDData, oods: Mapping[str, OODData], count: int | None
) -> tuple[IDData, dict[str, OODData]]:
    """Keep the first ``count`` test images of each set, or all of them for ``None``."""
    limited = {name: replace(parts, test=parts.test[:count]) for name, parts in oods.items()}
    return replace(data, test=data.test[:count]), limited


def limit_training(data: IDData, count: int | None) -> IDData:
    """Keep at most ``count`` images to train on, from each class in turn, and to calibrate on."""
    if count is None:
        return data
    if count < (classes := len(data.train.classes)):
        raise ValueError(f"train_images is {count}, but {data.train.name} has {classes} classes.")
    member = nn.functional.one_hot(data.train.labels)
    place_in_class = (member * member.cumsum(0)).sum(1)
    kept = place_in_class.argsort(stable=True)[:count].sort().values
    return IDData(data.train[kept], data.calibration[:count], data.test)
