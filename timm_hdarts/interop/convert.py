"""Converts a DARTS-family or train.py checkpoint to a model directory."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import timm
from torch import Tensor

from timm_hdarts.data.splits import DatasetSplits
from timm_hdarts.errors import HdartsError, InputError, WeightsError
from timm_hdarts.genotype.loading import DEFAULT_GENOTYPE, GenotypeSource, load_genotype
from timm_hdarts.models.architecture import check_architecture, decode_architecture, infer_width_arguments
from timm_hdarts.models.cell import check_network_size
from timm_hdarts.models.checkpoints import read_checkpoint
from timm_hdarts.models.darts_names import convert_state_dict, rename_layers
from timm_hdarts.models.io import get_class_names, load_model, save_model
from timm_hdarts.models.network import HdartsNet, resolve_stem_channels
from timm_hdarts.utils.outputs import check_output_directory

_PREPROCESSING_KEYS = ("input_size", "img_size", "mean", "std", "crop_pct", "crop_mode", "interpolation")


def convert(
    checkpoint: str | os.PathLike[str],
    out: str | os.PathLike[str],
    genotype: GenotypeSource | None = None,
    *,
    ema: bool = False,
    base_model: str | os.PathLike[str] | None = None,
) -> Any:
    """Writes a model directory, and returns the model.

    Args:
        checkpoint: A DARTS, P-DARTS, PC-DARTS, FairDARTS, XNAS or train.py checkpoint.
        out: The model directory to create.
        genotype: The cells of a DARTS-family checkpoint, which does not record them.
        ema: Whether to take the EMA weights of a train.py checkpoint.
        base_model: The model that train.py started from, which supplies the preprocessing that its arguments did not
            set. By default it is the `--model` that the checkpoint records.
    """
    checkpoint, out = Path(checkpoint), Path(out)
    check_output_directory(out)
    tensors, arguments = read_checkpoint(checkpoint, ema)
    if any(re.search(r"\._ops\.\d+\._ops\.|\.fans\.", name) for name in tensors):
        raise WeightsError(f"{checkpoint} holds a search's supernet; only a trained network can be converted")
    if "wiring" in tensors and genotype is None:
        try:
            genotype = decode_architecture(tensors["wiring"])[0]
        except WeightsError as error:
            raise WeightsError(f"{checkpoint}: {error}. Name the genotype with --genotype") from None
    tensors = rename_layers(tensors)
    shape = _infer_shape(checkpoint, tensors)
    if genotype is None:
        raise InputError(f"{checkpoint} does not record its genotype; name it with --genotype, such as darts_v2")
    base = _create_base_model(checkpoint, base_model, arguments)
    name = f"{DEFAULT_GENOTYPE}_{shape['stem']}.untrained"
    global_pool = arguments.get("gp") or (base.head.global_pool.pool_type if isinstance(base, HdartsNet) else None)
    shape |= _resolve_layer_arguments(arguments, base)
    model: Any = timm.create_model(name, genotype=load_genotype(genotype), global_pool=global_pool, **shape)
    _load_weights_exactly(model, tensors)
    preprocessing = _resolve_preprocessing(arguments, shape["in_chans"], (base or model).pretrained_cfg)
    classes = _resolve_class_names(arguments, base, shape["num_classes"]) if base else None
    save_model(model, out, preprocessing, classes)
    return model.eval()


def _infer_shape(path: Path, tensors: dict[str, Tensor]) -> dict[str, Any]:
    try:
        shape: dict[str, Any] = {
            "stem": "imagenet" if "stem.2.1.weight" in tensors else "cifar",
            "in_chans": tensors["stem.0.0.weight"].shape[1],
            "num_classes": tensors["head.fc.weight"].shape[0],
            "depth": len({name.split(".")[1] for name in tensors if name.startswith("cells.")}),
            **infer_width_arguments(tensors),
        }
        check_network_size(shape["depth"], shape["channels"])
        if shape["stem_channels"] == resolve_stem_channels(shape["stem"], shape["channels"], None):
            del shape["stem_channels"]
    except (KeyError, IndexError):
        names = ", ".join(list(tensors)[:3]) or "none"
        raise WeightsError(
            f"{path} is not a network in the layout of DARTS, FairDARTS, XNAS or timm_hdarts (first tensors: {names})"
        ) from None
    except InputError as error:
        raise WeightsError(
            f"the checkpoint {path} holds a network of {shape['depth']} cells and {shape['channels']} channels, which "
            f"cannot be converted: {error}"
        ) from None
    return shape


def _load_weights_exactly(model: Any, tensors: dict[str, Tensor]) -> None:
    if "wiring" in tensors:
        check_architecture(tensors, model)  # this check gives the clearer message
    state, tensors = model.state_dict(), convert_state_dict(tensors, model)
    differences = {
        name: f"{name} has the shape {_format_shape(tensors.get(name))} in the checkpoint, and "
        f"{_format_shape(state.get(name))} in the model"
        for name in state | tensors
        if _format_shape(tensors.get(name)) != _format_shape(state.get(name))
    }
    if differences:
        raise WeightsError(_explain_differences(differences, state))
    model.load_state_dict(tensors)


def _format_shape(tensor: Tensor | None) -> str:
    return "(absent)" if tensor is None else str(tuple(tensor.shape))


def _explain_differences(differences: dict[str, str], state: dict[str, Tensor]) -> str:
    """Blames the genotype only for tensors that it determines.

    Args:
        differences: A description of each tensor that differs, by name.
        state: The state dict of the model.
    """
    edge_names = [name for name in differences if re.match(r"cells\.\d+\.(edges|_ops)\.", name)]
    unknown_names = [name for name in differences if name not in state and name not in edge_names]
    if unknown_names:
        return (
            f"the checkpoint has {len(unknown_names):,} tensor(s) of layers that this package's networks lack with any "
            f"genotype, such as {', '.join(unknown_names[:3])}"
        )
    name, description = next(iter(differences.items()))
    if name in edge_names:
        return f"the weights do not fit this genotype: {description}. Give the genotype that they were trained with"
    if name.startswith("stem."):
        return f"the checkpoint's stem is neither DARTS's CIFAR stem nor its ImageNet stem: {description}"
    if ".se." in name:
        cause = "its squeeze-and-excitation has other positions or widths than XNAS's"
    else:
        cause = "its reduction cells are not at a third and two thirds of the depth"
    return f"the checkpoint's cells have other sizes: {description}. Either the genotype's concat differs, or {cause}"


def _create_base_model(checkpoint: Path, base_model: str | os.PathLike[str] | None, arguments: dict[str, Any]) -> Any:
    """Returns the model whose config train.py read, without its weights, or None if that config was the default."""
    name = str(base_model or arguments.get("model") or "")
    if base_model is None and not (":" in name or timm.is_model(name)):
        return None
    try:
        return load_model(name, pretrained=False, device="meta")
    except HdartsError as error:
        raise InputError(
            f"{checkpoint} was trained from {name}, whose preprocessing it needs, but: {error}. Give that model's "
            "current location with --base-model"
        ) from None


def _resolve_layer_arguments(arguments: dict[str, Any], base: Any) -> dict[str, Any]:
    """Returns the model arguments that change the result but not the tensor shapes."""
    sources = (timm.models.get_model_args(base) if base else {}, arguments, arguments.get("model_kwargs") or {})
    names = ("output_stride", "norm_layer", "act_layer", "bn_momentum", "bn_eps")
    return {name: source[name] for source in sources for name in names if source.get(name) is not None}


def _resolve_preprocessing(arguments: dict[str, Any], in_chans: int, defaults: dict[str, Any]) -> dict[str, Any]:
    """Returns train.py's arguments over `defaults`, as it resolves them."""
    config = {key: defaults[key] for key in _PREPROCESSING_KEYS if key in defaults}
    config["input_size"] = (in_chans, *config["input_size"][1:])
    if len(config["mean"]) != in_chans:
        config |= {key: [sum(config[key]) / len(config[key])] * in_chans for key in ("mean", "std")}
    if arguments.get("img_size"):
        del config["input_size"]
    return config | {key: arguments[key] for key in _PREPROCESSING_KEYS if arguments.get(key)}


def _resolve_class_names(arguments: dict[str, Any], base: Any, class_count: int) -> list[str] | None:
    """Returns the base model's class names, unless train.py's own data shows that it had other classes."""
    names = get_class_names(base)
    if not names or arguments.get("class_map"):
        return None
    if arguments.get("data_dir") and not arguments.get("dataset"):
        with suppress(InputError, OSError):  # the data may be on another machine
            names = DatasetSplits(str(arguments["data_dir"])).load_evaluation(arguments.get("train_split"))[0].classes
    return names if len(names) == class_count else None
