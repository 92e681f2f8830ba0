"""Keeps the images that a model was trained on out of its accuracy."""

import os
from contextlib import suppress

import numpy as np

from timm_hdarts.data.cache import compute_fingerprints
from timm_hdarts.data.config import DATA_VERSION
from timm_hdarts.data.splits import DatasetSplits
from timm_hdarts.errors import InputError
from timm_hdarts.models.io import load_model_metadata, load_training_fingerprints
from timm_hdarts.utils.logging import logger


def find_training_fingerprints(model: str | os.PathLike[str], dataset: DatasetSplits) -> np.ndarray:
    """Returns the fingerprints of the images that `model` is known to have been trained on.

    A model from the Hub or from a run of format 1 has no record of them. If the training images of `dataset`, by the
    rules of that model's run, are as many as it was trained on, they are taken for its own.
    """
    if (fingerprints := load_training_fingerprints(model)) is not None:
        return fingerprints
    metadata = load_model_metadata(model)
    if metadata.evaluation and not dataset.is_named:  # a named training split might have to be downloaded
        with suppress(InputError):  # the dataset may have no training split
            training = dataset.with_data_version(1 if metadata.data_version == 1 else DATA_VERSION).load_training()[0]
            if len(training) == metadata.evaluation.get("training_images"):
                return compute_fingerprints(training, dataset.workers)
    if metadata.evaluation:
        logger.info(f"{model} has no record of its training images, so any that are in {dataset.name} count as unseen.")
    return np.empty(0, np.uint64)


def log_excluded_images(excluded_count: int, total_count: int, split: str) -> None:
    if excluded_count:
        logger.info(
            f"{excluded_count:,} of the {total_count:,} {split} images are training images of the model, by their "
            "content, and are left out of the accuracy."
        )
