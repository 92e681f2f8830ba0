"""Divides labeled images into parts."""

import numpy as np


def split_stratified_halves(labels: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    order = _shuffle_within_classes(labels, seed)
    return np.sort(order[0::2]), np.sort(order[1::2])


def sample_stratified(labels: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Returns `count` indices that keep the proportion of each class, to within one image."""
    return np.sort(_shuffle_within_classes(labels, seed)[np.arange(count) * len(labels) // count])


def sample_stratified_holdout(labels: np.ndarray, fraction: float) -> np.ndarray:
    """Returns a fixed mask of `fraction` of each class. A class keeps an image, and gives one if it has two."""
    counts = np.bincount(labels)
    quotas = np.minimum(np.maximum((counts * fraction).round(), 1), counts - 1).astype(int)
    order, mask = _shuffle_within_classes(labels, seed=0), np.zeros(len(labels), bool)
    for start, quota in zip(counts.cumsum() - counts, quotas, strict=True):
        mask[order[start : start + max(quota, 0)]] = True
    return mask


def compute_holdout_mask(fingerprints: np.ndarray, labels: np.ndarray, fraction: float) -> np.ndarray:
    """Returns the mask of the images whose fingerprint is in the lowest `fraction` of the 64-bit range.

    That depends on each image alone. There are two exceptions for very small datasets: a class keeps one image for
    training, and if no image qualifies, the one with the lowest fingerprint is held out.
    """
    class_maxima = np.zeros(labels.max() + 1, np.uint64)
    np.maximum.at(class_maxima, labels, fingerprints)
    is_eligible = ~np.isin(fingerprints, class_maxima)
    if not is_eligible.any():
        return is_eligible
    return is_eligible & (fingerprints <= max(np.uint64(fraction * 2**64), fingerprints[is_eligible].min()))


def _shuffle_within_classes(labels: np.ndarray, seed: int) -> np.ndarray:
    order = np.random.default_rng(seed).permutation(len(labels))
    return order[np.argsort(labels[order], kind="stable")]
