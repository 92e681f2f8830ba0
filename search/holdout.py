"""The training images that a search uses, and those that it leaves unseen for selection."""

import numpy as np

from timm_hdarts.data.identity import FINGERPRINT_COLUMN
from timm_hdarts.data.sampling import compute_holdout_mask
from timm_hdarts.data.splits import DatasetSplits
from timm_hdarts.data.subset import Subset
from timm_hdarts.errors import InputError


def compute_selection_keys(dataset: DatasetSplits, images: Subset) -> np.ndarray:
    """Returns a key for the content of each of the `images` of `dataset`. Selection holds out the lowest keys.

    A training run's holdout, on which the final accuracy may be reported, has the lowest fingerprints. Inverting them
    takes the images for selection from the other end.
    """
    return ~dataset.compute_hashes(images)[:, FINGERPRINT_COLUMN]


def select_search_images(dataset: DatasetSplits, holdout: float | None, limit: int | None) -> Subset:
    """Returns the training images of `dataset` that a search sees. They do not depend on its seed."""
    images = dataset.load_training()[0]
    if holdout is not None:
        mask = compute_holdout_mask(compute_selection_keys(dataset, images), images.labels, holdout)
        if not mask.any():
            raise InputError("there are too few training images to hold any out: no class has two that differ")
        images = images.select(~mask)
    return images.subsample(limit)
