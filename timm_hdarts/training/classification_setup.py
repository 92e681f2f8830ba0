"""Resolves the model, the recipe and the data of a training run from its settings."""

import hashlib
import math
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from timm.data import resolve_model_data_config
from timm.layers import DropPath
from torch import nn

from timm_hdarts.data.affine_augmentation import CROP_PCT, MAX_LOW_RESOLUTION, AffineAugmentation
from timm_hdarts.data.augmentation import Augmentation
from timm_hdarts.data.cache import PreprocessedDataset, estimate_median_size, preprocess_dataset
from timm_hdarts.data.config import MAX_CACHED_SIZE, DataConfig
from timm_hdarts.data.identity import match_images
from timm_hdarts.data.splits import DEFAULT_HOLDOUT, HOLDOUT_NAME, DatasetSplits
from timm_hdarts.data.subset import Subset
from timm_hdarts.errors import InputError, WeightsError
from timm_hdarts.genotype.loading import GenotypeSource, load_genotype
from timm_hdarts.models.io import get_class_names, load_model
from timm_hdarts.models.network import HdartsNet
from timm_hdarts.models.registry import suggest_model
from timm_hdarts.training.config import Settings, require_choice, require_holdout
from timm_hdarts.training.leakage import is_copy_of_training, log_excluded_images
from timm_hdarts.training.migrations import restore_option_defaults
from timm_hdarts.training.recipes import (
    AFFINE_POLICIES,
    CUSTOM_RECIPE_NAME,
    RECIPES,
    Recipe,
    create_finetune_recipe,
    create_imagenet_recipe,
)
from timm_hdarts.training.schema import deserialize_recipe
from timm_hdarts.utils.logging import logger

SEEN_SPLIT_NAME = "previously trained-on"
MAX_LARGE_IMAGE_CACHE_BYTES = 2**31


@dataclass(frozen=True, kw_only=True)
class TrainSettings(Settings):
    """The settings of `train`, besides those of `Settings`.

    Attributes:
        genotype: The cells, in place of the model's own.
        stem_channels: The width of the stem's output, in place of the model's own.
        squeeze_excite: Whether cells end with squeeze-and-excitation. By default as in the model.
        recipe: A key of `RECIPES`, or a `Recipe`. By default it is finetune if `pretrained`, else compact with a
            `teacher`, else cifar or imagenet by input size.
        pretrained: Whether to start from the model's weights.
        holdout: The fraction of the training images to validate on. No other split is then read.
        teacher: A pretrained model to distill, in any form that `train` takes a model, or as `timm/NAME`.
    """

    genotype: GenotypeSource | None = None
    stem_channels: int | None = None
    squeeze_excite: bool | None = None
    recipe: str | Recipe | None = None
    pretrained: bool = False
    holdout: float | None = None
    teacher: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.recipe is not None and not isinstance(self.recipe, Recipe):
            require_choice("recipe", self.recipe, list(RECIPES))
        require_holdout(self.holdout)


@dataclass(frozen=True)
class TrainingData:
    training: PreprocessedDataset
    validation: PreprocessedDataset
    validation_indices: np.ndarray  # the validation images that are scored
    validation_name: str
    seen_fingerprints: np.ndarray  # of the training images, with those of the starting model


def create_model(model: str | os.PathLike[str], settings: TrainSettings, classes: list[str]) -> tuple[Any, str | None]:
    """Returns the network, and a digest of its pretrained weights if it has any."""
    genotype = None if settings.genotype is None else load_genotype(settings.genotype)
    arguments = {
        "genotype": genotype,
        "depth": settings.depth,
        "channels": settings.channels,
        "stem_channels": settings.stem_channels,
        "squeeze_excite": settings.squeeze_excite,
    }
    torch.manual_seed(settings.seed)
    network = load_model(model, pretrained=settings.pretrained, num_classes=len(classes), **arguments)
    if not settings.pretrained:
        return network, None
    digest = _compute_weights_digest(network)
    if get_class_names(network) not in ([], classes):
        network.reset_classifier(len(classes))  # timm keeps a classifier of the right size, whatever its classes
    return network, digest


def has_pretrained_classifier(network: Any, classes: list[str]) -> bool:
    """Returns whether `create_model` keeps the classifier of a pretrained `network` for `classes`."""
    return get_class_names(network) in ([], classes) and network.pretrained_cfg.get("num_classes") == len(classes)


def resolve_recipe(settings: TrainSettings, network: Any, resumed: dict[str, Any] | None) -> tuple[str, Recipe]:
    """Returns the recipe and its name. `resumed` holds the settings of the run to resume, if any."""
    # A teacher's feature maps supervise the stage that the auxiliary head would.
    overrides: dict[str, Any] = {} if isinstance(network, HdartsNet) and not settings.teacher else {"aux_weight": 0.0}
    if not settings.pretrained:  # random weights have neither useful embeddings nor running statistics
        overrides |= {"linear_probe": False, "freeze_batch_norm": False}
    if isinstance(settings.recipe, Recipe):
        return CUSTOM_RECIPE_NAME, replace(settings.override_recipe(settings.recipe), **overrides)
    _, height, width = resolve_model_data_config(network)["input_size"]
    default_name = "cifar" if width <= MAX_CACHED_SIZE else "imagenet"
    name = settings.recipe or ("finetune" if settings.pretrained else "compact" if settings.teacher else default_name)
    recipe = (
        create_imagenet_recipe(settings.batch_size) if name == "imagenet" and settings.batch_size else RECIPES[name]
    )
    if name == "finetune":
        has_cifar_stem = isinstance(network, HdartsNet) and network.stem_kind == "cifar"
        recipe = create_finetune_recipe(has_cifar_stem, is_square=height == width or settings.img_size is not None)
    if resumed and resumed.get("recipe") == name:  # a run keeps the values of its recipe that no option sets
        recipe = restore_option_defaults(recipe, resumed)
        recipe = replace(deserialize_recipe(resumed), epochs=recipe.epochs, batch_size=recipe.batch_size, lr=recipe.lr)
    return name, replace(settings.override_recipe(recipe), **overrides)


def add_drop_path(model: str | os.PathLike[str], network: Any, recipe: Recipe) -> tuple[Any, Recipe]:
    """Rebuilds another timm model with the recipe's drop path. If it has none, the returned recipe has none either."""
    if isinstance(network, HdartsNet) or not recipe.drop_path:
        return network, recipe
    with suppress(WeightsError):  # its constructor has no `drop_path_rate`
        rebuilt = load_model(model, False, num_classes=network.num_classes, drop_path_rate=recipe.drop_path)
        if any(isinstance(module, DropPath) for module in rebuilt.modules()):
            rebuilt.load_state_dict(network.state_dict())
            rebuilt.pretrained_cfg = network.pretrained_cfg
            getattr(rebuilt, "_model_args", {}).pop("drop_path_rate", None)  # or config.json would keep it
            return rebuilt, recipe
    return network, replace(recipe, drop_path=0.0)


def resolve_data_config(settings: TrainSettings, network: Any, recipe_name: str, training: Subset) -> DataConfig:
    config = DataConfig.from_timm(resolve_model_data_config(network))
    if settings.img_size is not None:
        size = settings.img_size
    elif config.is_cacheable and not settings.pretrained:
        native_size = estimate_median_size(training)
        size = max(4, min(config.input_size[-1], native_size))  # upscaling would only cost time
        if isinstance(network, HdartsNet) and native_size > 2 * size:
            suggestion = " ".join(suggest_model(native_size))
            logger.info(f"Images of about {native_size} px are reduced to {size} px. {suggestion} keeps more detail.")
    else:
        return config
    if size <= MAX_CACHED_SIZE and recipe_name != "imagenet":
        config = replace(config, crop_pct=1.0)  # the padded crop trains on whole images
    return replace(config, input_size=(config.input_size[0], size, size))


def create_augmentation(settings: Settings, recipe: Recipe, config: DataConfig) -> Augmentation:
    return Augmentation(
        flip=settings.flip,
        cutout=recipe.cutout,
        trivial_augment=recipe.auto_augment == "trivial",
        max_translation=recipe.max_translation,
        resized_crop=not config.is_cacheable if recipe.resized_crop is None else recipe.resized_crop,
    )


def create_affine_augmentation(
    settings: Settings, recipe: Recipe, config: DataConfig
) -> tuple[AffineAugmentation | None, DataConfig]:
    """Returns the recipe's affine augmentation, if it has one, and the evaluation transform that suits it."""
    if recipe.auto_augment not in AFFINE_POLICIES:
        return None, config
    _, height, width = config.input_size
    if height != width:
        raise InputError(f"the affine augmentation needs square images, not {height}x{width}; pass --img-size")
    cutmix = recipe.auto_augment == "affine_cutmix"
    augmentation = AffineAugmentation(size=width, flip=settings.flip, cutmix=cutmix, cutout=recipe.cutout)
    crop_pct = 1.0 if width <= MAX_LOW_RESOLUTION else CROP_PCT
    return augmentation, replace(config, crop_pct=crop_pct, crop_mode="center")


def load_splits(dataset: DatasetSplits, holdout: float | None, limit: int | None) -> tuple[Subset, Subset]:
    training, validation = (subset.subsample(limit) for subset in dataset.load_training_and_validation(holdout))
    logger.info(f"{training.format_class_counts()}\n{validation.format_class_counts()}")
    return training, validation


def prepare_data(
    dataset: DatasetSplits,
    splits: tuple[Subset, Subset],
    config: DataConfig,
    augmentation: Augmentation | AffineAugmentation,
    limit: int | None,
    pretrained_fingerprints: np.ndarray,
) -> TrainingData:
    """Preprocesses both splits, and selects the validation images that the model is never trained on."""
    config = replace(config, bit_depth=16) if dataset.data_version == 1 else config
    if isinstance(augmentation, AffineAugmentation):
        training_config = augmentation.get_source_config(config)
        byte_count = sum(map(len, splits)) * math.prod(training_config.input_size)
        keep_training = keep_validation = config.is_cacheable or byte_count <= MAX_LARGE_IMAGE_CACHE_BYTES
    else:
        training_config, keep_validation = config, config.is_cacheable
        keep_training = config.is_cacheable and not augmentation.resized_crop
    training = preprocess_dataset(splits[0], training_config, keep_training, dataset.workers)
    validation_config = replace(config, bit_depth=training.config.bit_depth)
    validation = preprocess_dataset(
        splits[1], validation_config, keep_validation, dataset.workers, shares_bit_depth=False
    )
    name, image_count = validation.subset.name, len(validation.subset)
    if name != HOLDOUT_NAME and is_copy_of_training(validation, training, dataset.data_version):
        logger.warning(f"all {image_count:,} {name} images are also training images, so others are held out instead.")
        splits = load_splits(dataset, DEFAULT_HOLDOUT, limit)
        return prepare_data(dataset, splits, config, augmentation, limit, pretrained_fingerprints)
    seen_fingerprints = np.union1d(training.hashes, pretrained_fingerprints)
    indices = np.flatnonzero(~match_images(validation.hashes, seen_fingerprints))
    if not len(indices):
        logger.warning(f"the model is trained on all {image_count:,} {name} images, so its accuracy will be inflated.")
        return TrainingData(training, validation, np.arange(image_count), SEEN_SPLIT_NAME, seen_fingerprints)
    log_excluded_images(image_count - len(indices), image_count, name)
    return TrainingData(training, validation, indices, name, seen_fingerprints)


def _compute_weights_digest(network: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in network.state_dict().items():
        if name.endswith("weight") and tensor.ndim == 4 and not name.startswith("aux_head"):
            digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()[:16]
