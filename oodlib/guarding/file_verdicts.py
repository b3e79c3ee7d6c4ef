"""Verdicts on files and folders, as a table that names each input."""

from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from oodlib.activations import Activations
from oodlib.data import folders
from oodlib.guarding.embedding_adapter import EmbeddingAdapter
from oodlib.guarding.image_adapter import Files, ImageAdapter

COLUMNS = ["prediction", "score", "p_value", "flagged", "message"]
Judge = Callable[[Any], pd.DataFrame]


def of_images(
    adapter: ImageAdapter, paths: Sequence[Path], judge: Judge, together: bool
) -> pd.DataFrame:
    """Return a row for each image. One that cannot be read has a message, and no verdict."""
    each = (folders.image_files(path) if path.is_dir() else [path] for path in paths)
    files = Files(list(dict.fromkeys(chain.from_iterable(each))), adapter.side)
    table, batches = pd.DataFrame(columns=COLUMNS), iter(files)
    if (first := next(batches, None)) is not None:
        batches = chain([first], batches)
        table = judge(batches) if together else pd.concat(map(judge, batches))
    table = table.set_axis(files.read).reindex(range(len(files.paths)), columns=["file", *table])
    return table.assign(
        file=pd.Series(files.paths, dtype=object),
        flagged=table.flagged.astype("boolean"),
        message=pd.Series(files.errors.get(*row) for row in table.message.items()),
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
