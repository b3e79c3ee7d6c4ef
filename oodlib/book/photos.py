"""Photographs for a page, read from the data sets when the book is built. None is committed.

``oodlib.data`` would cost each page the import of torch, so the stored sets are read here.
"""

import base64
import hashlib
import html
import io
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import platformdirs
import pyarrow.parquet as pq
import yaml
from IPython.display import HTML, display
from PIL import Image, ImageOps

from oodlib._utils.names import check_name
from oodlib._utils.titles import set_name
from oodlib.results import Results

#: The sets that may be shown, each with its credit and any pattern that its classes must match.
SETS = yaml.safe_load(Path(__file__).with_suffix(".yml").read_bytes())


class Row(NamedTuple):
    """Images as ``(count, side, side, 3)`` from 0 to 255, a label for each, and their sets."""

    pixels: Any
    labels: Sequence[str] = ()
    sets: Sequence[str] = ()


def of(
    name: str,
    ids: Iterable[int] | None = None,
    label: str | None = None,
    count: int = 6,
    side: int = 32,
    grainy: bool = False,
) -> Row:
    """Return the first test images of a set that may be shown, as squares of ``side`` pixels.

    ``ids`` are a run's ``image_id`` values, in the order wanted, and ``label`` keeps one class.
    Without the set the images are blank, so that a page's code runs all the same.
    """
    check_name("set of photographs", name, SETS)
    if not (images := showable(name)):
        return Row(np.zeros((count, side, side, 3), np.uint8), [""] * count, [name])
    found = [images[one] for one in (images if ids is None else ids) if one in images]
    if not (found := [one for one in found if label in (None, one[1])][:count]):
        raise ValueError(f"None of those images of {name} may be shown. See photos.yml.")
    pixels = np.stack([square(image, side, grainy) for image, _ in found])
    return Row(pixels, [words for _, words in found], [name])


def fooling(run: Results, detector: str, but_not: str, **labels: Any) -> list[int]:
    """Return the ids of the OOD images that one detector passes and another flags, clearest first.

    Both allow 5% of false alarms. ``labels`` name the entry, as for ``Results.scores``.
    """
    shares = []
    for name in (detector, but_not):
        table = run.scores(detector=name, **labels).set_index("image_id")
        known, ood = np.sort(table.score[~table.is_ood]), table.score[table.is_ood]
        shares.append(ood.map(known.searchsorted) / len(known))
    gap = (shares[1] - shares[0])[(shares[0] < 0.95) & (shares[1] >= 0.95)]
    return gap.sort_values(ascending=False, kind="stable").index.tolist()


def show(rows: Mapping[str, Row], caption: str) -> None:
    """Show rows under their titles, or else one line that says how to get their sets."""
    names = list(dict.fromkeys(name for row in rows.values() for name in row.sets))
    if missing := [name for name in names if not showable(name)]:
        command = f"<code>oodlib download {' '.join(missing)}</code>"
        markup = f'<p class="oodlib-data">To see photographs here, run {command} and rebuild.</p>'
    else:
        body = "".join(_strip(title, row) for title, row in rows.items())
        foot = html.escape(f"{caption} {credit(names)}")
        markup = f'<figure class="oodlib-photos">{body}<figcaption>{foot}</figcaption></figure>'
    display(HTML(markup))


def credit(names: Iterable[str]) -> str:
    """Say whose these sets are."""
    return " ".join(f"{set_name(name)}: {SETS[name]['credit']}." for name in names)


def square(image: Image.Image, side: int, grainy: bool = False) -> np.ndarray:
    """Crop and resize an image as the studies do. ``grainy`` makes it as in a resized set."""
    if grainy:
        return square(image, 4 * side)[2::4, 2::4]
    return np.array(ImageOps.fit(image.convert("RGB"), (side, side), Image.Resampling.BICUBIC))


def address(pixels: np.ndarray, exact: bool) -> str:
    """Return an image as a URL that holds it."""
    image = Image.fromarray(np.round(pixels).clip(0, 255).astype(np.uint8))
    image.save(file := io.BytesIO(), "WEBP", lossless=exact, quality=85)
    return f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"


def showable(name: str) -> dict[int, tuple[Image.Image, str]]:
    """Return the test images that may be shown, with their classes, in the order of their ids."""
    home = os.environ.get("OODLIB_CACHE") or platformdirs.user_cache_dir("oodlib")
    folders = [*filter(None, os.environ.get("OODLIB_DATA", "").split(os.pathsep)), f"{home}/data"]
    files = (Path(folder, name, "test.parquet").expanduser() for folder in folders)
    return next((_read(file) for file in files if name in SETS and file.exists()), {})


@cache
def _read(file: Path) -> dict[int, tuple[Image.Image, str]]:
    table, pattern = pq.read_table(file), SETS[file.parent.name].get("classes", "")
    names = json.loads(table.schema.metadata[b"huggingface"])["info"]["features"]["label"]["names"]
    images = {}
    for row in table.to_pylist():
        if re.match(pattern, name := names[row["label"]]):
            image = Image.open(io.BytesIO(row["image"]["bytes"]))
            own = int.from_bytes(hashlib.sha256(image.tobytes()).digest()[-8:], signed=True)
            words = re.sub(r"^(n\d{8} |\d_)", "", name)
            words = re.sub(r"_|(?<=[a-z])(?=[A-Z])", " ", words)
            images[row.get("oodlib_id", own)] = image, words
    return dict(sorted(images.items()))


def _strip(title: str, row: Row) -> str:
    tiles = []
    for pixels, label in zip(row.pixels, row.labels or [""] * len(row.pixels), strict=True):
        small, alt = len(pixels) <= 64, html.escape(f"{title}: {label}".removesuffix(": "))
        look = ' class="coarse"' * small
        image = f'<img alt="{alt}" src="{address(pixels, exact=small)}"{look}>'
        tiles.append(f"<span>{image}{html.escape(label)}</span>")
    return f"<p>{html.escape(title)}</p><div>{''.join(tiles)}</div>"
