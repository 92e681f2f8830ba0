"""Learning-rate schedules, as functions of the fraction of the run that is complete."""

import math
from typing import Literal

Decay = Literal["cosine", "linear"]
_TAIL_EPOCHS = 5


def compute_decay_factor(decay: Decay, progress: float, tail_fraction: float = 0.0) -> float:
    """Returns the factor of the learning rate, from 1 at `progress` 0 to 0 at `progress` 1.

    With `tail_fraction`, the linear decay is P-DARTS's, whose tail is 5 of 250 epochs: it would reach zero where the
    tail begins, holds the rate of the epoch before that, and decays from there to zero over the tail.
    """
    if decay == "cosine":
        return (1 + math.cos(math.pi * progress)) / 2
    if not tail_fraction:
        return 1 - progress
    tail_start = 1 - tail_fraction
    return max(tail_start - progress, min(tail_fraction, 1 - progress) / _TAIL_EPOCHS) / tail_start


def compute_warmup_factor(step: float, warmup_steps: float) -> float:
    return min(1.0, (step + 1) / warmup_steps) if warmup_steps else 1.0
