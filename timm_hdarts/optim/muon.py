"""Muon (Jordan et al., 2024): momentum whose singular values are all brought near one before each step.

PyTorch's and timm's versions process the matrices one by one. Our networks have hundreds of small ones in a few shapes,
so this version processes each shape as a batch.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from timm_hdarts._compat import foreach_add_, foreach_mul_

_QUINTIC_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # Jordan's, which raise small singular values quickly
_ITERATIONS = 5
_MIN_NORM = 1e-12


class Muon(torch.optim.Optimizer):
    """Treats a weight as a matrix with one row per output channel, with one parameter group per shape.

    Args:
        params: The weights.
        lr: The learning rate. A group's value may be replaced by a tensor, for CUDA graphs.
        momentum: The Nesterov momentum.
        weight_decay: The decoupled weight decay.
    """

    def __init__(self, params: Iterable[nn.Parameter], lr: float, momentum: float, weight_decay: float) -> None:
        by_shape = defaultdict(list)
        for weight in params:
            by_shape[weight.shape].append(weight)
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__([{"params": weights} for weights in by_shape.values()], defaults)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                self._update_group(group["params"], group["lr"], group["momentum"], group["weight_decay"])
        return loss

    def _update_group(self, weights: list[Tensor], lr: float | Tensor, momentum: float, weight_decay: float) -> None:
        grads = torch.stack([torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights])
        state = self.state[weights[0]]  # the first weight holds the state of its whole group
        if not state:
            state["averages"] = torch.zeros_like(grads)  # checkpoints store this key
        averages = state["averages"].lerp_(grads, 1 - momentum)
        updates = orthogonalize(grads.lerp_(averages, momentum).flatten(2))
        row_count, column_count = updates.shape[1:]
        row_scale = max(1, row_count / column_count) ** 0.5  # a tall orthogonal matrix has short rows
        foreach_mul_(weights, 1 - lr * weight_decay)
        foreach_add_(weights, (updates.reshape(grads.shape) * lr).contiguous().unbind(), alpha=-row_scale)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Returns matrices with the same singular vectors and singular values near one, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT  # its Gram matrix is the smaller one
    linear, cubic, quintic = _QUINTIC_COEFFICIENTS
    matrices = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp_min(_MIN_NORM)
    for _ in range(_ITERATIONS):
        gram = matrices @ matrices.mT
        matrices = matrices.baddbmm(gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), matrices, beta=linear)
    return matrices
