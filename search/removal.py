"""Alphas whose candidates can be removed. Pruning and derivation by perturbation both build on them."""

import torch
from torch import Tensor

from timm_hdarts.search.derivation.budget import CandidateScores
from timm_hdarts.search.space import Choice, SearchSpace
from timm_hdarts.search.supernet import Alphas, Sharing


class RemovableAlphas(Alphas):
    """Records when each candidate was removed and its score at that time, in buffers of the shape of `values`."""

    def __init__(self, sharing: Sharing, space: SearchSpace) -> None:
        super().__init__(sharing, space)
        self.removal_steps: Tensor
        self.removal_scores: Tensor
        self.register_buffer("removal_steps", torch.zeros_like(self.values, dtype=torch.int64))
        self.register_buffer("removal_scores", torch.zeros_like(self.values))

    def get_removed_mask(self) -> Tensor:
        """Returns the mask with the dimensions (cell type, edge, candidate)."""
        return self.removal_steps.index_select(0, self.slice_indices) > 0

    def get_remaining_choices(self) -> frozenset[Choice]:
        return frozenset(map(tuple, (~self.get_removed_mask()).nonzero().tolist()))

    def get_candidate_scores(self, remaining_scores: Tensor) -> CandidateScores:
        """Returns `remaining_scores`, by cell type, for the remaining candidates and the recorded ones for the rest."""
        steps, removal_scores = (x[self.slice_indices].cpu() for x in (self.removal_steps, self.removal_scores))
        scores = torch.where(steps > 0, removal_scores, remaining_scores.cpu())
        return CandidateScores(self.space, self.sharing, scores.double().numpy(), steps.numpy())
