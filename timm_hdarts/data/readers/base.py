"""The interface of a reader."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from timm_hdarts.data.image import DecodedImage, decode_image, translate_decoding_errors
from timm_hdarts.data.labels import ClassNames, encode_labels, parse_integer_labels

JPEG_START_OF_IMAGE = b"\xff\xd8"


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
    is_reduced: bool  # whether it was decoded at less than its stored size


class Reader(ABC):
    """Labeled images that are listed but not yet decoded."""

    classes: list[str]
    labels: np.ndarray  # -1 for an image without a label
    version: bytes  # changes whenever any image may have changed

    @abstractmethod
    def open_image(self, index: int) -> tuple[Image.Image, bytes]:
        """Returns the image as stored, and bytes that identify it on any machine."""

    @abstractmethod
    def get_image_name(self, index: int) -> str: ...

    def read_source_file(self, index: int, content: bytes) -> bytes | None:
        """Returns the content of the image's file, if it has one. `content` is the result of `open_image`."""
        return content

    def load_sample(self, index: int, bit_depth: int | None = None, min_size: int | None = None) -> Sample:
        """Decodes an image. With `min_size`, a large JPEG may be decoded at a reduced size, which is faster."""
        return self.decode_sample(self.open_sample(index), bit_depth, (min_size, min_size) if min_size else None)

    def open_sample(self, index: int) -> OpenedSample:
        with translate_decoding_errors(lambda: self.get_image_name(index)):
            image, content = self.open_image(index)
        is_jpeg = image.format in ("JPEG", "MPO") and content.startswith(JPEG_START_OF_IMAGE)
        return OpenedSample(index, image, content, is_jpeg)

    def decode_sample(self, opened: OpenedSample, bit_depth: int | None, min_size: tuple[int, int] | None) -> Sample:
        index, image, content, is_jpeg = opened
        with translate_decoding_errors(lambda: self.get_image_name(index)):
            stored_size = image.size
            if min_size:
                image.draft("RGB", min_size)
            is_reduced = image.size != stored_size
            decoded = decode_image(image, lambda: self.open_image(index)[0], bit_depth)
        return Sample(decoded, content, is_jpeg, is_reduced)


class PixelReader(Reader):
    """The images of an array or a dataset object, whose content is their pixels."""

    name: str  # their origin, for messages
    integer_labels: np.ndarray | None  # the result of `parse_integer_labels`, unless those index a list of names

    @abstractmethod
    def read_image(self, index: int) -> Image.Image: ...

    def open_image(self, index: int) -> tuple[Image.Image, bytes]:
        image = self.read_image(index)
        return image, image.tobytes()

    def read_source_file(self, index: int, content: bytes) -> bytes | None:
        return None

    def get_image_name(self, index: int) -> str:
        return f"image {index} of {self.name}"

    def assign_labels(self, values: Any, class_names: ClassNames | None, owner: str) -> None:
        """Sets `labels` and `classes`. The arguments are those of `encode_labels`."""
        self.labels, classes = encode_labels(values, class_names, owner)
        self.classes = disambiguate_class_names(classes)
        has_name_list = bool(class_names) and isinstance(class_names, Sequence)
        self.integer_labels = None if has_name_list else parse_integer_labels(values, owner)


def disambiguate_class_names(names: Sequence[str]) -> list[str]:
    """Appends its index to each name that several classes have, because classes are matched by name."""
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({index})" for index, name in enumerate(names)]
