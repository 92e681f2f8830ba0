"""A subset of a reader's images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from timm_hdarts.data.readers.base import Reader
from timm_hdarts.data.sampling import sample_stratified
from timm_hdarts.errors import InputError
from timm_hdarts.utils.logging import logger

MAX_LISTED_CLASSES = 100


@dataclass(frozen=True)
class Subset:
    """`labels` index `classes`, which may be those of another split or of a model."""

    reader: Reader
    indices: np.ndarray
    labels: np.ndarray
    classes: list[str]
    name: str

    @classmethod
    def from_reader(cls, reader: Reader, name: str) -> Self:
        """Returns the images that have a label."""
        indices = np.flatnonzero(reader.labels >= 0).astype(np.int32)
        if not len(indices):
            raise InputError(f"the {name} split has no labels")
        if unlabeled_count := len(reader.labels) - len(indices):
            logger.warning(f"{unlabeled_count:,} of the {name} images have no label and are not used")
        return cls(reader, indices, reader.labels[indices], reader.classes, name)

    def __len__(self) -> int:
        return len(self.indices)

    def select(self, mask_or_indices: np.ndarray) -> Self:
        return replace(self, indices=self.indices[mask_or_indices], labels=self.labels[mask_or_indices])

    def subsample(self, limit: int | None) -> Self:
        """Returns at most `limit` images, in the proportions of the classes."""
        return (
            self if limit is None or limit >= len(self) else self.select(sample_stratified(self.labels, limit, seed=0))
        )

    def remap_labels(self, classes: list[str], owner: str) -> Self:
        """Returns the same images with labels that index `classes`. `owner` names their origin in the error."""
        label_by_name = {name: label for label, name in enumerate(classes)}
        if unknown := [name for name in self.classes if name not in label_by_name]:
            missing = sorted(label_by_name.keys() - set(self.classes), key=label_by_name.__getitem__)
            hint = f"; only in {owner}: {format_names(missing)}" if missing else ""
            raise InputError(f"the classes differ. Only in the {self.name} images: {format_names(unknown)}{hint}")
        new_labels = np.array([label_by_name[name] for name in self.classes], dtype=np.int32)
        return replace(self, labels=new_labels[self.labels], classes=classes)

    def format_class_counts(self) -> str:
        counts = np.bincount(self.labels, minlength=len(self.classes))
        entries = [f"{name!r} {count:,}" for name, count in zip(self.classes, counts, strict=True) if count]
        return f"{self.name}: {len(self):,} images ({_join_truncated(entries, MAX_LISTED_CLASSES)})"


def format_names(names: Sequence[str], max_count: int = 10) -> str:
    return _join_truncated(list(map(repr, names)), max_count)


def _join_truncated(entries: list[str], max_count: int) -> str:
    return ", ".join(entries[:max_count]) + (
        f" and {len(entries) - max_count:,} more" if len(entries) > max_count else ""
    )
