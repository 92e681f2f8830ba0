"""Divides the training images into those that `select` trains on and those that it scores."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from timm_hdarts.data.cache import compute_digest, compute_hashes
from timm_hdarts.data.identity import match_images
from timm_hdarts.data.legacy import LAST_LEGACY_VERSION
from timm_hdarts.data.splits import HOLDOUT_NAME, DatasetSplits
from timm_hdarts.data.subset import Subset
from timm_hdarts.errors import InputError
from timm_hdarts.genotype.loading import load_builtin_genotypes
from timm_hdarts.search.alphas import get_search_settings
from timm_hdarts.search.holdout import compute_selection_keys, select_search_images
from timm_hdarts.search.image_record import load_image_record
from timm_hdarts.search.settings import SearchSettings
from timm_hdarts.training.distributed import DistributedContext
from timm_hdarts.workflows.ranking import Candidate

_MIN_UNSEEN_FRACTION = 0.25  # of the requested holdout
_REMEDY = "A search with --holdout 0.1 avoids that"


class SelectionImages(NamedTuple):
    training: Subset
    scored: Subset
    warnings: list[str]  # each without its final period


class _SearchedImages(NamedTuple):
    record: np.ndarray
    is_complete: bool  # whether the search is known to have seen no other image


def split_selection_images(
    dataset: DatasetSplits, candidates: Sequence[Candidate], holdout: float, context: DistributedContext
) -> SelectionImages:
    """Scores only images that no candidate's search saw, unless there are none.

    Args:
        dataset: The data. Only its training images are read.
        candidates: The genotypes to rank.
        holdout: The fraction of the training images to score, if that many are unseen.
        context: The processes of the run.
    """
    images = dataset.load_training()[0]
    hashes = dataset.compute_hashes(images)
    searches = [(x.name, _find_searched_images(x, dataset, len(images.classes), context)) for x in candidates]
    seen_masks = [(name, match_images(hashes, search.record)) for name, search in searches if len(search.record)]
    is_unseen = np.ones(len(images), bool)
    for _, mask in seen_masks:
        is_unseen &= ~mask
    count = max(1, round(holdout * len(images)))
    has_few_unseen = is_unseen.sum() < _MIN_UNSEEN_FRACTION * count
    # A selection of an earlier data version resumes with the images that it began with.
    scores_seen = has_few_unseen if dataset.data_version <= LAST_LEGACY_VERSION else not is_unseen.any()
    is_eligible = is_unseen | scores_seen
    keys = compute_selection_keys(dataset, images)
    is_scored = is_eligible & (keys <= np.sort(keys[is_eligible])[:count][-1])
    if is_scored.all():
        raise InputError(f"holdout={holdout} leaves none of the {len(images):,} training images to train on")
    warnings = []
    if leaking_names := [name for name, mask in seen_masks if mask[is_scored].any()]:
        warnings.append(
            f"{is_unseen.sum() or 'none'} of the {len(images):,} training images are unseen by every search. The "
            f"searches of {', '.join(leaking_names)} saw scored images, so the scores may favor them. {_REMEDY}"
        )
    elif has_few_unseen:
        warnings.append(
            f"the scores are from only {is_scored.sum():,} image(s), because the searches of "
            f"{', '.join(name for name, _ in seen_masks)} saw all others. {_REMEDY}"
        )
    if unknown_names := [name for name, search in searches if not search.is_complete]:
        warnings.append(
            f"the searches of {', '.join(unknown_names)} ran on other data than this, and no record of their images "
            "was found, so images that both share may be scored"
        )
    return SelectionImages(images.select(~is_scored), replace(images.select(is_scored), name=HOLDOUT_NAME), warnings)


def _find_searched_images(
    candidate: Candidate, dataset: DatasetSplits, class_count: int, context: DistributedContext
) -> _SearchedImages:
    """Reads the search's record. Without one, it repeats the search's choice of images on `dataset`."""
    no_images = np.empty(0, np.uint64)
    stored = get_search_settings(candidate.genotype.provenance)
    data = candidate.genotype.provenance.get("data")
    if not stored or not isinstance(data, Mapping):
        return _SearchedImages(no_images, True)

    def read_record() -> bytes | None:
        record = load_image_record(str(data.get("digest")), candidate.directory)
        return None if record is None else record.astype(np.uint64).tobytes()

    if content := context.run_on_primary(read_record):  # hosts need no shared disk
        return _SearchedImages(np.frombuffer(content, np.uint64), True)
    if data.get("classes") != class_count:
        return _SearchedImages(no_images, candidate.name in load_builtin_genotypes())
    with suppress(InputError, TypeError):  # the provenance was edited, or a search could not have used these images
        if dataset.data_version > LAST_LEGACY_VERSION:
            dataset = dataset.with_data_version(data.get("version", LAST_LEGACY_VERSION if "method" in stored else 1))
        settings = SearchSettings(holdout=stored.get("holdout"), limit=stored.get("limit"))
        searched = select_search_images(dataset, settings.holdout, settings.limit)
        has_same_count = len(searched) == data.get("images")
        if has_same_count or settings.holdout:  # a holdout is stable when images are added
            is_complete = has_same_count and compute_digest(searched, dataset.workers) == data.get("digest")
            return _SearchedImages(compute_hashes(searched, dataset.workers), is_complete)
    return _SearchedImages(no_images, False)
