import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from oodlib.data import load
from oodlib.data.sources import locate
from oodlib.studies.your_data import embedding_trial, over_draws, uses_embeddings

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


def test_rounded_copies_do_not_cross_a_split():
    rows = 9 * np.eye(40)[LABELS] + np.random.default_rng(0).normal(size=(120, 40))
    np.savez("twice.npz", x=np.r_[rows, rows.round(2)], y=np.r_[LABELS, LABELS])
    data = embedding_trial("twice.npz", [], {"labels": "y"}).data
    kept = torch.cat([part.images for part in vars(data).values()])
    assert len(kept) == 120 and torch.pdist(kept).min() > 1


def test_resized_copies_of_photographs_do_not_cross_a_split(tmp_path):
    draw = np.random.default_rng(0)
    for number in range(60):
        (folder := tmp_path / "pets" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        photo = Image.fromarray(draw.integers(0, 256, (6, 6, 3), np.uint8)).resize((64, 64))
        photo.save(folder / f"{number}.png")
        photo.resize((40, 40)).save(folder / f"{number} small.jpg")
    assert sum(len(load("./pets", split, 16)) for split in ("train", "test")) == 60


def test_gains_are_over_the_baseline_on_the_same_folder():
    rows = pd.DataFrame(
        {"role": "test", "domain": "a", "guard": ["old", "new"] * 3, "draw": [0, 0, 1, 1, 2, 2]}
    ).assign(auroc=[0.5, 0.6, 0.7, 0.8, 0.8, 0.9], caught=[0, 0.1, 0, 0.2, 0, 0.3], false_alarms=0)
    new = over_draws(rows, ["domain"], "old").iloc[1]
    assert [new.auroc_gain_low, new.auroc_gain_high] == pytest.approx([0.1, 0.1])
    assert [new.caught_gain, new.caught_gain_high] == pytest.approx([0.2, 0.448], abs=1e-3)
