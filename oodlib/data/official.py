"""Fill the data cache with the very images of the published runs, and with the papers' whole sets.

A subset is the first images of each class by SHA-256: of the raw pixels for a set that ships as
arrays, and of the file name for photographs. So everyone gets the same subset, in any file order.
Photographs that stay large are all stored as WebP, so that no codec tells the sets apart.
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
from oodlib.data import inventory, parquet, photographs, readers
from oodlib.data.images import pixel_digest, square


@dataclass(frozen=True)
class OfficialSet:
    """Where a data set comes from, and how much of it is kept.

    Attributes:
        read: Fetches the download into a folder and lists one split of it.
        per_class: For each split, the number of images kept of each class. ``None`` keeps all.
        credit: Who made the set.
        encode: Turns a photograph into the bytes to store. ``None`` keeps its own.
    """

    read: Callable[[Path, str], readers.Listing]
    per_class: Mapping[str, int | None]
    credit: str
    encode: Callable[[Image.Image], bytes] | None = None

    @property
    def splits(self) -> tuple[str, ...]:
        """The splits that :func:`download` writes."""
        return tuple(self.per_class)


def _saved(image: Image.Image, kind: str, **options: int) -> bytes:
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


# WebP's method changes the pixels. These are the ones behind the published results.
def _large_square(photo: Image.Image) -> bytes:
    return _saved(Image.fromarray(square(photo, 224)), "WEBP", quality=72, method=5)


def _shrunk(photo: Image.Image) -> bytes:
    (image := photo.convert("RGB")).thumbnail((288, 288), Image.Resampling.BICUBIC)
    return _saved(image, "WEBP", quality=72, method=4)


def _small_square(photo: Image.Image) -> bytes:
    return _saved(Image.fromarray(square(photo, 32)), "PNG")


_TEST: dict[str, int | None] = {"test": None}
_BOTH: dict[str, int | None] = {"train": None, "test": None}
_CELEBA = "Liu et al. 2015, for non-commercial research only"
_SVHN = "Netzer et al. 2011"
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
        photographs.imagenette, _BOTH, "fast.ai, from ImageNet", _large_square
    ),
    "imagenet_sample": OfficialSet(
        photographs.imagenet_sample,
        _TEST,
        "Deng et al. 2009, sampled by Eli Schwartz",
        _large_square,
    ),
    "imagenet_val": OfficialSet(photographs.imagenet_val, _TEST, "Deng et al. 2009", _large_square),
    "textures": OfficialSet(photographs.textures, _TEST, "DTD, Cimpoi et al. 2014", _large_square),
    "flowers": OfficialSet(
        photographs.flowers,
        _TEST,
        "TensorFlow's flower_photos, CC BY 2.0; its LICENSE.txt names the photographers",
        _large_square,
    ),
    "svhn_crops": OfficialSet(photographs.svhn_crops, _BOTH, _SVHN),
    "celeba": OfficialSet(photographs.celeba, _TEST, _CELEBA, _small_square),
    "miniplaces": OfficialSet(photographs.miniplaces, _TEST, "MIT, from Places, Zhou et al. 2017"),
    "eurosat": OfficialSet(photographs.eurosat, _TEST, "Helber et al. 2019"),
    "coffee_leaves": OfficialSet(photographs.coffee_leaves, _TEST, "Esgario et al. 2020", _shrunk),
    "trash": OfficialSet(photographs.trash, _TEST, "Thung and Yang 2016", _shrunk),
    "groceries": OfficialSet(photographs.groceries, _BOTH, "Klasson et al. 2019", _shrunk),
    # The paper profile's whole sets.
    "cifar10_full": OfficialSet(readers.cifar10, _BOTH, _CIFAR),
    "cifar100_full": OfficialSet(readers.cifar100, _BOTH, _CIFAR),
    "svhn": OfficialSet(readers.svhn, _BOTH, _SVHN),
    "celeba_full": OfficialSet(readers.celeba, _TEST, _CELEBA),
    "stl10": OfficialSet(readers.stl10, _TEST, "Coates, Lee and Ng 2011"),
    "tiny_imagenet_full": OfficialSet(readers.tiny_imagenet, _TEST, _TINY),
    "lsun": OfficialSet(
        readers.lsun, _TEST, "Yu et al. 2015, resized by Liang, Li and Srikant 2018"
    ),
}


def download(name: str) -> Path:
    """Return the set's folder in the cache, first filling it if a split is missing.

    A set of the published runs is then checked against its list, with a warning if pixels differ.

    Raises:
        ValueError: If ``name`` is not in ``SETS``, or the stored set is damaged.
        OSError: If the set cannot be fetched or stored, and no part of it is then written. Also if
            its folder holds other images.
    """
    check_name("data set", name, SETS)
    folder = cache.directory() / "data" / name
    raw = cache.directory() / "downloads" / SETS[name].read.__name__  # shared with the whole set
    files = [folder / f"{split}.parquet" for split in SETS[name].splits]
    try:
        if not all(map(Path.exists, files)):  # before the lock, which a read-only cache cannot give
            with cache.lock(raw):
                if not all(map(Path.exists, files)):
                    _fill(folder, SETS[name], raw)
    except Exception as error:  # requests, gdown, tarfile and zipfile share no narrower base
        raise OSError(
            f"Cannot download {name!r}: {type(error).__name__}: {error}\n"
            f"Another try goes on from what has arrived. To start anew, delete {raw}."
        ) from error
    inventory.check(folder)
    return folder


def _fill(folder: Path, chosen: OfficialSet, raw: Path) -> None:
    """Write every split aside, then move them into place together."""
    cache.sweep(folder)
    _, published = inventory.read(folder.name)
    with cache.atomic(folder) as staged:
        for split, per_class in chosen.per_class.items():
            labelled, classes = chosen.read(raw, split)
            kept = _subset(labelled, classes, per_class)
            rows = ((*_stored(image, chosen), label) for image, label in kept)
            listed = published.get(split, {})
            ids = listed if inventory.names_each_image(listed) else None
            parquet.write(staged / f"{split}.parquet", rows, classes, ids)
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


def _stored(image: Image.Image | Path, chosen: OfficialSet) -> tuple[bytes, str]:
    """Return the bytes and the file name to store."""
    if not isinstance(image, Path):
        return _saved(image, "PNG"), f"{_digest(image).hex()[:16]}.png"
    if chosen.encode is None:
        return image.read_bytes(), image.name
    with Image.open(image) as photo:
        return chosen.encode(photo), image.name
