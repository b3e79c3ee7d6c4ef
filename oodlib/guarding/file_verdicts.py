"""Verdicts on files and folders, as a table that names each input."""

from collections.abc import Callable, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pandas as pd
from tqdm import tqdm

from oodlib.activations import Activations
from oodlib.data import folders
from oodlib.guarding.embedding_adapter import EmbeddingAdapter
from oodlib.guarding.image_adapter import ImageAdapter
from oodlib.guarding.pages import Pages

COLUMNS = ["prediction", "score", "p_value", "flagged", "message", "nearest"]
#: So many files are checked together, so that memory does not grow with their number.
AT_A_TIME = 512
Judge = Callable[[Any], pd.DataFrame]


def of_images(
    adapter: ImageAdapter, paths: Sequence[Path], judge: Judge, together: bool
) -> pd.DataFrame:
    """Return a row for each image. One that cannot be read has a message, and no verdict."""
    each = (folders.image_files(path) if path.is_dir() else [path] for path in paths)
    files = list(dict.fromkeys(chain.from_iterable(each)))
    waiting = iter(tqdm(files, unit="image", disable=None, leave=False))
    parts = []
    errors: dict[int, str] = {}
    for start in range(0, len(files), size := len(files) if together else AT_A_TIME):
        pages = Pages(islice(waiting, size), adapter.side, adapter.whole, lenient=True)
        try:
            part = judge(pages)
            parts.append(part.set_axis(part.index + start))
        except ValueError:
            if pages.places:  # or else none could be read, which their rows will say
                raise
        errors |= {start + number: error for number, error in pages.errors.items()}
    table = pd.concat(parts) if parts else pd.DataFrame(columns=COLUMNS)
    table = table.reindex(range(len(files)), columns=["file", *table])
    return table.assign(
        file=pd.Series(files, dtype=object),
        flagged=table.flagged.astype("boolean"),
        message=pd.Series(errors.get(*row) for row in table.message.items()),
    )


def of_embeddings(
    adapter: EmbeddingAdapter, paths: Sequence[Path], judge: Judge, **roles: Any
) -> pd.DataFrame:
    """Return a verdict for each row of these files. Rows count from 1, after any header."""
    parts, places = [], []
    for path in dict.fromkeys(paths):
        found = adapter.read(path, **roles)
        parts.append(Activations(features=found.features, logits=found.logits))
        places += [f"{path} row {row + 1}" for row in range(len(found))]
    table = judge(Activations.concatenate(parts))
    table.insert(0, "file", places)
    return table
