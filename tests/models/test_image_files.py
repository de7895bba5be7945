"""Image files as people send them."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from support.pictures import picture, saved
from warmfleet.core.errors import InvalidRequestError
from warmfleet.models.image_files import MAX_IMAGE_BYTES, decode_image, file_of

RED, WHITE = (255, 0, 0), (255, 255, 255)
ORIENTATION = 0x0112


def halves(mode, left, right):
    image = Image.new(mode, (64, 32), right)
    image.paste(Image.new(mode, (32, 32), left))
    return image


def with_palette():
    image = halves("P", 0, 1)
    image.putpalette([*RED, 0, 0, 255])
    return image


def animation(kind):
    later = [Image.new("RGB", (64, 32), "blue")]
    return saved(halves("RGB", RED, WHITE), kind, save_all=True, append_images=later, lossless=True)


def grey_16(right):
    return Image.fromarray(np.repeat(np.array([[0x8000, right]] * 32, np.uint16), 32, axis=1))


RED_AND_WHITE = {
    **{kind: saved(halves("RGB", RED, WHITE), kind) for kind in ("PNG", "JPEG", "WEBP", "GIF")},
    **{f"animated {kind}": animation(kind) for kind in ("PNG", "WEBP", "GIF")},
    "progressive": saved(halves("RGB", RED, WHITE), "JPEG", progressive=True),
    "CMYK": saved(halves("CMYK", (0, 255, 255, 0), (0, 0, 0, 0)), "JPEG"),
    "alpha": saved(halves("RGBA", (*RED, 255), (0, 0, 0, 0))),
    "alpha in WebP": saved(halves("RGBA", (*RED, 255), (0, 0, 0, 0)), "WEBP", lossless=True),
    "one clear colour": saved(halves("RGB", RED, (0, 0, 9)), transparency=(0, 0, 9)),
    "palette": saved(with_palette(), transparency=1),
    "palette in GIF": saved(with_palette(), "GIF", transparency=1),
}
GREY_AND_WHITE = {
    "grey": saved(halves("L", 128, 255)),
    "half clear": saved(halves("LA", (0, 127), (0, 0))),
    "16 bits": saved(grey_16(0xFFFF)),
    "16 bits with a clear level": saved(grey_16(7), transparency=7),
}


@pytest.mark.parametrize("name", [*RED_AND_WHITE, *GREY_AND_WHITE])
def test_each_form_gives_the_picture_that_a_person_sees(name):
    image = decode_image("image", (RED_AND_WHITE | GREY_AND_WHITE)[name])
    left = RED if name in RED_AND_WHITE else (128, 128, 128)
    assert (image.mode, image.size) == ("RGB", (64, 32))
    found = [image.getpixel((8, 8)), image.getpixel((56, 8))]
    np.testing.assert_allclose(found, [left, WHITE], atol=4)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_photo_is_turned_as_its_exif_data_say(kind):
    exif = Image.Exif()
    exif[ORIENTATION] = 6  # a quarter turn clockwise, which brings the left half to the top
    image = decode_image("image", saved(halves("RGB", RED, WHITE), kind, exif=exif))
    assert image.size == (32, 64)
    np.testing.assert_allclose(image.getpixel((8, 8)), RED, atol=4)


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_is_turned_as_pillow_turns_it(orientation):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    file = saved(picture(0, 5, 3), exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    np.testing.assert_array_equal(decode_image("image", file), expected)


def test_damaged_exif_data_do_not_spoil_a_picture():
    file = saved(picture(), exif=b"Exif\0\0no TIFF header")
    np.testing.assert_array_equal(decode_image("image", file), picture())


def test_a_tall_picture_lies_on_white_as_it_would_in_one_piece():
    image = picture(0, 40, 300)
    image.putalpha(picture(1, 40, 300).convert("L"))
    whole = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    assert decode_image("image", saved(image)) == whole.convert("RGB")


def test_a_picture_from_python_becomes_a_file_of_the_same_pixels():
    assert decode_image("image", file_of("image", picture())).tobytes() == picture().tobytes()


def claiming(width, height):
    """Returns a small PNG whose header states this size."""
    file = saved(picture())
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.parametrize(
    ("file", "problem"),
    [
        (claiming(8000, 8000), "at most 50000000 pixels; this one has 8000 by 8000"),
        (claiming(60000, 60000), "at most 50000000 pixels"),
        (claiming(5000, 2), "200 times as long"),
        (saved(picture()) + bytes(MAX_IMAGE_BYTES), "at most 20971520 bytes"),
        (saved(picture(), "TIFF"), "not a PNG, JPEG, WebP or GIF"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "not a PNG"),
        (b"", "not a PNG"),
    ],
    ids=range(7),
)
def test_what_is_past_a_limit_is_refused_before_decoding(monkeypatch, file, problem):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("It was decoded."))
    with pytest.raises(InvalidRequestError, match=problem) as refusal:
        decode_image("input[2]", file)
    assert refusal.value.field == "input[2]"


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_file_that_is_cut_short_is_refused(kind):
    file = saved(picture(), kind)
    with pytest.raises(InvalidRequestError, match="damaged"):
        decode_image("image", file[: len(file) // 2])
