"""A guard's inputs when it loads its model by name: image files, encoded images or Pillow's."""

import io
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn
from tqdm import tqdm

from oodlib import models
from oodlib._utils import hardware
from oodlib.data import ImageSet, decoding, folders
from oodlib.data.images import OneClassEach, square
from oodlib.guarding.fitting import Head
from oodlib.guarding.identity import Identity
from oodlib.guarding.pipeline import Material, Plan
from oodlib.guarding.tensor_adapter import TensorAdapter, options_for, read_patterns, run
from oodlib.models.wrapper import linear_head

#: Small batches of large images save memory.
BATCH = 16
_IMAGE = Image.Image | str | os.PathLike | bytes | bytearray | memoryview | io.IOBase
log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class ImageAdapter(TensorAdapter):
    """Prepares images for a network that :func:`oodlib.models.load` gives. Tensors pass too."""

    model: models.Pretrained

    @property
    def side(self) -> int:
        return self.identity.shapes[0][-1]

    def with_head(self, head: Head) -> "ImageAdapter":
        # In place, because ODIN's activations refer to the model.
        self.model.head = hardware.place(linear_head(*head))
        return replace(self, identity=_identity(self.model))

    def _batches(self, given: Any) -> Iterator[Any]:
        given = [given] if isinstance(given, _IMAGE) else given
        whole = np.ndarray | torch.Tensor | ImageSet | torch.utils.data.DataLoader | dict
        if isinstance(given, whole) or not isinstance(given, Iterable):
            yield from super()._batches(given)
            return
        for images, some in groupby(enumerate(given), lambda item: isinstance(item[1], _IMAGE)):
            if images:
                yield from _squares((_open(image, place) for place, image in some), self.side)
            else:
                yield from (batch for _, batch in some)


@dataclass(eq=False)
class Files:
    """Yields batches of image files, and notes which were read and why the others were not.

    Attributes:
        classes: The class of each file, if an image that is in two is to be refused.
    """

    paths: Sequence[Path]
    side: int
    classes: Sequence[str] = ()
    read: list[int] = field(default_factory=list)
    errors: dict[int, str] = field(default_factory=dict)

    def __iter__(self) -> Iterator[torch.Tensor]:
        return _squares(self._images(), self.side)

    def _images(self) -> Iterator[Image.Image]:
        seen = OneClassEach()
        for row, path in enumerate(tqdm(self.paths, unit="image", disable=None, leave=False)):
            try:
                image = folders.open_image(path)
            except ValueError as error:
                self.errors[row] = str(error)
            else:
                self.read.append(row)
                yield seen.check(image, self.classes[row], str(path)) if self.classes else image


def prepare(name: str, folder: Path, plan: Plan) -> Material:
    """Read each different image of a folder once, in the order of their digests."""
    paths, labels, classes = folders.training_files(folder)
    if len(classes) > 1:
        folders.check_classes(str(folder), classes)
    plan.calibration_count(len(paths))
    model = models.load(name)
    model.head = _own_head(model, classes) or nn.Identity()
    hardware.place(model)
    side, options = model.preprocessing.side, options_for(plan.detector)
    files = Files(paths, side, [classes[label] for label in labels])
    try:
        found = run(model, files, True, **options)
    finally:
        for error in files.errors.values():
            log.warning("%s. It is left out.", error)
    kept = np.unique(found.ids.numpy(), return_index=True)[1]
    if copies := len(found) - len(kept):
        log.warning("Passed over %d exact copies of other images.", copies)
    known = replace(found, labels=[labels[row] for row in files.read])[kept]
    options["blocks"] = list(found.blocks)
    patterned = read_patterns(
        model, torch.arange(2.0).view(2, 1, 1, 1).repeat(1, 3, side, side), options
    )
    adapter = ImageAdapter(model, _identity(model), options)
    return Material(adapter, known, None, classes, adapter.with_head, patterned, len(files.errors))


def _identity(model: models.Pretrained) -> Identity:
    side = model.preprocessing.side
    return Identity.of(model, [torch.empty(0, 3, side, side)])


def _own_head(model: models.Pretrained, classes: Sequence[str]) -> nn.Linear | None:
    """Return the rows of the model's head for these classes, if it has every one of them.

    ImageNet's classes count by their identifiers alone: its "mouse" and "crane" are machines.
    """
    from timm.data import ImageNetInfo

    if len(classes) < 2 or not isinstance(head := model.head, nn.Linear):
        return None
    names, wanted = model.class_names, classes
    if not names and head.out_features == 1000:
        names, wanted = dict(enumerate(ImageNetInfo().label_names())), [x[:9] for x in classes]
    rows = {name: row for row, name in names.items()}
    if len(set(wanted) & set(rows)) < len(classes):
        return None
    kept = [rows[name] for name in wanted]
    return linear_head(head.weight[kept], None if head.bias is None else head.bias[kept])


def _squares(images: Iterable[Image.Image], side: int) -> Iterator[torch.Tensor]:
    """Yield batches with pixels from 0 to 1, holding one image of full size at a time."""
    squares = (square(image, side) for image in images)
    while some := list(islice(squares, BATCH)):
        yield torch.from_numpy(np.stack(some)).permute(0, 3, 1, 2) / 255


def _open(image: Any, place: int) -> Image.Image:
    name = f"at index {place}"
    if isinstance(image, str | os.PathLike):
        if os.path.isdir(image):
            raise ValueError(f"{image} is a folder. Give one folder alone, or a list of images.")
        return folders.open_image(Path(image))
    if isinstance(image, Image.Image):
        return decoding.plain(image, name)
    encoded = image.read() if isinstance(image, io.IOBase) else image
    return decoding.decode(lambda: io.BytesIO(encoded), name)
