"""The training images that a search uses, and those that it leaves unseen for selection."""

import numpy as np

from timm_hdarts.data.cache import compute_fingerprints
from timm_hdarts.data.sampling import compute_holdout_mask
from timm_hdarts.data.subset import Subset
from timm_hdarts.errors import InputError


def compute_selection_keys(images: Subset, workers: int | None) -> np.ndarray:
    """Returns a key for the content of each image. Selection holds out the lowest keys.

    A training run's holdout, on which the final accuracy may be reported, has the lowest fingerprints. Inverting them
    takes the images for selection from the other end.
    """
    return ~compute_fingerprints(images, workers)


def select_search_images(images: Subset, holdout: float | None, limit: int | None, workers: int | None) -> Subset:
    """Returns the images that a search sees. They do not depend on its seed."""
    if holdout is not None:
        mask = compute_holdout_mask(compute_selection_keys(images, workers), images.labels, holdout)
        if not mask.any():
            raise InputError("there are too few training images to hold any out: no class has two that differ")
        images = images.select(~mask)
    return images.subsample(limit)
