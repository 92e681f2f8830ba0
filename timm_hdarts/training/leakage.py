"""Keeps the images that a model was trained on out of its accuracy."""

import os
from contextlib import suppress

import numpy as np

from timm_hdarts.data.cache import PreprocessedDataset, compute_hashes
from timm_hdarts.data.config import DATA_VERSION
from timm_hdarts.data.identity import match_images
from timm_hdarts.data.legacy import select_hash_columns
from timm_hdarts.data.splits import DatasetSplits
from timm_hdarts.errors import InputError
from timm_hdarts.models.io import load_model_metadata, load_training_fingerprints
from timm_hdarts.utils.logging import logger


def find_training_fingerprints(model: str | os.PathLike[str], dataset: DatasetSplits) -> np.ndarray:
    """Returns the hashes of the images that `model` is known to have been trained on.

    A model from the Hub or from a run of format 1 has no record of them. If the training images of `dataset`, by the
    rules of that model's run, are as many as it was trained on, they are taken for its own.
    """
    if (fingerprints := load_training_fingerprints(model)) is not None:
        return fingerprints
    metadata = load_model_metadata(model)
    if metadata.evaluation and not dataset.is_named:  # a named training split might have to be downloaded
        with suppress(InputError):  # the dataset may have no training split
            training = dataset.with_data_version(min(metadata.data_version, DATA_VERSION)).load_training()[0]
            if len(training) == metadata.evaluation.get("training_images"):
                return np.unique(compute_hashes(training, dataset.workers))
    if metadata.evaluation:
        logger.info(f"{model} has no record of its training images, so any that are in {dataset.name} count as unseen.")
    return np.empty(0, np.uint64)


def is_copy_of_training(validation: PreprocessedDataset, training: PreprocessedDataset, data_version: int) -> bool:
    """Returns whether every validation image is a training image, so that a run must hold others out.

    Args:
        validation: The validation split.
        training: The training split.
        data_version: The run's data version. A run of version 1 keeps its validation split in any case.
    """
    hashes = select_hash_columns(validation.hashes, data_version)
    return data_version > 1 and bool(match_images(hashes, select_hash_columns(training.hashes, data_version)).all())


def log_excluded_images(excluded_count: int, total_count: int, split: str) -> None:
    if excluded_count:
        logger.info(
            f"{excluded_count:,} of the {total_count:,} {split} images are training images of the model, by their "
            "content, and are left out of the accuracy."
        )
