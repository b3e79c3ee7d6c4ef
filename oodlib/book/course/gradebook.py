"""A marking's table, which takes over what the teacher typed into the earlier ones.

Beside each gradebook lies a record of its rows without anything typed. A cell that differs from the
record is the teacher's. The record also has each mark's *basis*, a digest of the work that it is
for, so that a typed mark is never passed on to other work.
"""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import nbformat
import pandas as pd
from nbformat import NotebookNode

from oodlib._utils import spreadsheets
from oodlib._utils.tables import as_csv
from oodlib.book.course import grading

Row = dict[str, Any]
FILE, _RECORD, _FORMAT = "gradebook.csv", ".marking.json", 2
_LABELS = ("setting", "file", "marked")
_FORMAT_1_NOTES = r"(missing|not a readable notebook|not marked: .*copy|crashed or hung, .*run"
_FORMAT_1_NOTES += r"|\S+ ran for over \d+ s|one of several hand-ins|; )*"


class _Typed(NamedTuple):
    value: str
    file: str
    basis: str | None


def row(graded: NotebookNode, file: str, marked: str, notes: list[str]) -> Row:
    """Return a hand-in's row, with nothing typed."""
    course, points = graded.metadata.course, grading.points(graded)
    return {
        "name": course.name,
        **{question: "" if p is None else f"{p:g}" for question, p in points.items()},
        "automatic": f"{sum(filter(None, points.values())):g}",
        "total": "",
        "file": file,
        "note": "; ".join(notes),
        "setting": " ".join(f"{name}={value}" for name, value in course.setting.items()),
        "marked": marked,
        "basis": grading.basis(graded),
    }


def markings(course: Path) -> dict[int, Path]:
    """Return a course's markings by their numbers, in order."""
    found = [path for path in course.glob("marks-*") if path.name[6:].isdecimal()]
    return dict(sorted((int(path.name[6:]), path) for path in found))


def earlier(course: Path, keys: Collection[NotebookNode]) -> list[list[tuple[Row, Row]]]:
    """Return each gradebook's rows, each as it is now and as it was recorded."""
    found = []
    for folder in markings(course).values():
        if (folder / FILE).exists():
            rows = _read(folder / FILE)
            if (folder / _RECORD).exists():
                record = json.loads((folder / _RECORD).read_bytes())
            else:
                record = {"format": _FORMAT, "rows": list(_from_format_1(folder, rows, keys))}
            if record["format"] > _FORMAT:
                raise ValueError(f"A newer oodlib made {folder}. Upgrade this one.")
            recorded = {_label(row): row for row in record["rows"]}
            found.append([(row, recorded.get(_label(row), {})) for row in rows])
    return found


def write(folder: Path, rows: list[Row], before: list[list[tuple[Row, Row]]]) -> None:
    """Write a gradebook with all that was typed into those :func:`earlier`, and its record."""
    typed: dict[str, dict[str, list[_Typed]]] = defaultdict(lambda: defaultdict(list))
    for now, recorded in (pair for gradebook in before for pair in gradebook):
        for column, value in _typed(now, recorded).items():
            basis = recorded.get("basis", {}).get(column)
            typed[_who(now)][column].append(_Typed(value, now["file"], basis))
    shown = [_filled(row, typed[_who(row)]) for row in rows]
    # The teacher's own rows, and those of files that are gone, stay as they are.
    others = typed.keys() - map(_who, rows)
    shown += [now for gradebook in before[-1:] for now, _ in gradebook if _who(now) in others]
    cells = [{c: _cell(value) for c, value in row.items() if c != "basis"} for row in shown]
    text = as_csv(pd.DataFrame(cells, dtype=object))
    (folder / FILE).write_bytes(text.encode("utf-8-sig", errors="replace"))
    (folder / _RECORD).write_text(json.dumps({"format": _FORMAT, "rows": rows}))


def _filled(row: Row, typed: dict[str, list[_Typed]]) -> Row:
    """Return a row with what was typed. ``row`` becomes its record, which has None there."""
    kept, notes = {}, [row["note"]]
    for column, cells in typed.items():
        basis = row.get("basis", {}).get(column)
        cell = max(reversed(cells), key=lambda c: (c.basis == basis, c.file == row["file"]))
        if cell.basis == basis:
            kept[column] = cell.value
        elif cell.value and not _same(cell.value, row.get(column, "")):
            notes.append(f"{column}: you typed {cell.value} before the work changed")
    row["note"] = "; ".join(filter(None, notes))
    marks = [_number((row | kept)[question]) for question in row.get("basis", ())]
    row["total"] = f"{sum(filter(None, marks)):g}" if marks and None not in marks else ""
    shown = row | kept
    row |= dict.fromkeys(kept)
    return shown


def _typed(now: Row, recorded: Row) -> Row:
    own = {c: value for c, value in now.items() if not _same(value, recorded.get(c, ""))}
    # Three columns are written anew each time, so what was typed there moves to a comment.
    moved = [own.pop("note", "")]
    total = sum(_number(now.get(question, "")) or 0 for question in recorded.get("basis", ()))
    for column in ("automatic", "total"):
        if (value := own.pop(column, "")) and not _same(value, f"{total:g}"):
            moved.append(f"{column} {value}")
    if any(moved):
        own["comment"] = "; ".join(filter(None, [now.get("comment"), *moved]))
    # A student's name is the roster's, and a spreadsheet may have rounded one that is a number.
    return {c: value for c, value in own.items() if not (c == "name" and now["setting"])}


def _read(path: Path) -> list[Row]:
    for other in path.parent.glob("gradebook.*"):
        if other.stat().st_mtime > path.stat().st_mtime:
            raise ValueError(f"{other} is newer than {FILE}. Save it as that, or move it away.")
    table = [[c.removeprefix("'") for c in cells] for _, cells in spreadsheets.rows(path)]
    if not (header := next((cells for cells in table if set(_LABELS) <= set(cells)), None)):
        raise ValueError(
            f"{path} needs the columns {', '.join(_LABELS)} to say whose marks it holds. Put them "
            "back, or move it away."
        )
    width, rows = max(map(len, table)), table[table.index(header) + 1 :]
    header, *rows = ([*cells, *[""] * (width - len(cells))] for cells in [header, *rows])
    header = [c if c and c not in header[:n] else f"column {n + 1}" for n, c in enumerate(header)]
    return [dict(zip(header, cells, strict=True)) for cells in rows]


def _from_format_1(folder: Path, rows: list[Row], keys: Collection[NotebookNode]) -> Iterator[Row]:
    """Format 1 kept no record, but its marked notebooks tell the same."""
    blanks = [grading.merged(key, []) for key in keys]
    students = {_who(row(blank, "", "", [])): blank for blank in blanks}
    for now in rows:
        note = now.get("note", "")
        recorded = {column: now[column] for column in _LABELS}
        if graded := students.get(_who(now)):
            if (folder / now["marked"]).is_file():
                graded = nbformat.read(folder / now["marked"], 4)
            recorded = row(graded, "", "", []) | recorded
        yield recorded | {"note": note if re.fullmatch(_FORMAT_1_NOTES, note) else ""}


def _who(row: Row) -> str:
    """A student is known by their seed, which a new name leaves as it is."""
    seed = re.search(r"\bseed=\d+", row["setting"])
    return seed[0] if seed else row["file"] or row.get("name", "")


def _label(row: Row) -> str:
    """Tell the rows apart by ASCII alone, which survives a spreadsheet's choice of encoding."""
    return re.sub(r"(?a)\W", "", "".join(row[column] for column in _LABELS))


def _number(text: str) -> float | None:
    return float(text.replace(",", ".")) if re.fullmatch(r"-?\d*[.,]?\d+", text.strip()) else None


def _same(text: str, recorded: str | None) -> bool:
    return text == recorded or _number(text) == _number(recorded or "") is not None


def _cell(text: str) -> str | float:
    """A negative number is no formula, and so needs no quote."""
    return pd.to_numeric(text) if re.fullmatch(r"-\d+(\.\d+)?", text) else text
