import copy
import json
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from oodlib import Activations, Guard, detectors, extract
from oodlib._utils import cache
from oodlib.data import load_ood
from oodlib.guarding import APART_DETECTOR as DEFAULT

# The perceptrons here are untrained, and the classes small.
pytestmark = pytest.mark.filterwarnings("ignore:The model agrees", "ignore:.*classes as small")


def loader(images, **options):
    return DataLoader(TensorDataset(images.images / 255, images.labels), 50, **options)


@pytest.fixture(scope="module")
def guard(classifier, digits):
    names = "zero one two three four five six seven eight nine".split()  # noqa: SIM905
    parts = loader(digits.train), loader(digits.calibration)
    return Guard.fit(classifier, *parts, detector="fusion", classes=names)


@pytest.fixture(scope="module")
def photos(digits):
    return load_ood("photos", digits).test[:60].images / 255


def blobs(count, seed):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % 3
    return 3 * torch.eye(6)[labels] + torch.randn(count, 6, generator=generator), labels


def perceptron(seed=0, activation=nn.ReLU):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(6, 12), activation(), nn.Linear(12, 3))


@pytest.mark.parametrize("options", [{}, {"detector": "fusion"}])
def test_it_flags_photos_and_few_digits(options, digits, photos, classifier):
    guard = Guard.fit(classifier, loader(digits.train), loader(digits.calibration), **options)
    known, unknown = guard.check(loader(digits.test)), guard.check(photos)
    assert list(known) == ["prediction", "score", "p_value", "flagged", "message", "nearest"]
    assert known.flagged.mean() < 0.13 and unknown.flagged.mean() > 0.9
    assert known.flagged.equals(known.p_value <= 0.05)
    assert known.prediction.tolist() == extract(classifier, digits.test).logits.argmax(1).tolist()


@pytest.mark.parametrize(("detector", "count"), [("fusion", 150), (DEFAULT, 150), (DEFAULT, 5)])
def test_the_promised_rate_is_kept(detector, count):
    model, fresh = perceptron(), blobs(640, 0)[0]
    rates = [
        Guard.fit(model, [blobs(count, seed)], blobs(39, 100 + seed)[0], 0.1, detector=detector)
        .check(fresh)
        .flagged.mean()
        for seed in range(1, 31)
    ]
    assert sum(rates) / 30 == pytest.approx(0.1, abs=0.03)  # the standard error is 0.009


def test_p_values_and_both_thresholds_by_hand():
    model = nn.Identity()  # so MaxLogit's score is minus the larger input
    held = torch.arange(-1000.0, 0)[:, None].repeat(1, 2)
    plain, sure = (
        Guard.fit(
            model,
            torch.ones(1, 2),
            held,
            detector="max_logit",
            confidence=confidence,
            output="logits",
        )
        for confidence in (None, 0.95)
    )
    assert (plain.threshold, sure.threshold) == (1000 - 49, 1000 - 38)
    verdicts = sure.check(-torch.tensor([[962.0, 962], [962.5, 963], [2000, 1999]]))
    assert verdicts.flagged.tolist() == [False, True, True]
    assert verdicts.p_value.tolist() == [40 / 1001, 39 / 1001, 1 / 1001]
    assert verdicts.message[0].startswith("Accepted: 39 of 1,000 known images were as unusual.")
    assert verdicts.message[2].startswith("Flagged: more unusual than all 1,000 known images.")
    assert "The classifier's outputs are unlike" in verdicts.message[1]


def test_few_training_images_are_helped_by_the_calibration_images():
    (inputs, labels), held = blobs(5, 0), blobs(19, 1)[0]
    few = Guard.fit(perceptron(), [(inputs, labels)], held)
    assert few.check(held).score.max() < 1e-5 < few.threshold
    for train, options in [(blobs(19, 0), {}), (blobs(5, 0), {"confidence": 0.5})]:
        assert Guard.fit(perceptron(), [train], held, **options).check(held).score.min() > 1e-3


def test_a_blind_detector_is_refused():
    class Backwards(type(detectors.create("knn"))):
        def _score(self, test):
            return -super()._score(test)

    known, held = (1 + blobs(200, seed)[0] / 9 for seed in range(2))
    known[:, :3], held[:, :3] = known[:, 3:], held[:, 3:]  # so that noise is foreign to them
    Guard.fit(nn.Identity(), known, held, detector={"knn": {"k": 1}}, output="features")
    for model, options in [(nn.Identity(), {"output": "features"}), (None, {})]:
        with pytest.raises(ValueError, match="would be blind"):
            Guard.fit(model, known, held, detector=Backwards(k=1), **options)


def test_a_model_that_gives_every_input_the_same_features_is_refused():
    nn.init.zeros_((dead := perceptron())[0].weight)
    with pytest.raises(ValueError, match=r"would be blind.*another model"):
        Guard.fit(dead, blobs(90, 0)[0], blobs(40, 1)[0], blocks=[])


@pytest.mark.parametrize("size", [1, 40])
def test_a_model_that_depends_on_its_batch_is_refused(size):
    norm = nn.BatchNorm1d(2, track_running_stats=False)
    model = nn.Sequential(nn.Unflatten(1, (2, 3)), norm, nn.Flatten(), perceptron())
    with pytest.raises(ValueError, match="rest of the batch"):
        Guard.fit(model, *(blobs(40, seed)[0].split(size) for seed in range(2)))


def test_batch_statistics_of_plain_features_are_named_too():
    model = nn.Sequential(nn.BatchNorm1d(6, track_running_stats=False), perceptron())
    with pytest.raises(ValueError, match="rest of the batch"):
        Guard.fit(model, blobs(40, 0)[0], blobs(40, 1)[0])


def test_a_loader_gives_a_verdict_for_each_input_in_order():
    data = [TensorDataset(*blobs(70, seed)) for seed in range(3)]
    train, held, new = (DataLoader(each, 32, shuffle=True, drop_last=True) for each in data)
    guard = Guard.fit(perceptron(), train, held)
    assert "70 calibration" in repr(guard)
    assert guard.check(new).score.tolist() == pytest.approx(guard.check(blobs(70, 2)[0]).score)
    with pytest.raises(ValueError, match="draws its inputs at random"):
        guard.check(DataLoader(data[2], 32, sampler=WeightedRandomSampler([1] * 70, 70)))


@pytest.mark.parametrize(
    "labels",
    [[[1, 1, 0], [0, 0, 0]], [-1, 1], [0.5, -2.5], [0, float("nan")], ["a", "b"], [[0], [1, 2]]],
)
def test_labels_that_the_detector_does_not_need_change_nothing(labels):
    train, held = blobs(10, 0)[0], blobs(40, 1)[0]
    guard = Guard.fit(perceptron(), [(train, labels * 5)], [(held, labels * 20)])
    assert guard.check(train).equals(Guard.fit(perceptron(), train, held).check(train))


def test_a_repeated_calibration_image_counts_once():
    train, held = [blobs(200, 0)], blobs(40, 1)[0]
    once = Guard.fit(perceptron(), train, held)
    repeated = Guard.fit(perceptron(), train, torch.cat([held, held[:4].repeat(25, 1)]))
    assert repeated.threshold == pytest.approx(once.threshold)
    assert "40 calibration images" in repr(repeated)


def sorter(classes):
    """Return a model that is always right, and two batches of its inputs with their classes."""
    model, labels = nn.Linear(classes, classes, bias=False), torch.arange(60) % classes
    nn.init.eye_(model.weight)
    noise = torch.rand(2, 60, classes, generator=torch.Generator().manual_seed(0))
    return model, *(3 * torch.eye(classes)[labels] + noise), labels


@pytest.mark.parametrize("order", [sorted(range(12), key=str), [1, 0, *range(2, 12)]])
def test_labels_in_another_order_than_the_outputs_are_warned_of(order):
    model, train, held, labels = sorter(12)
    with pytest.warns(UserWarning, match='would with 100%.*"10" before "2"'):
        Guard.fit(model, [(train, torch.tensor(order).argsort()[labels])], held)


@pytest.mark.parametrize(
    ("names", "given"), [("cat dog hen", False), ("hen cat dog", True), ("2 10 1", True)]
)
def test_text_labels_name_the_outputs(names, given):
    (model, train, held, labels), names = sorter(3), names.split()
    batches = [(train, [names[label] for label in labels])]
    with warnings.catch_warnings(action="error"):
        fitted = Guard.fit(model, batches, held, classes=names if given else None)
    assert fitted.classes == names
    assert fitted.check(held[1]).message[0].endswith(f"class: {names[1]}.")


@pytest.mark.parametrize("detector", [DEFAULT, "mahalanobis_pp"])
def test_a_model_with_no_head_names_no_class(detector, tmp_path):
    encoder = perceptron()[:2]
    Guard.fit(encoder, [blobs(90, 0)], blobs(40, 1)[0], detector=detector).save(tmp_path / "g")
    (train, labels), new = blobs(90, 0), blobs(9, 2)[0]
    verdicts = Guard.load(tmp_path / "g", encoder).check(new)
    direct = detectors.create(detector).fit(Activations(features=encoder(train), labels=labels))
    expected = direct.score(Activations(features=encoder(new))).tolist()
    assert verdicts.score.tolist() == pytest.approx(expected, rel=1e-4)
    assert verdicts.prediction.isna().all()
    assert not verdicts.message.str.contains("class").any()


@pytest.mark.parametrize("names", [[DEFAULT], ["fusion", "odin"]])
def test_threads_that_share_a_model_get_the_serial_verdicts(names, classifier, digits, photos):
    model = copy.deepcopy(classifier).train()  # so each check must switch its mode, and back
    parts = digits.train[:130], digits.calibration[:20]
    fitted = [Guard.fit(model, *parts, detector=name) for name in names]
    images = torch.cat([photos[:8], digits.test[:8].images / 255])
    jobs = [(guard, batch) for batch in images.split(1) for guard in fitted]
    serial = [guard.check(batch) for guard, batch in jobs]
    with ThreadPoolExecutor(8) as pool:
        threaded = list(pool.map(Guard.check, *zip(*jobs, strict=True)))
    for alone, shared in zip(serial, threaded, strict=True):
        assert shared.score.tolist() == pytest.approx(alone.score.tolist(), rel=1e-4)
        assert shared.message.equals(alone.message)
    assert model.training


def test_a_message_names_the_signal_and_the_class(guard, photos):
    verdicts = guard.check(photos)
    assert verdicts.message.str.contains("look signal fired").mean() > 0.8
    for row in verdicts.itertuples():
        assert row.message.endswith(f"Predicted class: {guard.classes[row.prediction]}.")
    assert not verdicts.message.str.contains("probab|chance|likel").any()


def test_every_form_of_input_gets_the_same_verdict(classifier, digits):
    guard = Guard.fit(classifier, digits.train[:100], digits.calibration[:40])
    images = digits.train.images[50:120] / 255  # even a training image gets an answer
    scores = guard.check(images).score.tolist()
    for form in (
        images.numpy(),
        images.double(),
        images.split(9),
        list(images),
        digits.train[50:120],
    ):
        assert guard.check(form).score.tolist() == pytest.approx(scores, abs=1e-4)
    assert len(guard.check(images[0])) == 1


def test_the_order_of_the_training_images_does_not_matter():
    (inputs, labels), held = blobs(200, 0), blobs(40, 1)[0]
    forward = Guard.fit(perceptron(), [(inputs, labels)], held)
    backward = Guard.fit(perceptron(), [(inputs.flip(0), labels.flip(0))], held)
    assert forward.threshold == pytest.approx(backward.threshold, rel=1e-4)


@pytest.mark.parametrize("name", sorted({*detectors.names()} - {*detectors.ZERO_SHOT}))
def test_any_detector_guards_and_is_stored(name, classifier, digits, photos, tmp_path):
    name = {"knn": "knn(k=5)"}.get(name, name)  # its usual k is more than a class has here
    fitted = Guard.fit(classifier, digits.train[:200], digits.calibration[:40], detector=name)
    fitted.save(tmp_path / "digits.guard")
    loaded = Guard.load(tmp_path / "digits.guard", copy.deepcopy(classifier))
    before, after = fitted.check(photos[:8]), loaded.check(photos[:8])
    assert after.score.tolist() == pytest.approx(before.score.tolist(), rel=1e-6)
    assert after.drop(columns="score").equals(before.drop(columns="score"))
    screened = loaded.with_calibration(digits.calibration[40:42]).screen(photos[:8], 0.99)
    assert screened.prediction.equals(before.prediction)
    assert screened.message.str.contains("42 known images").all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"calibration_loader": blobs(18, 1)[0]}, "at least 19 calibration images"),
        ({"confidence": 0.95}, "at least 59 calibration images"),
        ({"false_alarm_rate": 5}, "between 0 and 1"),
        ({"calibration_loader": torch.cat([blobs(200, 0)[0][:2], blobs(30, 1)[0]])}, "2 of the 32"),
        ({"calibration_loader": blobs(4, 1)[0].repeat(25, 1)}, "only 4 of the 100"),
        ({"train_loader": [(blobs(4, 0)[0], [*"abab"])], "detector": "pod"}, "Pass classes="),
        ({"train_loader": [blobs(100, 0)], "detector": "fusion"}, "at least 120 training images"),
        ({"train_loader": blobs(200, 0)[0], "detector": "fusion"}, "needs labels"),
        ({"classes": ["a", "b"]}, "3 outputs"),
        ({"detector": "fusoin"}, "Did you mean 'fusion'"),
    ],
)
def test_a_guard_that_could_not_keep_its_promise_is_refused(changes, message):
    usual = {"train_loader": [blobs(200, 0)], "calibration_loader": blobs(40, 1)[0]}
    with pytest.raises(ValueError, match=message):
        Guard.fit(perceptron(), **usual | changes)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (torch.zeros(2, 3, 32, 32), r"shape \(3, 16, 16\)"),
        (torch.zeros(2, 3, 16, 16, dtype=torch.uint8), "floating-point"),
        (torch.zeros(0, 3, 16, 16), "no images"),
        (torch.full((1, 3, 16, 16), torch.nan), "NaN"),
        ("cat.jpg", "not str"),
        (["cat.jpg"], "not str"),
    ],
)
def test_inputs_of_another_kind_are_refused(guard, images, message):
    with pytest.raises((ValueError, TypeError), match=message):
        guard.check(images)


def test_another_model_is_refused(tmp_path):
    model = perceptron().train()
    fitted = Guard.fit(model, [blobs(200, 0)], blobs(40, 1)[0])
    assert model.training
    fitted.save(path := tmp_path / "a.guard")
    with pytest.raises(ValueError, match="weights are not the same"):
        Guard.load(path, perceptron(seed=1))
    with pytest.raises(ValueError, match="other outputs"):
        Guard.load(path, perceptron(activation=nn.Sigmoid))
    model(blobs(9, 2)[0]).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    with pytest.raises(RuntimeError, match="weights changed"):
        fitted.check(blobs(9, 2)[0])


def test_a_bad_file_is_named_and_no_other_file_is_overwritten(guard, classifier, tmp_path):
    guard.save(path := tmp_path / "a.guard")
    guard.save(path)
    tensors, notes = cache.read(path)
    newer = json.dumps(json.loads(notes["guard"]) | {"format_version": 99})
    cache.write(tmp_path / "newer", tensors, guard=newer)
    cache.write(tmp_path / "weights", tensors)
    (tmp_path / "cut").write_bytes(path.read_bytes()[:-9])
    for name, message in {"newer": "newer oodlib", "weights": "no guard", "cut": "damaged"}.items():
        with pytest.raises(ValueError, match=message):
            Guard.load(tmp_path / name, classifier)
    with pytest.raises(FileExistsError, match="Refusing to replace"):
        guard.save(tmp_path / "weights")


@pytest.mark.parametrize(("classes", "names"), [(np.array([*"cab"]), "cab"), (3, "012")])
def test_a_data_sets_classes_name_the_outputs_if_they_are_names(classes, names):
    model, train, held, labels = sorter(3)
    data = TensorDataset(train, labels)
    data.classes = classes
    assert Guard.fit(model, DataLoader(data, 60), held).classes == [*names]


def test_padded_batches_cannot_be_mixed_with_others():
    class Masked(nn.Linear):
        def forward(self, tokens, attention_mask=None):
            return super().forward(tokens.mean(1))

    tokens = torch.randn(20, 4, 6)
    batches = [{"tokens": tokens, "attention_mask": torch.ones(20, 4)}, tokens + 1]
    for held in (batches, batches[::-1]):
        with pytest.raises(ValueError, match="only some have an attention_mask"):
            Guard.fit(Masked(6, 3), tokens + 2, held)
