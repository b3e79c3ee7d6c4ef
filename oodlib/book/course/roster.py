"""Read the names of a class, from a plain list or from the export of a gradebook."""

import logging
import re
import unicodedata
from pathlib import Path

from oodlib._utils import spreadsheets
from oodlib._utils.spreadsheets import Row

#: The columns that make a name, also as Canvas and Moodle call them. The first found is used.
_NAMES = (
    ["name"],
    ["student"],
    ["student name"],
    ["full name"],
    ["first name", "last name"],
    ["first name", "surname"],
)
#: How the rows start that gradebooks and spreadsheets put below the students.
_FOOTER = re.compile(r"(?i)student, test|(grand )?(totals?|sum|count|average)( ?\d.*)?|.*:( .*)?")
log = logging.getLogger(__name__)


def read(path: Path, column: str = "name") -> list[str]:
    """Return a table's column as text. Any rows above its header are skipped."""
    rows = list(spreadsheets.rows(path))
    wanted = _tidy(column).casefold()
    for names in _NAMES if wanted == "name" else [[wanted]]:
        for start, (_, cells) in enumerate(rows):
            header = [_tidy(cell).casefold() for cell in cells]
            if set(names) <= set(header):
                if header.count(names[0]) > 1:
                    raise ValueError(f"{path} has two columns called {names[0]!r}. Rename one.")
                return _names(path, header, names, _students(path, rows[start + 1 :]))
    raise ValueError(
        f"{path} has no column called {column!r}. Add that header, or use --column to name the "
        "one that tells the students apart."
    )


def _tidy(text: str) -> str:
    text = unicodedata.normalize("NFKC", text)
    visible = (c for c in text if c.isspace() or unicodedata.category(c) != "Cc")
    return " ".join("".join(visible).split())


def _students(path: Path, rows: list[Row]) -> list[Row]:
    """Drop the footers, and the rest of Canvas's header, which ends with the points possible."""
    firsts = [_tidy(next(filter(str.strip, cells))) for _, cells in rows]
    start = firsts.index("Points Possible") + 1 if "Points Possible" in firsts else 0
    end = len(rows)
    while end > start and _FOOTER.fullmatch(firsts[end - 1]):
        end -= 1
        log.warning("Line %d of %s, %r, is no student.", rows[end][0], path, firsts[end])
    return rows[start:end]


def _names(path: Path, header: list[str], columns: list[str], rows: list[Row]) -> list[str]:
    lines: dict[str, int] = {}
    for line, cells in rows:
        where = f"Line {line} of {path}"
        if len(cells) < len(header) or any(map(str.strip, cells[len(header) :])):
            raise ValueError(
                f"{where} has {len(cells)} cells, and the header {len(header)}. Remove it if it "
                "is no student, and put quotes around a name with a comma."
            )
        written = " ".join(cells[header.index(column)] for column in columns)
        if len(written.strip().splitlines()) > 1:
            raise ValueError(f"{where} has a name of several lines. Is a quote not closed?")
        name = _tidy(written)
        if not any(map(str.isalnum, name)) or name.casefold() == " ".join(columns):
            raise ValueError(f"{where} has no student in the column {columns[0]!r}.")
        if lines.setdefault(name, line) != line:
            raise ValueError(
                f"{where} repeats {name!r} from line {lines[name]}. Remove one, or use --column "
                "to name a column that tells the students apart."
            )
    if not lines:
        raise ValueError(f"{path} lists no students.")
    return list(lines)
