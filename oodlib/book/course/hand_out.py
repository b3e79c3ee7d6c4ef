"""Make each student's key, which is the solved assignment with their own setting, and copy."""

import copy
import hashlib
import itertools
import random
import re
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jupytext
import nbformat
import papermill
from nbformat import NotebookNode

from oodlib._utils import project, writing
from oodlib._utils.names import check_name
from oodlib.book import exercises
from oodlib.book.course import grading, roster
from oodlib.workflow.kernels import LocalKernel


def hand_out(
    assignment: str,
    students: roster.Students,
    folder: Path,
    renamed: Mapping[str, str],
    tell: Callable[[str], None] = print,
) -> None:
    """Write the keys and copies that ``folder`` lacks. ``renamed`` maps old names to new ones."""
    master = _master(assignment)
    choices = master.metadata.pop("choices", {})
    settings = [dict(zip(choices, s, strict=True)) for s in itertools.product(*choices.values())]
    random.Random(0).shuffle(settings)
    with writing.exclusive(folder, "course"):
        known = {key.metadata.course.name: key for key in keys(folder).values()}
        if others := {key.metadata.course.assignment for key in known.values()} - {assignment}:
            raise FileExistsError(f"{folder} holds {min(others)}. Choose another folder with -o.")
        before = {name: key.metadata.course.get("ids", {}) for name, key in known.items()}
        for old, new in roster.corrections(before, students, renamed).items():
            known[new] = known.pop(old)
            _update(folder, known[new], new, students[new])
            tell(f"{old} is now {new}, and keeps their copy.")
        tried = False
        for name, ids in students.items():
            if name in before and ids.items() - before[name].items():
                _update(folder, known[name], name, ids)
            elif name not in known:
                code, seed = _unused_code(f"{assignment} {name}", list(known.values()))
                setting = settings[len(known) % len(settings)] | {"seed": seed}
                known[name] = _solved(master, assignment, setting)
                known[name].metadata.course = nbformat.from_dict(
                    {"assignment": assignment, "name": name, "code": code, "setting": setting}
                    | {"number": len(known), "ids": ids}
                )
                if not tried:
                    _try_marking(known[name])
                    tried = True
            file = file_name(key := known[name])
            for part, notebook in [("keys", key), ("copies", grading.student_copy(key))]:
                if not (path := folder / part / file).exists():
                    writing.write(path, nbformat.writes(notebook).encode(), "course")
            tell(f"{name}: {file}")
        (folder / "handed_in").mkdir(exist_ok=True)


def keys(folder: Path) -> dict[str, NotebookNode]:
    """Return the keys by their students' codes, in the order in which they were handed out."""
    found = [nbformat.read(path, 4) for path in (folder / "keys").glob("[!.]*.ipynb")]
    found = [key for key in found if "course" in key.metadata]
    found.sort(key=lambda key: key.metadata.course.number)
    return {key.metadata.course.code: key for key in found}


def file_name(key: NotebookNode, ending: str = "") -> str:
    """Return the name of a student's key, copy and marked notebook."""
    course = key.metadata.course
    plain = "_".join(re.findall(r"\w+", course.name))[:40]
    return f"{course.assignment}-{plain}-{course.code}{ending}.ipynb"


def _update(folder: Path, key: NotebookNode, name: str, ids: dict[str, str]) -> None:
    before, course = file_name(key), key.metadata.course
    course.update(name=name, ids=course.get("ids", {}) | ids)
    for part in ("keys", "copies"):
        if (folder / part / before).exists():
            (folder / part / before).rename(folder / part / file_name(key))
    with writing.atomic(folder / "keys" / file_name(key)) as scratch:
        nbformat.write(key, scratch)


def _unused_code(text: str, known: list[NotebookNode]) -> tuple[str, int]:
    """Return a student's code and seed. No other student has the seed."""
    code = hashlib.sha256(text.encode()).hexdigest()[:8]
    seed = int(code, 16) % 10**6
    taken = any(key.metadata.course.setting.seed == seed for key in known)
    return _unused_code(code, known) if taken else (code, seed)


def _try_marking(key: NotebookNode) -> None:
    if notes := grading.grade(copy.deepcopy(key), key, None, None):
        raise ValueError(f"The solutions fail when run again ({'; '.join(notes)}). Use `seed`.")
    grading.grade(blank := grading.merged(key, grading.student_copy(key).cells), key, None, None)
    if free := [question for question, earned in grading.points(blank).items() if earned]:
        raise ValueError(f"A blank copy passes {', '.join(free)}. Test the answer there.")


def _master(assignment: str) -> NotebookNode:
    folder = project.root() / "book" / "assignments"
    if not (found := {path.stem: path for path in sorted(folder.glob("*.md"))}):
        raise FileNotFoundError(f"{folder} holds no assignments. A student edition has none.")
    check_name("assignment", assignment, found)
    master = jupytext.read(found[assignment], fmt="myst")
    master.metadata.pop("jupytext", None)
    names = [*master.metadata.get("choices", ()), "seed"]
    tagged = [cell for cell in master.cells if "parameters" in cell.metadata.get("tags", [])]
    code = [cell.source for cell in master.cells if cell.cell_type == "code" and cell not in tagged]
    fixed = [n for n in names if re.search(rf"(?m)^{n} *=(?!.*\b{n}\b)", "\n".join(code))]
    if fixed or not tagged:
        raise ValueError(
            f"{found[assignment]} would give everyone the same problem. Set "
            f"{', '.join(fixed or names)} in a cell tagged `parameters`, and in no other."
        )
    ids = [cell.metadata.get("nbgrader", {}).get("grade_id") for cell in master.cells]
    if twice := {name for name in ids if name and ids.count(name) > 1}:
        raise ValueError(f"{found[assignment]} gives two cells the grade_id {min(twice)}.")
    for cell in tagged:  # which the student's own will replace
        cell.source = "\n".join(f"{name} = None" for name in names)
    return master


def _solved(master: NotebookNode, assignment: str, setting: dict[str, Any]) -> NotebookNode:
    """Run the teacher's version, and fill in the nbgrader fields that its cells leave out."""
    with tempfile.TemporaryDirectory() as empty:
        try:
            key = papermill.execute_notebook(
                copy.deepcopy(master),
                None,
                setting,
                progress_bar=False,
                cwd=empty,
                kernel_manager_class=LocalKernel,
                shutdown_kernel="immediate",
            )
        except papermill.PapermillExecutionError as error:
            raise RuntimeError(
                f"The solutions of {assignment} fail with {setting}:\n\n{error.source}\n\n"
                f"{error.ename}: {error.evalue}"
            ) from error
    del key.metadata["papermill"]
    key.cells = [cell for cell in key.cells if "parameters" not in cell.metadata.tags]
    for number, cell in enumerate(key.cells):
        given = cell.metadata.get("nbgrader", {})
        usual = {"grade_id": f"{assignment}-{number}", "grade": "points" in given}
        usual |= {"solution": False, "locked": not given.get("solution"), "schema_version": 3}
        cell.metadata = nbformat.from_dict({"nbgrader": usual | given})
        cell.source = exercises.with_checksums(cell)
    return key
