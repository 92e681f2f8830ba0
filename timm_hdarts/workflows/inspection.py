"""`hdarts inspect`: the size of a genotype's networks, or the size and latency of any timm model."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from timm.data import resolve_model_data_config

from timm_hdarts.backends.dispatch import use_backend
from timm_hdarts.data.config import MAX_IMAGE_SIZE
from timm_hdarts.errors import GenotypeError, InputError, require_range
from timm_hdarts.genotype.loading import (
    DEFAULT_GENOTYPE,
    GenotypeSource,
    is_genotype_text,
    load_builtin_genotypes,
    load_genotype,
    split_selector,
)
from timm_hdarts.genotype.schema import Genotype
from timm_hdarts.models.complexity import Inspection, ModelComplexity, compute_complexity, inspect_genotype
from timm_hdarts.models.fvcore_count import count_mult_adds_with_fvcore
from timm_hdarts.models.io import load_model, resolve_model_name
from timm_hdarts.models.latency import Latency, measure_latency
from timm_hdarts.models.network import HdartsNet
from timm_hdarts.training.distributed import select_device
from timm_hdarts.utils.logging import logger


@dataclass(frozen=True)
class ModelInspection:
    """The size and speed of one model.

    Attributes:
        name: The name that `timm.create_model` accepts.
        input_size: The (channels, height, width) that the mult-adds and the latency apply to.
        complexity: The parameters and mult-adds.
        latency: None if it was not measured.
        genotype: None for a model from another package.
    """

    name: str
    input_size: tuple[int, ...]
    complexity: ModelComplexity
    latency: Latency | None
    genotype: Genotype | None


def inspect(
    source: GenotypeSource, img_size: int | None = None, device: str | None = None, latency: bool = True
) -> Inspection | ModelInspection:
    """Returns an `Inspection` for a genotype, and a `ModelInspection` for a model, whose weights it does not read.

    Args:
        source: Anything that `load_genotype` accepts, a model directory, a run directory with a model,
            `hf-hub:USER/REPO` or a timm name.
        img_size: The height and width of a model's input. By default its own.
        device: The device on which to measure a model's latency. By default a GPU if there is one.
        latency: Whether to measure a model's latency.
    """
    if name := _find_model_name(source):
        return _inspect_model(name, img_size, select_device(device) if latency else None)
    inspection = inspect_genotype(source)
    if img_size is not None or device is not None:
        raise InputError("img_size and device apply to a model, such as darts_v2_cifar, and not to a genotype")
    return inspection


def count_with_fvcore(source: GenotypeSource, img_size: int | None = None) -> int:
    """Returns fvcore's count of the mult-adds of a model, or of a genotype's ImageNet network.

    Args:
        source: A genotype or a model, as for `inspect`.
        img_size: The height and width of a model's input. By default its own.
    """
    name = _find_model_name(source)
    arguments = {} if name else {"genotype": load_genotype(source)}
    # `exportable` turns off timm's fused attention.
    model, input_size = _create_model(name or f"{DEFAULT_GENOTYPE}_imagenet", img_size, exportable=True, **arguments)
    return count_mult_adds_with_fvcore(model, input_size)


def _find_model_name(source: GenotypeSource) -> str | None:
    """Returns None if `source` is a genotype."""
    if not isinstance(source, str | os.PathLike) or source in load_builtin_genotypes() or is_genotype_text(source):
        return None
    try:
        path = split_selector(Path(source))[0]
        if path.exists() and not path.is_dir():
            return None
        return resolve_model_name(source)
    except (OSError, RuntimeError):  # an invalid path, which `load_genotype` reports
        return None
    except InputError as error:
        if (path / "genotype.json").exists():
            return None
        if path.is_dir():
            reason = f"{path} has neither a genotype.json nor a model. Has the run finished?"
        else:
            reason = f"{error}, nor a genotype file, nor one of {', '.join(load_builtin_genotypes())}"
        raise GenotypeError(f"cannot read the genotype or model: {reason}") from None


def _create_model(name: str, img_size: int | None, **arguments: Any) -> tuple[Any, tuple[int, ...]]:
    """Returns the model `name` with random weights, and its input size."""
    with torch.random.fork_rng(devices=[]):
        model = load_model(name, pretrained=False, **arguments)
        channels, *size = resolve_model_data_config(model)["input_size"]
        size = size if img_size is None else [img_size, img_size]
        for length in size:
            require_range("img_size", length, 1, MAX_IMAGE_SIZE)
        if img_size is not None and model.pretrained_cfg.get("fixed_input_size"):
            model = load_model(name, pretrained=False, img_size=img_size, **arguments)
    model.pretrained_cfg["input_size"] = (channels, *size)  # the size that an export takes
    return model.eval(), (channels, *size)


def _inspect_model(name: str, img_size: int | None, device: torch.device | None) -> ModelInspection:
    model, input_size = _create_model(name, img_size)
    try:
        complexity = compute_complexity(model, input_size)
    except (RuntimeError, AssertionError) as error:  # timm asserts the sizes that a model accepts
        raise InputError(f"{name} cannot run on an input of size {input_size}: {str(error)[:300]}") from None
    latency = None if device is None else _measure_model_latency(model, input_size, device)
    return ModelInspection(
        name, input_size, complexity, latency, model.genotype if isinstance(model, HdartsNet) else None
    )


def _measure_model_latency(model: Any, input_size: tuple[int, ...], device: torch.device) -> Latency:
    """Never uses the fused kernels, which run only our models and would reverse comparisons with other models."""
    # These imports take 0.1 s, which a genotype does not need.
    from timm_hdarts.interop.classifier import create_session, wrap_session
    from timm_hdarts.interop.onnx import serialize_network

    if device.type == "cpu":
        try:
            forward = wrap_session(create_session(serialize_network(model, bit_depth=None)[0]))
        except Exception as error:  # the onnx extra is missing, or an exporter fails, with any type of error
            logger.info(f"The latency is PyTorch's, because ONNX Runtime cannot run the model: {str(error)[:200]}")
        else:
            return measure_latency(forward, input_size, device, "ONNX Runtime")
    with use_backend("portable"):
        return measure_latency(model.to(device), input_size, device, "eager PyTorch")
