"""Decodes an image to 8-bit RGB as a viewer shows it."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from timm_hdarts.errors import InputError

BIT_DEPTHS = (8, 10, 12, 14, 16)
_TRANSPOSE_BY_ORIENTATION: dict[object, Image.Transpose] = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class DecodedImage(NamedTuple):
    image: Image.Image
    samples: np.ndarray | None  # the stored values of a 16-bit file
    bit_depth: int | None  # the depth that `samples` were scaled from
    unrotated_image: Image.Image  # before the EXIF orientation; the same object as `image` if there is none


def load_image(path: str | os.PathLike[str] | IO[bytes], bit_depth: int | None = None) -> Image.Image:
    """Decodes an image as training does: to 8-bit RGB, upright, with white behind transparency.

    Args:
        path: An image file, as a path or a binary file object.
        bit_depth: The minimum number of significant bits in a 16-bit file. The samples are scaled from the smallest
            of 8, 10, 12, 14 and 16 bits that is at least this and holds them all. A model that was trained on 16-bit
            files has its value under `bit_depth` in config.json.

    Raises:
        InputError: If the file cannot be read or decoded.
    """
    if bit_depth not in (None, *BIT_DEPTHS):
        raise InputError(f"bit_depth must be one of {', '.join(map(str, BIT_DEPTHS))}, not {bit_depth!r}")
    with translate_decoding_errors(lambda: str(path)), Image.open(path) as image:
        rgb_image = decode_image(image, lambda: Image.open(path), bit_depth).image
        return image.copy() if rgb_image is image else rgb_image  # a plain image, without the file's state


@contextmanager
def translate_decoding_errors(get_name: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except Image.UnidentifiedImageError:
        raise InputError(f"{get_name()}: not an image in a known format") from None
    except Exception as error:  # Pillow's decoders raise many types
        raise InputError(f"{get_name()}: {error}") from None


def decode_image(image: Image.Image, reopen: Callable[[], Image.Image], bit_depth: int | None) -> DecodedImage:
    """Decodes the opened `image`. `reopen` opens it again, and `bit_depth` is that of `load_image`."""
    samples = _read_16_bit_samples(image, reopen)
    image.load()
    transpose = None
    with suppress(Exception):  # a viewer shows an image with malformed EXIF data unrotated
        transpose = _TRANSPOSE_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation))
    if image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range; save the image with 8 or 16 bits")
    if samples is not None:
        bit_depth = _infer_bit_depth(samples, bit_depth)
        image = _scale_samples(image, samples, bit_depth)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    rgb_image = image if image.mode == "RGB" else image.convert("RGB")
    upright_image = rgb_image if transpose is None else rgb_image.transpose(transpose)
    return DecodedImage(upright_image, samples, None if samples is None else bit_depth, rgb_image)


def _read_16_bit_samples(image: Image.Image, reopen: Callable[[], Image.Image]) -> np.ndarray | None:
    if image.mode.startswith("I"):
        return np.asarray(image)
    tiles = getattr(image, "tile", None)
    if not tiles or not re.fullmatch(r"RGBA?;16[BLN]", str(_split_raw_mode(tiles[0].args)[0])):
        return None
    # Pillow keeps the high byte of each color sample. Decoding with the opposite byte order gives the low byte.
    high_bytes = np.asarray(image)[..., :3]
    swapped: Any = reopen()
    for index, tile in enumerate(swapped.tile):
        raw_mode, *other_args = _split_raw_mode(tile.args)
        raw_mode = raw_mode[:-1] + ("L" if raw_mode.endswith("B") else "B")
        swapped.tile[index] = tile._replace(args=(raw_mode, *other_args) if other_args else raw_mode)
    return high_bytes.astype(np.uint16) << 8 | np.asarray(swapped)[..., :3]


def _split_raw_mode(decoder_args: Any) -> tuple[Any, ...]:
    return decoder_args if isinstance(decoder_args, tuple) and decoder_args else (decoder_args,)


def _infer_bit_depth(samples: np.ndarray, min_bit_depth: int | None) -> int:
    if min_bit_depth == 16:
        return 16
    minimum, maximum = int(samples.min()), int(samples.max())
    if minimum < 0 or maximum >= 2**16:
        raise ValueError(f"its samples range from {minimum} to {maximum}; rescale them to between 0 and 65535")
    return next(depth for depth in BIT_DEPTHS if depth >= max(maximum.bit_length(), min_bit_depth or 0))


def _scale_samples(image: Image.Image, samples: np.ndarray, bit_depth: int) -> Image.Image:
    if samples.ndim == 3 and bit_depth == 16:
        return image  # the high bytes
    lookup_table = (np.arange(2**bit_depth) * 255 / (2**bit_depth - 1)).round().astype(np.uint8)
    scaled = Image.fromarray(lookup_table[samples.clip(0, 2**bit_depth - 1)])
    if image.mode == "RGBA":
        scaled.putalpha(image.getchannel("A"))
    return scaled
