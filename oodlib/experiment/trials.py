"""The protocol, assembled: each ID set and seed gives a model and its activations."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import wraps
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from oodlib import training
from oodlib._utils import cache, project
from oodlib._utils.fingerprint import fingerprint
from oodlib._utils.names import check_name
from oodlib.activations import Activations
from oodlib.data import IDData, ImageSet, OODData, load_id, load_ood
from oodlib.data.sources import UNMIRRORED
from oodlib.detectors import Detector
from oodlib.detectors.perturbation import InputPerturbation
from oodlib.extraction import extract
from oodlib.models.pretrained import BACKBONES
from oodlib.models.spec import ModelSpec
from oodlib.training import CrossEntropy, Job, Recipe

_EXTRACTION = fingerprint(extract)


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
    """One model, its ID data and its OOD sets. Activations are computed on first use, and cached.

    ``dataclasses.replace(trial, model=other)`` puts another model through the same trial. With a
    user's network, ``about`` holds its ``name`` and ``digest``, and ``notes`` on how it is used.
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

    @per_model
    def accuracy(self) -> float:
        """The share of ID test images whose largest logit is their label."""
        return float((self.test.logits.argmax(1) == self.test.labels).double().mean())

    def activations(self, images: ImageSet) -> Activations:
        """Run the model over any images, unless the cache holds the result."""

        def compute() -> cache.Tensors:
            found = extract(self.model, images)
            head = {k: v for k in ("weight", "bias") if (v := getattr(found, k)) is not None}
            # A file keeps no order, so each name starts with its place.
            return {f"{i:04} {k}": v for i, (k, v) in enumerate((found.rows() | head).items())}

        key = fingerprint((_EXTRACTION, self.model, images.digest))
        stored = cache.tensors("activations", key, compute)
        rows = {name[5:]: stored[name] for name in sorted(stored)}
        whole = Activations(weight=rows.pop("weight", None), bias=rows.pop("bias", None))
        return replace(whole.with_rows(rows | {"images": images.images}), model=self.model)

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


@dataclass(frozen=True)
class Setup:
    """How a study trains its baseline classifiers, and on how many images it scores them.

    Attributes:
        network: A name that :func:`oodlib.models.create` knows.
        image_size: Every image is brought to this many pixels a side.
        epochs: One number, or one for each ID set with an optional ``"default"``.
        recipe: Any other field of :class:`~oodlib.training.Recipe`.
        test_images: The most test images to score from each set, or ``None`` for all.
        retrain: Train even where a published or cached checkpoint matches.
        model: A trained network to use, as :class:`~oodlib.models.spec.ModelSpec` reads it. Then
            nothing is trained, and each ID set has one trial.
        backbone: A pretrained network to put under a linear head for each ID set, unless there is
            a ``model``. A quarter of the training images then calibrate, as these sets are small.
    """

    network: str = "small"
    image_size: int = 32
    epochs: int | Mapping[str, int] = 16
    recipe: Mapping[str, Any] = field(default_factory=dict)
    test_images: int | None = None
    retrain: bool = False
    model: Any = None
    backbone: str | None = None

    def __post_init__(self) -> None:
        if self.model is not None:
            ModelSpec.parse(self.model)
        if self.test_images is not None and self.test_images < 2:
            raise ValueError(f"test_images must be at least 2, not {self.test_images}.")
        for name in self.recipe:
            check_name("recipe setting", name, [f.name for f in fields(Recipe)[1:]])

    @property
    def name(self) -> str:
        """What tables and claims call the classifier. It is never the name of a backbone."""
        name = self.network if self.model is None else str(ModelSpec.parse(self.model).name)
        return f"{name} (as model)" if name in BACKBONES else name

    def recipe_for(self, name: str, **changes: Any) -> Recipe:
        """Return the recipe of an ID set's baseline, with any ``changes``."""
        epochs: Any = self.epochs
        if isinstance(epochs, Mapping):
            if name not in epochs and "default" not in epochs:
                raise ValueError(f"epochs has no entry for {name!r}, and no 'default'.")
            epochs = epochs.get(name, epochs.get("default"))
        return Recipe(
            **{"epochs": epochs, "flip": name not in UNMIRRORED, **self.recipe, **changes}
        )

    def load(self, name: str, ood_names: Sequence[str]) -> tuple[IDData, dict[str, OODData]]:
        """Load an ID set and its OOD sets, with no image in two parts."""
        data = load_id(name, self.image_size)
        oods = {ood: load_ood(ood, data) for ood in ood_names}
        return limit_tests(data, oods, self.test_images)

    def trials(
        self,
        pairs: Mapping[str, Sequence[str]],
        seeds: Sequence[int] = (0,),
        share: float = 1.0,
        epochs_factor: int = 1,
    ) -> Iterator[Trial]:
        """Yield a trial for each ID set and seed, trained on ``share`` of the training images.

        The whole grid is trained before the first trial is yielded.
        """
        if self.backbone is not None:
            from oodlib.experiment.backbones import backbone_trial

            for name, ood_names in pairs.items():
                yield backbone_trial(self.backbone, name, ood_names, self.image_size, self.model)
            return
        if self.model is not None:
            from oodlib.experiment.own_model import model_trials  # which builds on this module

            if share != 1:
                raise ValueError("A smaller share of the images needs training, so no model.")
            yield from model_trials(self.model, pairs, self.image_size, self.test_images, seeds[0])
            return
        grid, jobs = [], []
        for name, ood_names in pairs.items():
            data, oods = self.load(name, ood_names)
            data = replace(data, train=data.train.thin(share))
            recipe = self.recipe_for(name, epochs=self.recipe_for(name).epochs * epochs_factor)
            for seed in seeds:
                grid.append((name, seed, data, oods))
                jobs.append(Job(self.network, data.train, recipe, CrossEntropy(), seed))
        for (name, seed, data, oods), model in zip(grid, self.train(jobs), strict=True):
            yield Trial(name, seed, model, data, oods)

    def train(self, jobs: Iterable[Job]) -> list[Any]:
        """Return each job's model, from a published or cached checkpoint unless ``retrain``."""
        return training.train_all(jobs, published=project.checkpoints(), retrain=self.retrain)


def limit_tests(
    data: IDData, oods: Mapping[str, OODData], count: int | None
) -> tuple[IDData, dict[str, OODData]]:
    """Keep the first ``count`` test images of each set, or all of them for ``None``."""
    limited = {name: replace(parts, test=parts.test[:count]) for name, parts in oods.items()}
    return replace(data, test=data.test[:count]), limited
