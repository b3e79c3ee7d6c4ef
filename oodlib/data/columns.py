"""Open a file of embeddings as named columns. A column has one value a row, or one vector."""

import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from statistics import median_low
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from oodlib._utils import spreadsheets
from oodlib._utils.spreadsheets import Row

#: NumPy or Arrow arrays, by name. Columns that have no names are numbered from "0".
Columns = dict[str, Any]
_TEXT = (".csv", ".tsv", ".txt")
SUFFIXES = (*_TEXT, ".npy", ".npz", ".parquet")
_NUMBER = re.compile(r"(?a)[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
#: A number with either decimal mark, or a vector that starts with one.
_NUMERIC = re.compile(r"(?as)[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?|\[\s*[-+.\d].*")


def holds_embeddings(path: str | Path) -> bool:
    """Tell a file of embeddings by its ending."""
    return Path(path).suffix.lower() in SUFFIXES and not Path(path).expanduser().is_dir()


def read(path: Path, one_column: bool = False) -> Columns:
    """Return a file's columns. Nothing is unpickled. ``one_column`` keeps spaces inside cells."""
    if not holds_embeddings(path):
        raise ValueError(f"{path} must be a file that ends in one of {', '.join(SUFFIXES)}.")
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path.absolute()}.")
    if path.suffix.lower() in _TEXT:
        pairs = _text(path, ",;\t" if one_column else ",;\t ")
    else:
        try:
            pairs = _parquet(path) if path.suffix.lower() == ".parquet" else _arrays(path)
        except (ValueError, OSError, EOFError, zipfile.BadZipFile) as error:
            pickled = "It is no plain array, and pickles are not read. Save text as .astype(str)."
            why = pickled if "pickle" in str(error) else str(error)[:200]
            raise ValueError(f"Cannot read {path}: {why}") from error
    if twice := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
        raise ValueError(f"{path} has two columns named {twice[0]!r}.")
    if not any(len(column) for _, column in pairs):
        raise ValueError(f"{path} has no rows.")
    return dict(pairs)


def numbers(column: Any) -> np.ndarray | None:
    """Return a column as numbers, with NaN for an empty cell, or ``None`` if it holds others."""
    if isinstance(column, np.ndarray):
        return column if column.dtype.kind in "biuf" else None
    if _is_text(column) and pc.all(pc.starts_with(column, "[")).as_py():  # "[0.1, 0.2]"
        column = pc.split_pattern_regex(pc.utf8_trim(column, "[] \n"), r"[,\s]+")
    try:
        if not hasattr(column.type, "value_field"):
            return column.cast(pa.float64(), safe=False).to_numpy()
        if column.null_count or len(pc.list_value_length(column).unique()) > 1:
            return None
        return pc.list_flatten(column).cast(pa.float32(), False).to_numpy().reshape(len(column), -1)
    except pa.ArrowException:
        return None


def fault(column: Any) -> str:
    """Say where a column fails to give finite numbers. Rows count from 1, after any header."""
    if (found := numbers(column)) is not None:
        with np.errstate(over="ignore"):
            finite = np.isfinite(found.astype(np.float32).reshape(len(found), -1)).all(1)
        return f"a missing or infinite value in row {finite.argmin() + 1}"
    for row, cell in enumerate(np.asarray(column, dtype=object), 1):
        if isinstance(cell, np.ndarray | list) or str(cell).startswith("["):
            break
        if cell is not None and not _NUMBER.fullmatch(str(cell)):
            return f"{str(cell)[:40]!r} in row {row}, which is no number"
    return "vectors that are missing, cut short, of unequal lengths or not of numbers"


def holds_words(column: Any) -> bool:
    """Whether a column is text, such as file names or remarks, and not numbers with a slip."""
    if numbers(column) is not None:
        return getattr(column, "null_count", 0) == len(column)
    cells = [cell for cell in np.asarray(column, dtype=object).flat if cell is not None]
    words = [c for c in cells if isinstance(c, str | bytes) and not _NUMERIC.fullmatch(str(c))]
    return len(words) > len(cells) / 2


def _is_text(column: Any) -> bool:
    return column.type in (pa.string(), pa.large_string())


def _arrays(path: Path) -> list[tuple[str, Any]]:
    with path.open("rb") as file:
        found = np.load(file, allow_pickle=False)
        if not isinstance(found, np.ndarray):
            return [(name, np.atleast_1d(found[name])) for name in found]
    if found.dtype.names:
        return [(name, found[name]) for name in found.dtype.names]
    if found.ndim not in (1, 2):
        raise ValueError(f"its shape is {found.shape}, and not (rows, features).")
    return [(str(i), column) for i, column in enumerate(np.atleast_2d(found.T))]


def _parquet(path: Path) -> list[tuple[str, Any]]:
    table = pyarrow.parquet.read_table(path, page_checksum_verification=True)
    pairs = zip(table.column_names, table.columns, strict=True)
    return [pair for pair in pairs if not re.fullmatch(r"__index_level_\d+__", pair[0])]  # pandas'


def _text(path: Path, delimiters: str) -> list[tuple[str, Any]]:
    rows = _without_footer(spreadsheets.rows(path, delimiters))
    if not (top := list(islice(rows, 30))):
        return []
    usual = median_low(_width(cells) for _, cells in top[len(top) // 2 :])
    header = _take_header(top, usual)
    width = _width(header) or usual
    cells = _with_decimal_points(_cells(path, chain(top, rows), width))
    pairs: list[tuple[str, Any]] = []
    for place in range(width):
        column = cells.take(np.arange(place, len(cells), width))
        name = "".join(header[place : place + 1]).strip()
        if name or column.null_count < len(column):  # a spreadsheet leaves empty columns
            unnamed = f"Unnamed: {len(pairs)}" if header else str(len(pairs))
            pairs.append((name or unnamed, pa.chunked_array([column])))
    return pairs


def _width(cells: list[str]) -> int:
    return max((count for count, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _is_comment(cells: list[str]) -> bool:
    """Whether a row starts as NumPy's header and footer do."""
    return cells[0].strip().partition(" ")[0] == "#"


def _without_footer(rows: Iterator[Row]) -> Iterator[Row]:
    """Leave out the comments that end a file. In a column of text, "# 7" may start a true row."""
    comments: list[Row] = []
    last: list[str] = []
    for line, cells in rows:
        if _is_comment(cells) and (len(cells) != len(last) or _NUMERIC.fullmatch(last[0].strip())):
            comments.append((line, cells))
        else:
            yield from [*comments, (line, cells)]
            comments, last = [], cells


def _take_header(top: list[Row], width: int) -> list[str]:
    """Remove any titles and the header from the first rows, and return the header, if any."""
    while top:
        cells = [cell.strip() for cell in top[0][1]]
        if comment := _is_comment(cells):
            cells = cells[1:] if cells[0] == "#" else [cells[0].lstrip("# "), *cells[1:]]
        found = [cell for cell in cells if _NUMERIC.fullmatch(cell)]
        # A header has no numbers, unless they count the columns, as pandas' default names do.
        names = found in ([str(start + i) for i in range(len(found))] for start in (0, 1))
        title = _width(cells) <= width / 2 and not _NUMERIC.fullmatch("".join(cells[:1]))
        if not (names or comment or title):
            break
        del top[0]
        if names and (_width(cells) == width or (_width(cells) > width and not comment)):
            return cells
    return []


def _cells(path: Path, rows: Iterator[Row], width: int) -> pa.Array:
    """Return the cells of all rows in turn, with null for an empty one."""
    parts = []
    for line, cells in rows:
        if len(cells) < width or any(map(str.strip, cells[width:])):
            raise ValueError(f"Line {line} of {path} has {len(cells)} cells, and not {width}.")
        parts.append(pa.array(cells[:width], pa.large_string()))
    text = pc.utf8_trim_whitespace(pa.chunked_array(parts, pa.large_string()).combine_chunks())
    return pc.if_else(pc.equal(text, ""), None, text)


def _with_decimal_points(cells: pa.Array) -> pa.Array:
    """Commas are decimal marks if no number has a point, and some comma cannot part thousands."""

    def some(pattern: str) -> bool:
        return bool(pc.any(pc.match_substring_regex(cells[:100_000], pattern)).as_py())

    if some(r"^[-+]?\d*\.\d+$") or not some(r"^[-+]?(0,\d+|\d+,(\d\d?|\d{4,})([eE][-+]?\d+)?)$"):
        return cells
    return pc.replace_substring_regex(cells, r"^([-+]?\d+),(\d+([eE][-+]?\d+)?)$", r"\1.\2")
