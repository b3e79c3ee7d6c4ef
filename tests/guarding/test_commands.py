"""``oodlib guard``, on folders as people have them and on a small timm model of our own."""

import codecs
import io
import json
import os
import shutil

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from click.testing import CliRunner
from PIL import Image
from safetensors.torch import save_file

from oodlib import Guard, cli, models
from oodlib.data import decoding
from oodlib.guarding import blindness, file_verdicts, image_adapter, storage

COLOURS = {"café au lait": (170, 120, 80), "=tea": (90, 140, 90)}


def oodlib(*arguments):
    return CliRunner().invoke(cli.main, ["guard", *map(str, arguments)], catch_exceptions=False)


def picture(seed, colour, spread=12):
    size = (30 + seed % 7, 40, 3)
    pixels = np.random.default_rng(seed).normal(colour, spread, size)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def album(folder, count, colours=COLOURS, start=0):
    for seed in range(start, start + count):
        name = list(colours)[seed % 2]
        (folder / name).mkdir(parents=True, exist_ok=True)
        picture(seed, colours[name]).save(
            folder / name / f"{seed}.{('png', 'PNG', 'Bmp')[seed % 3]}"
        )
    return folder


def saved_model(folder, seed=0, labels=("cat", "dog", "hen")):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = timm.create_model("test_resnet", num_classes=3, zero_init_last=False).eval()
    folder.mkdir()
    save_file(model.state_dict(), folder / "model.safetensors")
    config = {"architecture": "test_resnet", "num_classes": 3, "label_names": labels}
    inputs = {"input_size": [3, 32, 32], "crop_pct": 1.0, "mean": [0.5] * 3, "std": [0.25] * 3}
    (folder / "config.json").write_text(json.dumps(config | {"pretrained_cfg": inputs}))
    return model, f"local-dir:{folder}"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("guard")
    name = saved_model(home / "model")[1]
    album(home / "known", 300)
    (home / "known" / "=tea" / "Thumbs.db").write_text("stray")
    (home / "known" / "=tea" / "._1.png").write_text("a resource fork")
    (home / "known" / "=tea" / "cut.jpg").write_bytes(b"\xff\xd8 cut short")
    shutil.copy(home / "known" / "=tea" / "3.png", home / "known" / "=tea" / "3 copy.png")
    done = oodlib("fit", home / "known", "--model", name, "-o", home / "a.guard")
    assert (
        "on 300 images, and set its threshold by leaving each out in turn. Left out 1"
        in done.output
    )
    assert "a new linear head for the 2 classes" in done.output
    assert "The model runs on " in done.stderr
    return home


def verdicts(home, *paths):
    done = oodlib("check", home / "a.guard", *paths, "--format", "json")
    return pd.DataFrame(json.loads(done.stdout)), done


def test_known_images_pass_and_others_are_flagged(home, tmp_path):
    table, done = verdicts(home, album(tmp_path / "new", 100, start=1000))
    assert done.exit_code == 0 and table.flagged.mean() < 0.2
    assert (table.prediction == [file.split("/")[-2] for file in table.file]).all()
    odd = album(tmp_path / "odd", 10, {"a": (10, 10, 250), "b": (250, 250, 0)})
    assert verdicts(home, odd)[0].flagged.all()


@pytest.mark.parametrize("classes", [0, 1, 2, 10])
def test_24_images_are_enough(classes, home, tmp_path):
    for seed in range(24):
        folder = tmp_path / "few" / (str(seed % classes) if classes else "")
        folder.mkdir(parents=True, exist_ok=True)
        picture(seed, (170, 120, 80 + 5 * (seed % max(classes, 1)))).save(folder / f"{seed}.png")
    model, guard = f"local-dir:{home / 'model'}", tmp_path / "a.guard"
    assert "on 24 images" in oodlib("fit", tmp_path / "few", "--model", model, "-o", guard).output
    picture(99, (10, 10, 250)).save(odd := tmp_path / "odd.png")
    for _ in range(2):
        assert oodlib("check", guard, odd, "-o", tmp_path / "a.csv").exit_code == 0
    [row] = pd.read_csv(tmp_path / "a.csv").itertuples()
    assert row.flagged and row.p_value == 1 / 25
    assert ("Predicted class" in row.message) == pd.notna(row.prediction) == (classes > 1)


def test_another_detector_sets_a_quarter_aside(home, tmp_path):
    options = "--model", f"local-dir:{home / 'model'}", "-o", tmp_path / "a.guard"
    done = oodlib("fit", home / "known", "--detector", "fusion", *options)
    assert "fusion on 225 images, and set its threshold on 75 others" in done.output
    picture(99, (10, 10, 250)).save(odd := tmp_path / "odd.png")
    outputs = "-o", tmp_path / "a.json", "--sheet", tmp_path / "a.html"
    for _ in range(2):
        assert oodlib("check", tmp_path / "a.guard", odd, *outputs).exit_code == 0
    assert "look signal fired" in (tmp_path / "a.json").read_text()


def test_an_image_gets_one_score_however_it_was_saved(home, tmp_path):
    image, exif = picture(1001, COLOURS["=tea"]), Image.Exif()
    exif[0x0112] = 6
    grey, palette = image.convert("L"), image.quantize()
    hidden = image.convert("RGBA")
    hidden.paste((255, 0, 0, 0), (0, 0, 20, 20))
    white = image.copy()
    white.paste("white", (0, 0, 20, 20))
    twins = [
        (image, image.convert("RGBA"), {}),
        (image, image.convert("CMYK"), {}),
        (image, image.rotate(90, expand=True), {"exif": exif}),
        (grey.convert("RGB"), grey, {}),
        (palette.convert("RGB"), palette, {}),
        (white, hidden, {}),
    ]
    for number, (clean, odd, options) in enumerate(twins):
        clean.save(tmp_path / f"{number} a.png")
        odd.save(tmp_path / f"{number} b.{'TIF' if odd.mode == 'CMYK' else 'png'}", **options)
    scores = verdicts(home, tmp_path)[0].score.tolist()
    assert len(scores) == 12 and scores[1::2] == pytest.approx(scores[::2], rel=1e-3, abs=1e-3)
    guard, paths = Guard.load(home / "a.guard"), sorted(tmp_path.iterdir())
    encoded = [path.read_bytes() for path in paths]
    opened = [Image.open(io.BytesIO(data)) for data in encoded]
    expected = guard.check(paths)
    assert expected.score.tolist() == pytest.approx(scores, abs=1e-9)
    assert expected.message.equals(verdicts(home, tmp_path)[0].message)
    mixed = [*opened[:5], *map(str, paths[5:8]), *encoded[8:]]
    for form in (encoded, opened, opened, map(io.BytesIO, encoded), mixed):
        assert guard.check(form).equals(expected)
    for alone in (paths[5], encoded[5], opened[5]):
        assert guard.check(alone).score.tolist() == pytest.approx(scores[5:6], rel=1e-3)
    for bad in (b"no image", Image.new("F", (9, 9)), Image.open(io.BytesIO(encoded[0][:200]))):
        with pytest.raises(ValueError, match="Cannot read the image at index 1"):
            guard.check([paths[0], bad])


def test_a_guard_keeps_its_model_through_python(home, tmp_path):
    new = sorted(album(tmp_path / "new", 20, start=1000).glob("*/*"))
    with pytest.warns(UserWarning, match="Passed over 1 of the 21"):
        known = (home / "known" / "=tea" / "3.png").read_bytes()
        guard = Guard.load(home / "a.guard").with_calibration([known, *new])
    guard.with_rate(0.2).save(tmp_path / "b.guard")
    shutil.copytree(home / "known", tmp_path / "new", dirs_exist_ok=True)
    model = f"local-dir:{shutil.copytree(home / 'model', tmp_path / 'moved')}"
    oodlib("fit", tmp_path / "new", "--model", model, "-o", tmp_path / "c.guard")
    album(tmp_path / "more", 20, start=2000)
    grown, fresh = (
        pd.read_csv(io.StringIO(oodlib("check", *how, tmp_path / "more", "--format", "csv").stdout))
        for how in ([tmp_path / "b.guard"], [tmp_path / "c.guard", "--false-alarm-rate", 0.2])
    )
    named = ["message", "nearest"]  # an added image goes by the path that it was given under
    pd.testing.assert_frame_equal(grown.drop(columns=named), fresh.drop(columns=named), atol=1e-2)
    assert grown.nearest.str.replace(f"{tmp_path / 'new'}/", "").equals(fresh.nearest)
    assert grown.flagged.equals(grown.p_value <= 0.2) and grown.flagged.any()
    (tmp_path / "moved").rename(tmp_path / "again")
    with pytest.raises(OSError, match="If it has moved"):
        Guard.load(tmp_path / "c.guard")
    Guard.load(tmp_path / "c.guard", f"local-dir:{tmp_path / 'again'}").save(tmp_path / "c.guard")
    assert Guard.load(tmp_path / "c.guard").threshold == pytest.approx(guard.threshold, rel=1e-3)


def test_the_model_that_a_file_names_runs_no_code(home, tmp_path, monkeypatch):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    shutil.copy(home / "model" / "config.json", tmp_path)
    torch.save(Touch(), tmp_path / "pytorch_model.bin")
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    state = storage.read(home / "a.guard")
    for name in (f"local-dir:{tmp_path}", "planted:Net", "planted", {"factory": "planted:Net"}):
        adapter = state["adapter"] | {"name": name}
        (tmp_path / "g").write_bytes(storage.to_bytes(state | {"adapter": adapter}))
        with pytest.raises((OSError, ValueError), match=r"[Mm]odel"):
            Guard.load(tmp_path / "g")
    assert not (tmp_path / "ran").exists()


def test_screening_groups_the_flagged_images_and_replaces_only_its_own_files(home, tmp_path):
    new = album(tmp_path / "new", 60, start=1000)
    album(new, 54, {"<blue>": (10, 10, 250), "yellow": (250, 250, 0)}, start=2000)
    shutil.copy(home / "known" / "=tea" / "3.png", new / "old.png")
    (new / "cut.png").touch()
    command = "screen", home / "a.guard", new, "--sheet", (sheet := tmp_path / "a.html")
    for name in ("a.txt", "a.json", "a.csv"):
        done = oodlib(*command, "-o", tmp_path / name)
        assert done.exit_code == 1 and "cut.png" in done.stderr and "1 here" in done.stderr
    table = pd.read_csv(tmp_path / "a.csv").dropna(subset="flagged")
    with pytest.warns(UserWarning, match="Copies of known images"):
        expected = Guard.load(home / "a.guard").screen(table.file)
    assert table.message.tolist() == expected.message.tolist()
    blue, yellow = (table.group[table.file.str.contains(name)] for name in ("<blue>", "yellow"))
    assert len({*blue}) == len({*yellow}) == 1 and {*blue, *yellow} == {1, 2}
    page = sheet.read_text("utf-8")
    assert page.count("<img ") == 4 * expected.flagged.sum() and "<blue>" not in page
    assert f"Group 2: {(table.group == 2).sum()} images that look alike" in page
    sheet.write_text(page.replace("images that look alike", "skies"), "utf-8")
    assert "--force" in oodlib(*command).stderr
    done = oodlib("screen", home / "a.guard", new / "cut.png", "--sheet", sheet, "--force")
    assert done.exit_code == 1 and "Cannot read the image" in sheet.read_text("utf-8")
    done = oodlib("screen", home / "a.guard", new, "--false-discovery-rate", 0.001)
    assert "nothing can be flagged. Known images needed: 1,997 to flag anything" in done.stderr


def test_what_cannot_be_read_is_named_and_the_rest_is_judged(home, tmp_path, monkeypatch):
    picture(1, COLOURS["=tea"]).save(tmp_path / "fine.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "fine.png").read_bytes()[:200])
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "gone.jpg").symlink_to("nowhere")
    Image.new("F", (9, 9), 0.5).save(tmp_path / "deep.tif")
    Image.new("1", (100, 100)).save(tmp_path / "huge.png")
    monkeypatch.setattr(decoding, "MAX_PIXELS", 9999)
    table, done = verdicts(home, tmp_path)
    assert done.exit_code == 1 and table.flagged.notna().sum() == 1 and len(table) == 6
    for part in ("cut.png", "empty.jpg", "gone.jpg", "white is", "more than 9,999 pixels"):
        assert part in done.stderr
    assert "cut.png" in oodlib("check", home / "a.guard", tmp_path / "cut.png").stdout


def test_names_stay_text(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["=1+1.png", '<img src=x onerror="y">, é.png', os.fsdecode(b"latin \xe9.png")]
    for seed, name in enumerate(names):
        picture(seed, (10, 10, 250)).save(name)
    assert (
        oodlib("check", home / "a.guard", *names, "-o", "a.csv", "--sheet", "a.html").exit_code == 0
    )
    table = pd.read_csv("a.csv")
    assert (tmp_path / "a.csv").read_bytes().startswith(codecs.BOM_UTF8)
    assert table.file.tolist() == ["'=1+1.png", names[1], "latin \N{REPLACEMENT CHARACTER}.png"]
    page = (tmp_path / "a.html").read_text("utf-8")
    assert page.count("<img ") == 12 and "&lt;img src=x onerror=&quot;y&quot;&gt;, é.png" in page
    printed = oodlib("check", home / "a.guard", *names, "--format", "csv").stdout
    assert pd.read_csv(io.StringIO(printed)).equals(table)


@pytest.mark.parametrize("name", ["a.csv", "a.json", "a.txt", "a.html"])
def test_only_its_own_unedited_output_is_replaced(name, home, tmp_path):
    album(tmp_path / "new", 4, COLOURS | {"=tea": (10, 10, 250)}, start=1000)
    (tmp_path / "new" / "cut.png").touch()
    path = tmp_path / name
    command = [
        "check",
        home / "a.guard",
        tmp_path / "new",
        "--sheet" if "h" in name else "-o",
        path,
    ]
    oodlib(*command)
    ours = path.read_text("utf-8")
    assert "Flagged: " in ours and "cut.png" in ours
    assert "Could not read 1 more" in oodlib(*command).stderr
    edits = {
        "file,label\na.png,cat\n",
        '[{"file": "a.png"}]',
        "<!DOCTYPE html><p>My site</p>",
        ours + "my note\n",
        ours.replace("message\n", "message,mine\n"),
        ours.replace('"score"', '"mine":1,"score"'),
        ours.replace(",True,", ",False,").replace(":true", ":false"),
        ours.replace(",café au lait,", ",tea,").replace(':"café au lait"', ':"tea"'),
        ours.replace("known images.", "known images. Not so, I think."),
        ours.replace("cut.png", "cut.png (ask Ann)", 1),
        ours.replace("class: café au lait", "class: tea"),
        "".join(ours.splitlines(keepends=True)[:3]),
    }
    for edited in edits - {ours}:
        path.write_text(edited, "utf-8")
        done = oodlib(*command)
        assert done.exit_code == 1 and "--force" in done.stderr and "Flagged" not in done.output
        assert path.read_text("utf-8") == edited
    oodlib(*command, "--force")
    assert path.read_text("utf-8") == ours


def test_fit_replaces_another_file_only_by_force(home, tmp_path):
    (path := tmp_path / "notes.txt").write_text("mine")
    command = ["fit", album(tmp_path / "few", 24), "--model", f"local-dir:{home / 'model'}"]
    command += ["-o", path]
    assert "--force" in oodlib(*command).stderr and path.read_text() == "mine"
    assert oodlib(*command, "--force").exit_code == 0 and oodlib(*command).exit_code == 0


def test_the_models_own_classes_keep_its_head(tmp_path, monkeypatch):
    monkeypatch.setattr(blindness, "check", lambda *_: None)  # the head is untrained
    model, name = saved_model(tmp_path / "model")
    album(tmp_path / "pets", 40, {"hen": (9, 9, 9), "cat": (200, 200, 200)})
    done = oodlib(
        "fit", tmp_path / "pets", "--model", name, "--detector", "odin", "-o", tmp_path / "g"
    )
    assert "the model's own head" in done.output
    images = torch.rand(2, 3, 32, 32)
    expected = model((images - 0.5) / 0.25)[:, [0, 2]]
    torch.testing.assert_close(
        Guard.load(tmp_path / "g").model(images), expected, atol=1e-4, rtol=1e-4
    )


def test_python_fits_and_judges_folders_as_the_commands_do(home, tmp_path, monkeypatch):
    monkeypatch.chdir(home)
    known, new = album(tmp_path / "known", 24), album(tmp_path / "new", 6, start=1000)
    oodlib("fit", known, "--model", "./model", "-o", tmp_path / "a.guard")
    guard, expected = Guard.fit("./model", known), verdicts(tmp_path, new)[0]
    monkeypatch.chdir(tmp_path)
    for table in (guard.check("new"), Guard.load("a.guard").screen(new, 0.9)):
        assert [str(file.resolve()) for file in table.file] == expected.file.tolist()
        assert table.score.tolist() == pytest.approx(expected.score.tolist(), rel=1e-3)
    assert 0 < guard.drift("new") <= 1 and "30 calibration" in repr(guard.with_calibration("new"))
    with pytest.raises(ValueError, match="new is a folder"):
        guard.check(["new", "known"])


def test_a_guard_reads_a_checkpoint_of_our_own_network(classifier, tmp_path):
    torch.save(classifier.state_dict(), tmp_path / "w")
    guard = Guard.fit(tmp_path / "w", album(tmp_path / "known", 24))
    guard.save(tmp_path / "g")
    new = [picture(99, (10, 10, 250)), picture(101, COLOURS["=tea"])]
    table = Guard.load(tmp_path / "g").check(new)
    assert table.equals(guard.check(new)) and table.flagged[0] and table.message[1].endswith("tea.")


def test_imagenet_classes_are_known_by_their_identifiers_alone():
    model = models.load("untrained_resnet")
    head = image_adapter._own_head(model, ["n01443537 goldfish", "n01440764"])
    assert torch.equal(head.weight, model.head.weight[[1, 0]])
    assert image_adapter._own_head(model, ["mouse", "n01440764"]) is None


def test_mistakes_are_named(home, tmp_path):
    other = saved_model(tmp_path / "other", seed=1)[1]
    known, guard, image = home / "known", home / "a.guard", home / "known" / "=tea" / "3.png"
    album(tmp_path / "splits", 4, {"train": (0, 0, 0), "val": (9, 9, 9)})
    shutil.copy(image, album(tmp_path / "loose", 4))
    shutil.copytree(known, tmp_path / "twins")
    shutil.copy(image, tmp_path / "twins" / "café au lait")
    Guard.fit(
        torch.nn.Identity(), torch.ones(1, 2), torch.rand(19, 2), detector="msp", output="logits"
    ).save(tmp_path / "py")
    cases = {
        "at least 139 different images": [
            "fit",
            album(tmp_path / "few", 18),
            "--detector",
            "fusion",
        ],
        "at least 19 different images": ["fit", tmp_path / "few"],
        "needs two classes": ["fit", known / "=tea", "--model", other, "--detector", "msp"],
        "999 of them to calibrate": ["fit", known, "--false-alarm-rate", "0.001"],
        "as 0.05 is for 5%": ["fit", known, "--false-alarm-rate", "5"],
        "Did you mean 'resnet34'": ["fit", known, "--model", "resnet-34"],
        "Cannot get the model": ["fit", known, "--model", f"local-dir:{tmp_path}"],
        "look like splits": ["fit", tmp_path / "splits"],
        "3.png lies beside the class folders": ["fit", tmp_path / "loose"],
        "in different classes": ["fit", tmp_path / "twins", "--model", other],
        "Refusing to replace": ["fit", known, "-o", image],
        "different model": ["check", guard, image, "--model", other],
        "ending of --output": ["check", guard, image, "-o", image],
        "Cannot open a guard": ["check", image, image],
        "saved from Python": ["check", tmp_path / "py", image],
    }
    for message, arguments in cases.items():
        done = oodlib(*arguments)
        assert done.exit_code == 1 and message in done.output, done.output


def test_every_pixel_and_every_page_is_judged(home, tmp_path):
    good, guard = picture(1001, COLOURS["=tea"]), Guard.load(home / "a.guard")
    strip = Image.new("RGB", (200, 36), (10, 10, 250))
    strip.paste(good, (80, 0))
    good.save(tmp_path / "a.tif", save_all=True, append_images=[strip, good])
    table = guard.check([good, tmp_path / "a.tif", strip])
    assert table.flagged.tolist() == [False, True, True] and table.page[1] == 2
    assert table.message[1] == f"Page 2. {table.message[2]}"
    done = oodlib("check", home / "a.guard", tmp_path / "a.tif", "--sheet", tmp_path / "a.html")
    assert "Flagged 1 of 1" in done.stderr and "Page 2" in (tmp_path / "a.html").read_text("utf-8")

    known = Image.open(home / "known" / "=tea" / "3.png")
    known.paste((10, 10, 250), (0, 0, 3, 33))
    with pytest.warns(UserWarning, match="nothing can be flagged"):
        assert "copy" not in guard.screen([known, good], 0.001).message[0]


def test_the_rate_holds_for_a_file_of_many_pages(home, tmp_path):
    guard, colours = Guard.load(home / "a.guard").with_rate(0.1), list(COLOURS.values())
    sheets = [picture(1000 + seed, colours[seed % 2]) for seed in range(320)]
    books = [sheets[start::40] for start in range(40)]
    books.append([*sheets[:40], picture(0, (10, 10, 250))])  # more pages than ranks could allow for
    for number, (first, *rest) in enumerate(books):
        first.save(tmp_path / f"{number:02}.tif", save_all=True, append_images=rest)
    table = guard.check(tmp_path)
    assert table.flagged[:40].mean() <= 0.2 and table.flagged[40] and table.page[40] == 41
    assert table.flagged.equals(table.p_value <= 0.1)
    assert table.message.str.contains("Accepted.*Among 8 pages, that can be chance").sum() > 8
    assert guard.evaluate(sorted(tmp_path.glob("*.tif"))[:40]).auroc < 0.6


def test_files_are_checked_a_few_at_a_time_whichever_are_broken(home, tmp_path, monkeypatch):
    album(tmp_path, 5, start=1000)
    for name in ("0.png", "1.png", "2.png"):
        (tmp_path / name).touch()
    expected = verdicts(home, tmp_path)[0]
    monkeypatch.setattr(file_verdicts, "AT_A_TIME", 2)
    pd.testing.assert_frame_equal(verdicts(home, tmp_path)[0], expected, atol=1e-3)
    assert expected.flagged.isna().tolist() == [True] * 3 + [False] * 5


def test_an_audit_shows_what_fit_met(home, tmp_path):
    known, model = album(tmp_path / "known", 80), ["--model", f"local-dir:{home / 'model'}"]
    Image.new("RGB", (40, 30)).save(known / "=tea" / "black.png")
    picture(500, COLOURS["café au lait"]).save(known / "=tea" / "<misfiled>.png")
    shutil.copy(known / "=tea" / "3.png", known / "=tea" / "again.png")
    fitted = oodlib("fit", known, *model, "-o", tmp_path / "a.guard").output
    assert "some are worth a look" in fitted and "95% interval" in fitted
    oodlib("audit", known, *model, "-o", tmp_path / "a.csv", "--sheet", tmp_path / "a.html")
    found = pd.read_csv(tmp_path / "a.csv")
    assert {
        ("'=tea/black.png", "stray"),
        ("'=tea/<misfiled>.png", "wrong label"),
        ("'=tea/again.png", "near copy"),
    } <= set(zip(found.name, found.finding, strict=True))
    assert len(found) < 10 and found.like[found.finding == "wrong label"].item() == "café au lait"
    assert "&lt;misfiled&gt;" in (tmp_path / "a.html").read_text("utf-8")
    assert len(oodlib("audit", tmp_path / "a.guard").stdout.splitlines()) == len(found)


def test_guards_are_evaluated_side_by_side(home, tmp_path):
    odd = album(tmp_path / "odd", 10, {"a": (10, 10, 250), "b": (250, 250, 0)})
    Guard.load(home / "a.guard").with_rate(0.5).save(tmp_path / "lax.guard")
    same = album(tmp_path / "same", 40, start=1000)
    done = oodlib("evaluate", home / "a.guard", tmp_path / "lax.guard", "--new", odd, "--new", same)
    rows = done.stdout.splitlines()[1:5]
    assert "100 [72, 100]" in rows[0] and "lax.guard" in rows[3]
    caught = Guard.load(tmp_path / "lax.guard").check(same).flagged.mean()
    assert f" {100 * caught:.0f} [" in rows[3] and 0.2 < caught < 0.8
    assert "Expect it to catch about 100%" in oodlib("evaluate", home / "a.guard").stdout
