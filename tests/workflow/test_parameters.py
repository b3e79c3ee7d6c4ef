"""Mappings of settings, which change entry by entry, and mappings that are a choice."""

from collections import ChainMap

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

from oodlib.results import Results
from oodlib.workflow import execution, parameters

PARAMETERS = """recipe = {"batch_size": 32, "learning_rate": 0.05}
fine_tuning = {"epochs": 1}
shape = {"width": 64, "classes": 10}
alpha = {"default": 0.8}
epochs = 1
pairs = {"digits": ["photos"]}
model = None
detectors = ["msp"]
output_dir = None"""
BODY = """import pandas as pd
from oodlib.experiment.recording import Run

run = Run("demo", globals())
run.table("settings", pd.DataFrame([recipe]))
run.finish()"""
PROFILES = """mine:
  shared: {recipe: {flip: no}, epochs: {default: 4, digits: 2}}
  demo: {recipe: {shift: 3}}
"""


@pytest.fixture
def home(tmp_path, monkeypatch, no_kernel):
    (tmp_path / "notebooks").mkdir()
    cells = [new_code_cell(PARAMETERS, metadata={"tags": ["parameters"]}), new_code_cell(BODY)]
    nbformat.write(new_notebook(cells=cells), tmp_path / "notebooks" / "demo.ipynb")
    (tmp_path / "notebooks" / "profiles.yml").write_text(PROFILES)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("profile", "name", "text", "value"),
    [
        ("quick", "recipe", "{learning_rate: 1}", {"batch_size": 32, "learning_rate": 1}),
        ("quick", "recipe", "{batch_size: null, flip: no}", {"learning_rate": 0.05, "flip": False}),
        ("mine", "recipe", "{learning_rate: 1}", {"learning_rate": 1, "shift": 3}),
        ("mine", "recipe", "{}", {}),
        ("mine", "recipe", "{shift: {digits: 0}}", {"shift": {"digits": 0}}),
        ("quick", "fine_tuning", "{learning_rate: 0.5}", {"epochs": 1, "learning_rate": 0.5}),
        ("quick", "shape", "{width: 8}", {"width": 8, "classes": 10}),
        ("quick", "alpha", "{digits: 1}", {"default": 0.8, "digits": 1}),
        ("mine", "epochs", "{digits: 3}", {"default": 4, "digits": 3}),
        ("mine", "epochs", "{default: 3}", {"default": 3}),
        ("quick", "epochs", "{letters: 3}", {"default": 1, "letters": 3}),
        ("quick", "epochs", "3", 3),
        ("quick", "detectors", "[knn, {knn: {k: 5}}]", ["knn", {"knn": {"k": 5}}]),
        ("quick", "model", "{blocks: [1.10], mean: 0.5}", {"blocks": ["1.10"], "mean": 0.5}),
        ("quick", "model", "{factory: a:B, classes: [no]}", {"factory": "a:B", "classes": ["no"]}),
        ("quick", "model", "./saved", "./saved"),
        ("quick", "model", r"C:\new\try #2", r"C:\new\try #2"),
        ("quick", "recipe", "{learning_rate: 1e-3}", {"batch_size": 32, "learning_rate": 0.001}),
        ("quick", "pairs", "{letters: [digits]}", {"letters": ["digits"]}),
    ],
)
def test_settings_change_by_entry_and_a_choice_as_a_whole(home, oodlib, profile, name, text, value):
    assert oodlib("run", "demo", "--profile", profile, "-p", name, text).exit_code == 0
    assert Results(f"runs/{profile}/demo").parameters[name] == value


def test_a_sweep_reads_each_value_as_an_option_would(home, oodlib):
    oodlib("run", "demo", "--sweep", "model", "[{blocks: [1.10], classes: [no]}]", "-o", "out")
    (folder,) = (home / "out").iterdir()
    assert Results(folder).parameters["model"] == {"blocks": ["1.10"], "classes": ["no"]}


def test_each_file_and_each_option_changes_its_own_entries(home, oodlib):
    (home / "a.yml").write_text("recipe: {shift: 1, batch_size: 4}")
    oodlib("run", "demo", "-f", "a.yml", "-p", "recipe", "{shift: 2}", "-p", "recipe", "{flip: no}")
    expected = {"batch_size": 4, "learning_rate": 0.05, "shift": 2, "flip": False}
    assert Results("runs/quick/demo").parameters["recipe"] == expected


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("recipe", '{flip: "False"}', "recipe['flip'] should be a valid boolean, not 'False'"),
        ("fine_tuning", "{flip: 0}", "should be a valid boolean"),
        ("recipe", "{batch_size: 0.5}", "should be a valid integer"),
        ("recipe", "{shift:2}", "Did you mean 'shift'"),
        ("recipe", "{shift: {digits: 0.5}}", "recipe['shift'] should be a valid integer"),
        ("recipe", "{shift: {default: 1, digit: 0}}", "Did you mean 'digits'"),
        ("shape", "{widht: 8}", "Did you mean 'width'"),
        ("alpha", "{digits:1}", "should be a valid number, not None"),
        ("detectors", "[{knn: {kk: 5}}]", "Did you mean 'k'"),
        ("detectors", "[{layer_energy: {reading: row}}]", "Did you mean 'raw'"),
        ("detectors", "[{knn: {k: 5}}, knn(k=5)]", "has knn(k=5) twice"),
        ("detectors", "[nowhere:Mine]", "Cannot import 'nowhere:Mine'"),
        ("detectors", "[[knn]]", "no detector"),
        ("detectors", "{knn: {k: 5}}", "should be a valid list"),
        ("epochs", "{default: many}", "should be a valid integer"),
    ],
)
def test_a_wrong_entry_is_refused(home, oodlib, name, text, message):
    assert message in oodlib("run", "demo", "-p", name, text).output


def test_a_change_keeps_the_settings_that_are_given_by_set(home):
    by_set = {"shift": {"default": 1, "letters": 0}}
    changes = ChainMap({"recipe": {"flip": False}}, {"recipe": by_set}, {"recipe": {}})
    assert parameters.resolve("demo", "mine", changes)["recipe"] == by_set | {"flip": False}


def test_epochs_may_name_sets_that_pairs_leaves_out(home, oodlib):
    (home / "site_b").mkdir()
    epochs = "{default: 1, letters: 2, not_here: 3, ./site_b: 4, ./gone: 5}"
    assert oodlib("run", "demo", "-p", "epochs", epochs).exit_code == 0


def test_verify_reruns_with_exactly_the_published_entries(home, oodlib):
    execution.publish(execution.run("demo", "mine", {"recipe": {"shift": None, "flip": False}}))
    assert oodlib("verify", "demo").exit_code == 0
    assert Results("runs/verify/demo").parameters["recipe"] == {"flip": False}


def test_no_quick_setting_leaks_into_the_other_profiles():
    assert parameters.resolve("fusion", "standard", {})["recipe"] == {}
    paper = parameters.resolve("ranks", "paper", {})
    assert paper["recipe"].keys() == {"learning_rate", "schedule", "weight_decay", "shift"}
    assert paper["alpha"] == {"cifar10_full": 0.8, "cifar100_full": 1.0}
