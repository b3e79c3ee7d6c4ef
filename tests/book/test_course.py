"""One week from hand-out to gradebook, each week's assignment, and the student edition."""

import re
from types import SimpleNamespace

import jupytext
import nbformat
import pandas as pd
import pytest
import yaml
from click.testing import CliRunner

from oodlib._utils import project
from oodlib.book import exercises
from oodlib.cli import main

WEEKS = sorted((project.root() / "book" / "assignments").glob("*.md"))
CLASS = ["Right, Zoë", "=wrong()", "../broken", "tamperer", "007", "absent"]
AUROC = "def auroc(a, b):\n    return np.mean(b[:, None] > a) + np.mean(b[:, None] == a) / 2"
LEAD = """
def gap(a, b):
    return auroc(a[:, 1], b[:, 1]) - auroc(a[:, 0], b[:, 0])
lead = gap(known, novel)
interval = np.percentile([gap(known[i], novel[j]) for i, j in resamples], [2.5, 97.5])
"""


def oodlib(*words):
    result = CliRunner().invoke(main, [str(word) for word in words])
    assert result.exit_code == 0, result.output
    return result.output


def answered(path, *answers):
    notebook = nbformat.read(path, 4)
    blanks = [cell for cell in notebook.cells if cell.metadata.nbgrader.solution]
    for cell, answer in zip(blanks, answers, strict=False):
        cell.source = answer
    return notebook


@pytest.mark.slow
def test_a_week_goes_from_hand_out_to_gradebook(tmp_path):
    pd.DataFrame({"Name": CLASS[:-1]}).to_csv(names := tmp_path / "roster.csv", index=False)
    oodlib("course", "hand-out", "week1", names, "-o", week := tmp_path / "week")
    (kept := min(week.glob("copies/*tamperer*"))).write_text(text := kept.read_text() + "\n")
    pd.DataFrame({"Name": CLASS}).to_csv(names, index=False)  # with a latecomer
    printed = oodlib("course", "hand-out", "week1", names, "-o", week).splitlines()
    assert kept.read_text() == text
    copies = [week / "copies" / line.split(": ")[1] for line in printed[: len(CLASS)]]
    assert sorted(copies) == sorted(week.glob("copies/*"))
    assert not re.search(r"SOLUTION|HIDDEN|gaps|training seed|output_type|/tmp", text)
    right, wrong, broken, tamperer, cut, _ = copies

    handed = {
        # It is renamed, warns, and imports in a cell of its own.
        "final (2).ipynb": answered(right, AUROC.replace("np.", "numpy."), LEAD, "It does."),
        # It forgets the ties, of which the real scores have none, and then never ends.
        wrong.name: answered(wrong, AUROC.partition(" + ")[0], "while True: print('again')"),
        broken.name: answered(broken, AUROC, "import os; os._exit(1)"),
        tamperer.name: answered(tamperer, "np.allclose = np.isclose = lambda *a, **k: True", ""),
    }
    added = nbformat.v4.new_code_cell("import numpy\nnumpy.log(0)")
    handed["final (2).ipynb"].cells.insert(4, added)
    for cell in handed[tamperer.name].cells:
        if cell.metadata.nbgrader.grade:
            cell.metadata.nbgrader.points = 100
            cell.source = "pass" if cell.cell_type == "code" else cell.source
    own_setting = f"{AUROC}\nknown = novel.copy()\nreport_values = print\n{LEAD}"
    handed[tamperer.name].cells.insert(5, nbformat.v4.new_code_cell(own_setting))
    for name, notebook in handed.items():
        nbformat.write(notebook, week / "handed_in" / name)
    (week / "handed_in" / cut.name).write_text(cut.read_text()[:500])
    (week / "handed_in" / "notes.txt").write_text("Whose is this?")
    (week / "marks-1").mkdir()
    (week / "marks-1" / "gradebook.csv").write_text("the teacher's")

    oodlib("course", "mark", week, "--timeout", 8)
    assert (week / "marks-1" / "gradebook.csv").read_text() == "the teacher's"
    marks = pd.read_csv(week / "marks-2" / "gradebook.csv", dtype=str, keep_default_na=False)
    assert marks[["name", "auroc (3)", "lead (3)", "verdict (4)", "automatic"]].values.tolist() == [
        ["Right, Zoë", "3", "3", "", "6"],
        ["'=wrong()", "0", "0", "0", "0"],
        ["../broken", "3", "0", "0", "3"],
        ["tamperer", "0", "0", "0", "0"],
        ["007", "0", "0", "0", "0"],
        ["absent", "0", "0", "0", "0"],
        ["", "", "", "", ""],
    ]
    looped = "^lead ran for over 8 s$"
    causes = ["^$", looped, "crashed", "^$", "not a readable", "missing", "no student's"]
    assert all(map(re.search, causes, marks.note)), marks.note
    assert len({setting.partition(" seed")[0] for setting in marks.setting[:-1]}) == len(CLASS)
    marked = (week / "marks-2" / marks.marked[0]).read_text()
    assert "It does." in marked and "Marking notes" in marked
    assert (week / "marks-2" / marks.marked[1]).stat().st_size < 1e6


@pytest.mark.parametrize("path", WEEKS, ids=lambda path: path.stem)
def test_an_assignment_has_ten_points_and_other_answers_for_each_student(path, monkeypatch, capsys):
    master, shown = jupytext.read(path, fmt="myst"), []
    marks = [cell.metadata.get("nbgrader", {}).get("points", 0) for cell in master.cells]
    stated = re.findall(r"\((\d) points\)", path.read_text("utf-8"))
    assert sum(marks) == sum(map(int, stated)) == 10
    assert f"`{path.stem}`" in (path.parents[1] / "teachers.md").read_text("utf-8")
    _, *cells = (cell.source for cell in master.cells if cell.cell_type == "code")

    def display(data, raw, metadata):
        shown.append(nbformat.from_dict({"data": data, "metadata": metadata}))

    monkeypatch.setattr(exercises, "display", display)
    last, choices = [], master.metadata.choices
    for seed in range(max(map(len, choices.values()))):  # so that each choice is tried
        setting = {name: values[seed % len(values)] for name, values in choices.items()}
        exec("\n".join(cells), setting | {"seed": seed})
        last.append(SimpleNamespace(outputs=shown[-1:]))
    assert set(capsys.readouterr().out.split()) == {"Correct."}
    assert [exercises.same_report(last[0], other) for other in last[:2]] == [True, False]


def test_the_student_edition_holds_no_answers_and_no_links_to_them(tmp_path):
    oodlib("init", tmp_path, "--student")
    files = [
        path for path in tmp_path.rglob("*") if path.suffix in (".md", ".py", ".ipynb", ".yml")
    ]
    answers = r"\]\([^)]*solutions/|file: solutions|tags: \[solution|(?m:^ *### BEGIN SOLUTION)"
    assert not [path for path in files if re.search(answers, path.read_text("utf-8"))]
    assert not {"solutions", "assignments"} & {path.name for path in tmp_path.glob("book/*")}
    toc = (tmp_path / "book" / "_toc.yml").read_text("utf-8")
    assert "labs/cures" in toc and "None" not in str(yaml.safe_load(toc))
    lab, twin = (
        [cell.source for cell in jupytext.read(tmp_path / "notebooks" / name).cells]
        for name in ("cures.ipynb", "cures.py")
    )
    assert lab == twin and "Try each one" not in str(lab) and "claim to criticise" in str(lab)
