"""Trials for models that are slow to run: few images, each read once, in many roles."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from oodlib.activations import Activations, TextEncoder
from oodlib.data import IDData, ImageSet, OODData, load, load_id
from oodlib.data.splits import TUNING_SHARE, require_filled
from oodlib.detectors.fusion import LEAST_CALIBRATION
from oodlib.detectors.probes import fit_probe
from oodlib.experiment.backbones import require_every_class
from oodlib.experiment.protocol import Trial, limit_tests, limit_training
from oodlib.experiment.resizing import load_ood_or_twin

#: The OOD set of a task whose ID set is half of a set's classes.
OTHER_CLASSES = "other classes"
#: Images in a cache entry, and so the most that a stopped run loses.
_CHUNK = 250
_Source = tuple[str, int]


@dataclass(frozen=True)
class Task:
    """The images of a trial, before any model has seen them."""

    id: str
    seed: int
    data: IDData
    ood_data: Mapping[str, OODData]

    @classmethod
    def of_pairs(
        cls, name: str, oods: Sequence[str], size: int, train_images: int, test_images: int | None
    ) -> "Task":
        """Take a few images of an ID set and of its OOD sets.

        A set has the same test images as ID and as OOD, so that they are read once.
        """
        whole = load_id(name, size)
        ood_data = {ood: load_ood_or_twin(ood, whole) for ood in oods}
        train = limit_training(whole, train_images).train
        calibration = whole.calibration[: _calibration_count(train_images)]
        data = IDData(train, calibration, whole.test.split(TUNING_SHARE)[1])
        return cls(name, 0, *limit_tests(data, ood_data, test_images))

    @classmethod
    def of_halves(
        cls, images: ImageSet, seed: int, test_images: int | None, more: ImageSet | None = None
    ) -> "Task":
        """Draw half of a set's classes as ID, and leave the others as OOD.

        The ID images that do not calibrate are shared evenly between training and test. Any
        ``more`` images of the known classes are trained on too.
        """
        random = np.random.default_rng(seed)
        halves = np.array_split(random.permutation(len(images.classes)), 2)
        known, unknown = (images.select(images.classes[i] for i in sorted(h)) for h in halves)
        rows = torch.from_numpy(random.permutation(len(known)))
        held = _calibration_count(len(known))
        calibration, rest = known[rows[:held]], known[rows[held:]]
        test = rest[: len(rest) // 2][:test_images]
        train = rest[len(test) :]
        if more is not None:
            train = ImageSet.concatenate([more.select(known.classes).without(known), train])
            train = replace(train, name=images.name)
        require_filled(images.name, data := IDData(train, calibration, test))
        others = OODData(unknown[:0], unknown[:test_images])
        return cls(images.name, seed, data, {OTHER_CLASSES: others})

    def sets(self) -> list[ImageSet]:
        """Return the images that a trial reads."""
        return [*vars(self.data).values(), *(parts.test for parts in self.ood_data.values())]


@dataclass(frozen=True, eq=False, repr=False)
class TaskTrial(Trial):
    """A task under a linear head of its own. It looks activations up, and runs no model."""

    readings: Mapping[_Source, Activations]
    head: tuple[torch.Tensor, torch.Tensor]
    text_encoder: TextEncoder | None

    def activations(self, images: ImageSet) -> Activations:
        found, (weight, bias) = _look_up(self.readings, images), self.head
        found = replace(found, logits=found.features @ weight.T + bias, weight=weight, bias=bias)
        return replace(found, text_encoder=self.text_encoder)


def of_domain(name: str, size: int, count: int, seeds: Sequence[int]) -> list[Task]:
    """Take at most ``count`` images of a set, and draw its known classes once for each seed."""
    images = load(name, "ood", size)
    images = images.first_of_each_class(count // len(images.classes))
    return [Task.of_halves(images, seed, None) for seed in seeds]


def trials(model: nn.Module, tasks: Sequence[Task]) -> Iterator[TaskTrial]:
    """Run a model once over each different image of the tasks, and yield a trial for each.

    A text encoder, if the model has one, is given the names of each task's classes.
    """
    readings = _read(model, [images for task in tasks for images in task.sets()])
    text = getattr(model, "oodlib_text_encoder", None)
    for task in tasks:
        train = task.data.train
        require_every_class(task.id, train)
        weight, bias = fit_probe(_look_up(readings, train).features, train.labels)
        head, named = (weight.float(), bias.float()), text and replace(text, classes=train.classes)
        parts = task.data, task.ood_data
        yield TaskTrial(task.id, task.seed, nn.Identity(), *parts, readings, head, named)


def _look_up(readings: Mapping[_Source, Activations], images: ImageSet) -> Activations:
    whole = readings[_source(images)]
    return replace(whole[torch.searchsorted(whole.ids, images.ids)], labels=images.labels)


def _calibration_count(images: int) -> int:
    return max(LEAST_CALIBRATION, images // 5)


def _source(images: ImageSet) -> _Source:
    """An id stands for the same pixels only within one set, at one size."""
    return images.name, images.images.shape[-1]


def _read(model: nn.Module, sets: Sequence[ImageSet]) -> dict[_Source, Activations]:
    """Return the activations of each source's different images, in order of id."""
    readings = {}
    for source in dict.fromkeys(map(_source, sets)):
        whole = ImageSet.concatenate([part for part in sets if _source(part) == source])
        whole = whole[torch.from_numpy(np.unique(whole.ids, return_index=True)[1])]
        whole = replace(whole, labels=torch.zeros_like(whole.ids))  # tasks number classes anew
        reader = Trial(whole.name, 0, model, IDData(whole, whole, whole), {})
        chunks = [whole[start : start + _CHUNK] for start in range(0, len(whole), _CHUNK)]
        found = [replace(reader.activations(chunk), images=None, model=None) for chunk in chunks]
        readings[source] = Activations.concatenate(found)
    return readings
