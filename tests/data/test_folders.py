import os
import shutil

import numpy as np
import pytest
from PIL import Image

from oodlib.data import folders, load, load_id


def picture(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (9, 12, 3), np.uint8))


@pytest.fixture
def lay_out(tmp_path):
    """Put ``count`` new images in each of some subfolders, and return the folder's name."""
    seeds = iter(range(10_000))

    def fill(*subfolders, count=3):
        for name in subfolders:
            (folder := tmp_path / "pets" / name).mkdir(parents=True, exist_ok=True)
            for _ in range(count):
                picture(seed := next(seeds)).save(folder / f"{seed}.PNG")
        return str(tmp_path / "pets")

    return fill


@pytest.fixture
def pets(lay_out, tmp_path):
    lay_out("cat", "dog", count=30)
    return tmp_path / "pets"


def counts(*parts):
    names = [part.classes[label] for part in parts for label in part.labels]
    return {name: names.count(name) for name in names}


def id_counts(folder):
    return counts(*vars(load_id(str(folder), 8, 0.5)).values())


def test_a_folder_as_people_have_it(pets):
    (pets / "dog" / "notes.txt").write_text("not an image")
    (pets / "dog" / "._1.png").write_text("a resource fork")
    shutil.copytree(pets / "cat", pets / ".thumbnails")
    shutil.copy(pets / "cat" / "0.PNG", pets / "cat" / "copy.png")
    for seed, mode in enumerate(["L", "RGBA", "P", "CMYK"], 500):
        picture(seed).convert(mode).save(pets / "dog" / f"{mode}.tiff")
    (pets / "cat").rename(pets / "café [au] lait")
    assert id_counts(pets) == counts(load(str(pets), "ood", 8)) == {"café [au] lait": 30, "dog": 34}


def test_bad_folders_name_the_cause(pets):
    with pytest.raises(ValueError, match="class folder"):
        id_counts(pets / "dog")
    (pets / "dog" / "broken.jpg").write_bytes(b"\xff\xd8 cut short")
    with pytest.raises(ValueError, match=r"broken\.jpg"):
        load(str(pets), "ood", 8)


def test_an_image_in_two_classes_is_refused_unless_it_is_ood(pets):
    picture(0).save(pets / "dog" / "twin.bmp")
    with pytest.raises(ValueError, match=r"cat/0\.PNG and .*dog/twin\.bmp are the same image"):
        id_counts(pets)
    assert len(load(str(pets), "ood", 8)) == 60


def test_an_image_in_two_classes_is_found_across_splits(lay_out):
    name = lay_out("train/cat", "train/dog", "test/cat", "test/dog")
    picture(0).save(f"{name}/test/dog/twin.png")
    with pytest.raises(ValueError, match=r"train/cat/0\.PNG and .*test/dog/twin\.png"):
        id_counts(name)


@pytest.mark.parametrize("target", [".", "..", "../..", "up"])
def test_a_link_that_leads_back_is_passed_over(pets, target, caplog):
    picture(999).save(pets.parent / "stranger.png")
    (pets / "cat" / "up").symlink_to(target)
    assert id_counts(pets) == {"cat": 30, "dog": 30}
    assert "cat/up" in caplog.text


def test_links_between_classes_are_refused(pets):
    (pets / "cat" / "dogs").symlink_to("../dog")
    (pets / "dog" / "cats").symlink_to("../cat")
    with pytest.raises(ValueError, match="in different classes"):
        id_counts(pets)
    assert len(load(str(pets), "ood", 8)) == 60


def test_links_to_elsewhere_are_followed(pets, tmp_path):
    (linked := tmp_path / "linked").mkdir()
    (linked / "feline").symlink_to(pets / "cat")
    (pets / "cat" / "up").symlink_to("..")
    (linked / "canine").mkdir()
    (linked / "canine" / "most").symlink_to(pets / "dog")
    picture(999).save(tmp_path / "one.png")
    (linked / "canine" / "one.png").symlink_to(tmp_path / "one.png")
    (tmp_path / "alias").symlink_to(linked)
    assert id_counts(tmp_path / "alias") == {"feline": 30, "canine": 31}


@pytest.mark.parametrize(
    "names",
    [
        ("train", "test", "val"),
        ("train", "test", "test2"),
        ("Training", "Testing"),
        ("train", "valid"),
        ("TRAIN", "validation"),
        ("train2017", "val2017"),
        ("TrainImages", "TestImages"),
        ("training_set", "test"),
        ("cars_train", "my test"),
        ("seg_train/seg_train", "seg_test/seg_test", "seg_pred"),
    ],
    ids=" ".join,
)
def test_splits_under_any_usual_name(lay_out, tmp_path, names, caplog):
    for count, split in enumerate(names, 4):
        name = lay_out(f"{split}/cat", f"{split}/dog", count=count)
    data = load_id(name, 8, 0.5)
    assert counts(data.train, data.calibration) == {"cat": 4, "dog": 4}
    assert counts(data.test) == {"cat": 5, "dog": 5}
    assert ("leaving out the 12 images" in caplog.text) == (len(names) == 3)
    assert len(load(name, "ood", 8)) == len(list(tmp_path.rglob("*.PNG")))
    files, labels, classes = folders.training_files(tmp_path / "pets")
    assert (labels, classes) == ([0] * 4 + [1] * 4, ("cat", "dog"))
    assert all(file.is_relative_to(f"{name}/{names[0]}") for file in files)


def test_an_ood_folder_keeps_every_image_and_its_classes(lay_out):
    name = lay_out("train/cat", "val/cat", "test", ".")
    assert counts(load(name, "ood", 8)) == {"cat": 6, folders.NO_CLASS: 6}


def test_a_train_split_alone_gives_a_quarter_to_the_test(lay_out):
    name = lay_out("train/cat", "train/dog", count=30)
    assert load_id(name, 8).test.digest == load_id(f"{name}/train", 8).test.digest


@pytest.mark.parametrize(
    "classes",
    [("bullet train", "test tube"), ("car", "train"), ("invalid", "valid"), ("oval/a", "strain/a")],
    ids=" ".join,
)
def test_classes_that_only_sound_like_splits(lay_out, classes):
    assert id_counts(lay_out(*classes, count=15)) == {c.removesuffix("/a"): 15 for c in classes}


@pytest.mark.parametrize(
    ("subfolders", "cause"),
    [
        (["val/cat", "val/dog", "test/cat", "test/dog"], "none of them could be the train"),
        (["cat_train", "cat_test", "dog_train", "dog_test"], "2 of them could be the train"),
        (["Training", "Testing"], "class folder"),
        (["car", "test", "train"], "class folder"),
    ],
)
def test_ambiguous_splits_are_refused_unless_they_are_ood(lay_out, tmp_path, subfolders, cause):
    name = lay_out(*subfolders, count=8)
    with pytest.raises(ValueError, match=cause):
        id_counts(name)
    with pytest.raises(ValueError, match=f"look like splits.*{cause}"):
        folders.training_files(tmp_path / "pets")
    assert len(load(name, "ood", 8)) == 8 * len(subfolders)


@pytest.mark.parametrize(
    "layout",
    [
        ("cat", "dog", "test/cat", "test/dog"),
        ("cat", "dog", "backup/dog"),
        ("train/cat", "train/dog", "holdout/cat", "holdout/dog"),
    ],
)
def test_a_folder_that_holds_the_classes_again_is_no_class(lay_out, layout, tmp_path):
    name = lay_out(*layout)
    with pytest.raises(ValueError, match="a class or a split"):
        id_counts(name)
    with pytest.raises(ValueError, match="a class or a split"):
        folders.training_files(tmp_path / "pets")
    assert len(load(name, "ood", 8)) == 3 * len(layout)


def test_classes_may_have_like_subfolders_and_a_wrapper_is_named(lay_out):
    name = lay_out(*(f"all/{pet}/{time}" for pet in ("cat", "dog") for time in ("day", "night")))
    assert id_counts(f"{name}/all") == {"cat": 6, "dog": 6}
    with pytest.raises(ValueError, match=r"two classes or more.*Found: all"):
        load_id(name, 8)


def test_a_class_that_cannot_be_listed_is_not_left_out(pets, monkeypatch):
    def scandir(path, real=os.scandir):
        if str(path).endswith("cat"):
            raise PermissionError(13, "Permission denied", path)
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.raises(PermissionError, match=r"Cannot look for images in .*cat"):
        folders.image_files(pets)


def test_every_kind_of_file_that_is_passed_over_is_named(pets, caplog):
    for name in ("a.txt", "cat/b.dcm", "cat/c.dcm"):
        (pets / name).touch()
    folders.image_files(pets)
    assert "2 .dcm" in caplog.text and "1 .txt" in caplog.text
