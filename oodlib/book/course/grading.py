"""Run one hand-in, and give it points by its key.

The tests, parameters and given cells come from the key. The right values never enter the kernel
that runs a student's code: it reports its own, and they are compared here.
"""

import copy
import json
import logging
import re
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from nbformat import NotebookNode, v4
from nbgrader import preprocessors
from nbgrader.utils import is_grade, is_solution

from oodlib._utils import writing
from oodlib.book import exercises
from oodlib.book.course.sandbox import Sandbox
from oodlib.workflow.kernels import LocalKernel

_MOST_OUTPUTS, _MOST_TEXT = 50, 5_000
_TO_COPY = (
    preprocessors.ClearSolutions,
    preprocessors.ClearHiddenTests,
    preprocessors.ClearOutput,
    preprocessors.LockCells,
    preprocessors.ComputeChecksums,
)


class _Execute(preprocessors.Execute):
    """Notes the cells that ended, and keeps little of what a loop prints."""

    def on_cell_executed(self, **event: Any) -> None:
        super().on_cell_executed(**event)
        event["cell"].metadata["ended"] = True

    def output(self, outs: list[Any], msg: dict[str, Any], *where: Any) -> Any:
        needed = msg["msg_type"] == "error" or msg["content"].get("metadata", {}).get("reported")
        if len(outs) >= _MOST_OUTPUTS and not needed:
            return None
        if msg["msg_type"] == "stream":
            msg["content"]["text"] = msg["content"]["text"][:_MOST_TEXT]
        return super().output(outs, msg, *where)


def student_copy(key: NotebookNode) -> NotebookNode:
    """Take the solutions, marking notes, hidden tests and outputs out of a key."""
    notebook = copy.deepcopy(key)
    for step in _TO_COPY:
        notebook, _ = step().preprocess(notebook, {})
    return notebook


def merged(key: NotebookNode, handed: list[NotebookNode]) -> NotebookNode:
    """Return the key with all that a student wrote in place of the solutions."""
    notebook = student_copy(key)
    blanks = {_id(cell): cell for cell in notebook.cells}
    solved, _ = preprocessors.ClearOutput().preprocess(copy.deepcopy(key), {})
    given = {_id(cell): cell for cell in solved.cells}
    # A cell that has lost its metadata is known by its id or by its text.
    names = {sign: name for name, cell in blanks.items() for sign in (cell.id, cell.source)}
    own: dict[str | None, list[NotebookNode]] = defaultdict(list)
    above, strayed = None, False
    for cell in handed:
        name = _id(cell) or names.get(cell.get("id")) or names.get(cell.source)
        above = name if name in blanks else above
        blank = blanks.get(name, v4.new_raw_cell())
        changed = cell.source.split() != blank.source.split()
        if is_solution(blank):
            own[above].append(_bare(cell, answer=is_grade(blank) and changed))
        elif changed:
            strayed = True
            if name not in blanks:
                own[above].append(_bare(cell))
            elif blank.cell_type != "code":
                own[above].append(_bare(cell, note="given text was changed"))
            elif is_grade(blank) or set(blank.source.split("\n")) - set(cell.source.split("\n")):
                note = "given code was changed, so the key's ran"
                given[name].metadata["note"] = note
                own[above].append(v4.new_raw_cell(cell.source))
            else:  # lines were only added, such as an import
                given[name].source = cell.source
    notebook.cells = own[None]
    for name, cell in given.items():
        if not is_solution(cell):
            notebook.cells += [cell, *own[name]]
        elif is_grade(cell):
            in_place = any(mine.metadata.get("answer") for mine in own[name])
            cell.metadata["answered"] = in_place or strayed
            if not in_place:
                cell.metadata["note"] = "look for it in other cells" if strayed else "no answer"
            rubric = v4.new_markdown_cell(f"**Marking notes.** {cell.source}")
            notebook.cells += [*own[name], NotebookNode(rubric | {"metadata": cell.metadata})]
        else:
            notebook.cells += own[name]
    return notebook


def grade(
    notebook: NotebookNode, key: NotebookNode, timeout: int | None, sandbox: Sandbox | None
) -> list[str]:
    """Run a notebook, leave an error in each test that fails, and return notes on all that did."""
    trouble = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as room:
        kernel = sandbox.kernel(Path(room).resolve()) if sandbox else LocalKernel
        runner = _Execute(timeout=timeout, kernel_manager_class=kernel, shutdown_kernel="immediate")
        runner.log = logging.Logger("marking", logging.CRITICAL)
        try:
            runner.preprocess(notebook, {"metadata": {"path": room}})
        except Exception:  # whatever one student's code does, the others are still marked
            if not runner.code_cells_executed:
                raise
            trouble = ["crashed, hung or ran out of memory"]
    solved = {_id(cell): cell for cell in key.cells}
    for cell in filter(is_grade, notebook.cells):
        if not (is_solution(cell) or _errors(cell)) and (fault := _fault(cell, solved[_id(cell)])):
            text = "The test did not report the key's values."
            cell.outputs.append(v4.new_output("error", ename=fault, evalue=text, traceback=[text]))
    return trouble + _notes(notebook)


def points(graded: NotebookNode) -> dict[str, float | None]:
    """Give each question its points. A written answer gets none yet, unless there is none."""
    found: dict[str, float | None] = {}
    for cell in filter(is_grade, graded.cells):
        most = cell.metadata.nbgrader.points
        if is_solution(cell):
            earned = None if cell.metadata.answered else 0
        else:
            earned = most if cell.metadata.get("ended") and not _errors(cell) else 0
        found[f"{_id(cell)} ({most:g})"] = earned
    return found


def basis(graded: NotebookNode) -> dict[str, str]:
    """Digest the work for each question: all the text, or the code above a test and its points."""
    found: list[Any] = []
    code: list[str] = []
    own = [cell for cell in graded.cells if not _id(cell)]
    text = [c.source for c in own if c.cell_type == "markdown" or c.metadata.get("answer")]
    for cell in graded.cells:
        if is_grade(cell):
            found.append(
                " ".join(text).split() if is_solution(cell) else [*code, not _errors(cell)]
            )
        elif not _id(cell) and cell.cell_type == "code" and cell.source.strip():
            code.append(cell.source)
    digests = (writing.checksum(json.dumps(work).encode()) for work in found)
    return dict(zip(points(graded), digests, strict=True))


def _bare(cell: NotebookNode, **metadata: Any) -> NotebookNode:
    if cell.cell_type == "code":
        return v4.new_code_cell(cell.source, metadata=metadata)
    images = cell.get("attachments", {})
    return v4.new_markdown_cell(cell.source, metadata=metadata, attachments=images)


def _fault(test: NotebookNode, solved: NotebookNode) -> str | None:
    if not test.metadata.get("ended"):
        return "NotRun"
    if any(exercises.NOT_ANSWERED in output.get("text", "") for output in test.outputs):
        return "NotAnswered"
    return None if exercises.same_report(test, solved) else "WrongAnswer"


def _notes(graded: NotebookNode) -> list[str]:
    """Name each error and each change to a given cell, under the question that follows it."""
    causes: dict[str | None, list[str]] = defaultdict(list)
    for place, cell in enumerate(graded.cells):
        question = next(map(_id, filter(is_grade, graded.cells[place:])), "at the end")
        for cause in [*_errors(cell), cell.metadata.get("note")]:
            if cause and cause not in causes[question]:
                causes[question].append(cause)
    return [f"{question}: {', '.join(found)}" for question, found in causes.items()]


def _errors(cell: NotebookNode) -> list[str]:
    errors = [output for output in cell.get("outputs", []) if output.output_type == "error"]
    # From Python 3.13, that is the name of a syntax error at the end of a cell.
    names = (error.ename.replace("_IncompleteInputError", "SyntaxError") for error in errors)
    return [re.sub(r"\W", "", name)[:40] or "Error" for name in names]


def _id(cell: NotebookNode) -> str | None:
    return cell.metadata.get("nbgrader", {}).get("grade_id")
