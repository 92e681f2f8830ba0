"""The best genotype whose network fits a budget."""

from dataclasses import dataclass
from itertools import combinations, product

import numpy as np

from timm_hdarts.errors import InputError
from timm_hdarts.search.budget import Budget, compute_choice_costs
from timm_hdarts.search.derivation.argmax import select_top_edges
from timm_hdarts.search.derivation.knapsack import solve_knapsack
from timm_hdarts.search.space import Choice, SearchSpace
from timm_hdarts.search.supernet import Sharing, get_slice_indices


@dataclass(frozen=True)
class CandidateScores:
    """What a genotype is derived from. The arrays have the dimensions (cell type, edge, candidate).

    Attributes:
        space: The search space.
        sharing: "shared" if all normal cells must be equal, and both reduction cells too.
        scores: The preference for each candidate, such as the logarithm of its mixing weight.
        removal_steps: The number of the step before which each candidate was removed, from 1, or 0 if it remains.
    """

    space: SearchSpace
    sharing: Sharing
    scores: np.ndarray
    removal_steps: np.ndarray | None = None

    def select_choices(self, budget: Budget | None = None) -> list[Choice]:
        """Returns the choices with the highest total score within `budget`. Without one, that is the paper's rule.

        It uses removed candidates only if no genotype of the remaining ones fits.
        """
        tables = [self.scores]
        if self.removal_steps is not None:
            tables.insert(0, np.where(self.removal_steps, -np.inf, self.scores))
        if budget is None:
            return select_top_edges(self.space, tables[0])
        for scores in tables:
            if choices := self._select_within_budget(scores, budget):
                return choices
        raise _create_budget_error(self.space, budget)

    def _select_within_budget(self, scores: np.ndarray, budget: Budget) -> list[Choice] | None:
        space, (limits, fixed_costs, costs) = self.space, compute_choice_costs(self.space, budget)
        unconstrained = select_top_edges(space, scores)
        if (fixed_costs + sum(costs[choice] for choice in unconstrained) <= limits).all():
            return unconstrained
        # The cells that share a slice make the same choices, so the slice has the sum of their costs and scores.
        slices = get_slice_indices(self.sharing)
        slice_costs, slice_scores = np.zeros_like(costs), np.zeros_like(scores)
        np.add.at(slice_costs, slices, costs)
        np.add.at(slice_scores, slices, scores)
        nodes = [_list_choice_pairs(space, scores, index, edges) for index in set(slices) for edges in space.node_edges]
        node_costs, node_scores = (
            [table[tuple(pairs.T)].sum(0) for pairs in nodes] for table in (slice_costs, slice_scores)
        )
        if (selection := solve_knapsack(node_costs, node_scores, limits - fixed_costs)) is None:
            return None
        choices = [
            choice
            for pairs, index in zip(nodes, selection, strict=True)
            for choice in sorted(map(tuple, pairs[index].tolist()), key=lambda choice: -scores[choice])
        ]
        return [
            (cell, edge, candidate)
            for cell, cell_slice in enumerate(slices)
            for choice_slice, edge, candidate in choices
            if choice_slice == cell_slice
        ]


def _list_choice_pairs(space: SearchSpace, scores: np.ndarray, cell: int, edges: range) -> np.ndarray:
    """Returns the possible forms of a node, with the dimensions (option, first or second choice, index)."""
    candidates = space.operation_indices
    choices = [[(cell, edge, x) for x in candidates if scores[cell, edge, x] > -np.inf] for edge in edges]
    return np.array([pair for edge_pair in combinations(choices, 2) for pair in product(*edge_pair)])


def _create_budget_error(space: SearchSpace, budget: Budget) -> InputError:
    _, fixed_costs, costs = compute_choice_costs(space, budget)
    reasons = []
    for resource, (name, limit) in enumerate(budget.limits.items()):
        cheapest = select_top_edges(space, -costs[..., resource])
        minimum = fixed_costs[resource] + sum(costs[choice][resource] for choice in cheapest)
        if minimum > limit:
            unit, suffix = (10**6, "M") if minimum >= 10**7 else (10**3, "k")
            noun, option = ("parameters", "params") if name == "params" else ("mult-adds", "mult-adds")
            reasons.append(
                f"{limit:,} {noun}. The minimum is {minimum:,} (--max-{option} {-(-minimum // unit)}{suffix})"
            )
    return InputError(
        f"no genotype fits {', nor '.join(reasons) or 'both limits'} for the network of {budget.format_network()}. "
        "A network with fewer cells, channels or pixels can be smaller"
    )
