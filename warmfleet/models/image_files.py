"""Decodes an image file as people send it, into the upright RGB picture that they see."""

import contextlib
import io
import threading

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from warmfleet.core.errors import InvalidRequestError

MAX_IMAGE_BYTES = 20 * 2**20
MAX_IMAGE_PIXELS = 50_000_000  # A phone's largest photo has 48 million.
MAX_ASPECT_RATIO = 200

# Pillow knows dozens more, and runs other programs for some of them.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")

_STRIP_ROWS = 128

# What makes a picture upright, for each EXIF orientation that is not.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# A file of a few kilobytes can take 800 MB to decode, so a process decodes one such at a time.
_LARGE_PIXELS = 16_000_000
_large_decoding = threading.Lock()


def check_file_size(field: str, num_bytes: int) -> None:
    """Refuses an image file that is too large."""
    if num_bytes > MAX_IMAGE_BYTES:
        raise InvalidRequestError(field, f"an image may have at most {MAX_IMAGE_BYTES} bytes.")


def decode_image(field: str, file: bytes) -> Image.Image:
    """Returns a file's picture, or the first frame of an animation. Errors name `field`.

    The limits are checked on the file's header, before any pixel is decoded.
    """
    check_file_size(field, len(file))
    try:
        image = Image.open(io.BytesIO(file), formats=_FORMATS)
        _check_shape(field, image)
        is_large = image.width * image.height > _LARGE_PIXELS
        with _large_decoding if is_large else contextlib.nullcontext():
            return _upright_rgb(image)
    except InvalidRequestError:
        raise
    except UnidentifiedImageError:
        raise InvalidRequestError(field, "is not a PNG, JPEG, WebP or GIF image.") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _too_many_pixels(field, "more") from None
    except Exception as error:  # Pillow has no one type of error for a damaged file.
        raise InvalidRequestError(field, f"is a damaged image: {str(error)[:100]}.") from None


def file_of(field: str, image: object) -> bytes:
    """Returns an image's file. A picture that a caller in Python has opened becomes a PNG."""
    if isinstance(image, bytes):
        return image
    if not isinstance(image, Image.Image):
        raise InvalidRequestError(field, "an image must be a URL, a file's bytes or a PIL image.")
    _check_shape(field, image)
    file = io.BytesIO()
    try:
        _upright_rgb(image).save(file, "PNG", compress_level=1)
    except (OSError, ValueError) as error:
        raise InvalidRequestError(field, f"cannot be read: {str(error)[:100]}.") from None
    return file.getvalue()


def _check_shape(field: str, image: Image.Image) -> None:
    shape = f"{image.width} by {image.height}"
    if image.width * image.height > MAX_IMAGE_PIXELS:
        raise _too_many_pixels(field, shape)
    if min(image.size) == 0 or max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        problem = f"an image may be {MAX_ASPECT_RATIO} times as long as wide; this one is {shape}."
        raise InvalidRequestError(field, problem)


def _too_many_pixels(field: str, found: str) -> InvalidRequestError:
    problem = f"an image may have at most {MAX_IMAGE_PIXELS} pixels; this one has {found}."
    return InvalidRequestError(field, problem)


def _upright_rgb(image: Image.Image) -> Image.Image:
    """Turns a picture as its EXIF data say, and lays it on white, as transformers does."""
    image.load()
    if (turn := _turn_of(image)) is not None:
        image = image.transpose(turn)
    if image.mode == "RGB" and not image.has_transparency_data:
        return image
    # Pillow blends with the interpreter's lock held, so a large picture goes a strip at a time.
    rgb = Image.new("RGB", image.size)
    for top in range(0, image.height, _STRIP_ROWS):
        strip = image.crop((0, top, image.width, min(top + _STRIP_ROWS, image.height)))
        if strip.mode.startswith("I;16"):
            strip = _with_8_bits(strip)
        white = Image.new("RGBA", strip.size, "white")
        rgb.paste(Image.alpha_composite(white, strip.convert("RGBA")), (0, top))
    return rgb


def _turn_of(image: Image.Image) -> Image.Transpose | None:
    """Reads a picture's orientation. As in a browser, damaged EXIF data do not spoil it.

    Pillow's `exif_transpose` also writes all the other tags again, and fails on any that is odd.
    """
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Pillow has no one type of error for them.
        return None


def _with_8_bits(image: Image.Image) -> Image.Image:
    """Scales 16-bit grey down. Pillow's own conversion clips it, which leaves a white page."""
    levels = np.asarray(image)
    grey = (levels >> 8).astype(np.uint8)
    if "transparency" in image.info:
        grey[levels == image.info["transparency"]] = 255
    return Image.fromarray(grey)
