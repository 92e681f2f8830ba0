"""Helpers for the tests that need a complete network."""

from typing import Any

from torch import Tensor, nn

from timm_hdarts import HdartsNet, use_backend


def create_small_model(**model_args: Any) -> HdartsNet:
    return HdartsNet("darts_v2", depth=5, channels=4, **model_args)


def run_portable(model: nn.Module, images: Tensor) -> Tensor:
    with use_backend("portable"):
        return model(images)
