"""The optimizer of a network's weights, which all recipes and the search share."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from timm_hdarts.optim.muon import Muon
from timm_hdarts.optim.relative_adamw import create_relative_adamw

MOMENTUM = 0.9
MAX_GRAD_NORM = 5.0

OptimizerName = Literal["sgd", "relative_adamw"]


@dataclass(frozen=True, kw_only=True)
class MuonSettings:
    lr_scale: float  # relative to the recipe's learning rate, so that one schedule and one --lr serve both
    weight_decay: float


def has_fused_optimizers(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda")


class WeightOptimizer:
    """SGD with momentum or AdamW, and optionally Muon, on the gradient after it is reduced and clipped.

    Args:
        parameters: The weights.
        weight_decay: The weight decay of SGD or AdamW.
        muon: If given, Muon updates the dense convolutions in place of SGD or AdamW.
        reduce_grads: Averages gradients over the processes, in place.
        hidden_matrices: The weights of linear layers that Muon also updates.
        name: The optimizer of the weights that Muon does not update.
        classifier_weights: The weights to which AdamW gives a fixed scale.
    """

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        weight_decay: float,
        muon: MuonSettings | None,
        reduce_grads: Callable[[Sequence[Tensor]], None],
        hidden_matrices: Iterable[Tensor] = (),
        name: OptimizerName = "sgd",
        classifier_weights: Collection[Tensor] = (),
    ) -> None:
        self.weights, self.reduce_grads = list(parameters), reduce_grads
        matrices = set(hidden_matrices)
        muon_weights = dict.fromkeys(
            x for x in self.weights if muon and ((x.ndim == 4 and x.shape[1] > 1) or x in matrices)
        )
        other_weights = [weight for weight in self.weights if weight not in muon_weights]
        fused = has_fused_optimizers(self.weights[0].device)
        self.optimizers: list[torch.optim.Optimizer]
        if name == "sgd":
            self.sgd = torch.optim.SGD(other_weights, 0.0, MOMENTUM, weight_decay=weight_decay, fused=fused)
            self.optimizers = [self.sgd]
        else:
            self.optimizers = [create_relative_adamw(other_weights, classifier_weights, weight_decay, fused)]
        self._lr_scales = [1.0]
        if muon and muon_weights:
            self.optimizers.append(Muon(muon_weights, 0.0, MOMENTUM, muon.weight_decay))
            self._lr_scales.append(muon.lr_scale)

    def backward_and_step(self, loss: Tensor, lr: float | Tensor) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        loss.backward()
        self.reduce_grads([weight.grad for weight in self.weights if weight.grad is not None])
        nn.utils.clip_grad_norm_(self.weights, MAX_GRAD_NORM)
        for optimizer, lr_scale in zip(self.optimizers, self._lr_scales, strict=True):
            scaled_lr = lr_scale * lr
            for group in optimizer.param_groups:
                group["lr"] = scaled_lr * group["lr_scale"] if "lr_scale" in group else scaled_lr
            optimizer.step()
