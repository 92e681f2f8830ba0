"""The paper's second idea: the entropy of the alphas is part of their loss."""

from collections.abc import Callable

from torch import Tensor

# A user's own objective for the alphas, called as `loss(validation_loss, alphas, mixing_weights)`.
ArchitectureLoss = Callable[[Tensor, Tensor, Tensor], Tensor]


def compute_entropy(alphas: Tensor) -> Tensor:
    """Returns the mean over edges of `-sum_o p_o ln p_o`, with p = softmax(alpha)."""
    return -(alphas.softmax(-1) * alphas.log_softmax(-1)).sum(-1).mean()


def compute_architecture_loss(validation_loss: Tensor, entropy: Tensor, gamma: float | Tensor) -> Tensor:
    return validation_loss + gamma * entropy
