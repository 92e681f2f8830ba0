"""The paper's derivation: the most probable operations and edges."""

import numpy as np
from torch import Tensor

from timm_hdarts.genotype.schema import PARAMETER_FREE, Genotype, is_reduction
from timm_hdarts.search.space import PAPER_SPACE, Choice, SearchSpace

COLLAPSE_FRACTION = 0.75


def compute_log_probabilities(alphas: Tensor) -> np.ndarray:
    return alphas.detach().cpu().double().log_softmax(-1).numpy()  # MPS cannot cast to float64 while copying


def select_top_edges(space: SearchSpace, scores: np.ndarray) -> list[Choice]:
    """The paper's rule: each edge's best operation other than `none`, and each node's two best edges."""
    choices = []
    for cell, rows in enumerate(scores.tolist()):
        top_candidates = [max(space.operation_indices, key=row.__getitem__) for row in rows]
        top_scores = [row[candidate] for row, candidate in zip(rows, top_candidates, strict=True)]
        for edges in space.node_edges:
            top_edges = sorted(edges, key=top_scores.__getitem__, reverse=True)[:2]
            choices += [(cell, edge, top_candidates[edge]) for edge in top_edges]
    return choices


def derive_genotype(alphas: Tensor, space: SearchSpace = PAPER_SPACE) -> Genotype:
    return space.build_genotype(select_top_edges(space, compute_log_probabilities(alphas)))


def format_collapse_warning(genotype: Genotype) -> str | None:
    """Only normal cells count: good reduction cells, DARTS's own among them, are often all pooling and skips."""
    collapsed = [
        f"{name} ({cell.count(*PARAMETER_FREE)} of {len(cell.edges)} edges)"
        for name, cell in genotype.cells.items()
        if not is_reduction(name) and cell.count(*PARAMETER_FREE) >= COLLAPSE_FRACTION * len(cell.edges)
    ]
    return f"collapse into parameter-free operations in {', '.join(collapsed)}" if collapsed else None
