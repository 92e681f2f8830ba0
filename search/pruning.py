"""A search that removes candidates as it goes, until the supernet is the derived network."""

import bisect

import numpy as np
import torch
from torch import Tensor

from timm_hdarts.search.architect import SearchStep
from timm_hdarts.search.budget import Budget, compute_choice_costs
from timm_hdarts.search.derivation.budget import CandidateScores
from timm_hdarts.search.removal import RemovableAlphas
from timm_hdarts.search.space import SearchSpace
from timm_hdarts.search.supernet import Sharing

# Fractions of the run. Untrained convolutions lose to pooling, so the alphas are frozen at first.
WARMUP_END, FIRST_CUT, LAST_CUT = 0.1, 0.2, 0.65
CUT_COUNT = 8
BUDGET_PENALTY = 10.0  # the loss for an expected size of twice the budget
_REMOVED_LOGIT = -1e4  # its exponential is exactly 0, and unlike -inf it has finite gradients


class PrunedAlphas(RemovableAlphas):
    """Each node has one softmax over its possible forms: the pairs of remaining candidates on two different edges.

    A form's logit is the sum of its two alphas, and a candidate's mixing weight is the probability of the forms that
    contain it. So a node's weights sum to 2, and they are 1 and 1, as in the derived network, once two remain.
    """

    def __init__(self, sharing: Sharing, space: SearchSpace) -> None:
        super().__init__(sharing, space)
        is_edge_pair = torch.zeros(space.node_count, len(space.edges), len(space.edges), dtype=torch.bool)
        for node, edges in enumerate(space.node_edges):
            is_edge_pair[node, edges.start : edges.stop, edges.start : edges.stop] = True
        self.is_edge_pair: Tensor
        self.register_buffer("is_edge_pair", is_edge_pair.triu(1), persistent=False)

    def compute_mixing(self, alphas: Tensor) -> Tensor:
        _, edge_weights, candidate_logits = self._factorize(alphas)
        return edge_weights[..., None] * candidate_logits.softmax(-1)

    def compute_entropy(self, alphas: Tensor) -> Tensor:
        """Returns the mean over nodes of the entropy of their forms, which is 0 only for a genotype."""
        pair_logits, edge_weights, candidate_logits = self._factorize(alphas)
        pair_entropy, candidate_entropy = (
            -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1) for logits in (pair_logits, candidate_logits)
        )
        return (pair_entropy.sum() + (edge_weights * candidate_entropy).sum()) / pair_entropy.numel()

    def compute_scores(self) -> CandidateScores:
        """The score of a candidate is the logarithm of its mixing weight, now or when it was removed."""
        mixing = self.compute_mixing(self()).detach()
        return self.get_candidate_scores(mixing.clamp_min(torch.finfo(mixing.dtype).tiny).log())

    def _factorize(self, alphas: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns each node's logits of edge pairs, each edge's probability, and the candidates' logits."""
        candidate_logits = alphas.masked_fill(self.get_removed_mask(), _REMOVED_LOGIT)
        edge_logits = candidate_logits.logsumexp(-1)
        pair_sums = edge_logits[:, None, :, None] + edge_logits[:, None, None, :]
        pair_logits = torch.where(self.is_edge_pair, pair_sums, _REMOVED_LOGIT).flatten(2)
        pair_probabilities = pair_logits.softmax(-1).sum(1).view(len(alphas), *self.is_edge_pair.shape[1:])
        return pair_logits, pair_probabilities.sum(1) + pair_probabilities.sum(2), candidate_logits


class Pruner:
    """Removes candidates on schedule, and sets what each step computes. All its lasting state is in `alphas`.

    Args:
        step: The search step. Its entropy weight becomes the end of a linear ramp from 0.
        alphas: The alphas of `step`.
        total_steps: The length of the run.
        budget: The budget that the remaining genotype must fit.
    """

    def __init__(self, step: SearchStep, alphas: PrunedAlphas, total_steps: int, budget: Budget | None) -> None:
        self.step, self.alphas, self.budget = step, alphas, budget
        self.warmup_steps = int(WARMUP_END * total_steps)
        self.cut_steps = (np.linspace(FIRST_CUT, LAST_CUT, CUT_COUNT) * total_steps).astype(int).tolist()
        self.final_gamma = float(step.gamma)
        self.gamma = step.gamma = torch.zeros((), device=step.context.device)  # a CUDA graph reads it in place
        self._phase: tuple[int, bool] | None = None
        if budget is not None:
            limits, fixed_costs, costs = compute_choice_costs(alphas.space, budget)
            self._fixed_fractions, self._cost_fractions = (
                torch.tensor(x / limits).to(alphas.values) for x in (fixed_costs, costs)
            )
            step.compute_penalty = self.compute_budget_penalty

    def prepare_step(self, step_index: int) -> None:
        ramp = (step_index - self.warmup_steps) / max(1, self.cut_steps[-1] - self.warmup_steps)
        self.gamma.fill_(self.final_gamma * min(1, max(0, ramp)))
        cut_count = bisect.bisect_right(self.cut_steps, step_index)
        phase = cut_count, step_index >= self.warmup_steps and cut_count < CUT_COUNT
        if phase != self._phase:
            self._phase = phase
            self.remove_candidates(cut_count / CUT_COUNT, step_index + 1)
            self.step.select_candidates(self.alphas.get_remaining_choices(), updates_alphas=phase[1])

    def remove_candidates(self, progress: float, step_number: int) -> None:
        """Keeps a number of each node's candidates that falls geometrically from all at `progress` 0 to two at 1.

        It keeps the best genotype within the budget, so that one always remains, and then the largest mixing weights.
        """
        alphas, scores = self.alphas, self.alphas.compute_scores()
        slice_count, is_removed = len(alphas.values), alphas.get_removed_mask().cpu().numpy()
        priorities = np.where(is_removed, -np.inf, scores.scores)
        priorities[tuple(np.array(scores.select_choices(self.budget)).T)] = np.inf
        is_cut = np.zeros(alphas.values.shape, bool)
        for edges in alphas.space.node_edges:
            node_priorities = priorities[:slice_count, edges].reshape(slice_count, -1)
            initial_count = node_priorities.shape[1]
            ranks = np.argsort(-node_priorities, kind="stable").argsort()
            kept_count = round(initial_count * (2 / initial_count) ** progress)
            is_cut[:, edges] = (ranks >= kept_count).reshape(slice_count, len(edges), -1)
        alphas.removal_steps[torch.from_numpy(is_cut & ~is_removed[:slice_count])] = step_number
        frozen_scores = np.where(is_cut, scores.scores[:slice_count], 0)
        alphas.removal_scores.copy_(torch.from_numpy(frozen_scores).to(alphas.removal_scores.dtype))
        # Processors of different kinds may round a near tie differently.
        self.step.context.broadcast_tensors([alphas.removal_steps, alphas.removal_scores])

    def compute_budget_penalty(self, alphas: Tensor) -> Tensor:
        """Penalizes the fraction by which the expected size exceeds each limit, so that what fits also gains weight."""
        expected = (self.alphas.compute_mixing(alphas)[..., None] * self._cost_fractions).sum((0, 1, 2))
        return BUDGET_PENALTY * (self._fixed_fractions + expected - 1).relu().sum()
