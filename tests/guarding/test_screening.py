"""A guard that is kept running: it screens batches, and takes another rate and more images."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from oodlib import Activations, Guard
from oodlib.guarding import batch_verdicts
from oodlib.guarding.reports import findings


def rows(count, seed, shift=None):
    found = torch.randn(count, 32, generator=torch.Generator().manual_seed(seed))
    found[:, :4] += 6
    if shift is not None:
        found[:, shift : shift + 8] += 6
    return found


@pytest.fixture(scope="module", params=["left out", "held out", "with a model"])
def guard(request):
    if request.param == "left out":
        return Guard.fit(None, rows(400, 0))
    model = nn.Identity() if request.param == "with a model" else None
    options = {"output": "features"} if model else {}
    return Guard.fit(model, rows(100, 1), rows(400, 0), detector={"knn": {"k": 3}}, **options)


POOL = torch.cat([rows(150, 2), rows(30, 3, shift=8), rows(20, 4, shift=20)])


@pytest.mark.parametrize("clustered", [3000, 40])
def test_outliers_are_flagged_and_grouped_largest_first(guard, clustered, monkeypatch):
    monkeypatch.setattr(batch_verdicts, "MOST_CLUSTERED", clustered)
    table = guard.screen(POOL)
    assert table.flagged[150:].all() and table.flagged[:150].sum() < 15
    assert table.group[150:].tolist() == [1] * 30 + [2] * 20
    assert table.group[~table.flagged].isna().all()
    assert table.message.str.startswith("Flagged").equals(table.flagged)
    assert table.attrs["drift"] == guard.drift(POOL) < 1e-4 < guard.drift(POOL[:150])


def test_neither_order_nor_saving_nor_threads_change_a_verdict(guard, tmp_path):
    guard.save(tmp_path / "g")
    loaded, expected = Guard.load(tmp_path / "g", guard.model), guard.screen(POOL)
    orders = [np.random.default_rng(seed).permutation(len(POOL)) for seed in range(4)]
    with ThreadPoolExecutor(4) as threads:
        tables = [threads.submit(loaded.screen, POOL[order]) for order in orders]
        larger = threads.submit(loaded.with_calibration, rows(9, 5))
        drift = threads.submit(loaded.drift, POOL)
    for order, table in zip(orders, tables, strict=True):
        pd.testing.assert_frame_equal(table.result().set_axis(order).sort_index(), expected)
    assert drift.result() == expected.attrs["drift"]
    assert "409 calibration" in repr(larger.result()) and "400 calibration" in repr(loaded)


def test_copies_change_no_other_verdict(guard):
    expected, padded = guard.screen(POOL), torch.cat([POOL, POOL[:1].repeat(60, 1), rows(400, 0)])
    with pytest.warns(UserWarning) as said:
        table = guard.screen(padded)
        assert guard.drift(padded) == expected.attrs["drift"]
    assert "400 here" in str(said[0].message) and "60 here" in str(said[1].message)
    pd.testing.assert_frame_equal(table[:200].drop(columns="group"), expected.drop(columns="group"))
    assert (table.p_value[200:260] == expected.p_value[0]).all()
    assert not table.flagged[260:].any() and table.message[260:].str.contains("a copy").all()
    with pytest.raises(ValueError, match="all copies"):
        guard.drift(rows(400, 0)[:5])


def test_too_few_known_rows_are_named_with_the_number_that_would_do():
    odd = rows(20, 3, shift=8)
    advice = "nothing can be flagged. Known rows needed: 99 to flag anything"
    with pytest.warns(UserWarning, match=advice):
        assert not Guard.fit(None, rows(98, 0)).screen(odd, 0.01).flagged.any()
    assert Guard.fit(None, rows(99, 0)).screen(odd, 0.01).flagged.all()
    pool = torch.cat([odd[:4], rows(36, 2)])
    with pytest.warns(UserWarning, match="unless 20 of these 40 .* 99 to flag 4 together"):
        table = Guard.fit(None, rows(19, 0)).screen(pool)
    assert not table.flagged.any() and "rule out chance" in table.message[0]
    assert Guard.fit(None, rows(99, 0)).screen(pool).flagged[:4].all()


@pytest.mark.parametrize(
    ("train", "options"),
    [(5, {}), (200, {}), (200, {"detector": "mahalanobis", "confidence": 0.8})],
)
def test_more_images_and_another_rate_give_the_guard_of_a_new_fit(train, options, tmp_path):
    known = Activations(features=rows(train, 1), labels=torch.arange(train) % 2)
    held = rows(190, 0)
    first = Guard.fit(None, known, held[:40], **options)
    first.save(tmp_path / "g")
    with pytest.raises(ValueError, match=r"at least \d+ calibration rows, but there are 40"):
        first.with_rate(0.01)
    with pytest.warns(UserWarning, match="Passed over 17 of the 167"):
        grown = Guard.load(tmp_path / "g").with_calibration(torch.cat([held[30:], held[-7:]]))
    grown, fresh = grown.with_rate(0.01), Guard.fit(None, known, held, 0.01, **options)
    assert grown.threshold == pytest.approx(fresh.threshold)
    for method in (Guard.check, Guard.screen):
        pd.testing.assert_frame_equal(method(grown, POOL), method(fresh, POOL))
    with pytest.raises(ValueError, match="2 of the 2 calibration rows are training rows"):
        grown.with_calibration(known.features[:2])


def test_a_bad_rate_is_refused_before_any_work(guard):
    with pytest.raises(ValueError, match="false_discovery_rate must be between 0 and 1"):
        guard.screen(None, 10)


@pytest.mark.parametrize(("known", "learnt"), [(159, False), (160, True)])
def test_a_guard_says_when_it_has_too_few_known_rows_to_learn(known, learnt):
    small = Guard.fit(None, rows(known, 0))
    table = small.screen(POOL)
    assert np.allclose(table.score, small.check(POOL).score) != learnt
    assert ("Nothing was learnt from the batch" in " ".join(table.attrs["notes"])) != learnt


def test_only_a_large_drift_p_value_gets_a_caution():
    guard = Guard.fit(None, rows(400, 0))
    for pool, cautioned in [(rows(100, 2), True), (rows(100, 2, shift=8), False)]:
        assert ("can miss" in " ".join(findings(guard.screen(pool), 0.1))) == cautioned
