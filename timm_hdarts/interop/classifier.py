"""A timm model or an exported ONNX file, with its preprocessing and class names, behind one interface."""

import json
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_model_data_config

from timm_hdarts.data.config import DataConfig
from timm_hdarts.data.image import BIT_DEPTHS
from timm_hdarts.data.readers.base import disambiguate_class_names
from timm_hdarts.errors import InputError, WeightsError
from timm_hdarts.models.io import get_class_names, load_model, load_model_metadata
from timm_hdarts.training.config import require_choice
from timm_hdarts.training.distributed import select_device
from timm_hdarts.training.predictions import Forward

MISSING_EXTRA_MESSAGE = "ONNX files need the onnx extra: pip install onnx onnxruntime onnxscript"


class Classifier(NamedTuple):
    forward: Forward
    device: torch.device
    config: DataConfig
    mean: list[float]
    std: list[float]
    classes: list[str]


def load_classifier(model: str | os.PathLike[str], device_name: str | None) -> Classifier:
    """Loads a model for inference.

    Args:
        model: An .onnx file from `export_onnx`, or anything that `load_model` takes.
        device_name: See `RunOptions.device`. An ONNX file runs on the CPU.
    """
    path = Path(model).expanduser()
    if path.suffix.lower() == ".onnx" and not path.is_dir():
        if device_name not in (None, "cpu"):
            raise InputError(f"an ONNX file runs on the CPU, not on the device {device_name!r}")
        return _load_onnx_classifier(path)
    device = select_device(device_name)
    network = load_model(model).to(device).eval()
    metadata = describe_network(network, load_model_metadata(model).bit_depth)
    return _create_classifier(network, device, network.num_classes, **metadata)


def describe_network(network: Any, bit_depth: int | None) -> dict[str, Any]:
    """Returns the `preprocessing` and the `classes`, which an ONNX file stores as JSON in its metadata.

    Args:
        network: A timm model. If it has no class names, those of an ImageNet model are WordNet IDs and others are None.
        bit_depth: See `ModelMetadata.bit_depth`.
    """
    classes = get_class_names(network) or None
    if not classes and (subset := infer_imagenet_subset(network)):
        classes = ImageNetInfo(subset).label_names()
    preprocessing = resolve_model_data_config(network) | ({"bit_depth": bit_depth} if bit_depth else {})
    return {"preprocessing": preprocessing, "classes": classes}


def create_session(content: bytes) -> Any:
    """Returns an ONNX Runtime session for the serialized model `content`, with as many threads as PyTorch has."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def wrap_session(session: Any) -> Forward:
    return lambda images: torch.from_numpy(session.run(["logits"], {"images": images.contiguous().numpy()})[0])


def _load_onnx_classifier(path: Path) -> Classifier:
    if not find_spec("onnxruntime"):
        raise InputError(MISSING_EXTRA_MESSAGE)
    try:
        session = create_session(path.read_bytes())
        stored = session.get_modelmeta().custom_metadata_map
        metadata = {key: json.loads(stored[key]) for key in ("preprocessing", "classes")}
        forward, config = wrap_session(session), DataConfig.from_timm(metadata["preprocessing"])
        class_count = forward(torch.zeros(1, *config.input_size)).shape[1]
        return _create_classifier(forward, torch.device("cpu"), class_count, **metadata)
    except KeyError as error:
        raise WeightsError(f"the metadata of {path} lacks {error}; write the file with `hdarts export`") from None
    except Exception as error:  # an untrusted file can fail in any way
        raise WeightsError(f"cannot load {path}: {str(error)[:1000]}") from None


def _create_classifier(
    forward: Forward, device: torch.device, class_count: int, preprocessing: dict[str, Any], classes: list[str] | None
) -> Classifier:
    if classes and len(classes) != class_count:
        raise WeightsError(f"the model has {class_count} outputs but {len(classes)} class names")
    if not class_count:
        raise WeightsError("the model has no classifier: its num_classes is 0")
    require_choice("bit_depth", preprocessing.get("bit_depth"), (None, *BIT_DEPTHS))
    config = DataConfig.from_timm(preprocessing, preprocessing.get("bit_depth"))
    mean, std = (list(map(float, preprocessing[name])) for name in ("mean", "std"))
    names = disambiguate_class_names(list(map(str, classes or range(class_count))))
    return Classifier(forward, device, config, mean, std, names)
