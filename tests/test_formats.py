"""Files that earlier versions wrote must open for ever. Add samples, and never rewrite one.

The samples come from four plain images: two reds and two blues. ``format1_early`` has no checksums
on its tables, its record, its parquet file or its tensors' notes.
"""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

from oodlib._utils import cache
from oodlib.data import parquet, sources
from oodlib.experiment import Run
from oodlib.models import ResNet
from oodlib.results import Results

FIXTURES = Path(__file__).parent / "fixtures"
COLOURS = [[0, 0, 100], [0, 0, 255], [255, 0, 0], [200, 0, 0]]


@pytest.fixture(params=["format1_early", "format1"])
def sample(request, tmp_path):
    return shutil.copytree(FIXTURES / request.param, tmp_path / "sample")


def test_results_open(sample):
    results = Results(sample / "results")
    assert results.parameters == {"seeds": [0, 1], "note": "café"}
    expected = {"id": "colours", "ood": ["./café", "=1+1"], "detector": "msp", "seed": [0, 1]}
    expected |= {"auroc": [0.75, 0.666667], "auroc_low": [0.5, None], "auroc_high": [1.0, None]}
    pd.testing.assert_frame_equal(results["metrics"], pd.DataFrame(expected), check_exact=True)
    assert results["claims"].dropna(axis=1).to_numpy().tolist() == [
        ["A beats B.", "By 3, on average.", "A less B", 0.02, 0.01, 0.03, "reproduced", "None."]
    ]


def test_results_open_after_git_has_converted_their_line_endings(sample):
    for path in (sample / "results").iterdir():
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert Results(sample / "results")["metrics"].auroc.tolist() == [0.75, 0.666667]


@pytest.mark.parametrize("end", [b"0.66", b"0.5,1\n"], ids=["within a row", "after a row"])
def test_a_table_that_is_cut_short_is_refused(sample, end):
    path = sample / "results" / "metrics.csv"
    path.write_bytes(path.read_bytes().partition(end)[0] + end)
    with pytest.raises(ValueError, match=r"metrics\.csv is damaged"):
        Results(path.parent)["metrics"]


@pytest.mark.parametrize("name", ["format1_early", "format1", "format1_late"])
def test_an_earlier_run_has_all_that_a_new_one_has(name, tmp_path):
    run = Run("demo", {"output_dir": tmp_path})
    run.claim("A beats B.", "", "", "It was not tried.", "")
    run.finish()
    old, new = Results(FIXTURES / name / "results"), Results(tmp_path)
    assert old.record.keys() | {"checksum"} >= new.record.keys()
    assert list(old["claims"]) == list(new["claims"])


def test_stored_scores_give_their_aurocs():
    results = Results(FIXTURES / "format1_late" / "results")
    for row in results["metrics"].itertuples():
        scores = results.scores(detector=row.detector, seed=row.seed)
        assert roc_auc_score(scores.is_ood, scores.score) == pytest.approx(row.auroc, abs=1e-6)


def test_a_checkpoint_opens(sample):
    weights, notes = cache.read(sample / "checkpoint.safetensors")
    model = ResNet([2], 2, pool_stem=True).eval()
    model.load_state_dict(weights)
    logits = model(torch.tensor(COLOURS)[:, :, None, None].expand(4, 3, 4, 4) / 255)
    expected = [[-1.1279, 1.0679], [-1.1294, 1.0833], [2.0226, -4.5479], [1.5836, -3.9261]]
    torch.testing.assert_close(logits, torch.tensor(expected), atol=1e-3, rtol=0)
    assert notes["precision"] == "bfloat16"


@pytest.mark.parametrize("decoded", [True, False])
def test_a_data_cache_opens(sample, decoded, monkeypatch):
    monkeypatch.setenv("OODLIB_CACHE", str(sample / "cache"))
    if decoded:
        monkeypatch.delattr(parquet, "read")
    else:
        shutil.rmtree(sample / "cache" / "images")
    found = sources.load("colours", "test", 4)
    assert (found.classes, found.labels.tolist()) == (("red", "blue"), [1, 1, 0, 0])
    assert found.images.flatten(2).unique(dim=2).squeeze(2).tolist() == COLOURS
    assert found.digest == Results(sample / "results").record["data"][0]["digest"]
