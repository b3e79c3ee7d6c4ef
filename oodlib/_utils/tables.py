"""Tables: what their keys and intervals are, and CSV in which text stays text."""

import io
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from oodlib._utils.names import check_name

# A spreadsheet would run text that starts like this as a formula, so it is stored after a quote.
_FORMULA = r"^(?=['=+\-@\t\r])"


def declaring(table: pd.DataFrame, keys: Sequence[str], **intervals: Sequence[str]) -> pd.DataFrame:
    """Note a table's keys and intervals on it. pandas hands the note on to tables made from it."""
    table.attrs |= {"keys": list(keys), "intervals": intervals}
    return table


def declaration(
    name: str,
    table: pd.DataFrame,
    keys: Sequence[str] | None,
    intervals: Mapping[str, Sequence[str]] | None,
) -> dict[str, Any]:
    """Check a table's keys and intervals. One not given comes from its note, if that still fits."""
    if keys is None and "keys" in table.attrs:
        noted = [key for key in table.attrs["keys"] if key in table]
        keys = noted if _tell_apart(table, noted) else None
    if intervals is None:
        notes = table.attrs.get("intervals", {})
        intervals = {x: ends for x, ends in notes.items() if {x, *ends} <= {*table}} or None
    found: dict[str, Any] = {}
    if keys is not None:
        found["keys"] = keys = [keys] if isinstance(keys, str) else list(keys)
        for key in keys:
            check_name(f"column of the table {name!r}:", key, map(str, table))
        if not _tell_apart(table, keys):
            raise ValueError(f"The keys {keys} do not tell the rows of the table {name!r} apart.")
    if intervals is not None:
        found["intervals"] = {figure: list(ends) for figure, ends in intervals.items()}
        for figure, ends in intervals.items():
            if isinstance(ends, str) or len(ends) != 2:
                raise ValueError(f"The interval of {figure!r} must name two columns, not {ends!r}.")
            for column in (figure, *ends):
                check_name(f"column of the table {name!r}:", column, map(str, table))
    return found


def _tell_apart(table: pd.DataFrame, keys: list[str]) -> bool:
    return not table[keys].astype(str).duplicated().any() if keys else len(table) < 2


def group_of(groups: Mapping[str, Sequence[str]], sets: Collection[str]) -> dict[str, str]:
    """Check groups of these OOD sets, and return the group of each set that has one."""
    if not isinstance(groups, Mapping):
        raise TypeError('Give each group a name, as in groups={"near": ["cifar100"]}.')
    found: dict[str, str] = {}
    for group, names in groups.items():
        for name in [names] if isinstance(names, str) else names:
            check_name(f"OOD set in the group {group!r}:", str(name), map(str, sets))
            if found.setdefault(name, group) != group:
                raise ValueError(f"{name!r} is in two groups, {found[name]!r} and {group!r}.")
    return found


def as_csv(table: pd.DataFrame) -> str:
    """Return a table as CSV, to six significant digits, with no cell that is a formula."""
    safe = table.replace(_FORMULA, "'", regex=True)
    return safe.to_csv(index=False, float_format="%.6g", lineterminator="\n")


def read_table(path: Path | io.BytesIO) -> pd.DataFrame:
    """Read what :func:`as_csv` made."""
    table = pd.read_csv(path, keep_default_na=False, na_values=[""])
    return table.replace(r"^'", "", regex=True)
