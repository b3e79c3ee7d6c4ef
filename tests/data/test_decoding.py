import struct

import numpy as np
import pytest
from PIL import Image, ImageOps

from oodlib.data import decoding
from oodlib.data.folders import open_image

PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 12, 3), np.uint8))


def exif(*tags):
    """EXIF from ``(tag, type, count, four bytes)``, which Pillow would refuse to write."""
    entries = b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)


TURNED = (0x0112, 3, 1, b"\6")


def test_exif_rotation_is_undone(tmp_path):
    PICTURE.rotate(90, expand=True).save(tmp_path / "a.png", exif=exif(TURNED))
    assert open_image(tmp_path / "a.png").tobytes() == PICTURE.tobytes()


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_a_malformed_tag_beside_the_rotation_does_no_harm(tmp_path, suffix):
    text_for_a_number = (0x011A, 2, 4, b"abc")
    PICTURE.save(sound := tmp_path / f"a.{suffix}", exif=exif(TURNED))
    PICTURE.save(odd := tmp_path / f"b.{suffix}", exif=exif(TURNED, text_for_a_number))
    with Image.open(odd) as image, pytest.raises((TypeError, struct.error)):
        ImageOps.exif_transpose(image)
    assert open_image(odd).size == (9, 12)
    assert open_image(odd).tobytes() == open_image(sound).tobytes()


def test_sound_pixels_are_read_whatever_their_exif(tmp_path, caplog):
    PICTURE.save(tmp_path / "a.png", exif=b"Exif\0\0not a TIFF header")
    assert open_image(tmp_path / "a.png").tobytes() == PICTURE.tobytes()
    assert "a.png has malformed EXIF" in caplog.text


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "suffix", ["avif", "bmp", "gif", "heic", "jpg", "png", "ppm", "tiff", "webp"]
)
def test_any_damage_gives_an_image_or_names_the_file(tmp_path, suffix, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_PIXELS", 10_000)
    PICTURE.save(path := tmp_path / f"a.{suffix}")
    whole, refusals = path.read_bytes(), 0
    for i in range(0, len(whole), 23):
        for damaged in (whole[:i], whole[:i] + b"\xff" * 8 + whole[i + 8 :]):
            path.write_bytes(damaged)
            try:
                assert open_image(path).mode == "RGB"
            except ValueError as error:
                assert str(path) in str(error)
                refusals += 1
    assert refusals > 5


@pytest.mark.parametrize("suffix", ["heic", "tiff", "avif"])
def test_a_photograph_taken_sideways_is_turned_once(tmp_path, suffix):
    upright = PICTURE.resize((120, 90), Image.Resampling.BICUBIC)
    tags = Image.Exif()
    tags[0x0112] = 6
    upright.rotate(90, expand=True).save(path := tmp_path / f"a.{suffix}", exif=tags.tobytes())
    assert np.abs(np.array(open_image(path), int) - np.array(upright)).mean() < 8


@pytest.mark.parametrize("suffix", ["png", "tiff", "pgm"])
@pytest.mark.parametrize("white", [255, 4095, 65535])
def test_grey_in_sixteen_bits_is_read_as_in_eight(tmp_path, suffix, white):
    grey = np.array(PICTURE.convert("L"))
    deep = (grey * (white / 255)).round().astype(np.uint16)
    Image.fromarray(deep).save(path := tmp_path / f"a.{suffix}")
    assert np.array_equal(np.array(open_image(path))[..., 0], grey)


def test_pixels_with_no_known_white_are_refused(tmp_path):
    PICTURE.convert("F").save(tmp_path / "a.tiff")
    with pytest.raises(ValueError, match=r"a\.tiff: .* white is unknown"):
        open_image(tmp_path / "a.tiff")


def test_every_page_of_a_tiff_is_read(tmp_path):
    sheets = [PICTURE, PICTURE.rotate(90, expand=True), PICTURE.convert("L")]
    PICTURE.save(path := tmp_path / "a.tiff", save_all=True, append_images=sheets[1:])
    found = list(decoding.pages(lambda: path.open("rb"), "a"))
    assert [page.tobytes() for page in found] == [sheet.tobytes() for sheet in sheets]


@pytest.mark.filterwarnings("error")
def test_a_phone_photograph_of_108_megapixels_is_read_small(tmp_path):
    Image.new("L", (12000, 9000), 77).save(path := tmp_path / "a.jpg")
    [page] = decoding.pages(lambda: path.open("rb"), "a", side=448)
    assert page.size == (1500, 1125) and page.getextrema() == (77, 77)


def test_an_oversized_image_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_PIXELS", 50)
    PICTURE.save(tmp_path / "a.png")
    with pytest.raises(ValueError, match="more than 50 pixels"):
        open_image(tmp_path / "a.png")
