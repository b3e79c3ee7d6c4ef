import io

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from oodlib.data import ImageSet, load, parquet
from oodlib.experiment import Setup
from oodlib.studies import irreducible, irreducible_figures


@pytest.fixture
def pair(tmp_path, monkeypatch):
    """Two stored sets, whose splits all hold one and the same image besides their own."""
    monkeypatch.setenv("OODLIB_DATA", str(tmp_path))
    random = np.random.default_rng(0)
    shared = random.integers(256, size=(1, 4, 4, 3), dtype=np.uint8)
    for name in ("known", "unknown"):
        for split in ("train", "test"):
            rows, own = [], random.integers(256, size=(60, 4, 4, 3), dtype=np.uint8)
            for number, pixels in enumerate([*shared, *own]):
                Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
                rows.append((file.getvalue(), f"{number}.png", number % 2))
            parquet.write(tmp_path / name / f"{split}.parquet", rows, [f"{name} a", f"{name} b"])
    data, oods = Setup("tiny", 4, 1, test_images=10).load("known", ["unknown"])
    return data, oods["unknown"]


def test_every_image_is_scored_or_spare_and_none_is_both(pair):
    data, ood = pair
    known, unknown = map(ImageSet.concatenate, irreducible.spare_images(data, ood))
    ids = torch.cat([known.ids, unknown.ids, data.test.ids, ood.test.ids])
    assert len(ids) == len(ids.unique()) == 4 * 60 + 1
    assert torch.isin(known.ids[:51], load("known", "test", 4).ids).all()


def test_the_ood_classes_take_the_place_of_half_the_training_images(pair):
    data, ood = pair
    unknown = ImageSet.concatenate(irreducible.spare_images(data, ood)[1])
    both, half = irreducible.with_ood_classes(data.train, unknown), len(data.train) // 2
    assert len(both) == len(data.train)
    added = both.select(["unknown a", "unknown b"])
    assert torch.equal(added.ids, unknown.ids[-half:])
    assert torch.equal(added.labels, unknown.labels[-half:])
    assert len(irreducible.with_ood_classes(data.train, unknown[:3])) == len(data.train)


def test_a_transformer_reads_a_whole_number_of_patches():
    model = irreducible.backbone_at("untrained_vit", 50)
    assert model.preprocessing(torch.rand(1, 3, 8, 8)).shape[-1] == 48
    assert len(model.features(torch.rand(2, 3, 8, 8))) == 2
    with pytest.raises(ValueError, match="16 px or more"):
        irreducible.backbone_at("untrained_vit", 8)


def test_classes_that_imagenet_has_under_any_of_its_names_are_dropped():
    classes = ("lighthouse", "church/outdoor", "candy_store", "parking_lot")
    images = ImageSet("scenes", torch.zeros(4, 3, 2, 2), torch.arange(4), torch.arange(4), classes)
    kept = irreducible.unknown_to_imagenet(images)
    assert kept.classes == ("parking_lot",) and kept.ids.tolist() == [3]


def test_the_ends_of_an_interval_swap_when_auroc_becomes_error():
    row = {"auroc": 0.75, "low": 0.5, "high": 0.875, "seed_min": 0.7, "seed_max": 0.8}
    found = irreducible_figures.as_errors(pd.DataFrame([row]))
    assert found.to_dict("records") == [{"error": 0.25, "low": 0.125, "high": 0.5}]


IMAGES = 125 * 2 ** np.arange(9)


def test_a_power_law_is_found_again():
    found = irreducible.power_law(IMAGES, 0.06 + 0.01 * (IMAGES / 32000) ** -0.4)
    assert [found["floor"], found["excess"]] == pytest.approx([0.06, 0.01], abs=0.0005)
    assert found["rate"] == pytest.approx(0.4, abs=0.011)


@pytest.mark.parametrize(("floor", "excess"), [(0.06, 0.01), (0, 0.05), (0.1, 0)])
def test_a_floors_interval_holds_the_truth(floor, excess):
    noise = np.random.default_rng(0).normal(0, 0.002, (30, len(IMAGES)))
    curves = floor + excess * (IMAGES / 32000) ** -0.3 + noise
    fits = pd.DataFrame(irreducible.power_law(IMAGES, curve) for curve in curves)
    assert ((fits.low <= floor) & (floor <= fits.high)).sum() >= 26
    assert (fits.high - fits.floor).median() < 0.02


def test_a_floor_covers_the_test_images_and_needs_five_points():
    auroc = 0.94 - 0.01 * (IMAGES / 32000) ** -0.4
    points = {"images": IMAGES, "auroc": auroc, "low": auroc - 0.02, "high": auroc + 0.01}
    curve = pd.DataFrame(points).assign(seed_min=0, seed_max=1)
    curves = pd.concat([curve.assign(model="long"), curve[:4].assign(model="short")])
    [found] = irreducible.floors(curves).itertuples()
    assert (found.model, found.images) == ("long", 32000)
    assert [found.low, found.floor, found.high] == pytest.approx([0.05, 0.06, 0.08], abs=0.001)
