"""The genotypes that `select` ranks."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from timm_hdarts.data.sampler import derive_seed
from timm_hdarts.errors import InputError
from timm_hdarts.genotype.loading import (
    GenotypeSource,
    is_genotype_text,
    load_builtin_genotypes,
    load_genotype,
    split_selector,
)
from timm_hdarts.genotype.schema import Genotype
from timm_hdarts.search.alphas import get_search_budget, get_search_settings
from timm_hdarts.search.derivation.budget import CandidateScores
from timm_hdarts.search.settings import SearchSettings
from timm_hdarts.search.supernet import get_slice_indices
from timm_hdarts.workflows.ranking import Candidate

Candidates = Sequence[GenotypeSource] | Mapping[str, GenotypeSource]

_MAX_NAME_LENGTH = 120


def compute_genotype_digest(genotype: Genotype) -> str:
    """Returns a short name that depends on the cells alone."""
    return hashlib.sha256(json.dumps(genotype.to_dict()["cells"]).encode()).hexdigest()[:12]


def load_candidates(sources: Candidates) -> list[Candidate]:
    """A candidate's name is its key, or else its path or built-in name, or else its position."""
    if isinstance(sources, str | os.PathLike | Genotype):
        raise InputError(f"candidates must be a list of genotypes, not one {type(sources).__name__}")
    if isinstance(sources, Mapping):
        named_sources = list(sources.items())
    else:
        named_sources = [(_name_source(source, number), source) for number, source in enumerate(sources, start=1)]
    return [Candidate(name, load_genotype(source), directory=_find_directory(source)) for name, source in named_sources]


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


def _name_source(source: GenotypeSource, number: int) -> str:
    has_name = isinstance(source, str | os.PathLike) and len(str(source)) <= _MAX_NAME_LENGTH
    return str(source) if has_name else f"genotype-{number}"


def _find_directory(source: GenotypeSource) -> Path | None:
    """Returns the directory that `load_genotype` reads `source` from, if any."""
    if not isinstance(source, str | os.PathLike) or source in load_builtin_genotypes() or is_genotype_text(source):
        return None
    path = split_selector(Path(source))[0]
    return path if path.is_dir() else path.parent
