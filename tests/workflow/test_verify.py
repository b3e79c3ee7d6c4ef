import os

import nbformat
import pandas as pd
import pytest
import torch
from nbformat.v4 import new_code_cell, new_notebook

from oodlib._utils import cache, project
from oodlib._utils.tables import read_table
from oodlib.experiment import recording
from oodlib.experiment.recording import Run
from oodlib.results import Results, write_record
from oodlib.workflow import execution, parameters, verify

PARAMETERS = "seeds = [0]\nrate = 0.1\nretrain = False\noutput_dir = None"
BODY = """import pandas as pd, torch
from oodlib._utils import cache
from oodlib.experiment.recording import Run

run = Run("demo", globals())
assert any((folder / "downloaded").exists() for folder in cache.data_folders())
auroc = rate + cache.tensors("scores", "a", lambda: {"x": torch.tensor(0.0)})["x"].item()
columns = {"seed": seeds, "auroc": auroc, "auroc_low": auroc - 0.01, "auroc_high": auroc + 0.01}
run.table("metrics", pd.DataFrame(columns))
run.finish()"""


@pytest.fixture
def home(tmp_path, monkeypatch, empty_cache, no_kernel):
    """A project with one published study."""
    (tmp_path / "notebooks").mkdir()
    cell = new_code_cell(PARAMETERS, metadata={"tags": ["parameters"]})
    nbformat.write(
        new_notebook(cells=[cell, new_code_cell(BODY)]), tmp_path / "notebooks" / "demo.ipynb"
    )
    (tmp_path / "notebooks" / "profiles.yml").write_text("standard: {demo: {rate: 0.75}}")
    (empty_cache / "data" / "downloaded").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    execution.publish(execution.run("demo", "standard", {"seeds": [4, 5]}))
    return tmp_path


@pytest.fixture
def compare(tmp_path):
    def stored(name, tables, declared):
        run = Run("demo", {"output_dir": str(tmp_path / name)})
        for title, columns in tables.items():
            run.table(title, pd.DataFrame(columns), **declared)
        run.finish()
        return Results(tmp_path / name)

    def statuses(old, new, **declared):
        found = verify.compare(stored("old", old, {}), stored("new", new, declared))
        return found.set_index("row")["status"]

    return statuses


def test_a_rerun_has_the_published_parameters_whatever_the_profile_says_now(home, oodlib):
    (home / "notebooks" / "profiles.yml").write_text("standard: {demo: {rate: 0.2}}")
    done = oodlib("verify", "demo")
    assert done.exit_code == 0
    assert read_table(home / "runs" / "verify" / "demo.csv").to_numpy().tolist() == [
        ["metrics", f"seed={seed}", "auroc", 0.75, 0.74, 0.76, 0.75, "inside"] for seed in (4, 5)
    ]


@pytest.mark.parametrize("option", ["--fresh", "--retrain"])
def test_only_an_empty_cache_checks_what_the_cache_held(home, oodlib, empty_cache, option):
    entry = empty_cache / "scores" / "a.safetensors"
    cache.write(entry, {"x": torch.tensor(0.125)})  # as other code once computed it
    execution.publish(execution.run("demo", "standard", {}))
    warm = oodlib("verify", "demo")
    assert warm.exit_code == 0 and "reused" in warm.output
    fresh = oodlib("verify", "demo", option)
    assert fresh.exit_code == 1
    assert "outside: metrics (seed=0): 0.875 [0.865, 0.885], now 0.75" in fresh.output
    assert Results("runs/verify/demo").parameters["retrain"] == (option == "--retrain")
    assert os.environ["OODLIB_CACHE"] == str(empty_cache) and cache.read(entry)[0]["x"] == 0.125
    assert (empty_cache / "data" / "downloaded").exists()
    assert not list(home.glob("runs/**/*.safetensors"))


def test_a_run_that_the_user_has_is_compared_as_it_is(home, oodlib, monkeypatch):
    mine = execution.run("demo", "standard", {"seeds": [5, 6]}, home / "mine")
    monkeypatch.delattr(execution.papermill, "execute_notebook")
    done = oodlib("verify", "demo", "--run", mine)
    assert done.exit_code == 1
    for part in ("missing: metrics (seed=4)", "extra", "published run's: seeds."):
        assert part in done.output


def test_a_new_parameter_that_is_none_or_a_new_protocol_spoils_nothing(home, oodlib, monkeypatch):
    notebook = nbformat.read(path := home / "notebooks" / "demo.ipynb", as_version=4)
    notebook.cells[0].source += "\ntrain_images = None"
    nbformat.write(notebook, path)
    monkeypatch.setattr(recording, "PROTOCOL", recording.PROTOCOL + 1)
    done = oodlib("verify", "demo")
    assert done.exit_code == 0 and "parameters differ" not in done.output
    assert read_table(home / "runs" / "verify" / "demo.csv").status.tolist() == ["inside"] * 2


def test_other_images_are_named_but_not_a_set_that_one_run_lacks(home, oodlib):
    for name, digests in {"old": {"a": 1, "b": 2, "c": 3}, "new": {"a": 1, "b": 4, "d": 5}}.items():
        Run("demo", {"output_dir": name}).finish()
        data = [{"set": k, "part": "test", "digest": v} for k, v in digests.items()]
        write_record(home / name, Results(name).record | {"data": data})
    execution.publish(home / "old", force=True)
    assert "differ from the published run's: b." in oodlib("verify", "demo", "--run", "new").output


def test_refusals(home, oodlib):
    Run("other", {"output_dir": "other"}).finish()
    assert "a run of other, not of demo" in oodlib("verify", "demo", "--run", "other").output
    assert "reruns nothing" in oodlib("verify", "demo", "--run", "other", "--fresh").output
    assert "Did you mean 'demo'" in oodlib("verify", "deme").output
    (home / "book" / "results" / "demo" / "run.json").unlink()
    assert "no published run" in oodlib("verify", "demo").output


def test_the_published_interval_judges_and_includes_its_ends(compare):
    old = {"id": list("abcdef"), "gap": -0.2, "low": -0.3, "high": -0.1}
    new = old | {"gap": [-0.3, -0.1, -0.301, -0.099, None, 9], "low": -9, "high": 9}
    expected = ["inside", "inside", "outside", "outside", "missing", "outside"]
    assert compare({"t": old}, {"t": new}).tolist() == expected


def test_rows_are_matched_by_their_labels_and_not_by_their_measurements(compare):
    old = pd.DataFrame({"id": ["a", "b"], "before": [0.1, 0.2], "rate": [0.2, 0.4]})
    old = old.assign(low=old.rate - 0.05, high=old.rate + 0.05, outcome="win")
    new = old.assign(before=old.before + 0.01, rate=[0.21, 0.7], outcome="tie")[::-1]
    assert compare({"t": old}, {"t": new}).to_dict() == {"id=a": "inside", "id=b": "outside"}


def test_the_reruns_declaration_serves_a_published_run_that_has_none(compare):
    old = pd.DataFrame({"from": [0, 4], "to": [2, 6], "best": "a", "x": [1, 5], "size": [1, 2]})
    new = old.assign(best="b", x=[1.5, 7])[::-1]
    found = compare({"t": old}, {"t": new}, keys=["size"], intervals={"x": ("from", "to")})
    assert found.to_dict() == {"size=1": "inside", "size=2": "outside"}


def test_a_rerun_cannot_declare_a_published_interval_away(compare):
    old = {"id": ["a"], "x": 1, "low": 0, "high": 2}
    assert compare({"t": old}, {"t": old | {"x": 3}}, intervals={}).tolist() == ["outside"]


@pytest.mark.parametrize(("old", "new", "code"), [([1], [1], 0), ([1], [2], 1), (None, None, 1)])
def test_a_run_without_intervals_passes_only_if_its_tables_agree(home, oodlib, old, new, code):
    for name, values in {"old": old, "new": new}.items():
        run = Run("demo", {"output_dir": name})
        if values:
            run.table("sizes", pd.DataFrame({"images": values}))
        run.finish()
    execution.publish(home / "old", force=True)
    done = oodlib("verify", "demo", "--run", "new")
    assert done.exit_code == code and ("Not verified" in done.output) == code


def test_rows_with_the_same_labels_are_all_judged(compare):
    old = {"id": "a", "x": [1, 5], "x_low": [0, 4], "x_high": [2, 6]}
    assert compare({"t": old}, {"t": old | {"x": [1, 1]}}).tolist() == ["inside", "outside"]


def test_a_verdict_is_compared_even_where_its_figure_has_no_interval(compare):
    old = {"claim": ["A", "B", "C"], "measure": "as worded then", "value": [0.1, 5, 7]}
    old |= {"low": [0, None, 7], "high": [0.2, None, 7], "verdict": "reproduced"}
    new = old | {"measure": "as now", "value": [0.15, 6, 8]}
    new["verdict"] = ["inconclusive", "reproduced", "reproduced"]
    found = compare({"claims": old}, {"claims": new}).groupby("row").agg(list).to_dict()
    assert found == {
        "claim=A": ["inside", "changed"],
        "claim=B": ["unequal", "same"],
        "claim=C": ["unequal", "same"],
    }


def test_verdicts_are_compared_across_protocols(tmp_path):
    for name, outcome in {"old": "win", "new": "tie"}.items():
        run = Run("demo", {"output_dir": str(tmp_path / name)})
        run.claim("A", "", "", {"difference": 0.2, "low": 0.1, "high": 0.3, "outcome": outcome}, "")
        run.finish()
    old, new = Results(tmp_path / "old"), Results(tmp_path / "new")
    assert verify.compare(old, new).status.tolist() == ["inside", "changed"]
    write_record(old.folder, old.record | {"protocol": 2})
    assert verify.compare(Results(old.folder), new).status.tolist() == ["inside", "changed"]


def test_a_timing_or_a_table_without_intervals_is_not_judged_but_must_be_there(compare):
    old = {"times": {"seconds": [1.0]}, "sizes": {"images": [3]}, "gone": {"x": [1]}}
    new = {"times": {"seconds": [2.0]}, "sizes": {"images": [3]}, "added": {"x": [1]}}
    old["times"] |= {"low": 0.9, "high": 1.1}
    assert compare(old, new).tolist() == ["unequal", "equal", "missing", "extra"]


@pytest.mark.parametrize("study", parameters.studies())
def test_every_published_interval_is_judged(study):
    published = Results(project.published() / study)
    found = verify.compare(published, published)
    assert not found["status"].isin(verify.FAILURES).any()
    for name in published.record["tables"]:
        table = published[name]
        lows = table.filter(regex="(^|_)low$").select_dtypes("number")
        if name != "claims" and table.filter(regex="seconds$").columns.empty:
            judged = found.query("table == @name and status == 'inside'")
            assert len(judged) == lows.count().sum(), name
