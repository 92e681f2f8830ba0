"""An exact solver for the multiple-choice knapsack problem with one or two constraints."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import product

import numpy as np

_INITIAL_GAP = 1e-6
_ROUNDING_MARGIN = 1e-9


def solve_knapsack(costs: Sequence[np.ndarray], scores: Sequence[np.ndarray], limits: np.ndarray) -> list[int] | None:
    """Returns the index of one option per group for the highest total score within `limits`, or None if none fits.

    With a price on each resource, an option's regret is its shortfall in priced score against the best of its group.
    No selection scores more than `upper_bound` less its total regret. So a search among the selections whose regret is
    at most `gap` is conclusive once it finds one within `gap` of `upper_bound`, and `gap` doubles until it does.

    Args:
        costs: For each group, integers with the dimensions (option, resource).
        scores: For each group, the finite score of each option.
        limits: The limit of each resource.
    """
    options = [_find_undominated(cost, score) for cost, score in zip(costs, scores, strict=True)]
    if not all(map(len, options)):
        return None
    costs = [cost[indices] for cost, indices in zip(costs, options, strict=True)]
    scores = [score[indices] for score, indices in zip(scores, options, strict=True)]
    spare = limits - sum(cost.min(0) for cost in costs)
    if (spare < 0).any():
        return None
    costs = [cost - cost.min(0) for cost in costs]
    prices = _estimate_prices(costs, scores, spare)
    priced_scores = [score - cost @ prices for cost, score in zip(costs, scores, strict=True)]
    regrets = [priced.max() - priced for priced in priced_scores]
    upper_bound = sum(priced.max() for priced in priced_scores) + spare @ prices
    gap, max_regret = _INITIAL_GAP, sum(regret.max() for regret in regrets)
    while True:
        selection, total_score = _search_within_gap(costs, scores, regrets, spare, gap * (1 + _ROUNDING_MARGIN))
        if upper_bound - total_score <= gap or gap > max_regret:
            return selection and [int(indices[index]) for indices, index in zip(options, selection, strict=True)]
        gap = min(2 * gap, upper_bound - total_score)


def _estimate_prices(costs: Sequence[np.ndarray], scores: Sequence[np.ndarray], spare: np.ndarray) -> np.ndarray:
    """Minimizes the upper bound on ever finer grids. The prices affect only the time to the solution."""
    steps = np.array(list(product(np.linspace(-1, 1, 9), repeat=len(spare))))
    prices = 1 / np.maximum(spare, 1)
    for radius in 10 * 0.6 ** np.arange(16):
        grid = prices * np.exp(radius * steps)
        bounds = grid @ spare + sum((score - grid @ cost.T).max(1) for cost, score in zip(costs, scores, strict=True))
        prices = grid[bounds.argmin()]
    return prices


def _search_within_gap(
    costs: Sequence[np.ndarray],
    scores: Sequence[np.ndarray],
    regrets: Sequence[np.ndarray],
    spare: np.ndarray,
    gap: float,
) -> tuple[list[int] | None, float]:
    """Returns the best selection that fits among those with a total regret of at most `gap`, and its score."""
    total_cost, total_score, total_regret = np.zeros((1, len(spare)), np.int64), np.zeros(1), np.zeros(1)
    selections = np.zeros((1, 0), np.int64)
    for cost, score, regret in zip(costs, scores, regrets, strict=True):
        states, options = np.nonzero(total_regret[:, None] + regret <= gap)
        total_cost, total_score = total_cost[states] + cost[options], total_score[states] + score[options]
        kept = np.flatnonzero((total_cost <= spare).all(1))
        if not len(kept):
            return None, -np.inf
        kept = kept[_find_undominated(total_cost[kept], total_score[kept])]
        states, options, total_cost, total_score = states[kept], options[kept], total_cost[kept], total_score[kept]
        total_regret = total_regret[states] + regret[options]
        selections = np.column_stack([selections[states], options])
    return selections[total_score.argmax()].tolist(), total_score.max()


def _find_undominated(costs: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Returns the indices of the options that no other equals or beats in every cost and in score."""
    order = np.lexsort((*costs.T[::-1], -scores))  # by falling score, so only an earlier option can dominate
    first_costs, second_costs = costs[order, 0], costs[order, -1]
    if costs.shape[1] == 1:
        return order[first_costs < np.minimum.accumulate(np.concatenate([[np.inf], first_costs]))[:-1]]
    kept = []
    # The Pareto front of the earlier costs: the first cost rises and the second falls.
    front_first: list[int] = []
    front_second: list[int] = []
    for index, first, second in zip(order.tolist(), first_costs.tolist(), second_costs.tolist(), strict=True):
        start = stop = bisect_right(front_first, first)
        if start and front_second[start - 1] <= second:
            continue
        while stop < len(front_first) and front_second[stop] >= second:
            stop += 1
        front_first[start:stop], front_second[start:stop] = [first], [second]
        kept.append(index)
    return np.array(kept, np.int64)
