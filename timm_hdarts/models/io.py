"""Loads a model by name or directory, and saves one as a directory that timm's `local-dir:` and the Hub serve."""

import copy
import json
import os
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import timm
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError
from timm.models import resolve_pretrained_cfg, save_for_hf

from timm_hdarts.errors import HdartsError, InputError, WeightsError
from timm_hdarts.models.network import HdartsNet
from timm_hdarts.models.pretrained import PRETRAINED_WEIGHTS, PretrainedWeights
from timm_hdarts.utils.files import create_atomic_path
from timm_hdarts.utils.hub_errors import translate_hub_errors

TRAINING_RECORD_NAME = "training_images.npz"


@dataclass(frozen=True)
class ModelMetadata:
    """What `hdarts train` adds to config.json.

    Attributes:
        evaluation: The accuracy that the run measured, with its recipe and image counts.
        bit_depth: The significant bits of the 16-bit training images, if there were any.
        data_version: The version of the rules that read the training data.
    """

    evaluation: Mapping[str, Any] | None = None
    bit_depth: int | None = None
    data_version: int = 1


def resolve_model_name(model: str | os.PathLike[str]) -> str:
    """Returns the name that `timm.create_model` takes.

    A model directory, or a run directory with one, becomes `local-dir:`. `timm/NAME` is that repository on the Hub,
    unless it is a local path.
    """
    name, path = str(model), Path(str(model).removeprefix("local-dir:")).expanduser()
    if name.startswith(("hf-hub:", "hf_hub:")):
        return name
    for directory in (path, path / "model"):
        if (directory / "config.json").is_file():
            return f"local-dir:{directory}"
    if timm.is_model(name):
        return name
    if name.startswith("timm/") and not path.exists():
        return f"hf-hub:{name}"
    if path.is_file():
        raise InputError(f"{path} is a file, not a model directory; `hdarts convert` makes one from a checkpoint")
    if path.is_dir():
        raise InputError(f"{path} is not a model directory: it has no config.json. Has the training run finished?")
    raise InputError(f"{name} is neither a model directory nor a timm model such as hdarts_cifar or hf-hub:USER/REPO")


def load_model(model: str | os.PathLike[str], pretrained: bool = True, **arguments: Any) -> Any:
    name = resolve_model_name(model)
    try:
        with translate_hub_errors(name):
            return timm.create_model(name, pretrained=pretrained, **arguments)
    except HdartsError:
        raise
    except Exception as error:  # an untrusted config or weights file can fail in any way
        reason = f"its config lacks {error}" if isinstance(error, KeyError) else str(error)[:1000]
        raise WeightsError(f"cannot load {name}: {reason}") from None


def find_pretrained_weights(model: str | os.PathLike[str]) -> PretrainedWeights | None:
    """Returns the entry of the table of weights that `model` names, if any."""
    name = resolve_model_name(model)
    if ":" in name:
        return None
    cfg = resolve_pretrained_cfg(name)
    return PRETRAINED_WEIGHTS.get(f"{cfg.architecture}.{cfg.tag}")


def load_model_metadata(model: str | os.PathLike[str]) -> ModelMetadata:
    name = resolve_model_name(model)
    source, _, location = name.partition(":")
    if not location:
        entry = find_pretrained_weights(name)
        if entry is None or entry.sha256:  # other authors' checkpoints have no config
            return ModelMetadata()
        file = entry.cfg["file"]
        source, location = ("local-dir", str(Path(file).parent)) if file else ("hf-hub", entry.cfg["hf_hub_id"])
    path = Path(location, "config.json")
    if source != "local-dir":
        repo, _, revision = location.partition("@")
        with translate_hub_errors(location):
            path = Path(hf_hub_download(repo, "config.json", revision=revision or None))
    config = json.loads(path.read_bytes())
    evaluation, bit_depth = config.get("evaluation"), config.get("bit_depth")
    if not isinstance(evaluation, dict):
        evaluation = None
    elif "data_version" not in config:  # the model is from a run of format 1
        bit_depth = 16
    if bit_depth not in (None, 8, 10, 12, 14, 16):
        raise WeightsError(f"bit_depth in the config of {name} must be 8, 10, 12, 14 or 16, not {bit_depth!r:.50}")
    data_version = config.get("data_version", 1)
    if type(data_version) is not int or data_version < 1:
        raise WeightsError(f"data_version in the config of {name} must be a positive integer, not {data_version!r:.50}")
    return ModelMetadata(evaluation, bit_depth, data_version)


def load_training_fingerprints(model: str | os.PathLike[str]) -> np.ndarray | None:
    """Returns the fingerprints of the images that a local model was trained on, or None if it has no record."""
    source, _, location = resolve_model_name(model).partition(":")
    path = Path(location, TRAINING_RECORD_NAME)
    if source != "local-dir" or not path.exists():
        return None
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            return archive["fingerprints"]
    except (zipfile.BadZipFile, ValueError, EOFError, KeyError):
        raise WeightsError(f"{path} is damaged; restore it from a copy, or delete it") from None


def get_class_names(network: Any) -> list[str]:
    """Returns an empty list if the model has no class names."""
    names = network.pretrained_cfg.get("label_names") or []
    if isinstance(names, dict):
        return [names.get(str(index), "") for index in range(network.num_classes)]
    return list(names)


def save_model(
    model: Any,
    directory: Path,
    preprocessing: Mapping[str, Any] | None = None,
    classes: Sequence[str] | None = None,
    metadata: ModelMetadata | None = None,
    training_fingerprints: np.ndarray | None = None,
) -> None:
    """Writes a model directory atomically, without the auxiliary head.

    Args:
        model: A timm model.
        directory: The directory to create.
        preprocessing: The keys of a timm data config that differ from the model's.
        classes: New class names. They also discard the tag and license of the weights that training started from,
            whose credit remains.
        metadata: What the training run measured.
        training_fingerprints: The record of the training images, which `push` never uploads.
    """
    model = copy.deepcopy(model).cpu()
    if isinstance(model, HdartsNet):
        model.aux_head = None
    if classes:
        for key in ("tag", "license", "label_names", "label_descriptions"):
            model.pretrained_cfg.pop(key, None)
    config = {"label_names": list(classes) if classes else model.pretrained_cfg.get("label_names")}
    if metadata:
        entries = {"evaluation": metadata.evaluation, "bit_depth": metadata.bit_depth}
        config |= {key: value for key, value in entries.items() if value} | {"data_version": metadata.data_version}
    with create_atomic_path(directory) as temp_path:
        try:
            save_for_hf(model, str(temp_path), config, safe_serialization=True, data_config=dict(preprocessing or {}))
        except SafetensorError as error:  # how safetensors reports a full disk
            raise OSError(str(error)) from None
        # safetensors makes its file private, whatever the umask.
        (temp_path / "model.safetensors").chmod((temp_path / "config.json").stat().st_mode)
        if training_fingerprints is not None:
            np.savez(temp_path / TRAINING_RECORD_NAME, fingerprints=training_fingerprints)
            (temp_path / ".gitignore").write_text(f"{TRAINING_RECORD_NAME}\n")  # git and `hf upload` skip it too
