"""Only what oodlib can prove that it wrote is replaced."""

import json
import os
import shutil
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from nbformat.v4 import new_code_cell, new_notebook

from oodlib._utils import project, writing
from oodlib.experiment.recording import Run
from oodlib.results import Results
from oodlib.workflow import execution

BODY = """import pandas as pd
from oodlib.experiment.recording import Run

run = Run("demo", globals())
run.table("metrics", pd.DataFrame({"auroc": [rate]}))
run.table(extra, pd.DataFrame({"x": [1]}))
run.finish()
(run.folder / "figure.txt").write_text(str(rate))"""
FIXTURES = Path(__file__).parents[1] / "fixtures"
TABLE = pd.DataFrame({"x": [1]})


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch, no_kernel):
    (home := tmp_path / "project" / "notebooks").mkdir(parents=True)
    source = "rate = 0.5\nextra = 'sizes'\noutput_dir = None"
    cells = [new_code_cell(source, metadata={"tags": ["parameters"]}), new_code_cell(BODY)]
    nbformat.write(new_notebook(cells=cells), home / "demo.ipynb")
    (home / "profiles.yml").write_text("standard: {demo: {rate: 0.75}}")
    monkeypatch.chdir(home.parent)
    return home.parent


@pytest.fixture
def out(home):
    return execution.run("demo", "quick", {}, home / "out")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*") if path.is_file()}


def is_refused_before_any_work(oodlib, folder):
    before = contents(folder)
    refused = oodlib("run", "demo", "-o", folder)
    assert refused.exit_code == 1 and "--force" in refused.output
    assert contents(folder) == before and not list(folder.glob("new.*/"))
    assert oodlib("run", "demo", "-o", folder, "--force").exit_code == 0
    assert oodlib("run", "demo", "-o", folder, "-p", "rate", "1").exit_code == 0
    return Results(folder)["metrics"].auroc[0] == 1


@pytest.mark.parametrize(
    "files",
    [
        {"demo.ipynb": "{}"},
        {"run.json": '{"tables": ["metrics"]}', "metrics.csv": "loss\n1\n"},
        {"run.json": "[]"},
        {"metrics.csv": "loss\n1\n"},
    ],
)
def test_a_folder_of_someone_elses_files(oodlib, home, files):
    (folder := home / "mine").mkdir()
    for name, text in files.items():
        (folder / name).write_text(text)
    assert is_refused_before_any_work(oodlib, folder)


@pytest.mark.parametrize("name", ["demo.ipynb", "metrics.csv", "sizes.csv", "run.json"])
def test_a_file_of_the_last_run_that_the_user_has_edited(oodlib, out, name):
    (out / name).write_text((out / name).read_text().replace("1", "2") + "\n")
    assert is_refused_before_any_work(oodlib, out)


def test_a_run_that_was_copied_without_its_hidden_files_is_still_ours(oodlib, out, home):
    copy = shutil.copytree(out, home / "copy", ignore=shutil.ignore_patterns(".*"))
    assert oodlib("run", "demo", "-o", copy, "-p", "extra", "other").exit_code == 0
    assert (copy / "other.csv").exists() and not (copy / "sizes.csv").exists()


def test_a_clash_that_shows_only_at_the_end_loses_neither_side(oodlib, out):
    (out / "labels.csv").write_text("mine")
    before = contents(out)
    refused = oodlib("run", "demo", "-o", out, "-p", "extra", "labels")
    (aside,) = out.glob("new.*/")
    assert refused.exit_code == 1 and f"kept in {aside}" in refused.output
    assert contents(out) == before
    assert oodlib("run", "demo", "-o", out).exit_code == 0
    assert len(Results(aside)["labels"]) == 1 and (out / "labels.csv").read_text() == "mine"


@pytest.mark.parametrize("edited", [None, "metrics.csv", "demo.ipynb"])
@pytest.mark.parametrize("sample", ["format1", "format1_late"])
def test_a_releases_run_is_replaced_unless_it_was_edited(oodlib, home, sample, edited):
    out = shutil.copytree(FIXTURES / sample / "results", home / "old")
    if sample == "format1":  # as `oodlib run` left it, with no checksum of the notebook
        (out / "demo.ipynb").write_text(json.dumps({"output_path": "old/.run.0a.new/demo.ipynb"}))
        record = json.loads((out / "run.json").read_text()) | {"study": "demo", "profile": "quick"}
        del record["checksum"]
        record["checksum"] = writing.checksum(json.dumps(record).encode())
        (out / "run.json").write_text(json.dumps(record))
    if edited:
        with (out / edited).open("a") as file:
            file.write(" ")
        os.utime(out / edited, (0, (out / "run.json").stat().st_mtime + 1))
    assert oodlib("run", "demo", "-o", out).exit_code == bool(edited)
    assert (out / "claims.csv").exists() == bool(edited)


def test_a_notebook_replaces_no_file_of_the_users(out):
    run = Run("demo", {"output_dir": str(out)})
    (out / "labels.csv").write_text("mine")
    with pytest.raises(ValueError, match="plain file name"):
        run.table("../labels", TABLE)
    run.table("metrics", TABLE)
    (out / "metrics.csv").write_text("edited while it ran")
    with pytest.raises(FileExistsError, match=r"force=True.+kept in"):
        run.finish()
    assert (out / "metrics.csv").read_text() == "edited while it ran"
    Run("demo", {"output_dir": str(out)}, force=True).finish()
    assert contents(out).keys() == {"run.json", "labels.csv", "metrics.csv"}
    Run("demo", {"output_dir": str(out)}).finish()  # the edited table is now the user's own


@pytest.mark.parametrize("options", [[], ["--profile", "standard", "-p", "rate", "0.1"]])
def test_a_standard_run_is_not_published_over_unasked(oodlib, options):
    standard = execution.run("demo", "standard", {})
    assert oodlib("run", "demo", "-o", "other", *options).exit_code == 0
    assert [oodlib("publish", run).exit_code for run in ("other", standard, standard)] == [0] * 3
    refused = oodlib("publish", "other")
    assert refused.exit_code == 1 and "standard run in rate. Pass --force" in refused.output
    assert Results("book/results/demo").parameters["rate"] == 0.75
    assert oodlib("publish", "other", "--force").exit_code == 0
    assert Results("book/results/demo").parameters["rate"] != 0.75


def test_verify_replaces_only_its_own_report(oodlib, out, home):
    execution.publish(out)
    assert [oodlib("verify", "demo").exit_code for _ in range(2)] == [0, 0]
    report = home / "runs" / "verify" / "demo.csv"
    report.write_text(noted := report.read_text() + "checked by hand")
    assert "--force" in oodlib("verify", "demo").output and report.read_text() == noted
    assert oodlib("verify", "demo", "--force").exit_code == 0


@pytest.mark.parametrize("inside", ["checkout", "checkout/oodlib/_project"])
def test_a_run_outside_a_project_stays_out_of_the_installation(
    tmp_path, monkeypatch, capsys, inside
):
    (tmp_path / inside / "notebooks").mkdir(parents=True)
    (tmp_path / inside / "notebooks" / "profiles.yml").touch()
    monkeypatch.setattr(project, "_PACKAGE", tmp_path / "checkout" / "oodlib")
    monkeypatch.chdir(tmp_path)
    Run("demo", {"output_dir": None}).finish()
    assert capsys.readouterr().out == f"Results are in {tmp_path}/runs/notebook/demo\n"
    assert list(tmp_path.rglob("run.json")) == [tmp_path / "runs/notebook/demo/run.json"]
    assert project.checkpoints() == tmp_path / inside / "book" / "results" / "models"
