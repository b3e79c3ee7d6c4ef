"""A guard with no model, and a guard with a user's detector."""

import io
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from torch import nn

from oodlib import Activations, Guard, cli, detectors
from oodlib.data.embeddings import read_embeddings

MODULE = '''
import dataclasses, numpy, pathlib, torch
from oodlib.detectors import Detector

pathlib.Path("imported").touch()

@dataclasses.dataclass(eq=False)
class KNN(Detector):
    """It has the name of one of ours, and keeps NumPy's types."""
    needs, fit_needs = ("features",), ("labels",)
    power: int = 1

    def _fit(self, train):
        x, y = train.features.numpy(), train.labels.numpy()
        self.means_, self.scale_ = {c: x[y == c].mean(0) for c in set(y)}, x.std()

    def _score(self, test):
        gaps = [((test.features.numpy() - self.means_[c]) ** 2).sum(1) for c in range(3)]
        return torch.tensor(numpy.min(gaps, 0) / self.scale_).double() ** self.power
'''


def oodlib(*arguments):
    return CliRunner().invoke(cli.main, ["guard", *arguments], catch_exceptions=False)


def frame(count, seed, logits=False):
    labels = np.arange(count) % 3
    features = 6 * np.eye(8)[labels] + np.random.default_rng(seed).normal(size=(count, 8))
    table = pd.DataFrame(features).add_prefix("f").assign(kind=np.array([*"abc"])[labels])
    return table.join(pd.DataFrame(features[:, :3]).add_prefix("logit")) if logits else table


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame(240, 0).to_csv("known.csv", index=False)
    frame(300, 1).to_csv("new.csv", index=False)
    np.save("odd.npy", frame(30, 2).drop(columns="kind").to_numpy()[:, ::-1])


def verdicts(*arguments):
    return pd.read_csv(io.StringIO(oodlib("check", *arguments, "--format", "csv").stdout))


def test_the_command_and_python_make_the_same_guard():
    assert "240 rows" in oodlib("fit", "known.csv", "--labels", "kind").output
    table = verdicts("known.guard", "new.csv", "odd.npy")
    new, odd = table[:300], table[300:]
    assert new.flagged.mean() < 0.1 and odd.flagged.all()
    assert new.prediction.tolist() == [*"abc"] * 100 and odd.file[300] == "odd.npy row 1"
    assert not table.message.str.contains("image").any()
    for _ in range(2):
        assert oodlib("check", "known.guard", "odd.npy", "-o", "v.csv").exit_code == 0
    done = oodlib("screen", "known.guard", "new.csv", "odd.npy", "--format", "csv")
    screened = pd.read_csv(io.StringIO(done.stdout))
    assert screened.flagged[300:].all()
    assert screened.prediction.equals(table.prediction) and "image" not in done.output
    fitted = Guard.fit(None, read_embeddings("known.csv", labels="kind"))
    pool = np.r_[read_embeddings("new.csv", labels="kind").features, np.load("odd.npy")]
    for guard in (fitted, Guard.load("known.guard")):
        assert guard.check(np.load("odd.npy")).score.tolist() == pytest.approx(odd.score, 1e-5)
        assert guard.screen(pool).flagged.tolist() == screened.flagged.tolist()


@pytest.mark.parametrize("detector", [None, "nearest_neighbour", "mahalanobis_pp"])
@pytest.mark.parametrize("factor", [100, 0.01])
def test_rows_on_another_scale_are_flagged(factor, detector):
    Guard.fit(None, read_embeddings("known.csv", labels="kind"), detector=detector).save("g")
    guard, new = Guard.load("g"), read_embeddings("new.csv", labels="kind").features
    table = guard.check(mixed := torch.cat([factor * new[:50], new[50:]]))
    assert table.flagged[:50].all() and table.flagged.equals(table.p_value <= 0.05)
    assert table[50:].equals(guard.check("new.csv")[50:])
    assert ("far larger" if factor > 1 else "far smaller") in " ".join(table.message)
    assert guard.screen(mixed).flagged[:50].all()


def test_a_guard_replaces_only_what_was_made_from_the_same_file():
    for site in ("a", "b"):
        Path(site).mkdir()
    frame(40, 0).drop(columns="kind").to_csv("a/train.csv", index=False)
    np.save("b/train.npy", np.load("odd.npy"))
    assert [oodlib("fit", "a/train.csv").exit_code for _ in range(2)] == [0, 0]
    first = Path("train.guard").read_bytes()
    assert "--force" in oodlib("fit", "b/train.npy").stderr
    with pytest.raises(FileExistsError):
        Guard.fit(None, "b/train.npy").save("train.guard")
    assert Path("train.guard").read_bytes() == first
    oodlib("check", "train.guard", "odd.npy", "-o", "v.csv")
    assert "--force" in oodlib("check", "train.guard", "b/train.npy", "-o", "v.csv").stderr
    Guard.load("train.guard").with_rate(0.1).save("train.guard")
    assert "--force" in oodlib("fit", "a/train.csv").stderr
    assert not list(Path().glob(".*.part"))


def test_labels_of_minus_and_plus_one_are_two_classes():
    table = frame(90, 0)
    table.assign(kind=np.where(table.kind == "a", 1, -1)).to_csv("signs.csv", index=False)
    assert "on 90 rows" in oodlib("fit", "signs.csv", "--labels", "kind").output
    assert (guard := Guard.load("signs.guard")).classes == ["-1", "1"]
    assert guard.check("new.csv").prediction[:3].tolist() == [1, 0, 0]


def test_false_flags_keep_their_bound_over_many_draws():
    """The bound is on a mean. In one draw, a third of the flags can be false."""
    caught, false = [], []
    for seed in range(0, 150, 3):
        known, new, odd = (
            frame(count, seed + i).drop(columns="kind").to_numpy()
            for i, count in enumerate([240, 300, 30])
        )
        flagged = Guard.fit(None, known).screen(np.r_[new, odd[:, ::-1]]).flagged
        caught.append(flagged[300:].mean())
        false.append(flagged[:300].sum() / max(1, flagged.sum()))
    assert np.mean(caught) > 0.9 and np.mean(false) <= 0.1


@pytest.mark.parametrize("detector", ["nearest_neighbour", "energy", "vim", "fusion"])
def test_a_files_own_logits_are_used(detector):
    frame(240, 0, logits=True).to_parquet("known.parquet")
    known = read_embeddings("known.parquet", labels="kind")
    Guard.fit(None, known, detector=detector).save("g")
    guard, turned = Guard.load("g"), replace(known, logits=known.logits.roll(1, 1))
    assert guard.classes == [*"abc"]
    assert guard.check(turned).prediction.tolist() == [1, 2, 0] * 80
    with pytest.raises(ValueError, match="has 0 logits, but the guard was fitted with 3"):
        guard.check(known.features)


def test_two_sets_of_embeddings_give_the_verdicts_of_the_model_that_made_them():
    torch.manual_seed(0)
    encoder, inputs = nn.Sequential(nn.Linear(4, 9), nn.Tanh()), torch.randn(130, 4).split(50)
    train, held, new = (encoder(part).detach() for part in inputs)
    expected = Guard.fit(encoder, *inputs[:2]).check(inputs[2])
    found = Guard.fit(None, Activations(features=train), held.numpy()).check(new)
    pd.testing.assert_frame_equal(found.iloc[:, :4], expected.iloc[:, :4])
    with pytest.raises(ValueError, match="2 of the 52 calibration rows are training rows"):
        Guard.fit(None, train, torch.cat([held, train[:2]]))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit known.csv --labels kind --model resnet18", "--model does not apply"),
        ("fit . --labels kind", "--labels does not apply"),
        ("fit odd.npy --false-alarm-rate 0.01", "at least 99 different rows"),
        ("fit odd.npy --detector {knn", "not valid YAML"),
        ("check g short.npy", "has 5 features, not 8"),
        ("check g .", "must be a file that ends in"),
        ("check g odd.npy --sheet a.html", "--sheet does not apply"),
        ("check g odd.npy --detector knn", "fit a new one"),
        ("check g new.csv -o new.csv", "Refusing to replace"),
    ],
)
def test_a_slip_is_named(command, message):
    np.save("short.npy", np.load("odd.npy")[:, :5])
    Guard.fit(None, np.load("odd.npy")).save("g")
    done = oodlib(*command.split())
    assert done.exit_code and message in done.output


def test_a_users_detector_is_stored_and_never_imported_by_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "ours.py").write_text(MODULE)
    (tmp_path / "theirs.py").write_text(MODULE)
    for _ in range(2):
        done = oodlib(
            "fit", "known.csv", "--labels", "kind", "--detector", "{ours:KNN: {power: 2}}"
        )
        assert "Fitted ours:KNN(power=2) on 180 rows" in done.output
    expected = verdicts("known.guard", "odd.npy")
    assert expected.flagged.all()
    # From here on, the file names a module that this process has not imported.
    kind = sys.modules["ours"].KNN
    guard = Guard.load("known.guard")
    assert type(guard.detector) is kind
    kind.__module__ = "theirs"
    guard.save("known.guard")
    kind.__module__ = "ours"
    (tmp_path / "imported").unlink()
    assert "'theirs:KNN'" in oodlib("check", "known.guard", "odd.npy").output
    assert not (tmp_path / "imported").exists()
    assert verdicts("known.guard", "odd.npy", "--detector", "theirs:KNN").equals(expected)
    for command in "audit", "evaluate":
        assert oodlib(command, "known.guard", "--detector", "theirs:KNN").exit_code == 0


@pytest.mark.parametrize("as_file", [True, False])
def test_added_rows_keep_their_text_labels_and_one_of_no_class_gets_the_heads(as_file):
    known = read_embeddings("known.csv", labels="kind")
    guard, table = Guard.fit(None, known), pd.read_csv("known.csv")
    first, second, _ = guard.classes
    more = table[table.kind == first][:3].assign(kind=[second, "unheard of", None])
    columns = list(known.options["columns"])
    more[columns] += 0.01
    more.to_csv("more.csv", index=False)
    added = read_embeddings("more.csv", like=known)
    rows = guard.with_calibration("more.csv" if as_file else added).known.rows
    labels = dict(zip(rows.ids.tolist(), rows.labels.tolist(), strict=True))
    assert [labels[one] for one in added.ids.tolist()] == [1, 0, 0]


def test_joined_rows_of_no_class_stay_so():
    cats = Activations(labels=[0, -1], classes=("cat",))
    both = Activations.concatenate([Activations(labels=["emu", "ant"]), cats])
    assert both.label_names() == ["emu", "ant", "cat", ""]


@pytest.mark.parametrize("spec", [{"knn": {"k": 3}}, "knn(k=3)", detectors.create("knn", k=3)])
def test_a_detector_is_named_in_any_form(spec):
    Guard.fit(None, np.load("odd.npy"), detector=spec).save("g")
    assert detectors.label(Guard.load("g").detector) == "knn(k=3)"


def test_a_subclass_of_the_default_is_calibrated_on_its_own_scores():
    class Scaled(type(detectors.create("nearest_neighbour"))):
        def _score(self, test):
            return 100 * super()._score(test)

    guard = Guard.fit(None, read_embeddings("known.csv", labels="kind"), detector=Scaled)
    assert guard.check(read_embeddings("new.csv", labels="kind")).flagged.mean() < 0.15


@pytest.mark.filterwarnings("error:The model agrees")
def test_classes_give_the_order_of_a_files_logits():
    table = frame(90, 0, logits=True)
    table.assign(kind=table.kind.map({"a": "hen", "b": "cat", "c": "dog"})).to_parquet("a.parquet")
    known = read_embeddings("a.parquet", labels="kind")
    guard = Guard.fit(None, known, classes=np.array(["hen", "cat", "dog"]))
    assert guard.check(known).message[0].endswith("class: hen.")


def test_a_row_of_no_class_is_not_fitted_as_the_last_class():
    frame(90, 0, logits=True).to_parquet("a.parquet")
    known = read_embeddings("a.parquet", labels="kind")
    train = replace(known[:30], labels=known.labels[:30].index_fill(0, torch.tensor(0), -1))
    guard = Guard.fit(None, train, known[30:])
    assert guard.check(known[:2]).score.gt(1e-3).tolist() == [True, False]
