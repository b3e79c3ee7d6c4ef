from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from oodlib import Activations, benchmark, detectors, metrics
from oodlib.benchmarking import USUAL


def cloud(count, seed, shift=0.0):
    random = np.random.default_rng(seed)
    labels, weight = np.arange(count) % 3, 3 * np.eye(3, 12)
    features = np.abs(random.normal(shift, 1, (count, 12)) + (shift == 0) * weight[labels])
    return Activations(features=features, logits=features @ weight.T, labels=labels)


TRAIN, TEST, HELD = cloud(400, 0), cloud(90, 1), cloud(90, 2)
OODS = {"near": cloud(70, 3, 0.3), "far": cloud(50, 4, 2)}


def test_the_table_is_ranked_with_paired_intervals():
    specs = {"msp": "msp", "knn(k=5)": {"knn": {"k": 5}}, "mahalanobis": "mahalanobis"}
    table = benchmark(TRAIN, TEST, OODS, list(specs.values()))
    assert table["ood"].tolist() == ["near"] * 3 + ["far"] * 3
    assert table["rank"].tolist() == [1, 2, 3, 1, 2, 3]
    assert set(table["accuracy"]) == {(TEST.logits.argmax(1) == TEST.labels).double().mean().item()}
    fits = {name: detectors.create(spec).fit(TRAIN) for name, spec in specs.items()}
    for ood, rows in table.groupby("ood"):
        scores = {name: (fit.score(TEST), fit.score(OODS[ood])) for name, fit in fits.items()}
        assert rows["auroc"].is_monotonic_decreasing
        for row in rows.itertuples():
            truth = np.arange(row.n_id + row.n_ood) >= len(TEST)
            assert row.auroc == pytest.approx(roc_auc_score(truth, torch.cat(scores[row.detector])))
            paired = metrics.auroc_difference(scores[row.detector], scores[rows.detector.iloc[0]])
            found = row.difference, row.difference_low, row.difference_high
            assert found == pytest.approx(paired[:3])


def test_an_instance_is_not_fitted_in_place():
    mine = detectors.create("knn", k=3)
    assert benchmark(TRAIN, TEST, OODS, [mine])["detector"].tolist() == ["knn(k=3)"] * 2
    assert vars(mine) == vars(detectors.create("knn", k=3))


@pytest.mark.filterwarnings("ignore::oodlib.detectors.DegenerateFitWarning")
def test_the_default_runs_what_it_can_and_names_the_rest(capsys):
    assert {*benchmark(TRAIN, TEST, OODS, calibration=HELD)["detector"]} == {*USUAL}
    assert not capsys.readouterr().out
    train, test, ood = (Activations(features=a.features) for a in (TRAIN, TEST, OODS["far"]))
    table = benchmark(train, test, {"far": ood})
    assert {*table["detector"]} == {"knn", "nearest_neighbour"}
    assert {*table.attrs["left_out"]} == {*USUAL} - {"knn", "nearest_neighbour"}
    assert "msp, energy, gen, vim (needs logits)" in capsys.readouterr().out
    assert table["accuracy"].isna().all()


def test_a_chosen_detector_is_left_out_with_a_warning():
    unlabelled = replace(TRAIN, labels=None)
    with pytest.warns(UserWarning, match=r"Left out: mahalanobis \(needs labels\)"):
        assert {*benchmark(unlabelled, TEST, OODS, ["msp", "mahalanobis"])["detector"]} == {"msp"}
    with pytest.raises(ValueError, match="No detector can run"):
        benchmark(unlabelled, TEST, OODS, ["mahalanobis"])


@pytest.mark.parametrize(("name", "reason"), [("odin", "needs images"), ("knn(k=999)", "k must")])
def test_a_detector_that_refuses_does_not_lose_the_table(name, reason):
    with pytest.warns(UserWarning, match=reason):
        table = benchmark(TRAIN, TEST, OODS, ["msp", name, "energy"])
    assert {*table["detector"]} == {"msp", "energy"}
    assert list(table.attrs["left_out"]) == [name]


def test_labels_of_minus_and_plus_one_are_two_classes():
    sets = [replace(a, logits=a.logits[:, :2])[a.labels < 2] for a in (TRAIN, TEST, HELD)]
    signed = [replace(a, labels=2 * a.labels - 1) for a in sets]
    oods = {"far": replace(OODS["far"], logits=OODS["far"].logits[:, :2])}
    names = ["knn", "mahalanobis", "she", "temperature_scaling"]
    found, expected = (benchmark(a, b, oods, names, held) for a, b, held in (signed, sets))
    assert found.equals(expected)


@pytest.mark.parametrize("labels", [TRAIN.features[:, :4] > 1, TRAIN.features[:, 0] - 1])
def test_labels_that_are_no_classes_change_nothing(labels):
    found = benchmark(replace(TRAIN, labels=labels), TEST, OODS, ["msp", "knn", "neco"])
    expected = benchmark(TRAIN, TEST, OODS, ["msp", "knn", "neco"])
    assert found["auroc"].equals(expected["auroc"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"test": TRAIN[:20]}, "20 images of test are also in train"),
        ({"calibration": TEST[:9]}, "9 images of test are also in calibration"),
        ({"calibration": TRAIN[:9]}, "9 images of calibration are also in train"),
        ({"oods": OODS["far"]}, "Give each OOD set a name"),
        ({"oods": {"x": TEST.features}}, "the OOD set 'x' must be Activations"),
        ({"oods": {"x": Activations(features=np.ones((5, 2)))}}, "'x' are 2 wide, not 12"),
        ({"train": replace(TRAIN, features=TRAIN.features / 0)}, "in train, got NaN or infinite"),
        ({"detectors": ["knn", {"knn": {}}]}, "knn is listed twice"),
        ({"detectors": []}, "is empty"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        benchmark(**{"train": TRAIN, "test": TEST, "oods": OODS} | change)


def test_training_rows_that_come_back_with_other_rounding_are_refused(rng):
    rows = torch.randn(900, 32, generator=rng) * torch.logspace(-3, 3, 32)
    train, test, ood = (Activations(features=part) for part in rows.split(300))
    benchmark(train, test, {"far": ood}, "knn")
    again = train.features[:7] * (1 + 1e-6 * torch.randn(7, 32, generator=rng))
    with pytest.raises(ValueError, match="7 rows of test"):
        benchmark(
            train, Activations(features=torch.cat([again, test.features])), {"far": ood}, "knn"
        )
