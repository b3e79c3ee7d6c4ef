"""What an installed package lays out."""

import shutil
import zipfile

import jupytext
import pytest
import yaml
from click.testing import CliRunner
from hatchling.build import build_wheel

import oodlib
from oodlib import cli
from oodlib._utils import project
from oodlib.book import report
from oodlib.workflow import execution, parameters, scaffold


def test_a_wheel_lays_out_a_whole_project(tmp_path, monkeypatch):
    checkout, studies = project.root(), list(parameters.studies())
    monkeypatch.chdir(checkout)
    with zipfile.ZipFile(tmp_path / build_wheel(str(tmp_path))) as wheel:
        assert not [name for name in wheel.namelist() if "/_build/" in name]
        wheel.extractall(tmp_path / "site")
    monkeypatch.setattr(project, "_PACKAGE", tmp_path / "site" / "oodlib")
    assert CliRunner().invoke(cli.main, ["init", str(tmp_path / "mine")]).exit_code == 0
    monkeypatch.chdir(tmp_path / "mine")
    assert project.root() == tmp_path / "mine"
    assert list(parameters.studies()) == studies
    assert all(len(report.load(study)["metrics"]) for study in studies)
    assert all(path.with_suffix(".py").exists() for path in parameters.studies().values())
    assert (tmp_path / "mine" / "notebooks" / "jupytext.toml").exists()
    assert (tmp_path / "site" / "oodlib" / "workflow" / "templates" / "notebook.txt").exists()
    for pattern in ("book/[!_]*/**/*.*", "book/*.*", "book/_static/*"):
        there, here = (
            {p.relative_to(top) for p in top.glob(pattern)} for top in (project.root(), checkout)
        )
        here = {path for path in here if not path.match("results/models/*/*")}
        assert there == {path for path in here if not any(part[0] == "." for part in path.parts)}


def test_init_overwrites_nothing(tmp_path):
    (tmp_path / "book").mkdir()
    with pytest.raises(FileExistsError, match="already exists"):
        scaffold.lay_out(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["book"]


@pytest.fixture
def home(tmp_path, monkeypatch):
    shutil.copytree(project.root() / "notebooks", tmp_path / "notebooks")
    (tmp_path / "book" / "chapters").mkdir(parents=True)
    (tmp_path / "book" / "chapters" / "leaderboard.md").write_text("mine")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "text",
    [
        None,
        "standard:\n    # why\n    shared:\n        seeds: [1]\n# more\n    toys: {}\n\npaper:",
        "paper:",
    ],
)
def test_a_new_study_has_a_twin_and_an_entry_and_changes_no_other(home, text):
    if text:
        (home / "notebooks" / "profiles.yml").write_text(text)
    before = parameters.profiles()
    notebook, twin, *_ = scaffold.add_study("on")
    after = parameters.profiles()
    assert parameters.resolve("on", "standard", {}).items() >= after["standard"].pop("on").items()
    assert after == {"standard": {}} | before
    first, second = ([c.source for c in jupytext.read(path).cells] for path in (notebook, twin))
    assert first == second
    notebook.write_text(notebook.read_text().replace("epochs = 6", "epochs = 7"))
    execution.prepare("on", "quick", {}, None, False)  # the twin is known to be unedited


@pytest.mark.parametrize(
    ("name", "message"),
    [
        *((name, "already exists") for name in ("pairs", "leaderboard")),
        *((name, "small letters") for name in ("../up", "My study", "2nd", "", "a\n")),
        *((name, "would hide the module") for name in ("random", "torch", "oodlib", "winreg")),
        *((name, "has a meaning") for name in ("shared", "models")),
    ],
)
def test_a_bad_name_is_refused_and_nothing_is_written(home, name, message):
    before = {path: path.stat().st_mtime_ns for path in home.rglob("*")}
    refused = CliRunner().invoke(cli.main, ["new", name])
    assert refused.exit_code == 1 and message in refused.output
    assert {path: path.stat().st_mtime_ns for path in home.rglob("*")} == before


def test_a_new_study_is_never_written_into_the_installation(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError, match="oodlib init"):
        scaffold.add_study("mine")


def test_the_citation_names_this_version():
    citation = yaml.safe_load((project.root() / "CITATION.cff").read_bytes())
    assert citation["version"] == oodlib.__version__
