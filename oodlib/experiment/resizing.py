"""The papers' "resized" OOD sets, which were shrunk without antialiasing."""

from dataclasses import replace

import torch

from oodlib.data import IDData, OODData, load, load_ood, sources

#: ``tiny_imagenet_resized`` holds the images of ``tiny_imagenet``, shrunk without antialiasing.
SUFFIX = "_resized"


def original(name: str) -> str:
    """Return the set that a name is the resized twin of. Any other name stands for itself."""
    known, stem = sources.names(), name.removesuffix(SUFFIX)
    return stem if stem in known and name not in known else name


def without_antialiasing(parts: OODData) -> OODData:
    """Load the images again at four times their size, and keep one pixel of every 4 × 4."""
    large = load(parts.test.name, "ood", 4 * parts.test.images.shape[-1])
    pixels, name = large.images[:, :, 2::4, 2::4], parts.test.name + SUFFIX
    twins = (
        replace(part, name=name, images=pixels[torch.searchsorted(large.ids, part.ids)])
        for part in (parts.tuning, parts.test)
    )
    return OODData(*twins)


def load_ood_or_twin(name: str, known: IDData) -> OODData:
    """Load an OOD set, or the resized twin of one."""
    parts = load_ood(original(name), known)
    return parts if name == original(name) else without_antialiasing(parts)
