"""Identifies an image by its content, through any reader.

An image has one row of 64-bit hashes, because no single hash survives every way of reading or copying it:

0. Its fingerprint: the hash of its decoded, upright pixels. Holdouts are chosen by it.
1. The same before the EXIF orientation is applied, which most loaders and converters ignore.
2. The hash of its file, without a JPEG's headers. It matches where another decoder rounds differently, and where a
   dataset object has converted or resized the file.
3. The fingerprint of data versions 2 and 3, which their runs and training records depend on.

A record of training images is a flat array of their hashes.
"""

import hashlib

import numpy as np
from PIL import Image

from timm_hdarts.data.image import translate_decoding_errors
from timm_hdarts.data.readers.base import JPEG_START_OF_IMAGE, Reader, Sample

HASH_COUNT = 4
FINGERPRINT_COLUMN = 0
VERSION_3_COLUMN = 3
_JPEG_START_OF_SCAN = b"\xff\xda"


def compute_image_hashes(reader: Reader, index: int, sample: Sample | None = None) -> tuple[int, int, int, int]:
    """Returns the row of hashes of one image.

    Args:
        reader: The images.
        index: The index of the image in `reader`.
        sample: The image, if it has already been decoded.
    """
    if sample is None or sample.is_reduced:
        sample = reader.load_sample(index)
    with translate_decoding_errors(lambda: reader.get_image_name(index)):
        file_content = reader.read_source_file(index, sample.content)
    decoded = sample.decoded
    fingerprint = _hash_pixels(decoded.image, decoded.samples)
    is_rotated = decoded.unrotated_image is not decoded.image
    return (
        fingerprint,
        _hash_pixels(decoded.unrotated_image, decoded.samples) if is_rotated else fingerprint,
        fingerprint if file_content is None else _hash_bytes(_skip_jpeg_headers(file_content)),
        _hash_bytes(_skip_jpeg_headers(sample.content)) if sample.is_jpeg else fingerprint,
    )


def match_images(hashes: np.ndarray, record: np.ndarray) -> np.ndarray:
    """Returns the mask of the images that have a hash in `record`.

    Args:
        hashes: One row of hashes for each image.
        record: The hashes of other images, in any shape.
    """
    return np.asarray(np.isin(hashes, record).any(axis=1))


def _hash_pixels(image: Image.Image, samples: np.ndarray | None) -> int:
    pixels = image.tobytes() if samples is None else samples.astype("<u2").tobytes()
    return _hash_bytes(repr(image.size).encode() + pixels)


def _hash_bytes(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8])


def _skip_jpeg_headers(content: bytes) -> bytes:
    if not content.startswith(JPEG_START_OF_IMAGE):
        return content
    offset = len(JPEG_START_OF_IMAGE)
    while content.startswith(b"\xff", offset) and not content.startswith(_JPEG_START_OF_SCAN, offset):
        offset += 2 + int.from_bytes(content[offset + 2 : offset + 4])
    return content[offset:] if content.startswith(_JPEG_START_OF_SCAN, offset) else content
