"""Reads datasets by timm's names for them, `torch/NAME` and `hfds/USER/NAME`, and Hugging Face dataset objects."""

import hashlib
import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from timm.data import create_dataset

from timm_hdarts.data.columns import ColumnNames, choose_label_column, find_named_column
from timm_hdarts.data.labels import encode_labels
from timm_hdarts.data.readers.base import PixelReader
from timm_hdarts.data.readers.image_folder import ImageFileReader, list_all_images
from timm_hdarts.data.readers.stored_images import compute_column_version, read_stored_image
from timm_hdarts.data.readers.torch_dataset import convert_to_image, find_class_names, find_source_path, index_items
from timm_hdarts.data.subset import format_names
from timm_hdarts.errors import InputError


class TimmDatasetReader(PixelReader):
    """A torchvision dataset, which holds its images in the array `data` or reads them from files below `root`."""

    def __init__(self, name: str, root: Path, split: str) -> None:
        self.name = name
        with _translate_loading_errors(f"the {split} split of {name} in {root}"):
            self.dataset: Any = create_dataset(name, root=str(root), split=split, download=True)
            values = getattr(self.dataset, "targets", None)
            if values is None or np.ndim(values) != 1:
                values = [self.dataset[index][1] for index in range(len(self.dataset))]
            self.version = f"{name} {split} ".encode() + self._hash_storage()
        self.assign_labels(np.asarray(values), find_class_names(self.dataset), f"the labels of {name}")

    def read_image(self, index: int) -> Image.Image:
        return self.dataset[index][0]

    def read_source_file(self, index: int, content: bytes) -> bytes | None:
        path = find_source_path(self.dataset, index)
        return path.read_bytes() if path else None

    def _hash_storage(self) -> bytes:
        if hasattr(self.dataset, "data"):
            return hashlib.sha256(np.ascontiguousarray(self.dataset.data).data).digest()
        root = Path(self.dataset.root)
        return ImageFileReader(root, list_all_images(root)).version


class HuggingFaceReader(PixelReader):
    """A `datasets.Dataset`, with its transform, if any. `columns` is the result of `find_hugging_face_columns`."""

    def __init__(self, name: str, dataset: Any, columns: ColumnNames) -> None:
        import datasets

        self.name = name
        self.columns = columns
        self.mode = getattr(dataset.features.get(columns.image), "mode", None)
        self.has_transform = dataset.format["type"] == "custom"
        self.stored_labels = _read_column(dataset, columns.label)
        values = self.stored_labels
        if self.has_transform:
            self.dataset = dataset
            self.version, values = index_items(self, len(dataset), self._read_transformed_item)
        else:
            with _translate_loading_errors(name):
                images = dataset.with_format(None).select_columns([columns.image])
                self.dataset = images.cast_column(columns.image, datasets.Image(self.mode, decode=False))
                self.version = compute_column_version(self.dataset, str(columns.image))
        # The names belong to the stored labels, which a transform may have renumbered.
        class_names = getattr(dataset.features[columns.label], "names", None) if values == self.stored_labels else None
        self.assign_labels(values, class_names, f"the column {columns.label!r} of {name}")

    def read_image(self, index: int) -> Image.Image:
        if self.has_transform:
            return self._read_transformed_item(index)[0]
        image = Image.open(io.BytesIO(read_stored_image(self.dataset[index][self.columns.image])))
        return image if self.mode in (None, image.mode) else image.convert(self.mode)

    def read_source_file(self, index: int, content: bytes) -> bytes | None:
        return None if self.has_transform else read_stored_image(self.dataset[index][self.columns.image])

    def _read_transformed_item(self, index: int) -> tuple[Image.Image, Any]:
        item = self.dataset[index]
        new_images = [key for key in item if key not in self.dataset.features and _is_image(item[key])]
        if new_images or self.columns.image not in item:
            raise ValueError(
                f"the dataset's transform must return its image under {self.columns.image!r} only, but returns "
                f"{format_names(list(item))}"
            )
        return convert_to_image(item[self.columns.image]), item.get(self.columns.label, self.stored_labels[index])


def load_hugging_face_splits(name: str, root: Path) -> Mapping[str, Any]:
    try:
        import datasets
    except ImportError:
        raise InputError(f"{name} requires the datasets package: pip install datasets") from None
    with _translate_loading_errors(f"{name} in {root}"):
        return datasets.load_dataset(name.partition("/")[2], cache_dir=str(root))


def find_hugging_face_columns(name: str, dataset: Any, columns: ColumnNames) -> ColumnNames:
    """Returns the columns that `columns` names, else `image` and `label`, else those of the right type and content."""
    import datasets

    features = dataset.features

    def find_column(kind: str, requested: str | None, feature_type: type) -> str | None:
        if requested is not None:
            return find_named_column(requested, list(features), name)
        names = [kind] if kind in features else [x for x in features if isinstance(features[x], feature_type)]
        if len(names) > 1:
            raise InputError(
                f"{name} has {len(names)} columns of type {feature_type.__name__}, {format_names(names)}; name one "
                f"with --{kind}-column"
            )
        return next(iter(names), None)

    image = find_column("image", columns.image, datasets.Image)
    label = find_column("label", columns.label, datasets.ClassLabel)
    if label is None:
        scalars = [x for x in features if x != image and isinstance(features[x], datasets.Value)]
        label = choose_label_column({column: _read_column(dataset, column) for column in scalars}, name)
    if image is None or label is None:
        kind = "image" if image is None else "label"
        raise InputError(
            f"{name} has no {kind} column among {format_names(list(features))}; name it with --{kind}-column"
        )
    return ColumnNames(image, label)


def read_labels(name: str, dataset: Any, column: str | None) -> tuple[np.ndarray, list[str]]:
    """Returns the result of `encode_labels` for a column of a `datasets.Dataset`, which may lack it."""
    if column not in dataset.features:
        return np.full(len(dataset), -1, np.int32), []
    class_names = getattr(dataset.features[column], "names", None)
    return encode_labels(_read_column(dataset, column), class_names, f"the column {column!r} of {name}")


def _is_image(value: Any) -> bool:
    return isinstance(value, Image.Image) or getattr(value, "ndim", 0) >= 2


def _read_column(dataset: Any, column: str | None) -> list[Any]:
    return dataset.select_columns([column]).with_format("arrow")[:].column(0).to_pylist()


@contextmanager
def _translate_loading_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each library has its own exception types
        raise InputError(f"cannot open {name}: {str(error) or type(error).__name__}") from None
