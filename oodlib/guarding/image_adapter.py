"""A guard's inputs when it loads its model by name: image files, encoded images or Pillow's."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from oodlib import models
from oodlib._utils import hardware
from oodlib.data import ImageSet, folders
from oodlib.guarding.album import Album
from oodlib.guarding.fitting import Head, Plan, calibration_count
from oodlib.guarding.identity import Identity
from oodlib.guarding.pages import IMAGE, Pages
from oodlib.guarding.pipeline import Material
from oodlib.guarding.tensor_adapter import TensorAdapter, options_for, read_patterns, run
from oodlib.models.wrapper import Preprocessing, linear_head

_PREPARED = np.ndarray | torch.Tensor | Mapping | ImageSet | torch.utils.data.DataLoader | Pages
log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class ImageAdapter(TensorAdapter):
    """Prepares images for a network that :func:`oodlib.models.load` gives. Tensors pass too.

    Attributes:
        whole: Whether it sees all of an image. Guards of format 1 see its centre.
    """

    model: models.Pretrained
    whole: bool = True

    @property
    def side(self) -> int:
        return self.identity.shapes[0][-1]

    def with_head(self, head: Head) -> "ImageAdapter":
        # In place, because ODIN's activations refer to the model.
        self.model.head = hardware.place(linear_head(*head))
        return replace(self, identity=_identity(self.model))

    def pages(self, given: Any, **options: Any) -> Any:
        """Return :class:`Pages` of these if they are images, and anything else as it is."""
        if isinstance(given, IMAGE):
            given = [given]
        if isinstance(given, Iterator):
            first = list(islice(given, 1))
            given = chain(first, given)
        elif isinstance(given, Iterable) and not isinstance(given, _PREPARED):
            first = (given := list(given))[:1]
        else:
            return given
        images = first and isinstance(first[0], IMAGE)
        return Pages(given, self.side, self.whole, **options) if images else given

    def _batches(self, given: Any) -> Iterable[Any]:
        return super()._batches(self.pages(given))


def uncrop(model: models.Pretrained) -> None:
    """Have a model see all of the square that it is given."""
    if isinstance(model.preprocessing, Preprocessing):
        model.preprocessing = replace(model.preprocessing, crop=1.0)


def prepare(name: str, folder: Path, plan: Plan) -> Material:
    """Read each different image of a folder once, in the order of their digests."""
    paths, labels, classes = folders.training_files(folder)
    if len(classes) > 1:
        folders.check_classes(str(folder), classes)
    if not any(path.suffix.lower() in (".tif", ".tiff") for path in paths):  # which have pages
        calibration_count(len(paths), plan)
    model = models.load(name)
    model.head = _own_head(model, classes) or nn.Identity()
    model.name_classes([name for name in classes if name != folders.NO_CLASS])
    uncrop(model)
    hardware.place(model)
    side, options = model.preprocessing.side, options_for(plan.detector)
    pictures: list[np.ndarray] = []
    pages = Pages(paths, side, whole=True, lenient=True, thumbnails=pictures)
    try:
        found = run(model, pages, True, **options)
    finally:
        for error in pages.errors.values():
            log.warning("%s. It is left out.", error)
    pages.paths = {number: path.relative_to(folder).as_posix() for number, path in enumerate(paths)}
    found = replace(found, labels=[labels[number] for number, _ in pages.places])
    album = Album.of(found, names := pages.names(), torch.from_numpy(np.stack(pictures)))
    owners = dict(zip(names, found.labels.tolist(), strict=True))
    for copy, kept in album.copies:
        if owners[copy] != owners[kept]:
            raise ValueError(
                f"In {folder}, {kept} and {copy} are the same image, but in different classes. "
                "Remove one of them, or any link that leads to it."
            )
    known = found[np.unique(found.ids.numpy(), return_index=True)[1]]
    options["blocks"] = list(found.blocks)
    patterned = read_patterns(
        model, torch.arange(2.0).view(2, 1, 1, 1).repeat(1, 3, side, side), options
    )
    adapter = ImageAdapter(model, _identity(model), options)
    unreadable = len(pages.errors)
    return Material(adapter, known, None, classes, adapter.with_head, patterned, unreadable, album)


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
