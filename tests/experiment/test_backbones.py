from dataclasses import replace

import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from oodlib import extract, models
from oodlib.data import IDData, ImageSet, OODData
from oodlib.detectors.probes import fit_probe
from oodlib.experiment import Setup, protocol
from oodlib.experiment.backbones import NativeTrial
from oodlib.models import pretrained


def trial_of(backbone, **settings):
    return next(Setup(image_size=8, backbone=backbone, **settings).trials({"digits": []}))


@pytest.fixture(scope="module")
def trial():
    return trial_of("untrained_vit")


def test_the_probe_is_scikit_learns_logistic_regression():
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(120) % 3 * 2 + 1
    features = torch.randn(120, 8, generator=generator) * torch.arange(8)  # one channel is dead
    features[:, 1:3] += labels[:, None]
    weight, bias = fit_probe(features, labels)
    theirs = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-8)).fit(features, labels)
    ours = (features.double() @ weight.T + bias).softmax(1)
    assert ours.numpy() == pytest.approx(theirs.predict_proba(features), abs=2e-3)


def test_the_cached_logits_are_those_of_the_trials_model(trial):
    direct = extract(trial.model, trial.data.test)
    torch.testing.assert_close(trial.test.logits, direct.logits, atol=1e-3, rtol=0)
    assert trial.test.logits.shape[1] == 10 and trial.accuracy > 0.7


def test_both_heads_share_one_pass(trial, monkeypatch):
    features = trial.test.features
    monkeypatch.setattr(protocol, "extract", None)
    assert trial.native.test.logits.shape[1] == 1000
    assert torch.equal(trial.native.test.features, features)


def test_the_native_head_keeps_only_sets_that_it_has_not_seen(trial):
    some = trial.data.test[:4]
    seen = replace(some, classes=("n01443537 goldfish", "other"))
    oods = {"seen": OODData(seen, seen), "unseen": OODData(some, some)}
    assert list(replace(trial, ood_data=oods).native.ood_data) == ["unseen"]


def test_native_accuracy_uses_imagenets_numbers():
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3, 1000))
    model[1].load_state_dict({"weight": torch.zeros(1000, 3), "bias": torch.eye(1000)[701]})
    classes = ("n01440764 tench", "n03888257 parachute")  # ImageNet's classes 0 and 701
    pixels = torch.zeros(4, 3, 1, 1).byte()
    images = ImageSet("two", pixels, torch.tensor([0, 1, 1, 1]), torch.arange(4), classes)
    assert NativeTrial("two", 0, model, IDData(images, images, images), {}).accuracy == 0.75


def test_a_backbone_with_no_head_gets_a_probe(monkeypatch):
    usual = pretrained.BACKBONES["untrained_vit"]
    headless = replace(usual, settings=usual.settings | {"num_classes": 0, "depth": 1})
    monkeypatch.setitem(pretrained.BACKBONES, "headless", headless)
    trial = trial_of("headless")
    assert trial.native is None and trial.accuracy > 0.5
    assert trial.test.features.shape[1] == trial.model.body.num_features


def test_another_body_is_refused(trial):
    with pytest.raises(ValueError, match="Only the head"):
        replace(trial, model=models.load("untrained_resnet"))


def test_a_backbone_scores_as_many_images_as_the_setup_says(trial):
    assert trial_of("untrained_vit", test_images=5).test.ids.equal(trial.test.ids[:5])


def test_trials_hold_one_copy_of_the_images(trial):
    assert trial_of("untrained_vit").data.train is trial.data.train
