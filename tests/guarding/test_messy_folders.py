"""The default guard's promise on collections as people have them. Rows stand in for images."""

import numpy as np
import pytest
import torch
from scipy.stats import mannwhitneyu

from oodlib import Activations, Guard
from oodlib.data import ImageSet
from oodlib.data.images import without_near_copies
from oodlib.detectors import neighbourhood

pytestmark = pytest.mark.filterwarnings("ignore:With .* known rows")
WIDTH = 48
CENTRES = 1.5 * np.random.default_rng(0).normal(size=(12, WIDTH)) + 2


def things(count, seed, classes=range(4), spreads=1.0):
    labels = np.resize(classes, count)
    noise = np.random.default_rng([seed, count]).normal(size=(count, WIDTH))
    rows = CENTRES[labels] + noise * np.broadcast_to(spreads, 12)[labels, None]
    return Activations(features=rows, labels=labels)


def filmed(objects, seed):
    """Three frames of each object."""
    frames = objects[np.arange(len(objects)).repeat(3)]
    shake = 0.3 * np.random.default_rng(seed).normal(size=frames.features.shape)
    return Activations(features=frames.features + torch.tensor(shake), labels=frames.labels)


@pytest.mark.parametrize("detector", [None, "nearest_neighbour", "knn(k=1)"])
def test_frames_of_one_object_are_left_out_together(detector):
    guard = Guard.fit(None, filmed(things(200, 1), 1), detector=detector)
    batch = filmed(things(200, 2), 2)
    assert 0.005 < guard.check(batch).flagged.mean() < 0.1
    assert guard.screen(batch).flagged.sum() <= 3 and guard.drift(batch) > 0.01


def test_rows_stored_twice_do_as_if_stored_once():
    known, new = things(200, 1), things(2000, 2)
    rounded = Activations(features=known.features.round(decimals=1), labels=known.labels)
    twice = Guard.fit(None, Activations.concatenate([known, rounded]))
    once = Guard.fit(None, known).check(new).flagged.mean()
    assert twice.check(new).flagged.mean() == pytest.approx(once, abs=0.025)
    assert twice.audit().finding.tolist().count("near copy") == 200


def test_a_few_strays_do_not_hide_their_kind():
    known, steel = things(200, 1), things(53, 2, [9], spreads=0.5)
    strays = Activations(features=steel.features[:3], labels=[0, 0, 1])
    guard = Guard.fit(None, Activations.concatenate([known, strays]))
    assert guard.check(steel[3:]).flagged.all()
    found = guard.audit()
    assert {"row 201", "row 202", "row 203"} <= set(found.name[found.finding == "stray"])


def test_a_scattered_class_is_flagged_no_more_than_the_others():
    spreads = np.array([1.6, *[0.8] * 11])
    guards = [Guard.fit(None, things(600, seed, range(6), spreads)) for seed in range(5)]
    new = things(1000, 9, [0], spreads)
    assert np.mean([guard.check(new).flagged.mean() for guard in guards]) < 0.1
    for label, guard in enumerate(guards[:2]):
        screened = guard.screen(things(300, 3, [label], spreads))
        assert not screened.flagged.any() and "another mix" in screened.attrs["notes"][0]


def test_drift_is_seldom_small_on_clean_batches():
    guards = (Guard.fit(None, things(100, seed)) for seed in range(12))
    found = np.array(
        [guard.drift(things(60, 99 * i + j)) for i, guard in enumerate(guards) for j in range(15)]
    )
    assert (found < 0.01).mean() <= 0.02 and (found < 0.1).mean() <= 0.13


def test_drift_is_as_strong_as_a_rank_sum_test():
    guard, batch = Guard.fit(None, things(100, 1)), things(30, 2, spreads=1.12)
    theirs = mannwhitneyu(guard.known.scores, guard.check(batch).score).pvalue
    assert guard.drift(batch) <= theirs < 0.01


def test_a_verdict_names_the_nearest_known_rows():
    guard = Guard.fit(None, known := things(60, 1))
    table = guard.check(torch.stack([known.features[16] + 0.01, torch.tensor(CENTRES[9])]))
    assert table.nearest[0][0] == "row 17" and len(table.nearest[0]) == 3
    assert f"It is most like {table.nearest[1][0]}. Predicted class" in table.message[1]


@pytest.mark.parametrize("spreads", [1.0, 4.0])
def test_the_estimate_is_near_what_new_classes_measure(spreads):
    guard = Guard.fit(None, things(200, 1, range(5), spreads))
    measured = guard.evaluate(things(700, 2, range(5, 12), spreads))
    assert guard.evaluate().mean() == pytest.approx(measured.caught, abs=0.15)
    assert measured.caught_low <= measured.caught <= measured.caught_high + 1e-9
    assert (measured.auroc > 0.99) == (spreads == 1)
    assert Guard.fit(None, things(24, 1, [0])).evaluate().empty


@pytest.mark.parametrize(("strays", "catches"), [(3, True), (6, False)])
def test_strays_lower_the_estimate_only_if_they_blind_the_guard(strays, catches):
    known = things(84, 1, range(3))
    known.features[:strays] = things(strays, 2, range(3, 12)).features * 1.5 - 2
    guard = Guard.fit(None, known)
    measured = guard.evaluate(things(300, 3, range(5, 12))).caught
    assert (measured > 0.5) == catches
    assert guard.evaluate().mean() == pytest.approx(measured, abs=0.25)


def test_too_many_known_rows_are_refused(monkeypatch):
    monkeypatch.setattr(neighbourhood, "MOST_SURVEYED", 50)
    with pytest.raises(ValueError, match=r"At most 50 rows .* but there are 60"):
        Guard.fit(None, things(60, 1))


def test_calibration_rows_and_a_study_have_no_limit(monkeypatch):
    monkeypatch.setattr(neighbourhood, "MOST_SURVEYED", 100)
    once = things(120, 1)
    rounded = Activations(features=once.features.round(decimals=2), labels=once.labels)
    twice = Activations.concatenate([once, rounded])
    for train in things(20, 2), things(300, 2):
        guard = Guard.fit(None, train, twice).with_calibration(things(10, 3))
        assert guard.known.firsts.sum() == pytest.approx(130, abs=3)
    whole = ImageSet("rows", twice.features, twice.labels, torch.arange(240), tuple("abcd"))
    assert len(*without_near_copies([whole])) == pytest.approx(120, abs=3)


@pytest.mark.parametrize("classes", [[0], [0, 1]])
def test_added_rows_keep_their_own_labels(classes):
    guard, more = Guard.fit(None, things(60, 1, classes)), things(4, 2, [0])
    grown = guard.with_calibration(Activations(features=more.features, labels=[0, 0, 0, 1]))
    assert grown.known.rows.labels.sum() == 31 * (len(classes) - 1)
    assert grown.audit().finding.tolist().count("wrong label") == len(classes) - 1


def worded(rows):
    return Activations(features=rows.features, labels=["abcd"[label] for label in rows.labels])


def test_parts_with_other_text_labels_and_no_head_have_no_wrong_labels():
    guard = Guard.fit(None, worded(things(150, 1, [0, 1, 2])), worded(things(60, 2, [1, 2])))
    assert guard.album.rows.labels.bincount().tolist() == [50, 80, 80]
    grown = guard.with_calibration(worded(things(10, 3, [1, 2])))
    assert "wrong label" not in {*guard.audit().finding, *grown.audit().finding}


def test_added_rows_take_no_name_that_a_copy_has_moved_on():
    held = things(60, 2)
    guard = Guard.fit(None, things(150, 1), Activations.concatenate([held[:5], held]))
    names = guard.with_calibration(things(10, 3)).album.names
    assert len(set(names)) == len(names) == 220
