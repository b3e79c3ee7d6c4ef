"""The protocol's parts of a data set, each with one use."""

from dataclasses import dataclass

from oodlib.data.folders import check_classes
from oodlib.data.images import ImageSet
from oodlib.data.sources import load, load_splits
from oodlib.data.twin_classes import shared_classes

#: Of an OOD set.
TUNING_SHARE = 0.2


@dataclass(frozen=True)
class IDData:
    """``train`` fits models and detectors, ``calibration`` sets scales, ``test`` is only scored."""

    train: ImageSet
    calibration: ImageSet
    test: ImageSet


@dataclass(frozen=True)
class OODData:
    """``tuning`` may choose a detector's settings, ``test`` is only scored."""

    tuning: ImageSet
    test: ImageSet


def load_id(name: str, size: int, calibration_share: float = 0.1) -> IDData:
    """Load a set as in-distribution data. A train image that is also a test image is dropped."""
    whole, test = load_splits(name, size)
    calibration, train = whole.without(test).split(calibration_share)
    parts = IDData(train, calibration, test)
    check_classes(name, sorted({*train.classes, *test.classes}))
    require_filled(name, parts)
    if train.classes != test.classes:
        different = sorted(set(train.classes) ^ set(test.classes)) or "their order"
        raise ValueError(f"The train and test parts of {name!r} differ in classes: {different}.")
    return parts


def load_ood(name: str, known: IDData, tuning_share: float = TUNING_SHARE) -> OODData:
    """Load a set as OOD data for ``known``, without the classes and images that the two share."""
    images = load(name, "ood", known.test.images.shape[-1])
    if shared := shared_classes(known.test, images):
        images = images.select(label for label in images.classes if label not in shared)
    images = images.without(known.train).without(known.calibration).without(known.test)
    parts = OODData(*images.split(tuning_share))
    require_filled(name, parts)
    return parts


def require_filled(name: str, parts: IDData | OODData) -> None:
    """Refuse a set that is too small to fill every part."""
    for part, images in vars(parts).items():
        if not len(images):
            noun = "images" if images.images.ndim > 2 else "rows"
            raise ValueError(f"{name!r} has too few {noun} of its own: its {part} part is empty.")
