"""Auxiliary outliers: images that a method may learn from, as examples of what is not ID."""

from collections.abc import Iterable

from oodlib.data.images import ImageSet
from oodlib.data.twin_classes import shared_classes


def auxiliary(
    images: ImageSet, *, unlike: Iterable[ImageSet], apart_from: Iterable[ImageSet]
) -> ImageSet:
    """Drop the classes shared with a set in ``unlike``, and the images of one in ``apart_from``."""
    shared = {label for other in unlike for label in shared_classes(other, images)}
    images = images.select(label for label in images.classes if label not in shared)
    for other in apart_from:
        images = images.without(other)
    if not len(images):
        raise ValueError(f"{images.name!r} has no auxiliary images left: all are ID or are scored.")
    return images
