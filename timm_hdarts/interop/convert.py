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
from timm_hdarts.interop.checkpoints import read_checkpoint
from timm_hdarts.models.architecture import decode_architecture
from timm_hdarts.models.cell import check_network_size
from timm_hdarts.models.io import get_class_names, load_model, save_model
from timm_hdarts.models.network import HdartsNet

# From the names in the DARTS authors' code, which P-DARTS and PC-DARTS keep, to those of `HdartsNet`.
_DARTS_RENAMES = (
    (r"\._ops\.", ".edges."),
    (r"\.op\.", "."),
    (r"^stem\.", "stem.0."),
    (r"^stem0\.([01])\.", r"stem.0.\1."),
    (r"^stem0\.3\.", "stem.1.1."),
    (r"^stem0\.4\.", "stem.1.2."),
    (r"^stem1\.", "stem.2."),
    (r"^classifier\.", "head.fc."),
)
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
        checkpoint: A DARTS, P-DARTS, PC-DARTS or train.py checkpoint.
        out: The model directory to create.
        genotype: The cells of a DARTS-family checkpoint, which does not record them.
        ema: Whether to take the EMA weights of a train.py checkpoint.
        base_model: The model that train.py started from, which supplies the preprocessing that its arguments did not
            set. By default it is the `--model` that the checkpoint records.
    """
    checkpoint, out = Path(checkpoint), Path(out)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} already exists; choose another --out")
    tensors, arguments = read_checkpoint(checkpoint, ema)
    if any(re.search(r"\._ops\.\d+\._ops\.|\.fans\.", name) for name in tensors):
        raise WeightsError(f"{checkpoint} holds a search's supernet; only a trained network can be converted")
    if "wiring" in tensors:
        genotype = decode_architecture(tensors["wiring"])[0] if genotype is None else genotype
    else:
        for pattern, replacement in _DARTS_RENAMES:
            tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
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
            "channels": tensors["cells.0.preprocess1.1.weight"].shape[0],
            "num_classes": tensors["head.fc.weight"].shape[0],
            "depth": len({name.split(".")[1] for name in tensors if name.startswith("cells.")}),
        }
        check_network_size(shape["depth"], shape["channels"])
    except (KeyError, IndexError):
        names = ", ".join(list(tensors)[:3]) or "none"
        raise WeightsError(
            f"{path} is not a network in the layout of DARTS, P-DARTS, PC-DARTS or timm_hdarts (first tensors: {names})"
        ) from None
    except InputError as error:
        raise WeightsError(
            f"the checkpoint {path} holds a network of {shape['depth']} cells and {shape['channels']} channels, which "
            f"cannot be converted: {error}"
        ) from None
    return shape


def _load_weights_exactly(model: Any, tensors: dict[str, Tensor]) -> None:
    state = model.state_dict()
    tensors = {name: value for name, value in state.items() if name.endswith(("wiring", "batches_tracked"))} | tensors
    model.load_state_dict({"wiring": tensors["wiring"]}, strict=False)  # this check gives the clearer message
    for name in state | tensors:
        expected, actual = (tuple(side[name].shape) if name in side else "absent" for side in (state, tensors))
        if expected != actual:
            raise WeightsError(
                f"the weights do not fit this genotype: {name} should be {expected} but is {actual}. "
                "Give the genotype that they were trained with"
            )
    model.load_state_dict(tensors)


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
