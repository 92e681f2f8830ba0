"""AdamW with a step size that is relative to the magnitude of each tensor, as in Adafactor (Shazeer and Stern, 2018).

The weights of pretrained checkpoints differ in magnitude by an order or more, depending on their optimizer and weight
decay, so no absolute learning rate suits all of them.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable

import torch
from torch import Tensor

MIN_SCALE = 2**-7  # so that a tensor of zeros is trained too
CLASSIFIER_SCALE = 2**-2  # the magnitude of a new classifier says nothing about the distance to its optimum


def create_relative_adamw(
    weights: Iterable[Tensor], classifier_weights: Collection[Tensor], weight_decay: float, fused: bool
) -> torch.optim.AdamW:
    """Returns AdamW with one parameter group per scale. The caller multiplies the rate by each group's `lr_scale`.

    The groups determine the order of the optimizer's state, so a resumed run must create the optimizer from the same
    initial weights before it restores a checkpoint.

    Args:
        weights: The tensors to update, with their initial values.
        classifier_weights: The tensors among `weights` that take `CLASSIFIER_SCALE`.
        weight_decay: The decoupled weight decay. A step multiplies each tensor by 1 - rate * `weight_decay`.
        fused: Whether to use PyTorch's fused implementation.
    """
    classifier_set = set(classifier_weights)
    weights_by_scale = defaultdict(list)
    for weight in weights:
        weights_by_scale[CLASSIFIER_SCALE if weight in classifier_set else _compute_scale(weight)].append(weight)
    groups = [
        {"params": members, "lr_scale": scale, "weight_decay": weight_decay / scale}
        for scale, members in weights_by_scale.items()
    ]
    return torch.optim.AdamW(groups, lr=0.0, fused=fused)


def _compute_scale(weight: Tensor) -> float:
    """Returns the root mean square, rounded to a power of two so that a step needs few kernel launches."""
    root_mean_square = weight.detach().cpu().double().square().mean().sqrt().item()  # the same on every device
    if not math.isfinite(root_mean_square):  # the trainer reports the resulting loss
        return MIN_SCALE
    return 2.0 ** round(math.log2(max(root_mean_square, MIN_SCALE)))
