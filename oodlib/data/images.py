"""A set of images held in memory as one tensor, and the ways to cut it."""

import hashlib
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.nn.functional import adaptive_avg_pool2d, pad

from oodlib._utils import cache
from oodlib._utils.names import check_name
from oodlib.activations import Activations
from oodlib.detectors.neighbourhood import firsts_of

#: The key in an image's ``info`` for the id that it has in the published runs.
PUBLISHED_ID = "oodlib_id"
log = logging.getLogger(__name__)


def pixel_digest(image: Image.Image) -> bytes:
    """Return the SHA-256 of an image's raw pixels, at its original size."""
    return hashlib.sha256(image.tobytes()).digest()


def pixel_id(image: Image.Image) -> int:
    """Return the last 8 bytes of the pixel digest. The first choose the standard subsets."""
    return int.from_bytes(pixel_digest(image)[-8:], signed=True)


def image_id(image: Image.Image) -> int:
    """Return the id that picks an image's split: its published one, or else its :func:`pixel_id`.

    So a downloaded photograph stays in its split, even if this Pillow resized it differently.
    """
    published = image.info.get(PUBLISHED_ID)
    return published if isinstance(published, int) else pixel_id(image)


def square(image: Image.Image, size: int) -> np.ndarray:
    """Bring an image to ``(size, size, 3)`` by the one rule: RGB, centre square, bicubic resize."""
    return np.array(ImageOps.fit(image.convert("RGB"), (size, size), Image.Resampling.BICUBIC))


def to_tensors(labelled: Iterable[tuple[Image.Image, int]], size: int) -> cache.Tensors:
    """Return the tensors of an :class:`ImageSet`.

    Rows are sorted by id and exact copies are kept once, so the result does not depend on the
    order of the input.
    """
    rows = [(image_id(image), label, square(image, size)) for image, label in labelled]
    rows.sort(key=lambda row: row[:2])
    ids, first = np.unique([row[0] for row in rows], return_index=True)
    pixels = torch.from_numpy(np.stack([rows[i][2] for i in first]))
    return {
        "images": pixels.permute(0, 3, 1, 2).contiguous(),
        "labels": torch.tensor([rows[i][1] for i in first]),
        "ids": torch.from_numpy(ids),
    }


class OneClassEach(dict[int, tuple[str, str]]):
    """Remembers the class and the place of each image, to refuse one that is in two classes."""

    def check(self, image: Image.Image, label: str, place: str) -> Image.Image:
        """Hand the image back, unless it came before with another label."""
        first, twin = self.setdefault(image_id(image), (label, place))
        if first != label:
            raise ValueError(
                f"{twin} and {place} are the same image, but in different classes, {first!r} and "
                f"{label!r}. Remove one of them, or any link that leads to it."
            )
        return image


@dataclass(frozen=True, eq=False)
class ImageSet:
    """Labelled images of one size, in an order set by their digests.

    Attributes:
        name: The data set that the images came from.
        images: ``(n, 3, size, size)``, uint8.
        labels: ``(n,)`` indices into ``classes``.
        ids: ``(n,)`` digests of the original pixels. They decide splits and reveal overlap.
        classes: The class names.
    """

    name: str
    images: torch.Tensor
    labels: torch.Tensor
    ids: torch.Tensor
    classes: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        return f"ImageSet({self.name!r}, {len(self)} images, {len(self.classes)} classes)"

    def __getitem__(self, rows: slice | torch.Tensor) -> "ImageSet":
        return replace(self, images=self.images[rows], labels=self.labels[rows], ids=self.ids[rows])

    @cached_property
    def digest(self) -> str:
        """A digest of the pixels, labels and ids, for cache keys and provenance."""
        return cache.digest({"images": self.images, "labels": self.labels, "ids": self.ids})

    def batches(self, size: int = 128) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yield ``(images, labels)`` in order, with the pixels as floats from 0 to 1."""
        for images, labels in zip(self.images.split(size), self.labels.split(size), strict=True):
            yield images / 255, labels

    @staticmethod
    def concatenate(parts: Sequence["ImageSet"]) -> "ImageSet":
        """Put sets end to end, under the first one's name and classes."""
        columns = zip(*((part.images, part.labels, part.ids) for part in parts), strict=True)
        images, labels, ids = map(torch.cat, columns)
        return replace(parts[0], images=images, labels=labels, ids=ids)

    def split(self, share: float) -> tuple["ImageSet", "ImageSet"]:
        """Return about ``share`` of the images, and the rest. Only an image's id picks its side."""
        if not 0 < share < 1:
            raise ValueError(f"A split's share must be between 0 and 1, not {share}.")
        chosen = self.ids % 2**16 < share * 2**16
        return self[chosen], self[~chosen]

    def thin(self, share: float) -> "ImageSet":
        """Keep the first ``share`` of each class, and at least one image of it."""
        if not 0 < share <= 1:
            raise ValueError(f"The share of images to keep must be in (0, 1], not {share}.")
        return self.first_of_each_class((share * self.labels.bincount()).round().clamp(min=1))

    def first_of_each_class(self, count: int | torch.Tensor) -> "ImageSet":
        """Keep the first ``count`` images of each class: one number, or one for each class."""
        member = torch.nn.functional.one_hot(self.labels)
        return self[(member.bool() & (member.cumsum(0) <= count)).any(1)]

    def select(self, classes: Iterable[str]) -> "ImageSet":
        """Keep only these classes, numbered again from 0 in the order given."""
        kept = tuple(classes)
        for name in kept:
            check_name(f"class of {self.name}", name, self.classes)
        number = torch.tensor([kept.index(name) if name in kept else -1 for name in self.classes])
        renumbered = replace(self, labels=number[self.labels], classes=kept)
        return renumbered[renumbered.labels >= 0]

    def without(self, other: "ImageSet") -> "ImageSet":
        """Drop every image that ``other`` also holds."""
        return self[~torch.isin(self.ids, other.ids)]


def without_near_copies(parts: Sequence[ImageSet]) -> list[ImageSet]:
    """Keep only the first of any near copies, which would otherwise lie on both sides of a split.

    Rows of embeddings are compared as they are, and images by their pixels. So it finds rounded,
    resized and compressed copies, but not every frame of a video.
    """
    rows = torch.cat([_compared(part.images) for part in parts])
    labels = torch.cat([part.labels for part in parts])
    firsts = firsts_of(Activations(features=rows, labels=labels), near=0.5)
    ids = torch.cat([part.ids for part in parts])
    _, places, counts = ids.unique(return_inverse=True, return_counts=True)
    firsts |= counts[places] > 1  # a trial must see that its very images are in two splits
    if copies := int((~firsts).sum()):
        log.warning("Passed over %d near copies in %s.", copies, parts[0].name)
    masks = firsts.split([len(part) for part in parts])
    return [part[mask] for part, mask in zip(parts, masks, strict=True)]


def _compared(images: torch.Tensor) -> torch.Tensor:
    if images.ndim == 2:
        return images
    small = (adaptive_avg_pool2d(some / 255, 12).flatten(1) for some in images.split(256))
    return pad(torch.cat(list(small)), (0, 1), value=10)  # so that brightness survives scaling


def hold_out_test(whole: ImageSet) -> tuple[ImageSet, ImageSet]:
    """Return three quarters to train on and one to test, by digest bits that no other cut reads."""
    tested = (whole.ids >> 16) % 4 == 0
    return whole[~tested], whole[tested]
