"""The table of pretrained weights, as tagged timm configs."""

from pathlib import Path
from typing import Any

WEIGHTS_DIRECTORY = Path(__file__).parent / "weights"
CIFAR10_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


def create_cifar10_cfg(directory: str | None = None, hf_hub_id: str | None = None) -> dict[str, Any]:
    """Returns the fields that CIFAR-10 weights add to their network's default config.

    Args:
        directory: The name of a model directory in `WEIGHTS_DIRECTORY`.
        hf_hub_id: A Hub repository that the project owns and its revision, as `OWNER/REPO@COMMIT`.
    """
    file = str(WEIGHTS_DIRECTORY / directory / "model.safetensors") if directory else None
    return {"file": file, "hf_hub_id": hf_hub_id, "label_names": CIFAR10_CLASSES, "license": "apache-2.0"}


# Keys are MODEL.TAG. The first entry of a model is its default.
PRETRAINED_CFGS: dict[str, dict[str, Any]] = {
    "hdarts_cifar.cifar10": create_cifar10_cfg(directory="hdarts_quick_cifar.cifar10"),
    "hdarts_quick_cifar.cifar10": create_cifar10_cfg(directory="hdarts_quick_cifar.cifar10"),
}
