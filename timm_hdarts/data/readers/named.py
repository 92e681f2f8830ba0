"""Reads datasets by timm's names for them, `torch/NAME` and `hfds/USER/NAME`, and Hugging Face dataset objects."""

import hashlib
import io
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from timm.data import create_dataset

from timm_hdarts._compat import get_dataset_fingerprint
from timm_hdarts.data.columns import ColumnNames, choose_label_column, encode_labels, find_named_column
from timm_hdarts.data.readers.base import Reader, disambiguate_class_names
from timm_hdarts.data.subset import format_names
from timm_hdarts.errors import InputError

_VERSION_PROBE_COUNT = 16


class NamedDatasetReader(Reader):
    """`origin` identifies the split in the image cache, together with a sample of its images."""

    def __init__(self, name: str, origin: str, labels: np.ndarray, classes: list[str]) -> None:
        self.name, self.labels, self.classes = name, labels, disambiguate_class_names(classes)
        indices = range(0, len(labels), len(labels) // _VERSION_PROBE_COUNT + 1)
        probes = [self.load_sample(index).content for index in indices]
        self.version = hashlib.sha256(b"".join([os.fsencode(origin), *probes])).digest()

    def get_image_name(self, index: int) -> str:
        return f"image {index} of {self.name}"


class TimmDatasetReader(NamedDatasetReader):
    def __init__(self, name: str, root: Path, split: str) -> None:
        with _translate_loading_errors(f"the {split} split of {name} in {root}"):
            self.dataset: Any = create_dataset(name, root=str(root), split=split, download=True)
            values = getattr(self.dataset, "targets", None)
            if values is None or np.ndim(values) != 1:
                values = [self.dataset[index][1] for index in range(len(self.dataset))]
        labels = encode_labels(np.asarray(values), getattr(self.dataset, "classes", None), f"the labels of {name}")
        super().__init__(name, f"{name} {root.resolve()} {split}", *labels)

    def open_image(self, index: int) -> tuple[Image.Image, bytes]:
        image = self.dataset[index][0]
        return image, image.tobytes()


class HuggingFaceReader(NamedDatasetReader):
    """A `datasets.Dataset`. `columns` is the result of `find_hugging_face_columns`."""

    def __init__(self, name: str, dataset: Any, columns: ColumnNames) -> None:
        import datasets

        self.image_column = columns.image
        with _translate_loading_errors(name):
            images = dataset.with_format(None).select_columns([columns.image])
            self.dataset = images.cast_column(columns.image, datasets.Image(decode=False))
        super().__init__(
            name, f"{columns.image} {get_dataset_fingerprint(dataset)}", *read_labels(name, dataset, columns.label)
        )

    def open_image(self, index: int) -> tuple[Image.Image, bytes]:
        stored = self.dataset[index][self.image_column]
        content = stored["bytes"] or Path(stored["path"]).read_bytes()
        image = Image.open(io.BytesIO(content))
        return image, image.tobytes()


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


def _read_column(dataset: Any, column: str | None) -> list[Any]:
    return dataset.select_columns([column]).with_format("arrow")[:].column(0).to_pylist()


@contextmanager
def _translate_loading_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each library has its own exception types
        raise InputError(f"cannot open {name}: {str(error) or type(error).__name__}") from None
