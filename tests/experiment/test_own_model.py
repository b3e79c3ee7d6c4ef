"""The parameter ``model``: a network of the user's, put through the protocol."""

import sys

import matplotlib.pyplot as plt
import nbformat
import pytest
import safetensors.torch
import torch
from PIL import Image

from oodlib import Guard, detectors, extract, models, training
from oodlib.book import report
from oodlib.data import load, load_id
from oodlib.experiment import trials
from oodlib.experiment.recording import Run
from oodlib.experiment.trials import Setup
from oodlib.results import Results
from oodlib.workflow import parameters

NET = """
from torch import nn

class Net(nn.Module):
    def __init__(self, classes=10, channels=3):
        super().__init__()
        self.c1, self.c2 = nn.Conv2d(channels, 4, 3, 2), nn.Conv2d(4, 8, 3, 2)
        self.fc = nn.Linear(72, classes) if classes else nn.Identity()

    def features(self, x):
        return self.c2(self.c1(x).relu()).relu().view(len(x), -1)

    def forward(self, x):
        return self.fc(self.features(x))

class Noisy(Net):
    def features(self, x):
        return nn.functional.dropout(super().features(x))
"""
MINE = {"factory": "my_net:Net", "weights": "mine.pt", "mean": 0.2, "std": [0.5, 0.25, 0.5]}
MINE |= {"blocks": ["c1", "c2"], "trained_on": "digits:train"}


def scaled(images):
    return (images.images / 255 - 0.2) / torch.tensor([0.5, 0.25, 0.5])[:, None, None]


@pytest.fixture
def net(tmp_path, monkeypatch, digits):
    """A user's folder, with a module and the weights of a classifier of digits."""
    (tmp_path / "my_net.py").write_text(NET)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.delitem(sys.modules, "my_net", raising=False)
    monkeypatch.delattr(training.loop, "run")  # nothing is trained
    made = models.load({"factory": "my_net:Net"}).body.requires_grad_(False)
    features = torch.nn.functional.pad(made.features(scaled(digits.train)), (0, 1), value=1)
    targets = 10 * torch.eye(10)[digits.train.labels]
    head = torch.linalg.solve(features.T @ features + 0.1 * torch.eye(73), features.T @ targets)
    made.fc.load_state_dict({"weight": head[:-1].T, "bias": head[-1]})
    torch.save(made.state_dict(), "mine.pt")
    return made


def trial_of(pairs=None, **changes):
    setup = Setup("tiny", 16, 1, model=MINE | changes)
    [trial] = setup.trials(pairs or {"digits": ["photos"]}, [3, 4])
    return trial


def notes(trial):
    return " ".join(trial.about["notes"])


def test_the_trial_reads_the_users_network_as_the_user_would(net):
    trial = trial_of()
    torch.testing.assert_close(trial.test.logits, net(scaled(trial.data.test)))
    torch.testing.assert_close(trial.test.features, net.features(scaled(trial.data.test)))
    assert torch.equal(trial.test.weight, net.fc.weight)
    assert trial.seed == 3 and trial.accuracy > 0.8 and "its own head" in notes(trial)
    odin = detectors.create("odin", noise=0.01).fit(trial.train)
    assert not torch.equal(trial.score(odin, trial.test), odin.sweep(trial.test, [0])[0])


def test_blocks_and_features_reach_the_cache_and_the_guard(net):
    assert list(trial_of().test.blocks) == ["body.c1", "body.c2"]
    trial = trial_of(blocks="c2", features="c1")
    assert list(trial.test.blocks) == ["body.c2"] and trial.test.features.shape[1] == 4
    assert not torch.equal(trial_of(mean=0.21).test.logits, trial.test.logits)
    guard = Guard.fit(trial.model, trial.data.train, trial.data.calibration, detector="fusion")
    assert guard.check(trial.ood_data["photos"].test).flagged.mean() > 0.5
    assert "has no blocks" in notes(trial_of(blocks=None))


def test_the_record_names_the_model_its_digest_and_the_notes(net, capsys):
    run, trial = Run("demo", {"output_dir": "out"}), trial_of(trained_on=None)
    run.used(trial)
    run.claim("It helps.", "Ours", "The gain", "It needs training.", "Few images.")
    run.finish()
    results = Results("out")
    assert results.record["model"] == {"name": "my_net:Net", "digest": trial.about["digest"]}
    assert "a leak cannot be ruled out" in results.record["notes"][-1]
    said = capsys.readouterr().err
    assert results.record["notes"][-1] in said and results.record["processor"] in said
    assert list(results["claims"].loc[0, ["verdict", "caveat"]]) == [
        "not tested",
        "It needs training.",
    ]
    assert f"my_net:Net ({trial.about['digest']})" in report.banner(results).data
    assert "a leak cannot be ruled out" in report.banner(results).data
    net.fc.bias += 0.01
    torch.save(net.state_dict(), "mine.pt")
    assert trial_of().about["digest"] != trial.about["digest"]


@pytest.mark.parametrize("trained_on", ["digits:train", None])
def test_calibration_images_are_unseen(net, digits, trained_on):
    data = trial_of(trained_on=trained_on).data
    assert torch.equal(data.train.ids, load("digits", "train", 16).ids)
    assert torch.equal(torch.cat([data.test.ids, data.calibration.ids]), digits.test.ids)
    assert len(data.calibration) == len(digits.calibration)


def test_a_model_that_saw_none_of_the_images_gets_the_usual_parts(net, digits):
    trial = trial_of(trained_on=[])
    assert trial.data.calibration.digest == digits.calibration.digest
    assert trial.data.test.digest == digits.test.digest and "leak" not in notes(trial)


def save(images, folder):
    for image, label, number in zip(images.images, images.labels, images.ids, strict=True):
        (place := folder / images.classes[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(place / f"{number}.png")


def test_a_leak_is_refused_with_its_count(net, digits, tmp_path):
    count = len(digits.test)
    with pytest.raises(
        ValueError, match=f"trained on {count} of the {count} test images of digits"
    ):
        trial_of(trained_on="digits")
    save(digits.test[:25], tmp_path / "copies")  # other pixels than the originals', so other ids
    with pytest.raises(ValueError, match=f"trained on 25 of the {count} test images"):
        trial_of(trained_on=["digits:train", "./copies"])
    count = len(load("photos", "test", 16))
    with pytest.raises(ValueError, match=rf"trained on {count} of the \d+ OOD images of photos"):
        trial_of(trained_on=["digits:train", "photos:test"])


def test_a_folder_whose_splits_overlap_is_refused_even_if_nothing_is_declared(
    net, digits, tmp_path
):
    save(digits.train[:100], tmp_path / "mine/train")
    save(digits.train[90:160], tmp_path / "mine/test")
    with pytest.raises(
        ValueError, match=r"taken to have been trained on 10 of the \d+ test images"
    ):
        trial_of({"./mine": []}, trained_on=None)


def test_an_image_in_both_splits_of_a_public_set_is_left_out(net, digits, monkeypatch):
    data = load_id("digits", 16)
    data.test.images[:2] = data.train.images[:2]
    monkeypatch.setattr(trials, "load_id", lambda *_: data)
    trial = trial_of()
    assert trial.data.test.ids[0] == digits.test.ids[2] and "2 images in both" in notes(trial)


def test_a_head_in_another_order_is_refused_until_its_classes_are_given(net):
    accuracy, order = trial_of().accuracy, [1, 0, 2, 3, 4, 5, 6, 7, 8, 9]
    net.fc.load_state_dict({name: rows[order] for name, rows in net.fc.state_dict().items()})
    torch.save(net.state_dict(), "mine.pt")
    with pytest.raises(ValueError, match=r"were the classes \['1', '0', '2'"):
        trial_of()
    assert trial_of(classes=order).accuracy == accuracy
    with pytest.raises(ValueError, match="has 10 logits, for 2 classes of digits"):
        trial_of(classes=[0, 1])


@pytest.mark.parametrize("changes", [{"classes": 3}, {"classes": 0}, {"classes": 0, "channels": 1}])
def test_a_head_for_other_classes_or_none_gives_way_to_a_probe(net, changes):
    channels = {"channels": changes.get("channels"), "std": 0.5}
    trial = trial_of(weights=None, arguments=changes, **channels)
    assert trial.accuracy > 0.8 and "a new linear head" in notes(trial)
    assert "has no weights" in notes(trial)
    direct = extract(trial.model, trial.data.test)
    torch.testing.assert_close(direct.logits, trial.test.logits, atol=1e-3, rtol=0)
    assert direct.features.shape[1] == 72 and list(direct.blocks) == list(trial.test.blocks)
    assert len(direct.blocks) == 2


@pytest.mark.parametrize("form", ["safetensors", "entry", "parallel", "compiled"])
def test_weights_load_as_people_save_them(net, form):
    prefix = {"parallel": "module.", "compiled": "_orig_mod.module."}.get(form, "")
    state = {prefix + name: tensor for name, tensor in net.state_dict().items()}
    if form == "safetensors":
        safetensors.torch.save_file(state, file := "w.safetensors")
    else:
        torch.save({"epoch": 3, "state_dict": state}, file := "w.pth.tar")
    loaded = models.load(MINE | {"weights": file}).body
    torch.testing.assert_close(loaded.state_dict(), net.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weights": "whole.pt"}, "Pickled objects are not opened"),
        ({"weights": "part.pt"}, r"(?s)does not fit.*Missing key.*fc.bias"),
        ({"weights": "my_net.py"}, "is damaged"),
        ({"weights": "none.pt"}, "no file of weights"),
        ({"wieghts": "mine.pt"}, "Did you mean 'weights'"),
        ({"blocks": ["c3"]}, "Unknown module of my_net:Net 'c3'"),
        ({"blocks": [1.1]}, "blocks must hold a str, not 1.1"),
        ({"arguments": {"width": 2}}, "Cannot call my_net:Net with the arguments"),
        ({"factory": "my_net:Nett"}, "Cannot import"),
        ({"pretrained": "resnet18"}, "either factory"),
        ({"pretrained": "resnet18", "factory": None}, "weights goes with factory"),
        ({"std": [1, 1]}, "one for each of 3 channels"),
        ({"channels": 1, "std": 1}, "cannot read images of 16 px and 1 channels"),
        ({"trained_on": "digts:train"}, "Did you mean 'digits'"),
        ({"factory": "my_net:Noisy"}, "depends on chance"),
        ({"weights": None}, "agrees with only"),
    ],
)
def test_a_fault_is_named(net, changes, message):
    torch.save(net, "whole.pt")
    torch.save({k: v for k, v in net.state_dict().items() if k != "fc.bias"}, "part.pt")
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        trial_of(**changes)


OWN_DETECTOR = """
from oodlib.detectors import Detector

class Short(Detector):
    needs = ("features",)

    def _score(self, test):
        return -test.features.double().norm(dim=1)
"""


def run_lab(study, **changes):
    names = {}
    with plt.rc_context():
        for cell in nbformat.read(parameters.studies()[study], as_version=4).cells:
            exec(cell.source if cell.cell_type == "code" else "", names)
            if "parameters" in cell.metadata.get("tags", []):
                names |= {"model": MINE, "test_images": 40, "output_dir": "out", **changes}
    plt.close("all")
    return Results("out")


@pytest.mark.slow
def test_pairs_skips_what_trains_and_takes_any_form_of_detector(net, tmp_path):
    (tmp_path / "my_short.py").write_text(OWN_DETECTOR)
    entries = ["knn", {"knn": {"k": 5}}, "my_short:Short"]
    results = run_lab("pairs", pairs={"digits": ["letters"]}, detectors=entries, noises=[0.0])
    claims = results["claims"]
    assert set(claims.verdict) == {"not tested"}
    assert claims.conditions_failed.str.startswith("there are several pairs").all()
    assert list(claims.caveat.str.contains("skipped")) == list(claims.claim.str.contains("little"))
    assert results.record["seeds"] == [0] and "skipped" in results.record["notes"][0]
    aurocs = results["metrics"].set_index("detector").auroc
    assert "pod_fine_tuned" not in aurocs and aurocs["knn"] != aurocs["knn(k=5)"]
    anatomy = results["anatomy"].set_index("detector").auroc
    assert aurocs["my_short:Short"] == anatomy["Short features"]


@pytest.mark.slow
def test_irreducible_leaves_the_claims_that_need_training_untested(net):
    few = {"ood_sets": ["letters"], "backbone_pairs": {"digits": ["letters"]}}
    results = run_lab("irreducible", oracle_images=[10], **few)
    skipped = results["claims"].query("caveat.str.contains('are skipped')")
    assert list(skipped.verdict) == ["not tested"] * 2
    assert list(skipped.claim.str.contains("trained on the OOD classes")) == [True, False]
    assert list(results["models"].model) == ["my_net:Net", "untrained_vit"]


@pytest.mark.slow
def test_layers_studies_a_model_alone(net):
    others = {"published_networks": {"resnet20_cifar10": "digits"}, "backbones": []}
    results = run_lab("layers", pairs={"digits": ["letters", "photos"]}, **others)
    assert list(results["models"].backbone) == [results.record["model"]["name"]] == ["my_net:Net"]


def test_a_timm_name_gives_the_backbones_trial():
    [ours] = Setup(image_size=8, backbone="untrained_vit").trials({"digits": []})
    [theirs] = Setup(image_size=8, backbone="unused", model="untrained_vit").trials({"digits": []})
    assert torch.equal(theirs.test.features, ours.test.features) and "leak" in notes(theirs)
    # A product's last bits depend on where its operands lie in memory.
    torch.testing.assert_close(theirs.test.logits, ours.test.logits, atol=1e-3, rtol=0)
