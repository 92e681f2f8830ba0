"""The loss that trains a student on a teacher's class probabilities and feature maps."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from timm_hdarts.data.affine_augmentation import BatchTransform
from timm_hdarts.training.teacher import extract_features

TEMPERATURE = 2.0
SOFT_TARGET_WEIGHT = 0.5  # the labels get the rest
FEATURE_WEIGHT = 6.0  # of each map's mean squared error


class Distiller(nn.Module):
    """Holds the linear projections from the student's feature maps to the teacher's. They are trained, then discarded.

    Args:
        student: The model to train, on the CPU.
        input_size: The (channels, height, width) of its images.
        targets: The result of `Teacher.load_targets`.
    """

    def __init__(self, student: Any, input_size: Sequence[int], targets: Sequence[Tensor]) -> None:
        super().__init__()
        self._logits, *teacher_maps = targets
        with torch.no_grad():
            student_maps = extract_features(student.eval(), torch.zeros(1, *input_size), len(teacher_maps))[1]
        self._maps = teacher_maps[-len(student_maps) :]
        self.projections = nn.ModuleList(
            nn.Linear(source.shape[1], target.shape[1]) for source, target in zip(student_maps, self._maps, strict=True)
        )

    def load_batch_targets(
        self, indices: np.ndarray, transform: BatchTransform | None, device: torch.device
    ) -> list[Tensor]:
        """Returns the teacher's probabilities and maps for the training images at `indices`, under `transform`."""
        logits, *maps = (x[indices].to(device, non_blocking=True).float() for x in (self._logits, *self._maps))
        probabilities = (logits / TEMPERATURE).softmax(1)
        if transform is None:
            return [probabilities, *maps]
        return [
            transform.apply_to_probabilities(probabilities),
            *(transform.apply_to_maps(x, x.shape[2]) for x in maps),
        ]

    def compute_loss(self, label_loss: Tensor, logits: Tensor, maps: list[Tensor], targets: Sequence[Tensor]) -> Tensor:
        """Combines `label_loss` with the losses of the student's `logits` and `maps` on `load_batch_targets`."""
        probabilities, *teacher_maps = targets
        divergence = functional.kl_div(
            (logits.float() / TEMPERATURE).log_softmax(1), probabilities, reduction="batchmean"
        )
        loss = (1 - SOFT_TARGET_WEIGHT) * label_loss + SOFT_TARGET_WEIGHT * TEMPERATURE**2 * divergence
        for projection, source, target in zip(self.projections, maps, teacher_maps, strict=True):
            size = min(*source.shape[2:], target.shape[2])
            source, target = (_pool_to_size(x, size).movedim(1, -1) for x in (source, target))
            loss = loss + FEATURE_WEIGHT * functional.mse_loss(projection(source), target)
        return loss


def _pool_to_size(maps: Tensor, size: int) -> Tensor:
    return maps if maps.shape[2:] == (size, size) else functional.adaptive_avg_pool2d(maps, size)
