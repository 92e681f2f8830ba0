"""The genotypes that `select` ranks, and the images that none of their searches saw."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from timm_hdarts.data.sampler import derive_seed
from timm_hdarts.data.splits import HOLDOUT_NAME
from timm_hdarts.data.subset import Subset
from timm_hdarts.errors import InputError
from timm_hdarts.genotype.loading import GenotypeSource, load_genotype
from timm_hdarts.genotype.schema import Genotype
from timm_hdarts.search.alphas import get_search_budget, get_search_settings
from timm_hdarts.search.derivation.budget import CandidateScores
from timm_hdarts.search.holdout import compute_selection_keys, select_search_images
from timm_hdarts.search.settings import SearchSettings
from timm_hdarts.search.supernet import get_slice_indices
from timm_hdarts.workflows.ranking import Candidate

Candidates = Sequence[GenotypeSource] | Mapping[str, GenotypeSource]

_MAX_NAME_LENGTH = 120
_MIN_UNSEEN_FRACTION = 0.25  # of the requested holdout


def compute_genotype_digest(genotype: Genotype) -> str:
    """Returns a short name that depends on the cells alone."""
    return hashlib.sha256(json.dumps(genotype.to_dict()["cells"]).encode()).hexdigest()[:12]


def load_candidates(sources: Candidates) -> list[Candidate]:
    """A candidate's name is its key, or else its path or built-in name, or else its position."""
    if isinstance(sources, str | os.PathLike | Genotype):
        raise InputError(f"candidates must be a list of genotypes, not one {type(sources).__name__}")
    if isinstance(sources, Mapping):
        return [Candidate(name, load_genotype(source)) for name, source in sources.items()]
    return [
        Candidate(
            str(source)
            if isinstance(source, str | os.PathLike) and len(str(source)) <= _MAX_NAME_LENGTH
            else f"genotype-{number}",
            load_genotype(source),
        )
        for number, source in enumerate(sources, start=1)
    ]


def sample_candidates(count: int, seed: int, template: Genotype | None) -> list[Candidate]:
    """Samples genotypes uniformly from the space that `template` was searched in, or else from the paper's.

    If that search had a budget, a sample that exceeds it is changed until it fits.
    """
    provenance = template.provenance if template else {}
    stored = get_search_settings(provenance)
    try:
        settings = SearchSettings(**{key: stored[key] for key in ("ops", "nodes", "sharing") if key in stored})
        space, budget = settings.get_space(), get_search_budget(provenance)
    except TypeError as error:
        raise InputError(f"the provenance of the first genotype has invalid search settings: {error}") from None
    candidates = []
    for number in range(1, count + 1):
        # Independent scores make every operation and every pair of edges equally likely to be the best.
        scores = np.random.default_rng(derive_seed(seed, number)).random(space.shape)
        choices = CandidateScores(space, settings.sharing, scores[get_slice_indices(settings.sharing)]).select_choices(
            budget
        )
        genotype = replace(space.build_genotype(choices), provenance={"source": "a random sample", "seed": seed})
        candidates.append(Candidate(f"random-{number}", genotype))
    return candidates


def split_selection_images(
    images: Subset, candidates: Sequence[Candidate], holdout: float, workers: int | None
) -> tuple[Subset, Subset, str | None]:
    """Returns the images to train on and those to score on, and a warning if a search has seen the latter."""
    keys, warning = compute_selection_keys(images, workers), None
    seen_masks = {x.name: np.isin(keys, keys[_find_searched_images(images, x.genotype, workers)]) for x in candidates}
    is_eligible, count = ~np.any(list(seen_masks.values()), axis=0), max(1, round(holdout * len(images)))
    if is_eligible.sum() < _MIN_UNSEEN_FRACTION * count:
        names = [name for name, mask in seen_masks.items() if mask.any()]
        is_eligible[:] = True
        warning = (
            f"the searches of {', '.join(names)} left too few training images unseen, so the scores may favor them. "
            "A search with --holdout 0.1 avoids that"
        )
    is_scored = is_eligible & (keys <= np.sort(keys[is_eligible])[:count][-1])
    if is_scored.all():
        raise InputError(f"holdout={holdout} leaves none of the {len(images):,} training images to train on")
    return images.select(~is_scored), replace(images.select(is_scored), name=HOLDOUT_NAME), warning


def _find_searched_images(images: Subset, genotype: Genotype, workers: int | None) -> np.ndarray:
    """Returns the mask of the images that the genotype's search saw, which is empty if it ran on other data."""
    stored, data = get_search_settings(genotype.provenance), genotype.provenance.get("data")
    if stored and isinstance(data, Mapping) and data.get("classes") == len(images.classes):
        with suppress(InputError, TypeError):  # the provenance was edited, or a search could not have used these images
            settings = SearchSettings(holdout=stored.get("holdout"), limit=stored.get("limit"))
            searched = select_search_images(images, settings.holdout, settings.limit, workers)
            if len(searched) == data.get("images") or settings.holdout:  # a holdout is stable when images are added
                return np.isin(images.indices, searched.indices)
    return np.zeros(len(images), bool)
