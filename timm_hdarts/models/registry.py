"""Registers each genotype's networks with timm."""

import re
from collections.abc import Mapping
from typing import Any

import timm
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.models import (
    PretrainedCfg,
    build_model_with_cfg,
    generate_default_cfgs,
    register_model,
    resolve_pretrained_cfg,
)

from timm_hdarts.errors import InputError, WeightsError
from timm_hdarts.genotype.loading import DEFAULT_GENOTYPE, GenotypeSource, load_builtin_genotypes, load_genotype
from timm_hdarts.genotype.schema import Genotype
from timm_hdarts.models.checkpoints import read_checkpoint
from timm_hdarts.models.darts_names import convert_state_dict
from timm_hdarts.models.download import fetch_checkpoint
from timm_hdarts.models.features import HdartsFeatures
from timm_hdarts.models.network import HdartsNet, resolve_stem_channels
from timm_hdarts.models.pretrained import (
    CREDIT_KEYS,
    IMAGENET_TAG,
    PRETRAINED_WEIGHTS,
    PretrainedWeights,
    load_imagenet_labels,
)

MAX_STORED_PARAMETERS = 500_000_000
MAX_CIFAR_STEM_SIZE = 64  # the CIFAR stem does not downsample, so its cost grows quickly with the image size
SIZES: dict[str, dict[str, Any]] = {
    "cifar": {"stem": "cifar", "depth": 20, "channels": 36},
    "imagenet": {"stem": "imagenet", "depth": 14, "channels": 48},
}
# The built-in models that are not the standard network of their name: their genotype, stem and other arguments.
_VARIANTS: dict[str, tuple[str, str, dict[str, Any]]] = {
    f"{DEFAULT_GENOTYPE}_imagenet_c48": (DEFAULT_GENOTYPE, "imagenet", {}),
    "xnas_cifar_c44": ("xnas", "cifar", {"channels": 44}),
    "xnas_cifar_c50": ("xnas", "cifar", {"channels": 50}),
    "xnas_imagenet": ("xnas", "imagenet", {"channels": 46, "stem_channels": 56, "squeeze_excite": True}),
}
_COMMON_CFG = {"first_conv": "stem.0.0", "classifier": "head.fc", "interpolation": "bilinear"}
DATA_CFGS: dict[str, dict[str, Any]] = {
    "cifar": {
        "num_classes": 10,
        "input_size": (3, 32, 32),
        "pool_size": (8, 8),
        "crop_pct": 1.0,
        "mean": (0.4914, 0.4822, 0.4465),
        "std": (0.2470, 0.2435, 0.2616),
    },
    "imagenet": {
        "num_classes": 1000,
        "input_size": (3, 224, 224),
        "pool_size": (7, 7),
        "crop_pct": 0.875,
        "mean": IMAGENET_DEFAULT_MEAN,
        "std": IMAGENET_DEFAULT_STD,
    },
}

default_cfgs: dict[str, Any] = {}  # timm's registry looks this up by name
_registered: dict[str, Genotype] = {}


def register(name: str, genotype: GenotypeSource) -> tuple[str, str]:
    """Adds `NAME_cifar` and `NAME_imagenet` to timm's models, and returns those names.

    Args:
        name: The prefix of both names: a letter, followed by letters, digits and underscores.
        genotype: Anything that `load_genotype` accepts.
    """
    if not re.fullmatch(r"[A-Za-z]\w*", name, flags=re.ASCII):
        raise InputError(f"a model name starts with a letter and has only letters, digits and _, unlike {name!r}")
    genotype = load_genotype(genotype)
    names = f"{name}_cifar", f"{name}_imagenet"
    if _registered.get(name) == genotype:
        return names
    if name in _registered or any(map(timm.is_model, names)):
        raise InputError(f"the name {name} already stands for another network; choose a new one")
    _registered[name] = genotype
    for model_name, kind in zip(names, SIZES, strict=True):
        # Another process will not know this name, so exports name a built-in model and carry the genotype.
        export_name = model_name if name in load_builtin_genotypes() else f"{DEFAULT_GENOTYPE}_{kind}"
        if model_name not in _VARIANTS:
            _add_entrypoint(model_name, SIZES[kind] | {"genotype": genotype}, export_name)
    return names


def register_builtin_models() -> None:
    for name, genotype in load_builtin_genotypes().items():
        register(name, genotype)
    for name, (genotype_name, kind, arguments) in _VARIANTS.items():
        _add_entrypoint(name, SIZES[kind] | arguments | {"genotype": load_genotype(genotype_name)}, name)


def suggest_model(image_size: int) -> list[str]:
    """Returns the arguments of `hdarts train` that name a network for images with a shorter side of `image_size`."""
    kind = "cifar" if image_size <= MAX_CIFAR_STEM_SIZE else "imagenet"
    default_size = DATA_CFGS[kind]["input_size"][-1]
    needs_size = image_size > default_size if kind == "cifar" else image_size < default_size
    return [f"{DEFAULT_GENOTYPE}_{kind}", *(["--img-size", str(image_size)] if needs_size else [])]


def _add_entrypoint(name: str, defaults: dict[str, Any], export_name: str) -> None:
    def entrypoint(pretrained: bool = False, **kwargs: Any) -> HdartsNet:
        return _build_model(name, export_name, pretrained, defaults, kwargs)

    entrypoint.__name__ = entrypoint.__qualname__ = name
    tagged_cfgs = {key: entry.cfg for key, entry in PRETRAINED_WEIGHTS.items() if key.partition(".")[0] == name}
    tagged_cfgs[f"{name}.untrained"] = {}
    network_cfg = _COMMON_CFG | DATA_CFGS[defaults["stem"]]
    default_cfgs.update(generate_default_cfgs({key: network_cfg | cfg for key, cfg in tagged_cfgs.items()}))
    register_model(entrypoint)


def _build_model(
    name: str, export_name: str, pretrained: bool, defaults: dict[str, Any], kwargs: dict[str, Any]
) -> HdartsNet:
    kwargs = defaults | _parse_flags(kwargs)
    cfg = resolve_pretrained_cfg(name, kwargs.get("pretrained_cfg"), kwargs.get("pretrained_cfg_overlay"))
    is_stored = cfg.source in ("hf-hub", "local-dir")
    entry = None if is_stored else PRETRAINED_WEIGHTS.get(f"{name}.{cfg.tag}")
    weight_sources = ("file", "hf_hub_id", "url", "state_dict")  # pretrained_cfg_overlay can replace each of them
    loads_entry = (
        pretrained and entry is not None and all(getattr(cfg, key) == entry.cfg.get(key) for key in weight_sources)
    )
    if is_stored:
        _check_stored_arguments({"num_classes": cfg.num_classes, "in_chans": cfg.input_size[0]} | kwargs)
    elif pretrained and not (cfg.has_weights or cfg.state_dict):
        raise WeightsError(
            f"{name}.{cfg.tag} has no pretrained weights; xnas_{defaults['stem']} has. To get some, train them with "
            f"`hdarts train {name} DATA --out RUN` and load local-dir:RUN/model, convert a published DARTS-family "
            "checkpoint with `hdarts convert CHECKPOINT --genotype GENOTYPE --out DIR` and load local-dir:DIR, or load "
            "hf-hub:USER/REPO."
        )
    elif loads_entry and entry is not None:
        _check_pretrained_architecture(name, defaults, kwargs)
        if entry.sha256 and cfg.url and not cfg.hf_hub_id:  # timm would download it without verifying it
            path = fetch_checkpoint(str(cfg.url), entry.sha256, kwargs.get("cache_dir"))
            tensors, _ = read_checkpoint(path, ema=False)
            kwargs["pretrained_cfg_overlay"] = (kwargs.get("pretrained_cfg_overlay") or {}) | {"state_dict": tensors}
    features = {"feature_cls": HdartsFeatures, "out_indices": tuple(range(3 if kwargs["stem"] == "cifar" else 5))}
    features |= kwargs.pop("feature_cfg", {})
    model: Any = build_model_with_cfg(
        HdartsNet, name, pretrained, feature_cfg=features, pretrained_filter_fn=convert_state_dict, **kwargs
    )
    model.pretrained_cfg["architecture"] = export_name
    if entry is not None:
        loads_classifier = loads_entry and kwargs.get("num_classes", cfg.num_classes) == cfg.num_classes
        _update_entry_metadata(model.pretrained_cfg, cfg, entry, loads_entry, loads_classifier)
    return model


def _parse_flags(kwargs: dict[str, Any]) -> dict[str, Any]:
    """train.py passes `--model-kwargs aux_head=false` as text."""
    flags = {}
    for name in ("aux_head", "squeeze_excite"):
        if isinstance(text := kwargs.get(name), str):
            if text.lower() not in ("true", "false"):
                raise InputError(f"{name} must be true or false, not {text!r}")
            flags[name] = text.lower() == "true"
    return kwargs | flags


def _update_entry_metadata(
    model_cfg: dict[str, Any], cfg: PretrainedCfg, entry: PretrainedWeights, loads_entry: bool, loads_classifier: bool
) -> None:
    """Keeps the entry's credit in `model_cfg` only with its weights, and its class names only with its classifier."""
    if loads_entry:
        model_cfg.pop("state_dict", None)
    if loads_classifier and cfg.tag == IMAGENET_TAG and not cfg.label_names:
        model_cfg |= load_imagenet_labels()
    for key in [*([] if loads_entry else CREDIT_KEYS), *([] if loads_classifier else ["label_names"])]:
        if model_cfg.get(key) == entry.cfg.get(key):
            model_cfg.pop(key, None)


def _check_pretrained_architecture(name: str, defaults: dict[str, Any], kwargs: dict[str, Any]) -> None:
    def resolve_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
        stem_channels = resolve_stem_channels(arguments["stem"], arguments["channels"], arguments.get("stem_channels"))
        return {key: arguments[key] for key in ("stem", "depth", "channels")} | {
            "genotype": load_genotype(arguments["genotype"]),
            "stem_channels": stem_channels,
            "squeeze_excite": arguments.get("squeeze_excite", False),
        }

    requested = resolve_arguments(kwargs)
    for argument, default in resolve_arguments(defaults).items():
        if requested[argument] != default:
            raise WeightsError(
                f"the pretrained weights of {name} require its default {argument}; omit either {argument} or pretrained"
            )


def _check_stored_arguments(arguments: dict[str, Any]) -> None:
    """A config.json may come from anyone: it must neither name a local file nor exhaust memory."""
    genotype = arguments["genotype"]
    if isinstance(genotype, str) and genotype not in load_builtin_genotypes():
        raise InputError("a stored model's genotype must be the genotype itself or a built-in name, never a path")
    shape: tuple[str, ...] = (
        "genotype",
        "stem",
        "depth",
        "channels",
        "num_classes",
        "in_chans",
        "global_pool",
        "aux_head",
    )
    shape += ("stem_channels", "squeeze_excite")
    size_arguments: Mapping[str, Any] = {name: arguments[name] for name in shape if name in arguments}
    count = sum(parameter.numel() for parameter in HdartsNet(**size_arguments, device="meta").parameters())
    if count > MAX_STORED_PARAMETERS:
        raise InputError(f"this stored model has {count:,} parameters; the limit is {MAX_STORED_PARAMETERS:,}")
