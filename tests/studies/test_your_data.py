import numpy as np
import pytest
import torch

from oodlib.data import load
from oodlib.data.sources import locate
from oodlib.studies.your_data import embedding_trial, uses_embeddings

LABELS = np.arange(120) % 3
FEATURES = 9 * np.eye(5)[LABELS] + np.random.default_rng(0).normal(size=(120, 5))


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("known.npz", x=FEATURES, y=LABELS, logits=-FEATURES[:, :3])
    np.save("odd.npy", np.r_[-FEATURES[:50], FEATURES[:5]])


def test_each_row_has_one_use_and_a_head_is_fitted():
    trial = embedding_trial("known.npz", ["odd.npy"], {"labels": "y", "ignore": "logits"})
    parts = [*vars(trial.data).values(), *vars(trial.ood_data["odd.npy"]).values()]
    ids = torch.cat([part.ids for part in parts])
    assert len(ids) == len(ids.unique()) == 170
    assert trial.accuracy == 1 and trial.train.weight.shape == (3, 5)


def test_a_files_own_logits_are_kept():
    np.savez("odd.npz", x=-FEATURES, logits=FEATURES[:, :3])
    trial = embedding_trial("known.npz", ["odd.npz"], {"labels": "y"})
    for part in (trial.test, trial.ood["odd.npz"]):
        assert part.logits.equal(-part.features[:, :3])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: embedding_trial("known.npz", ["odd.npy"], {"labels": "y"}), "lacks the 3 logits"),
        (lambda: embedding_trial("odd.npy", []), "needs labels"),
        (lambda: embedding_trial("known.npz", [], {"label": "y"}), "Did you mean 'labels'"),
        (lambda: uses_embeddings("known.npz", ["letters"], None, None), "both be embeddings"),
        (lambda: uses_embeddings("known.npz", [], "resnet18", None), "model does not apply"),
        (lambda: load("known.npz", "train", 16), "Only your_data"),
        (lambda: locate("lost.csv", "test"), "There is no file"),
    ],
)
def test_a_slip_is_named(call, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        call()
