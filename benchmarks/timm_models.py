"""Registers the reference networks with timm, so that train.py can time them: `--device-modules` imports this."""

from typing import Any

from timm.models import register_model

from benchmarks.workloads import create_reference_model


@register_model  # type: ignore[misc]
def reference_cifar(num_classes: int = 10, **_: Any) -> Any:
    return create_reference_model("cifar", 20, 36, num_classes)


@register_model  # type: ignore[misc]
def reference_imagenet(num_classes: int = 1000, **_: Any) -> Any:
    return create_reference_model("imagenet", 14, 48, num_classes)
