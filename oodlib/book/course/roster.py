"""Read the students of a class, from a plain list or from the export of a gradebook."""

import logging
import re
import unicodedata
from collections.abc import Mapping
from difflib import SequenceMatcher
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
#: The headers of columns that tell a student apart, whatever their name.
_IDS = re.compile(
    r"(student|sis|sis user|sis login|user)?[ _]?id([ _]number)?|student[ _](number|no\.?)"
    r"|(student[ _])?e-?mail([ _]address)?|username|login"
)
#: How the rows start that gradebooks and spreadsheets put below the students.
_FOOTER = re.compile(
    r"(?i)student, test|(grand )?(totals?|sum|count|average)( ?\d.*)?|\d+ students?\b.*|.*:( .*)?"
)
#: For each name, the student's entries in those columns.
Students = dict[str, dict[str, str]]
log = logging.getLogger(__name__)


def read(path: Path, column: str = "name") -> Students:
    """Return the names in a table's column, with their ids. Rows above its header are skipped."""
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


def _names(path: Path, header: list[str], columns: list[str], rows: list[Row]) -> Students:
    lines: dict[str, int] = {}
    students: Students = {}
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
        entries = zip(header, (_tidy(cell).casefold() for cell in cells), strict=False)
        students[name] = {
            title: cell
            for title, cell in entries
            if _IDS.fullmatch(title) and title not in columns and any(map(str.isalnum, cell))
        }
    if not lines:
        raise ValueError(f"{path} lists no students.")
    return students


def corrections(known: Students, now: Students, renamed: Mapping[str, str]) -> dict[str, str]:
    """Pair each name that has left the roster with its correction, or refuse if it may have one."""
    found = {
        old: new
        for old, new in renamed.items()
        if old in known.keys() - now.keys() and new in now.keys() - known.keys()
    }
    gone = [name for name in known if name not in now and name not in found]
    come = [name for name in now if name not in known and name not in found.values()]
    same = {(a, b): _same_student(a, b, known[a], now[b]) for a in gone for b in come}
    sure = [pair for pair in same if same[pair]]
    for old, new in sure:
        if [pair for pair in sure if old in pair or new in pair] == [(old, new)]:
            found[old] = new
    for (old, new), verdict in same.items():
        if verdict is not False and old not in found and new not in found.values():
            raise ValueError(
                f"The roster has lost {old!r} and gained {new!r}. For one student under two "
                "names, pass --rename OLD NEW. For two students, put the lost row back."
            )
    return found


def _same_student(old: str, new: str, before: dict[str, str], now: dict[str, str]) -> bool | None:
    """Go by the ids or, without any, by the spelling. ``None`` where that leaves a doubt."""
    respelt = _spelling(old) == _spelling(new)
    if not (shared := before.keys() & now.keys()):
        return respelt or None
    if not (equal := [now[title] for title in shared if now[title] == before[title]]):
        return None if respelt else False
    # A short id may be a row's number, which the next student in that row gets too.
    near = len(equal) == len(shared) and SequenceMatcher(None, old, new).ratio() >= 0.5
    return respelt or near or max(map(len, equal)) > 3 or None


def _spelling(name: str) -> list[str]:
    """Leave out what cannot make another name: case, accents, punctuation and the words' order.

    Nor does the order of a long word's inner letters, as in "Turnig". Another letter does.
    """
    plain = re.sub(r"[\u0300-\u036f'\u2019]", "", unicodedata.normalize("NFKD", name.casefold()))
    return sorted(
        word[0] + "".join(sorted(word[1:-1])) + word[-1]
        if re.fullmatch("[a-z]{6,}", word)
        else word
        for word in re.split(r"[\s.,-]+", plain)
        if word
    )
