import hashlib
import io
from dataclasses import replace
from itertools import combinations

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from oodlib._utils import cache
from oodlib.data import folders, load, load_id, load_ood, parquet
from oodlib.data.images import to_tensors
from oodlib.data.twin_classes import TINY_IMAGENET, shared_classes


def picture(seed, size=(12, 9)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8))


def encoded(image, **options):
    image.save(file := io.BytesIO(), "png", **options)
    return file.getvalue()


def awkward():
    """A rotated image, one with an alpha channel, one with a clear colour, and a palette."""
    exif, clear = Image.Exif(), picture(1)
    exif[0x0112] = 6
    clear.putalpha(100)
    return [
        encoded(picture(0), exif=exif),
        encoded(clear),
        encoded(picture(2), transparency=picture(2).getpixel((5, 5))),
        encoded(picture(3).quantize()),
    ]


def store(path, seeds):
    parquet.write(path, [(encoded(picture(n)), f"{n}.png", n % 2) for n in seeds], ["even", "odd"])


def table(root, rows, name="odd"):
    path = root / name / "test.parquet"
    parquet.write(path, [(data, "a.png", label) for data, label in rows], ["even", "odd"])
    return path


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.setenv("OODLIB_DATA", str(tmp_path))
    store(tmp_path / "mine" / "train.parquet", range(100))
    store(tmp_path / "mine" / "test.parquet", range(90, 120))
    store(tmp_path / "other" / "test.parquet", range(80, 160))
    return tmp_path


def test_splits_ignore_file_order_and_copies(stored):
    before = load_id("mine", 8)
    store(stored / "mine" / "train.parquet", [*range(99, -1, -1), 5])
    after = load_id("mine", 8)
    assert [part.digest for part in vars(before).values()] == [
        p.digest for p in vars(after).values()
    ]


def test_a_changed_file_is_read_again(stored):
    assert len(load("other", "test", 8)) == 80
    store(stored / "other" / "test.parquet", range(7))
    assert len(load("other", "test", 8)) == 7


def test_no_image_is_in_two_parts(stored):
    known = load_id("mine", 8)
    parts = [*vars(known).values(), *vars(load_ood("other", known)).values()]
    assert sum(map(len, parts)) == 160
    assert not any(torch.isin(a.ids, b.ids).any() for a, b in combinations(parts, 2))


def test_thinning_and_selecting(digits):
    counts = digits.train.labels.bincount()
    assert torch.equal(digits.train.thin(0.1).labels.bincount(), (counts * 0.1).round().long())
    chosen = digits.train.select(["7", "2"])
    assert chosen.labels.bincount().tolist() == counts[[7, 2]].tolist()


def test_a_set_that_is_not_there(empty_cache):
    with pytest.raises(FileNotFoundError, match="oodlib download cifar10"):
        load_id("cifar10", 32)
    with pytest.raises(ValueError, match="Did you mean 'fashion_mnist'"):
        load_id("fashionmnist", 32)
    with pytest.raises(ValueError, match="no train split"):
        load("textures", "train", 32)


def test_a_truncated_set_is_named(stored):
    path = stored / "other" / "test.parquet"
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(ValueError, match=r"test\.parquet is damaged"):
        load("other", "test", 8)


def test_a_table_is_read_as_a_folder_is(stored, empty_cache):
    (folder := stored / "loose").mkdir()
    for number, data in enumerate(awkward()):
        (folder / f"{number}.png").write_bytes(data)
    table(stored, [(data, 0) for data in awkward()])
    ours, theirs = load("odd", "ood", 8), load(str(folder), "ood", 8)
    assert len(ours) == 4 and ours.digest == theirs.digest


def test_a_grey_table_keeps_the_ids_of_its_raw_pixels(stored):
    table(stored, [(encoded(grey := picture(0).convert("L")), 0)])
    raw = hashlib.sha256(grey.tobytes()).digest()
    assert load("odd", "test", 8).ids.tolist() == [int.from_bytes(raw[-8:], signed=True)]


def test_an_image_of_a_table_that_cannot_be_read_is_named(stored):
    table(stored, [(encoded(picture(0)), 0), (encoded(Image.new("L", (9, 9)))[:20], 1)])
    with pytest.raises(ValueError, match=r"test\.parquet .* row 1: "):
        load("odd", "ood", 8)


def cache_as_released(path, size):
    """Store the entry that release 0.1 made of a table: its pixels as they are stored."""
    rows = pq.read_table(path).to_pylist()
    labelled = [(Image.open(io.BytesIO(row["image"]["bytes"])), row["label"]) for row in rows]
    key = cache.key(file=hashlib.sha256(path.read_bytes()).hexdigest(), size=size)
    return cache.tensors("images", key, lambda: to_tensors(labelled, size))


@pytest.mark.parametrize("kind", range(4))
def test_a_released_entry_is_not_served_if_it_was_misread(stored, empty_cache, kind):
    (stored / "one.png").write_bytes(data := awkward()[kind])
    misread = cache_as_released(table(stored, [(data, 0)]), 8)
    right = to_tensors([(folders.open_image(stored / "one.png"), 0)], 8)
    assert load("odd", "ood", 8).digest == cache.digest(right) != cache.digest(misread)


def test_a_sound_released_entry_is_checked_once(stored, empty_cache, monkeypatch):
    released = cache_as_released(stored / "other" / "test.parquet", 8)
    for step in ("read", "plain_rows"):
        monkeypatch.delattr(parquet, step)
        assert load("other", "test", 8).digest == cache.digest(released)


def test_an_image_under_two_labels_is_refused_in_a_users_id_table_alone(stored, empty_cache):
    rows = [(encoded(picture(seed)), label) for seed, label in [(0, 1), (1, 1), (0, 0)]]
    cache_as_released(table(stored, rows), 8)
    assert len(load("odd", "ood", 8)) == 2
    with pytest.raises(ValueError, match=r"row 0 of .* row 2 of .* the same image"):
        load("odd", "test", 8)
    table(stored, rows, "cifar100")
    assert sorted(load("cifar100", "test", 8).labels.tolist()) == [0, 1]


@pytest.mark.parametrize("label", [-2, 2])
def test_a_label_without_a_name_is_refused(stored, empty_cache, label):
    cache_as_released(table(stored, [(encoded(picture(0)), 0), (encoded(picture(1)), label)]), 8)
    with pytest.raises(ValueError, match=f"Row 1 has the label {label}.* from 0 to 1"):
        load("odd", "ood", 8)


def test_unlabelled_rows_can_be_ood_data_but_not_id_data(stored):
    table(stored, [(encoded(picture(seed)), seed % 3 - 1) for seed in range(200, 230)], "mine")
    images = load("mine", "ood", 8)
    assert images.classes == ("even", "odd", folders.NO_CLASS)
    assert len(images) == 30 and len(images.select(["odd"])) == 10
    with pytest.raises(ValueError, match="a label other than -1"):
        load_id("mine", 8)


def test_shared_imagenet_classes(digits):
    other = replace(digits.test, classes=("n01641577 bullfrog", "n01440764 tench", "frog"))
    cifar = replace(digits.test, name="cifar10_full", classes=("frog", "cat"))
    assert shared_classes(cifar, other) == ["n01641577 bullfrog"]
    assert shared_classes(replace(other, classes=("n01440764 tench",)), other) == [
        "n01440764 tench"
    ]


@pytest.mark.parametrize("name", TINY_IMAGENET)
def test_every_listed_class_is_removed_from_the_real_set(name, with_real_data):
    kept = load_ood("tiny_imagenet", load_id(name, 32)).test.classes
    assert len(kept) == 200 - sum(map(len, TINY_IMAGENET[name].values()))
