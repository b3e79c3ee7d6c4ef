"""Mark a week's hand-ins into a new folder, which appears whole or not at all."""

import copy
import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import nbformat
from nbformat import NotebookNode

from oodlib._utils import writing
from oodlib.book.course import gradebook, grading, hand_out
from oodlib.book.course.sandbox import Sandbox


def mark(
    folder: Path, sandbox: Sandbox | None, timeout: int = 30, tell: Callable[[str], None] = print
) -> Path:
    """Mark ``folder/handed_in`` into a new ``folder/marks-N``, and return its gradebook."""
    if not (keys := hand_out.keys(folder)):
        raise FileNotFoundError(f"{folder} has no keys. Give a folder that `hand-out` made.")
    handed: dict[str | None, list[str]] = defaultdict(list)
    for path in sorted((inbox := folder / "handed_in").rglob("*")):
        name = path.relative_to(inbox)
        if path.is_file() and not any(part.startswith(".") for part in name.parts):
            handed[_whose(path, name, keys)].append(name.as_posix())
    with writing.exclusive(folder, "course"):
        gradebook.earlier(folder, keys.values())  # to refuse a damaged one before the work
        first = next(iter(keys.values()))
        if notes := grading.grade(copy.deepcopy(first), first, timeout, sandbox):
            raise RuntimeError(
                f"A key itself fails here ({'; '.join(notes)}). It may need more --timeout or "
                "--memory, something outside the sandbox, or the oodlib that handed it out."
            )
        rows, notebooks = [], {}
        for code, key in keys.items():
            for count, file in enumerate(handed[code] or [""], 1):
                graded, notes = _graded(key, inbox / file if file else None, timeout, sandbox)
                notes += ["one of several hand-ins"] if handed[code][1:] else []
                marked = file and hand_out.file_name(key, f"-{count}" if count > 1 else "")
                if marked:
                    notebooks[marked] = nbformat.writes(graded).encode(errors="replace")
                rows.append(row := gradebook.row(graded, file, marked, notes))
                tell(f"{row['name']}: {row['automatic']} {row['note']}".strip())
        for file in handed[None]:
            note = "not marked: it is no student's copy"
            rows.append({"file": file, "note": note, "setting": "", "marked": ""})
            tell(f"{file}: {note}")
        output = folder / f"marks-{max(gradebook.markings(folder), default=0) + 1}"
        with writing.scratch(output) as scratch:
            scratch.mkdir()
            for marked, data in notebooks.items():
                (scratch / marked).write_bytes(data)
            gradebook.write(scratch, rows, gradebook.earlier(folder, keys.values()))
            scratch.rename(output)
    return output / gradebook.FILE


def _whose(path: Path, name: Path, keys: dict[str, NotebookNode]) -> str | None:
    """Go by the code in the file's name or folder or, if it was renamed, in its metadata."""
    if found := [code for code in keys if code in str(name)]:
        return found[0]
    try:
        code = json.loads(path.read_bytes())["metadata"]["course"]["code"]
        return code if code in keys else None
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None


def _graded(
    key: NotebookNode, path: Path | None, timeout: int, sandbox: Sandbox | None
) -> tuple[NotebookNode, list[str]]:
    if path is None:
        return grading.merged(key, []), ["missing"]
    if path.is_symlink():  # out of an archive, it could lead to the key
        return grading.merged(key, []), ["a link, and not a notebook"]
    try:
        notebook = grading.merged(key, nbformat.reads(path.read_text("utf-8-sig"), 4).cells)
        nbformat.writes(notebook).encode()
    except Exception:  # a damaged notebook fails in many ways
        return grading.merged(key, []), ["not a readable notebook"]
    return notebook, grading.grade(notebook, key, timeout, sandbox)
