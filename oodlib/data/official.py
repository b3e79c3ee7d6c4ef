"""Fill the data cache from the official downloads.

A subset is the first images of each class by SHA-256: of the raw pixels for a set that ships as
arrays, and of the file name for photographs. So everyone gets the same subset, in any file order.
Photographs that are resized are all stored as WebP, so that no codec tells the sets apart. A
downloaded ``imagenette`` is resized from another copy than the published run's, so its figures can
differ slightly.
"""

import hashlib
import io
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from oodlib._utils import cache
from oodlib._utils.names import check_name
from oodlib.data import parquet, readers
from oodlib.data.images import pixel_digest, square


@dataclass(frozen=True)
class OfficialSet:
    """Where a data set comes from, and how much of it is kept.

    Attributes:
        read: Fetches the download into a folder and lists one split of it.
        per_class: For each split, the number of images kept of each class. ``None`` keeps all.
        credit: Who made the set.
        size: The side of the square that photographs are cut to. ``None`` keeps their bytes.
    """

    read: Callable[[Path, str], readers.Listing]
    per_class: Mapping[str, int | None]
    credit: str
    size: int | None = None

    @property
    def splits(self) -> tuple[str, ...]:
        """The splits that :func:`download` writes."""
        return tuple(self.per_class)


_CIFAR = "Krizhevsky 2009"
_TINY = "Stanford CS231n, from ImageNet"
SETS: dict[str, OfficialSet] = {
    # The standard profile's subsets.
    "cifar10": OfficialSet(readers.cifar10, {"train": 2500, "test": None}, _CIFAR),
    "cifar100": OfficialSet(readers.cifar100, {"train": 250, "test": None}, _CIFAR),
    "mnist": OfficialSet(readers.mnist, {"train": 1000, "test": None}, "LeCun, Cortes and Burges"),
    "fashion_mnist": OfficialSet(
        readers.fashion_mnist, {"train": 1000, "test": None}, "Xiao, Rasul and Vollgraf 2017"
    ),
    "emnist_letters": OfficialSet(readers.emnist_letters, {"test": 120}, "Cohen et al. 2017"),
    "tiny_imagenet": OfficialSet(readers.tiny_imagenet, {"train": 20, "test": 25}, _TINY),
    "imagenette": OfficialSet(
        readers.imagenette, {"train": 80, "test": 50}, "fast.ai, from ImageNet", size=224
    ),
    "imagenet_sample": OfficialSet(
        readers.imagenet_sample, {"test": 1}, "Deng et al. 2009, sampled by Eli Schwartz", size=224
    ),
    "textures": OfficialSet(readers.textures, {"test": 80}, "DTD, Cimpoi et al. 2014", size=224),
    "flowers": OfficialSet(
        readers.flowers,
        {"test": 100},
        "TensorFlow's flower_photos, CC BY 2.0; its LICENSE.txt names the photographers",
        size=224,
    ),
    # The paper profile's whole sets.
    "cifar10_full": OfficialSet(readers.cifar10, {"train": None, "test": None}, _CIFAR),
    "cifar100_full": OfficialSet(readers.cifar100, {"train": None, "test": None}, _CIFAR),
    "svhn": OfficialSet(readers.svhn, {"train": None, "test": None}, "Netzer et al. 2011"),
    "celeba": OfficialSet(readers.celeba, {"test": None}, "Liu et al. 2015"),
    "stl10": OfficialSet(readers.stl10, {"test": None}, "Coates, Lee and Ng 2011"),
    "tiny_imagenet_full": OfficialSet(readers.tiny_imagenet, {"test": None}, _TINY),
    "lsun": OfficialSet(
        readers.lsun, {"test": None}, "Yu et al. 2015, resized by Liang, Li and Srikant 2018"
    ),
}


def download(name: str) -> Path:
    """Return the set's folder in the cache, first filling it if a split is missing.

    Raises:
        ValueError: If ``name`` is not in ``SETS``.
        OSError: If the set cannot be fetched or stored. No part of it is then written.
    """
    check_name("data set", name, SETS)
    chosen = SETS[name]
    folder = cache.directory() / "data" / name
    raw = cache.directory() / "downloads" / chosen.read.__name__  # shared with the whole set
    files = [folder / f"{split}.parquet" for split in chosen.splits]
    if all(map(Path.exists, files)):  # before the lock, which a read-only cache cannot give
        return folder
    try:
        with cache.lock(raw):
            if not all(map(Path.exists, files)):
                _fill(folder, chosen, raw)
    except Exception as error:  # requests, gdown, tarfile and zipfile share no narrower base
        raise OSError(
            f"Cannot download {name!r}: {type(error).__name__}: {error}\n"
            f"Check the connection and the free space, and try again. To start anew, delete {raw}."
        ) from error
    return folder


def _fill(folder: Path, chosen: OfficialSet, raw: Path) -> None:
    """Write every split aside, then move them into place together."""
    cache.sweep(folder)
    with cache.atomic(folder) as staged:
        for split, per_class in chosen.per_class.items():
            labelled, classes = chosen.read(raw, split)
            kept = _subset(labelled, classes, per_class)
            rows = ((*_encode(image, chosen.size), label) for image, label in kept)
            parquet.write(staged / f"{split}.parquet", rows, classes)
        if folder.exists():
            shutil.rmtree(folder)


def _subset(
    labelled: Iterable[readers.Labelled], classes: Sequence[str], per_class: int | None
) -> list[readers.Labelled]:
    """Keep the first images of each class, in digest order. Exact copies count, each of them."""
    seen: Counter[int] = Counter()
    kept = []
    for image, label in sorted(labelled, key=lambda row: (_digest(row[0]), row[1])):
        seen[label] += 1
        if per_class is None or seen[label] <= per_class:
            kept.append((image, label))
    if not kept:
        raise ValueError("The download holds no images where they were expected.")
    for label, name in enumerate(classes):
        if per_class is not None and seen[label] < per_class:
            raise ValueError(f"Class {name!r} has {seen[label]} of the {per_class} images needed.")
    return kept


def _digest(image: Image.Image | Path) -> bytes:
    if isinstance(image, Path):
        return hashlib.sha256(image.name.encode()).digest()
    return pixel_digest(image)


def _encode(image: Image.Image | Path, size: int | None) -> tuple[bytes, str]:
    """Return the bytes and the file name to store."""
    encoded = io.BytesIO()
    if not isinstance(image, Path):
        image.save(encoded, "PNG")
        return encoded.getvalue(), f"{_digest(image).hex()[:16]}.png"
    if size is None:
        return image.read_bytes(), image.name
    with Image.open(image) as photo:
        cropped = Image.fromarray(square(photo, size))
    # The method changes the pixels, and 5 is the one behind the published results.
    cropped.save(encoded, "WEBP", quality=72, method=5)
    return encoded.getvalue(), image.name
