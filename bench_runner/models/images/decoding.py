"""Decodes image files, as people really save them."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy

from bench_runner.status import DataError

if TYPE_CHECKING:
    from PIL.Image import Image

SUFFIXES: tuple[str, ...] = (
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".png",
    ".bmp",
    ".webp",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
    ".gif",
    ".avif",
    ".jp2",
    ".j2k",
    ".pbm",
    ".pnm",
    ".tga",
)

_INTEGER_WHITES = (255, 2**16 - 1, 2**31 - 1)
_FLOAT_WHITES = (1, *_INTEGER_WHITES)


@contextmanager
def opened(source: str | bytes, name: str) -> Iterator["Image"]:
    """Opens an image from a path or a file's bytes. A file that cannot be read is a DataError with its `name`."""
    from PIL import Image, UnidentifiedImageError

    path_or_buffer = io.BytesIO(source) if isinstance(source, bytes) else source
    try:
        with Image.open(path_or_buffer) as file:
            file.load()
            yield file
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        cause = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise DataError(f"{name} cannot be read as an image: {cause}. Replace or remove it.") from None


def decode(source: str | bytes, name: str, channels: int, is_turned_upright: bool = True) -> "Image":
    """The image at a path or in a file's bytes, as 8-bit RGB, or as grey for one channel."""
    from PIL import Image, ImageOps

    if channels not in (1, 3):
        raise DataError(f"{name} cannot be the input of a model with {channels} channels.")
    with opened(source, name) as image:
        if is_turned_upright:
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):  # Converting would clip these, not scale them.
            image = Image.fromarray(_in_8_bits(image, name))
        elif image.has_transparency_data:  # A viewer shows white behind it.
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return with_channels(image, channels)


def with_channels(image: "Image", channels: int) -> "Image":
    """The image in RGB for three channels, and else in grey."""
    return image.convert("RGB" if channels == 3 else "L")


def _in_8_bits(image: "Image", name: str) -> numpy.ndarray:
    """The pixels of a 16-bit or 32-bit image, scaled to 8 bits.

    A file of 32-bit values does not say what white is. Its largest value must be near one of the usual choices.
    """
    values = numpy.asarray(image)
    has_32_bits = image.mode == "F" or (image.mode == "I" and image.format == "TIFF")
    if not has_32_bits:
        return (values >> 8).astype(numpy.uint8)
    least = float(values.min())
    most = float(values.max())
    whites = _FLOAT_WHITES if image.mode == "F" else _INTEGER_WHITES
    for white in whites:
        if least >= 0 and most <= white and (white == whites[0] or most > white / 16):
            return (values * (255 / white)).round().astype(numpy.uint8)
    raise DataError(
        f"{name} holds values from {least:g} to {most:g}, so its black and white are unknown. "
        "Save it with 8 or 16 bits, or as floats from 0 to 1."
    )
