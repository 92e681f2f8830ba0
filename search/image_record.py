"""The record of the images that a search saw, which `select` keeps out of its scores.

A genotype's provenance names it by the digest of those images. The record is in the run directory, and a copy in the
cache serves a genotype that has been moved or derived.
"""

import hashlib
from pathlib import Path

import numpy as np

from timm_hdarts.data.cache import PreprocessedDataset, get_cache_directory, load_arrays
from timm_hdarts.models.io import TRAINING_RECORD_NAME
from timm_hdarts.utils.outputs import RUN_FILE, create_output_file


def save_image_record(directory: Path, images: PreprocessedDataset) -> None:
    """Writes each of the two files that does not exist yet.

    Args:
        directory: The search's run directory.
        images: The images of the search.
    """
    for path in (directory / TRAINING_RECORD_NAME, _get_cached_path(images.digest)):
        if not path.exists():
            with create_output_file(path, RUN_FILE) as temp_path, temp_path.open("wb") as file:
                np.savez(file, fingerprints=np.unique(images.hashes), digest=images.digest)


def load_image_record(digest: str, directory: Path | None) -> np.ndarray | None:
    """Returns the hashes of a search's images, or None if no intact record of them is found.

    Args:
        digest: The digest of those images.
        directory: The directory that the genotype was loaded from, if any.
    """
    paths = [directory / TRAINING_RECORD_NAME] if directory else []
    for path in (*paths, _get_cached_path(digest)):
        arrays = load_arrays(path, ("fingerprints", "digest"))
        if arrays and str(arrays["digest"]) == digest:
            return arrays["fingerprints"]
    return None


def _get_cached_path(digest: str) -> Path:
    name = hashlib.sha256(ascii(digest).encode()).hexdigest()[:32]  # a provenance may hold any text
    return get_cache_directory() / "searches" / f"{name}.npz"
