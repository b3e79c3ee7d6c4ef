"""The command line, on a small project of its own and real kernels."""

import json
import os
import subprocess
import sys

import jupytext
import nbformat
import pandas as pd
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from oodlib import results
from oodlib._utils import tables
from oodlib.book import report
from oodlib.experiment.recording import Run
from oodlib.results import Results
from oodlib.workflow import execution, parameters

PARAMETERS = """pairs = {"digits": ["photos"]}
seeds = [0]  # a comment
detectors = ["msp"]
epochs = 1
rate = 0.5
id_set = "digits"
classes = ["a"]
output_dir = None"""
BODY = """import pandas as pd
from oodlib.experiment.recording import Run

run = Run("demo", globals())
run.table("metrics", pd.DataFrame({"seed": seeds, "auroc": rate}))
run.finish()"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    cells = [
        new_markdown_cell("# A demonstration"),
        new_code_cell(PARAMETERS, metadata={"tags": ["parameters"]}),
        new_code_cell("inverse = [1 / rate]\ndel inverse"),
        new_code_cell(BODY),
    ]
    kernel = {"kernelspec": {"name": "python3", "language": "python", "display_name": "Python"}}
    (tmp_path / "notebooks").mkdir()
    nbformat.write(
        new_notebook(cells=cells, metadata=kernel), tmp_path / "notebooks" / "demo.ipynb"
    )
    profiles = "standard:\n  shared: {seeds: [0, 1]}\n  demo: {rate: 0.75}\n"
    (tmp_path / "notebooks" / "profiles.yml").write_text(profiles)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def finished(folder, auroc):
    run = Run("demo", {"output_dir": str(folder), "seeds": [0]})
    run.table("metrics", pd.DataFrame({"auroc": [auroc, auroc]}))
    run.finish()
    return folder


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


@pytest.mark.slow
def test_a_run_replaces_the_last_one_but_not_the_users_files(home, oodlib):
    folder = finished(home / "my {runs} #2", 0.1)
    (folder / "notes.txt").write_text("mine")
    (folder / "link").symlink_to(home / "notebooks")
    typed = ["-p", "seeds", "[4, 5]", "-p", "output_dir", folder.name]
    assert oodlib("run", "demo", "--profile", "standard", *typed).exit_code == 0
    made = Results(folder)
    assert made["metrics"].to_dict("list") == {"seed": [4, 5], "auroc": [0.75, 0.75]}
    assert list(made.parameters) == [
        "pairs",
        "seeds",
        "detectors",
        "epochs",
        "rate",
        "id_set",
        "classes",
    ]
    assert (made.record["profile"], made.record["seeds"]) == ("standard", [4, 5])
    assert made.record["changed"] == ["seeds"]
    assert (folder / "notes.txt").read_text() == "mine" and (folder / "link").is_symlink()
    assert not (home / "book").exists()
    assert "output_dir = None" in nbformat.read(folder / "demo.ipynb", 4).cells[2].source
    execution.prepare("demo", "quick", {}, folder, force=False)


def test_a_failed_run_names_the_cell_and_leaves_earlier_results(home, oodlib):
    before = contents(folder := finished(home / "runs" / "quick" / "demo", 0.1))
    failed = oodlib("run", "demo", "-p", "rate", "0")
    assert failed.exit_code == 1
    assert all(part in failed.output for part in ("In [3]", "1 / rate", "ZeroDivisionError"))
    after = contents(folder)
    assert b"ZeroDivisionError" in after.pop("failed.ipynb") and after == before
    assert not (finished(folder, 0.2) / "failed.ipynb").exists()


@pytest.mark.parametrize(("old", "new"), [("rate = 0.5", "rate = 1"), ("\ndel ", "\n    del ")])
def test_an_edit_to_the_twin_is_never_passed_over(home, oodlib, no_kernel, old, new):
    notebook, twin = home / "notebooks" / "demo.ipynb", home / "notebooks" / "demo.py"
    jupytext.write(jupytext.read(notebook), twin, fmt="py:percent")
    assert oodlib("run", "demo").exit_code == 0
    twin.write_text(twin.read_text().replace(old, new))
    refused = oodlib("run", "demo")
    assert refused.exit_code == 1 and "jupytext --sync" in refused.output
    os.utime(twin, (0, 0))  # as if the notebook had been saved since
    assert "jupytext --sync" in oodlib("run", "demo").output


def test_a_notebook_may_be_edited_without_its_twin(home, oodlib, no_kernel):
    notebook, twin = home / "notebooks" / "demo.ipynb", home / "notebooks" / "demo.py"
    jupytext.write(jupytext.read(notebook), twin, fmt="py:percent")
    assert oodlib("run", "demo").exit_code == 0
    notebook.write_text(notebook.read_text().replace("rate = 0.5", "rate = 0.25"))
    assert oodlib("run", "demo").exit_code == 0
    assert Results("runs/quick/demo").parameters["rate"] == 0.25


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["deme"], "Did you mean 'demo'"),
        (["demo", "--profile", "standart"], "Did you mean 'standard'"),
        (["demo", "-p", "sedes", "[0]"], "Did you mean 'seeds'"),
        (["demo", "-p", "detectors", "[mahalanobois]"], "Did you mean 'mahalanobis'"),
        (["demo", "-p", "pairs", "{digits: [foto]}"], "Did you mean 'photos'"),
        (["demo", "-p", "pairs", "{digits: [svhn]}"], "oodlib download svhn"),
        (["demo", "-p", "pairs", "{digits: [digits]}"], "both the ID set and an OOD set"),
        (["demo", "-p", "pairs", "{digits: photos}"], "should be a valid list"),
        (["demo", "-p", "epochs", "{default: 2, digit: 1}"], "Did you mean 'digits'"),
        (["demo", "-p", "seeds", "0"], "should be a valid list"),
        (["demo", "-p", "seeds", "[0, 0]"], "none twice"),
        (["demo", "-p", "seeds", "[0"], "not valid YAML"),
        (["demo", "-p", "rate", "0,5"], "should be a valid number"),
        (["demo", "-p", "seeds", "[010]"], "leading zeros"),
        (["demo", "-p", "seeds", "[1,000]"], "not '000'"),
        (["demo", "-p", "epochs", "1,000"], "commas"),
        (["demo", "-p", "epochs", "1:30"], "should be a valid integer"),
        (["demo", "-p", "id_set", "./2024", "-p", "epochs", "{./204: 9}"], "in epochs './204'"),
        (["demo", "-p", "id_set", "./2024", "-p", "epochs", "{2024/: 9}"], "in epochs '2024/'"),
        (["demo", "-p", "rate", ".nan"], "should be a valid number"),
        (["demo", "-p", "rate", ""], "is empty"),
        (["demo", "-p", "id_set", "2024"], "write './2024'"),
        (["demo", "-p", "pairs", "{2024: [photos]}"], "write './2024'"),
        (["demo", "-p", "output_dir", "[a]"], "should be a valid string"),
        (["demo", "-o", "other"], "holds a run of other"),
        (["demo", "-o", "book/results/demo"], "oodlib publish"),
        (["demo", "-o", "notebooks"], "not a run's"),
    ],
)
def test_a_mistake_stops_the_run_before_any_work(home, oodlib, arguments, message, monkeypatch):
    monkeypatch.delattr(execution.papermill, "execute_notebook")
    (home / "2024").mkdir()
    Run("other", {"output_dir": "other"}).finish()
    refused = oodlib("run", *arguments)
    assert refused.exit_code == 1
    assert message in refused.output


def changes_given(monkeypatch):
    """Return what the command will ask of a run. An empty run stands in for the notebook."""
    got = {}

    def run(_, __, changes, *___):
        got.update(changes)
        (empty := Run("demo", {"output_dir": "empty"})).finish()
        return empty.folder

    monkeypatch.setattr(execution, "run", run)
    return got


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("id_set", "./my photos #2: dogs", "./my photos #2: dogs"),
        ("id_set", "'8'", "8"),
        ("output_dir", "2024", "2024"),
        ("output_dir", "None", None),
        ("classes", "[8, 010, no, 1.10, 2024-01-05]", ["8", "010", "no", "1.10", "2024-01-05"]),
        ("pairs", "{no: [2024, ./a b]}", {"no": ["2024", "./a b"]}),
        ("rate", "1e+3", 1000.0),
        ("rate", "-.5", -0.5),
        ("epochs", "1_000", 1000),
    ],
)
def test_a_typed_value_means_what_it_says(home, oodlib, name, text, value, monkeypatch):
    got = changes_given(monkeypatch)
    assert oodlib("run", "demo", "-p", name, text).exit_code == 0
    assert parameters.resolve("demo", "quick", got) == {name: value}


def test_each_file_overrides_the_last(home, oodlib, monkeypatch):
    got = changes_given(monkeypatch)
    (home / "a.yml").write_text("classes: [no, 010]\nepochs: 2\nrate: 2")
    (home / "b.json").write_text('{\n\t"epochs": 3,\n\t"id_set": "./\\ud83d\\udc15"\n}')
    oodlib("run", "demo", "-f", "a.yml", "-f", "b.json", "-p", "rate", "4")
    assert got == {"classes": ["no", "010"], "epochs": 3, "rate": 4, "id_set": "./\N{DOG}"}


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"rate": NaN}', "should be a valid number"), ('{"a": 1, "a": 2}', "twice")],
)
def test_a_mistake_in_a_json_file_is_refused(home, oodlib, text, message):
    (home / "mine.json").write_text(text)
    assert message in oodlib("run", "demo", "-f", "mine.json").output


@pytest.mark.parametrize(
    ("profile", "message"),
    [
        ("{shard: {rate: 1}}", "Did you mean 'shared'"),
        ("{deme: {rate: 1}}", "Did you mean 'demo'"),
        ("{shared: {seed: [1]}}", "Did you mean 'seeds'"),
        ("{shared: [rate]}", "should be a valid dictionary"),
        ("[demo]", "should be a valid dictionary"),
    ],
)
def test_a_mistake_in_a_profile_is_not_passed_over(home, profile, message):
    (home / "notebooks" / "profiles.yml").write_text(f"mine: {profile}")
    with pytest.raises(ValueError, match=message):
        parameters.resolve("demo", "mine", {})


def test_a_profile_may_have_empty_sections_and_values_for_other_notebooks(home):
    for name, tags in {"another": ["parameters"], "Untitled": []}.items():
        cell = new_code_cell("width = 1", metadata={"tags": tags})
        nbformat.write(new_notebook(cells=[cell]), home / "notebooks" / f"{name}.ipynb")
    profile = "mine:\n  shared: {width: 2, classes: [8]}\n  demo:\n"
    (home / "notebooks" / "profiles.yml").write_text(profile)
    assert parameters.resolve("demo", "mine", {}) == {"classes": ["8"]}


def test_list(home, oodlib):
    assert "demo  A demonstration\n" in oodlib("list").output
    assert "seeds = [0]  # a comment" in oodlib("list", "demo").output


@pytest.mark.slow
def test_help_does_not_import_torch():
    check = (
        "import sys, oodlib.cli, oodlib.book.report, oodlib.plots; print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "False\n"


@pytest.mark.parametrize(
    "words", ["run a", "list", "compare .", "verify a", "publish .", "book", "init a", "new a"]
)
def test_a_command_that_needs_the_book_extra_says_so_in_a_line(oodlib, monkeypatch, words):
    monkeypatch.setitem(sys.modules, "papermill", None)
    refused = oodlib(*words.split())
    assert refused.exit_code == 1 and refused.output.count("\n") == 1 and "[book]" in refused.output


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_parameter_file_as_people_save_it(tmp_path, encoding):
    (path := tmp_path / "mine.yml").write_text("rate: 1e-3\r\nlimit: None\r\n", encoding)
    assert parameters.read_file(path) == {"rate": 0.001, "limit": None}
    path.write_text("rate: 1\nrate: 2\n", encoding)
    with pytest.raises(ValueError, match="'rate' is given twice"):
        parameters.read_file(path)


def test_publishing_is_all_or_nothing(home, oodlib):
    assert oodlib("publish", finished(home / "first", 0.25)).exit_code == 0
    damaged = finished(home / "second", 0.5)
    (damaged / "metrics.csv").write_text("auroc\n0.5\n")
    assert "metrics.csv is damaged" in oodlib("publish", damaged).output
    assert report.load("demo")["metrics"].auroc.tolist() == [0.25, 0.25]


def test_the_book_says_whose_run_it_shows(home, monkeypatch):
    execution.publish(finished(home / "first", 0.25))
    assert "your own run" not in report.banner(report.load("demo")).data
    monkeypatch.setenv("OODLIB_RESULTS", str(finished(home / "second", 0.5)))
    assert report.load("demo")["metrics"].auroc[0] == 0.5
    assert "prose was written for the published run" in report.banner(report.load("demo")).data


def test_a_published_run_of_a_users_network_still_names_it(home):
    folder = finished(home / "run", 0.5)
    about = {"model": {"name": "mine", "digest": "0a"}, "notes": ["A leak cannot be ruled out."]}
    results.write_record(folder, Results(folder).record | about)
    shown = report.banner(Results(execution.publish(folder))).data
    assert "the network is mine (0a)" in shown and "A leak cannot be ruled out." in shown


def test_a_claim_may_have_no_caveat_and_a_bare_published_figure(home):
    run = Run("demo", {"output_dir": "run"})
    run.claim(
        "A wins", "87.1", "", {"difference": 0.2, "low": 0.1, "high": 0.3, "outcome": "win"}, ""
    )
    run.finish()
    shown = report.claims(Results(execution.publish(run.folder))).data
    assert "<dd>87.1</dd>" in shown and "What differs" not in shown and "nan" not in shown
    assert "A wins" in report.verdicts({"demo": "Demo"}).data


def test_results_from_a_newer_format_are_refused(home):
    path = finished(home / "run", 0.5) / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(ValueError, match="newer oodlib"):
        Results(path.parent)


def test_a_users_text_stays_text(tmp_path):
    table = pd.DataFrame({"id": ["=1+1", "'quoted", "NA", "<b>é,</b>"], "gap": [-1.5, 0, 1, 2]})
    (tmp_path / "t.csv").write_bytes(tables.as_csv(table).encode())
    assert "\n'=1+1,-1.5\n" in (tmp_path / "t.csv").read_text("utf-8")
    pd.testing.assert_frame_equal(tables.read_table(tmp_path / "t.csv"), table)
    assert "<b>" not in report.table(table).data


def test_a_scratch_notebook_is_not_a_study(home, oodlib):
    nbformat.write(new_notebook(cells=[new_code_cell("1")]), home / "notebooks" / "Untitled.ipynb")
    listed = oodlib("list")
    assert listed.exit_code == 0 and "demo" in listed.output and "Untitled" not in listed.output


def test_a_computed_default_is_named(home, oodlib):
    path = home / "notebooks" / "demo.ipynb"
    path.write_text(path.read_text().replace("seeds = [0]", "seeds = list(range(3))"))
    assert "must hold plain values" in oodlib("run", "demo").output


def test_a_notebook_in_jupyter_replaces_no_other_study(home):
    before = contents(finished(home / "out", 0.1))
    with pytest.raises(FileExistsError, match="holds a run of demo"):
        Run("other", {"output_dir": str(home / "out")})
    assert contents(home / "out") == before
