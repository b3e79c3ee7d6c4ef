"""The protocol on a network that the user has trained: its head, its leaks and its calibration."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import cast

import torch

from oodlib._utils import cache
from oodlib.activations import Activations
from oodlib.data import IDData, ImageSet, OODData, load
from oodlib.data.sources import is_folder, locate
from oodlib.experiment.backbones import under_probe
from oodlib.experiment.protocol import Trial
from oodlib.extraction import class_order, extract
from oodlib.models import Pretrained
from oodlib.models.spec import ModelSpec

Limit = Callable[[IDData, Mapping[str, OODData]], tuple[IDData, dict[str, OODData]]]
_UNDECLARED = (
    "model has no trained_on, so a leak cannot be ruled out. If the network was trained on any "
    "test or OOD image, these figures flatter it."
)


def adapt(spec: ModelSpec, trials: Sequence[Trial], limit: Limit) -> list[Trial]:
    """Make fair trials of a trained network: on images that it has not seen, with a fit head.

    ``limit`` cuts the parts to size, once the whole of them has been searched for leaks.
    """
    plans = [_plan(spec, trial, limit) for trial in trials]  # refuses before any long work
    return [_with_head(spec, trial, probed) for trial, probed in plans]


def _plan(spec: ModelSpec, trial: Trial, limit: Limit) -> tuple[Trial, bool]:
    """Return the trial with the parts that it may use, and whether it needs a new head."""
    data, size = trial.data, trial.data.test.images.shape[-1]
    if spec.classes:
        data = IDData(*(images.select(spec.classes) for images in vars(data).values()))
    sample = _try(spec, trial.model, data.train)
    probed = _needs_probe(spec, sample, data.train)
    sources, was = spec.trained_on or [], "was"
    if spec.trained_on is None and not probed:
        # A head for these very classes was most likely trained on the whole train split.
        sources, was = [f"{trial.id}:train"], "is taken to have been"
    data, notes = _without_leaks(data, trial.ood_data, _pixels_of(sources, size), was)
    if not sample.blocks:
        notes.append(f"{spec.name} has no blocks to read. Name them in model's blocks.")
    if spec.trained_on is None:
        notes.append(_UNDECLARED)
    if spec.factory and not spec.weights:
        notes.append(f"model has no weights, so they are those that {spec.factory} starts with.")
    about = {"name": spec.name, "digest": cache.digest(trial.model.state_dict()), "notes": notes}
    data, oods = limit(data, trial.ood_data)
    return replace(trial, data=data, ood_data=oods, about=about), probed


def _with_head(spec: ModelSpec, trial: Trial, probed: bool) -> Trial:
    """Fit a probe, or check the network's own head, and note which."""
    if probed:
        body = cast(Pretrained, trial.model).with_head(torch.nn.Identity())
        trial = under_probe(replace(trial, model=body))
    elif not spec.classes and (fault := class_order.fault(trial.train, trial.data.train.classes)):
        raise ValueError(
            f"{spec.name} on {trial.id}: {fault} Check its weights, mean, std and image size, and "
            "list its classes in model's classes. If its head is for another ID set, leave this "
            "one out, or set probe: true for a new head."
        )
    head = "a new linear head, fitted on the training images" if probed else "its own head"
    trial.about["notes"].insert(
        0,
        f"{spec.name} gets images of {trial.data.test.images.shape[-1]} px. With {head}, it is "
        f"right on {trial.accuracy:.1%} of the test images of {trial.id}. It is one network, so "
        "there is one seed, and intervals cover only the test images.",
    )
    return trial


def _pixels_of(sources: Sequence[str], size: int) -> set[str]:
    return {one for source in sources for images in _load(source, size) for one in _pixels(images)}


def _load(source: str, size: int) -> list[ImageSet]:
    """Load an entry of ``trained_on``: a set or a folder, whole or with ``:train`` or ``:test``."""
    name, _, split = source.rpartition(":")
    if split in ("train", "test"):
        return [load(name, split, size)]
    every = [load(source, "ood", size)]  # of a stored set, that is only the test split
    if (file := locate(source, "test")) and file.with_name("train.parquet").is_file():
        every.append(load(source, "train", size))
    return every


def _pixels(images: ImageSet) -> list[str]:
    """Digest each image as the network gets it, so that a copy in another file format matches."""
    return [cache.digest({"pixels": image}) for image in images.images]


def _among(images: ImageSet, seen: set[str]) -> torch.Tensor:
    return torch.tensor([digest in seen for digest in _pixels(images)], dtype=torch.bool)


def _without_leaks(
    data: IDData, oods: Mapping[str, OODData], seen: set[str], was: str
) -> tuple[IDData, list[str]]:
    """Refuse scored images that the network was trained on, and calibrate on others."""
    train, calibration, test = data.train, data.calibration, data.test
    name, notes = test.name, []
    # A public set may have an image in both of its splits, which its user cannot help.
    if not is_folder(name) and (leaked := _among(test, seen)).any():
        twins = _among(test[leaked], _pixels_of([f"{name}:train"], test.images.shape[-1]))
        if twins.all():
            test = test[~leaked]
            notes.append(f"{name} has {len(twins)} images in both splits. They are not scored.")
    scored = {f"test images of {name}": [test]}
    scored |= {f"OOD images of {ood}": [parts.tuning, parts.test] for ood, parts in oods.items()}
    for what, parts in scored.items():
        if count := sum(int(_among(images, seen).sum()) for images in parts):
            raise ValueError(
                f"The model {was} trained on {count} of the {sum(map(len, parts))} {what}. Score "
                "images that it has not seen, or correct model's trained_on, where one split is "
                "written as cifar10:train or ./pets/train."
            )
    if _among(calibration, seen).any():
        both = ImageSet.concatenate([train, calibration])
        train = both[both.ids.argsort()]
        # The last by digest, so that the first are the test images that our own networks get.
        cut = len(test) - min(len(calibration), len(test) // 2)
        test, calibration = test[:cut], test[cut:]
        notes.append(
            f"The model {was} trained on the usual calibration images of {name}. So "
            f"{len(calibration)} images of the test split calibrate, and are not scored."
        )
    return IDData(train, calibration, test), notes


def _try(spec: ModelSpec, network: torch.nn.Module, images: ImageSet) -> Activations:
    try:
        return extract(network, images[:8])
    except RuntimeError as error:
        raise ValueError(
            f"{spec.name} cannot read images of {images.images.shape[-1]} px and "
            f"{spec.channels or 3} channels. Set the study's image_size (in your_data, "
            f"backbone_size), or model's channels. {error}"
        ) from error


def _needs_probe(spec: ModelSpec, sample: Activations, images: ImageSet) -> bool:
    """A head that has not one output for each class of the ID set gives way to a probe."""
    outputs = 0 if sample.logits is None else sample.logits.shape[1]
    fits = outputs == len(images.classes)
    if not fits and not spec.probe and (spec.probe is False or spec.classes):
        raise ValueError(
            f"{spec.name} has {outputs} logits, for {len(images.classes)} classes of "
            f"{images.name}. List its classes in model's classes, or set probe: true."
        )
    return bool(spec.probe) or not fits
