import copy
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import pytest
import torch

from oodlib import detectors, extract, training
from oodlib._utils import project
from oodlib.data import load_ood
from oodlib.experiment import protocol
from oodlib.experiment.trials import Setup, Trial
from oodlib.studies import pairs
from oodlib.workflow import parameters


def test_a_rerun_extracts_nothing(classifier, digits, empty_cache, monkeypatch):
    data = replace(digits, train=digits.train[:60], test=digits.test[:20])
    trial = Trial("digits", 0, classifier, data, {"photos": load_ood("photos", digits)})
    odin = detectors.create("odin").fit(trial.train)
    scores, direct = trial.score(odin, trial.test), extract(classifier, data.test, keep_images=True)
    torch.testing.assert_close(scores, odin.score(direct))
    monkeypatch.delattr(protocol, "extract")
    monkeypatch.delattr(torch.autograd, "grad")
    again = replace(trial)
    assert torch.equal(again.score(odin, again.test), scores)
    assert torch.equal(again.test.features, direct.features)
    assert list(again.test.blocks) == list(direct.blocks)


class Signed(torch.nn.Module):
    def __init__(self, inner, sign=1):
        super().__init__()
        self.inner, self.sign = inner, sign

    def forward(self, images):
        return self.sign * self.inner(images)


@pytest.fixture
def trial(classifier, digits, empty_cache):
    data = replace(digits, test=digits.test[:40])
    return Trial("digits", 0, Signed(copy.deepcopy(classifier)), data, {})


def test_another_attribute_or_another_forward_is_another_model(trial, monkeypatch):
    assert trial.accuracy > 0.9
    assert replace(trial, model=Signed(trial.model.inner, -1)).accuracy < 0.1
    monkeypatch.setattr(Signed, "forward", lambda self, images: -self.inner(images))
    assert replace(trial).accuracy < 0.1


@pytest.mark.parametrize("edit", ["weights", "order", "attribute"])
def test_an_edit_in_place_shows_at_once_and_poisons_nothing(trial, classifier, edit):
    weight = trial.model.inner.head.weight.data
    weight.copy_((64 * weight).round() / 64)  # so that its sum is the same in any order
    assert trial.accuracy > 0.9
    if edit == "weights":
        weight.neg_()
    elif edit == "order":
        weight.copy_(weight.roll(1, 0))
    else:
        trial.model.sign = -1
    assert trial.accuracy < 0.1
    assert trial.calibration.logits.argmax(1).eq(trial.calibration.labels).float().mean() < 0.1
    again = replace(trial, model=Signed(copy.deepcopy(classifier)))
    assert again.calibration.logits.argmax(1).eq(again.calibration.labels).float().mean() > 0.9


def test_a_model_that_runs_the_users_code_is_not_cached(trial, empty_cache):
    assert trial.accuracy > 0.9
    assert not list(empty_cache.glob("activations/*"))


def test_a_cap_takes_training_images_of_every_class_and_leaves_the_tests(digits):
    data, _ = Setup("tiny", 16, train_images=25).load("digits", [])
    assert sorted(data.train.labels.bincount().tolist()) == [2] * 5 + [3] * 5
    assert len(data.calibration) == 25 and data.test.digest == digits.test.digest
    roomy, _ = Setup("tiny", 16, train_images=10**6).load("digits", [])
    assert roomy.train.digest == digits.train.digest
    for count, message in {9: "has 10 classes", 0.5: "whole number", "all": "whole"}.items():
        with pytest.raises(ValueError, match=message):
            Setup("tiny", 16, train_images=count).load("digits", [])


def test_a_cap_holds_for_a_trained_network():
    [trial] = Setup(image_size=16, model="untrained_resnet", train_images=40).trials({"digits": []})
    assert len(trial.train) == len(trial.calibration) == 40


def test_parts_that_ran_alone_are_joined_by_the_cache(empty_cache, monkeypatch):
    setup = Setup("tiny", 16, 1, {"batch_size": 16}, test_images=20, train_images=40)
    pairs = {"digits": ["letters", "photos"], "letters": ["photos"]}

    def logits(pairs, seeds):
        found = {}
        for trial in setup.trials(pairs, seeds):
            parts = {"train": trial.train, "test": trial.test, **trial.ood}
            found |= {(trial.id, trial.seed, k): v.logits.tolist() for k, v in parts.items()}
        return found

    parts = {}
    for known, oods in pairs.items():
        for ood, seed in product(oods, [0, 1]):
            parts |= logits({known: [ood]}, [seed])
    monkeypatch.delattr(training.loop, "run")
    monkeypatch.delattr(protocol, "extract")
    assert logits(pairs, [0, 1]) == parts


def test_recipes_follow_the_set():
    setup = Setup("tiny", 16, {"default": 3, "mnist": 1})
    assert (setup.recipe_for("mnist").epochs, setup.recipe_for("mnist").flip) == (1, False)
    assert (setup.recipe_for("cifar10").epochs, setup.recipe_for("cifar10").flip) == (3, True)
    setup = Setup("tiny", 16, 1, {"shift": {"mnist": 0, "cifar10": 4}})
    assert [setup.recipe_for(name).shift for name in ("mnist", "cifar10")] == [0, 4]
    with pytest.raises(ValueError, match="shift has no entry for 'digits'"):
        setup.recipe_for("digits")
    with pytest.raises(ValueError, match="Did you mean 'learning_rate'"):
        Setup("tiny", 16, 1, {"learningrate": 1})


@pytest.mark.parametrize(
    ("study", "name", "floor"),
    [
        ("fusion", "cifar10", 0.82),
        ("fusion", "cifar100", 0.52),
        ("fusion", "mnist", 0.98),
        ("fusion", "fashion_mnist", 0.86),
        ("pairs", "cifar10", 0.85),
        ("pairs", "cifar100", 0.55),
        ("pairs", "svhn_crops", 0.88),
    ],
)
def test_the_published_checkpoints_serve_the_standard_profile(
    study, name, floor, with_real_data, monkeypatch
):
    monkeypatch.delattr(training.loop, "run")
    values = parameters.resolve(study, "standard", {})
    setup = Setup(
        *(values[k] for k in ("network", "image_size", "epochs", "recipe", "test_images"))
    )
    found = list(setup.trials({name: []}, values["seeds"]))
    assert all(training.checkpoint(t.model).is_relative_to(project.checkpoints()) for t in found)
    assert sum(trial.accuracy for trial in found) / 3 > floor


def test_the_published_checkpoints_serve_the_low_data_of_pairs(with_real_data, monkeypatch):
    monkeypatch.delattr(training.loop, "run")
    values = parameters.resolve("pairs", "standard", {})
    setup = Setup(*(values[k] for k in ("network", "image_size", "epochs", "recipe")))
    values |= {"pairs": {name: [] for name in values["pairs"]}, "low_data_share": 0.1}
    found = pairs.low_data_trials(SimpleNamespace(parameters=values), setup)
    assert len(found) == 15
    assert all(training.checkpoint(t.model).is_relative_to(project.checkpoints()) for t in found)
