"""The table of pretrained weights, as tagged timm configs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from timm.data import ImageNetInfo

WEIGHTS_DIRECTORY = Path(__file__).parent / "weights"
CIFAR10_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
IMAGENET_TAG = "in1k"

XNAS_DIRECTORY_URL = (
    "https://raw.githubusercontent.com/NivNayman/XNAS/cbe838d12d043bdb8e0e3e2a1eb04dbe99da2111/trained_models"
)
XNAS_CREDIT = {
    "license": "apache-2.0",
    "description": "Weights by Niv Nayman, Asaf Noy, Tal Ridnik, Itamar Friedman, Rong Jin and Lihi Zelnik-Manor, "
    "published under Apache-2.0",
    "origin_url": "https://github.com/NivNayman/XNAS",
    "paper_name": "XNAS: Neural Architecture Search with Expert Advice",
    "paper_ids": "arXiv:1906.08031",
}
CREDITS = {XNAS_CREDIT["origin_url"]: XNAS_CREDIT}
# These keys describe the weights of an entry, and not its network.
CREDIT_KEYS = tuple(XNAS_CREDIT)


@dataclass(frozen=True)
class PretrainedWeights:
    """One entry of the table.

    Attributes:
        cfg: The fields that the weights add to their network's default config.
        sha256: The digest of the authors' checkpoint at `cfg["url"]`.
        reported_accuracy: The accuracy that those authors report.
    """

    cfg: dict[str, Any]
    sha256: str | None = None
    reported_accuracy: str | None = None


def create_cifar10_weights(directory: str | None = None, hf_hub_id: str | None = None) -> PretrainedWeights:
    """Returns the entry of a CIFAR-10 model that this project trained.

    Args:
        directory: The name of a model directory in `WEIGHTS_DIRECTORY`.
        hf_hub_id: A Hub repository that the project owns and its revision, as `OWNER/REPO@COMMIT`.
    """
    file = str(WEIGHTS_DIRECTORY / directory / "model.safetensors") if directory else None
    cfg = {"file": file, "hf_hub_id": hf_hub_id, "label_names": CIFAR10_CLASSES, "license": "apache-2.0"}
    return PretrainedWeights(cfg)


def create_xnas_weights(
    file_name: str, sha256: str, top1: str, dataset: str = "CIFAR-10", hf_hub_id: str | None = None
) -> PretrainedWeights:
    """Returns the entry of one of the XNAS authors' checkpoints.

    Args:
        file_name: The name of the checkpoint in their repository.
        sha256: Its digest.
        top1: The accuracy that they report.
        dataset: "CIFAR-10" or "ImageNet".
        hf_hub_id: A mirror that `hdarts push` made, as `OWNER/REPO@COMMIT`. It replaces the download from the authors.
    """
    cfg: dict[str, Any] = {"url": f"{XNAS_DIRECTORY_URL}/{file_name}", "hf_hub_id": hf_hub_id, **XNAS_CREDIT}
    if dataset == "CIFAR-10":
        cfg["label_names"] = CIFAR10_CLASSES
    return PretrainedWeights(cfg, sha256, f"top-1 {top1} on {dataset}")


def load_imagenet_labels() -> dict[str, Any]:
    """Returns the class names of an entry with `IMAGENET_TAG`, which would add 0.08 s to the import of the table."""
    info = ImageNetInfo()
    return {"label_names": info.label_names(), "label_descriptions": info.label_descriptions(as_dict=True)}


# Keys are MODEL.TAG. The first entry of a model is its default.
PRETRAINED_WEIGHTS = {
    "hdarts_cifar.cifar10": create_cifar10_weights("hdarts_quick_cifar.cifar10"),
    "hdarts_quick_cifar.cifar10": create_cifar10_weights("hdarts_quick_cifar.cifar10"),
    "xnas_cifar.cifar10": create_xnas_weights(
        "xnas_small_cifar10.t7", "afd4bf242d8729125ecccf58f3cd7caebc05f13a79507b5c601b621a8e5c804a", "98.19%"
    ),
    "xnas_cifar.plain_cifar10": create_xnas_weights(
        "xnas_plain.t7", "2e56c9114f5a98df19fa2d1d969c7511a6dc15385e61650eac927f643dff74df", "97.52%"
    ),
    "xnas_cifar_c44.cifar10": create_xnas_weights(
        "xnas_medium_cifar10.t7", "bea234287dd013321ac7cfabbbdb671bc48f8deeb4d512bf64d830feebb7fdaf", "98.27%"
    ),
    "xnas_cifar_c50.cifar10": create_xnas_weights(
        "xnas_large_cifar10.t7", "2b8b9977ac53b61843db954229d3999167f761252c551f8ef4cb664b2347b137", "98.40%"
    ),
    "xnas_imagenet.in1k": create_xnas_weights(
        "imagenet.pth.tar", "88c6bb4eb1209ae8ed41e9d150e39458b06375270e7d1992d1ca4a2de88ee7fe", "76.1%", "ImageNet"
    ),
}
