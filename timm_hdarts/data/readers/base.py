"""The interface of a reader."""

import hashlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from timm_hdarts.data.image import DecodedImage, decode_image, translate_decoding_errors

_JPEG_START_OF_IMAGE, _JPEG_START_OF_SCAN = b"\xff\xd8", b"\xff\xda"


class OpenedSample(NamedTuple):
    """An image whose header has been read."""

    reader_index: int
    image: Image.Image
    content: bytes
    is_jpeg: bool


class Sample(NamedTuple):
    decoded: DecodedImage
    content: bytes  # identifies the stored image on any machine
    is_jpeg: bool

    def compute_fingerprint(self) -> int:
        """Returns a 64-bit hash that a copy shares, whatever its name, its metadata or its lossless format."""
        image, samples, _ = self.decoded
        if self.is_jpeg:  # decoders differ in their rounding, so the compressed data is hashed
            data = _skip_jpeg_headers(self.content)
        else:
            data = repr(image.size).encode() + (image.tobytes() if samples is None else samples.astype("<u2").tobytes())
        return int.from_bytes(hashlib.sha256(data).digest()[:8])


class Reader(ABC):
    """Labeled images that are listed but not yet decoded."""

    classes: list[str]
    labels: np.ndarray  # -1 for an image without a label
    version: bytes  # changes whenever the images may have changed

    @abstractmethod
    def open_image(self, index: int) -> tuple[Image.Image, bytes]:
        """Returns the image as stored, and bytes that identify it on any machine."""

    @abstractmethod
    def get_image_name(self, index: int) -> str: ...

    def load_sample(self, index: int, bit_depth: int | None = None, min_size: int | None = None) -> Sample:
        """Decodes an image. With `min_size`, a large JPEG may be decoded at a reduced size, which is faster."""
        return self.decode_sample(self.open_sample(index), bit_depth, (min_size, min_size) if min_size else None)

    def open_sample(self, index: int) -> OpenedSample:
        with translate_decoding_errors(lambda: self.get_image_name(index)):
            image, content = self.open_image(index)
        is_jpeg = image.format in ("JPEG", "MPO") and content.startswith(_JPEG_START_OF_IMAGE)
        return OpenedSample(index, image, content, is_jpeg)

    def decode_sample(self, opened: OpenedSample, bit_depth: int | None, min_size: tuple[int, int] | None) -> Sample:
        index, image, content, is_jpeg = opened
        with translate_decoding_errors(lambda: self.get_image_name(index)):
            if min_size:
                image.draft("RGB", min_size)
            return Sample(decode_image(image, lambda: self.open_image(index)[0], bit_depth), content, is_jpeg)


def disambiguate_class_names(names: Sequence[str]) -> list[str]:
    """Appends its index to each name that several classes have, because classes are matched by name."""
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({index})" for index, name in enumerate(names)]


def _skip_jpeg_headers(content: bytes) -> bytes:
    offset = len(_JPEG_START_OF_IMAGE)
    while content.startswith(b"\xff", offset) and not content.startswith(_JPEG_START_OF_SCAN, offset):
        offset += 2 + int.from_bytes(content[offset + 2 : offset + 4])
    return content[offset:] if content.startswith(_JPEG_START_OF_SCAN, offset) else content
