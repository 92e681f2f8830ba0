"""The training, validation and evaluation images of a dataset."""

import functools
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from timm_hdarts.data import layout, legacy, sources, table_sources
from timm_hdarts.data.cache import compute_hashes, get_cache_directory
from timm_hdarts.data.columns import ColumnNames
from timm_hdarts.data.config import DATA_VERSION
from timm_hdarts.data.identity import FINGERPRINT_COLUMN
from timm_hdarts.data.readers.image_folder import list_directory
from timm_hdarts.data.readers.named import load_hugging_face_splits
from timm_hdarts.data.sampling import compute_holdout_mask, sample_stratified_holdout
from timm_hdarts.data.split_names import EVAL_NAMES, TRAIN_NAMES, UNSPLIT_NAME, parse_split_role, select_split
from timm_hdarts.data.subset import Subset, format_names
from timm_hdarts.errors import InputError
from timm_hdarts.utils.logging import logger

DataSource = str | os.PathLike[str] | Dataset[Any] | Mapping[str, Dataset[Any]]

DEFAULT_HOLDOUT = 0.1
HOLDOUT_NAME = "held-out"
_NAMED_PREFIXES = ("torch", "hfds")
_STREAMING_PREFIXES = ("hfids", "tfds", "wds")


class DatasetSplits:
    """The labeled splits of a dataset.

    Args:
        data: An image directory or its ZIP archive, a label table, an .npz file, a CIFAR directory, a dataset name
            that timm knows, a PyTorch or Hugging Face dataset, or a mapping of split names to such datasets.
        data_dir: The directory that holds or receives a named dataset.
        workers: The number of decoding threads, or None for the default.
        data_version: See `DATA_VERSION`.
        columns: The image and label columns of a label table or a Hugging Face dataset.
    """

    def __init__(
        self,
        data: DataSource,
        data_dir: Path | None = None,
        workers: int | None = None,
        data_version: int = DATA_VERSION,
        columns: ColumnNames | None = None,
    ) -> None:
        self.data, self.columns = data, columns or ColumnNames()
        self.data_dir = data_dir or get_cache_directory() / "datasets"
        self.workers, self.data_version = workers, data_version
        self.root = Path(data).expanduser() if isinstance(data, str | os.PathLike) else None
        self.name = f"the {type(data).__name__}" if self.root is None else str(data)
        self.is_named = self.root is not None and not self.root.exists()
        self._prefix = self.name.partition("/")[0].lower()
        if self.is_named and self._prefix in _STREAMING_PREFIXES:
            raise InputError(
                f"{self.name} can only be read in order, which rules out stratified splits and exact resuming. "
                "Use a torch/ or hfds/ name or an image directory, or timm's train.py through `hdarts run`"
            )
        if self.is_named and (self._prefix not in _NAMED_PREFIXES or "/" not in self.name):
            raise InputError(f"{self.name} is not a directory, a file or a dataset name such as torch/cifar10")

    def with_data_version(self, data_version: int) -> "DatasetSplits":
        if data_version == self.data_version:
            return self
        return DatasetSplits(self.data, self.data_dir, self.workers, data_version, self.columns)

    def compute_hashes(self, images: Subset) -> np.ndarray:
        """Returns the hashes by which this data version identifies each of `images`, with the fingerprint first."""
        return legacy.select_hash_columns(compute_hashes(images, self.workers), self.data_version)

    def load_training(self, holdout: float | None = None) -> tuple[Subset, Subset | None]:
        """Returns the training images and those held out from them, if any.

        Args:
            holdout: The fraction to hold out. By default that is `DEFAULT_HOLDOUT` if no other split has labels.
        """
        names = self._select_splits(TRAIN_NAMES)
        if not names and len(self._loaders) == 1 and not self._select_splits(EVAL_NAMES):
            images = replace(self._load_first_split(list(self._loaders)), name="train")
        else:
            images = self._load_first_split(names)
        if len(images.classes) < 2:
            raise InputError(
                f"{self.name} has only the class {images.classes[0]!r}; a classifier needs two or more. If that "
                "directory holds the classes, give it as the data"
            )
        if holdout is None and self._select_splits(EVAL_NAMES):
            return images, None
        fraction = DEFAULT_HOLDOUT if holdout is None else holdout
        if self.data_version == 1:
            mask = sample_stratified_holdout(images.labels, fraction)
        else:
            mask = compute_holdout_mask(self.compute_hashes(images)[:, FINGERPRINT_COLUMN], images.labels, fraction)
        if not mask.any():
            raise InputError(f"{self.name} has too few images to hold any out: no class has two that differ")
        return images.select(~mask), replace(images.select(mask), name=HOLDOUT_NAME)

    def load_training_and_validation(self, holdout: float | None = None) -> tuple[Subset, Subset]:
        """Like `load_training`, with the validation or test split where no images are held out."""
        training, validation = self.load_training(holdout)
        if validation is not None:
            return training, validation
        validation = self._load_first_split(self._select_splits(EVAL_NAMES))
        remapped = validation.remap_labels(training.classes, "the training images")
        if missing := sorted(set(training.classes) - set(validation.classes)):
            logger.warning(f"the {validation.name} images lack these classes: {format_names(missing)}")
        return training, remapped

    def load_evaluation(self, split: str | None = None) -> list[Subset]:
        """Returns the images to evaluate on.

        Args:
            split: The name of a split, or "all" for every split. By default it is the validation split, else the test
                split, else all images.
        """
        if split is not None and split.lower() != "all":
            return [self._load_named_split(split.lower())]
        if split is None:
            names = self._select_splits(EVAL_NAMES) or self._select_splits(TRAIN_NAMES)
            return [self._load_first_split(names or (list(self._loaders) if len(self._loaders) == 1 else []))]
        if not self._has_unverified_splits:
            return [load() for load in self._loaders.values()]
        subsets = [self._loaders["train"]()]
        with suppress(InputError):
            subsets.append(self._load_first_split(self._select_splits(EVAL_NAMES)))
        return subsets

    @property
    def _has_unverified_splits(self) -> bool:
        return self.is_named and self._prefix == "torch"

    @functools.cached_property
    def _loaders(self) -> sources.SplitLoaders:
        if not (loaders := self._list_splits()):
            raise InputError(f"{self.name} has no labeled images")
        return loaders

    def _list_splits(self) -> sources.SplitLoaders:
        if self.root is None:
            datasets = self.data if isinstance(self.data, Mapping) else {UNSPLIT_NAME: self.data}
            return self._list_object_splits(datasets)
        if self.root.is_dir():
            return sources.list_directory_splits(self.root, self.columns, self.data_version)
        if self.is_named and self._prefix == "hfds":
            datasets = load_hugging_face_splits(self.name, self.data_dir)
            if self.data_version < 3:
                datasets = {name: datasets[name] for name in sources.TIMM_SPLITS if name in datasets}
            return self._list_object_splits(datasets)
        if not self.is_named and self.root.suffix.lower() != ".npz":
            return sources.list_file_splits(self.root, self.columns)
        if self.columns.image or self.columns.label or self.columns.split not in (None, "none"):
            raise InputError(
                f"{self.name} has no columns for --image-column, --label-column or --split-column to select"
            )
        if self.is_named:
            return sources.list_timm_splits(self.name, self.data_dir)
        return sources.list_npz_splits(self.root)

    def _list_object_splits(self, datasets: Mapping[str, Any]) -> sources.SplitLoaders:
        datasets = legacy.restore_dataset_objects(datasets, self.data_version)
        return sources.list_object_splits(self.name, datasets, self.columns)

    def _select_splits(self, words: tuple[str, ...]) -> list[str]:
        names = [name for name in self._loaders if self.data_version > 2 or name in words]
        return select_split(names, words, self.name)

    def _load_first_split(self, names: list[str]) -> Subset:
        errors = []
        for name in names:
            try:
                return legacy.restore_labels(self._loaders[name](), self.data_version)
            except InputError as error:
                if not self._has_unverified_splits:
                    raise
                errors.append(error)
        raise errors[0] if errors else self._create_missing_split_error("train")

    def _load_named_split(self, name: str) -> Subset:
        if self._has_unverified_splits:
            return sources.load_timm_split(self.name, self.data_dir, name)
        role = parse_split_role(name)
        directories = {}
        # A table may move images out of the training directory.
        if self.root and self.root.is_dir() and not (role == "train" and table_sources.find_tables(self.root)):
            directories = {directory.lower(): self.root / directory for directory in list_directory(self.root)[0]}
        if name in directories and not any(self.columns):  # it needs no unambiguous layout around it
            path = directories[name] if self.data_version == 1 else layout.skip_repeated_name(directories[name])
            if layout.has_training_classes(path) or not role:
                return layout.DirectorySplit(name, path).load(self.data_version)
        matches = (
            [name] if name in self._loaders else [x for x in self._loaders if role and parse_split_role(x) == role]
        )
        if not matches:
            raise self._create_missing_split_error(name)
        return self._loaders[matches[0]]()

    def _create_missing_split_error(self, name: str) -> InputError:
        names = [split for split in self._loaders if split != UNSPLIT_NAME]
        available = f"its splits are {format_names(names)}" if names else "it has no splits"
        return InputError(f"{self.name} has no {name} split; {available}")
