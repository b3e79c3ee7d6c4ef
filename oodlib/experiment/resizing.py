"""The papers' "resized" OOD sets, which were shrunk without antialiasing."""

from dataclasses import replace

import torch

from oodlib.data import IDData, ImageSet, OODData, load, load_ood, sources

#: ``tiny_imagenet_resized`` holds the images of ``tiny_imagenet``, shrunk without antialiasing.
SUFFIX = "_resized"


def original(name: str) -> str:
    """Return the set that a name is the resized twin of. Any other name stands for itself."""
    known, stem = sources.names(), name.removesuffix(SUFFIX)
    return stem if stem in known and name not in known else name


def load_or_twin(name: str, split: str, size: int) -> ImageSet:
    """Load a split. A twin is loaded at four times the size, and keeps one pixel of every 4 × 4."""
    if name == original(name):
        return load(name, split, size)
    large = load(original(name), split, 4 * size)
    return replace(large, name=name, images=large.images[:, :, 2::4, 2::4])


def without_antialiasing(parts: OODData) -> OODData:
    """Give each image the pixels of its resized twin."""
    twins = load_or_twin(parts.test.name + SUFFIX, "ood", parts.test.images.shape[-1])
    found = (
        replace(part, name=twins.name, images=twins.images[torch.searchsorted(twins.ids, part.ids)])
        for part in (parts.tuning, parts.test)
    )
    return OODData(*found)


def load_ood_or_twin(name: str, known: IDData) -> OODData:
    """Load an OOD set, or the resized twin of one."""
    parts = load_ood(original(name), known)
    return parts if name == original(name) else without_antialiasing(parts)
