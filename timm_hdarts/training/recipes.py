"""The training recipes."""

import math
from dataclasses import dataclass, replace
from typing import Literal, get_args

from timm_hdarts.data.trivial_augment import MAX_TRANSLATION
from timm_hdarts.errors import InputError, require_range
from timm_hdarts.optim.schedules import Decay, compute_decay_factor, compute_warmup_factor
from timm_hdarts.optim.weight_optimizer import MuonSettings, OptimizerName

AFFINE_POLICIES = ("affine", "affine_cutmix")
MAX_EPOCHS = 100_000
CUSTOM_RECIPE_NAME = "custom"  # the stored name of a `Recipe` that the caller passes


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The hyperparameters of a run. `schema.py` maps these fields to the keys of settings.json.

    Attributes:
        epochs: The number of passes over the training images.
        batch_size: The images per step, over all processes.
        lr: The peak learning rate.
        weight_decay: The weight decay of `optimizer`, on every weight that it updates.
        lr_decay: The shape of the decay from `lr` to `final_lr`.
        final_lr: The learning rate at the end of the run.
        warmup_fraction: The fraction of the run over which the learning rate rises linearly.
        tail_fraction: The fraction of the run that takes P-DARTS's slower linear decay.
        aux_weight: The weight of the auxiliary head's loss.
        drop_path: The drop path rate at the end of the run. It rises linearly from 0.
        label_smoothing: The label smoothing of both losses.
        cutout: The side of the cutout square, as a fraction of the image's side.
        resized_crop: Whether to use ImageNet's crop in place of the padded crop. None uses it above 128 px.
        muon: The settings of Muon, which then updates the dense convolutions and hidden linear layers.
        auto_augment: "trivial" for TrivialAugment, or one of `AFFINE_POLICIES`, which replace the crop.
        max_translation: TrivialAugment's largest translation in pixels, or None for the image's side.
        optimizer: "sgd", or "relative_adamw", whose rate for a tensor is `lr` times its initial root mean square.
        linear_probe: Whether the new classifier of a pretrained model starts as a linear probe of its embeddings.
        freeze_batch_norm: Whether the BatchNorm layers of a pretrained model keep and use their running statistics.
    """

    epochs: int
    batch_size: int
    lr: float
    weight_decay: float
    lr_decay: Decay = "cosine"
    final_lr: float = 0.0
    warmup_fraction: float = 0.0
    tail_fraction: float = 0.0
    aux_weight: float = 0.0
    drop_path: float = 0.0
    label_smoothing: float = 0.0
    cutout: float = 0.0
    resized_crop: bool | None = False
    muon: MuonSettings | None = None
    auto_augment: Literal["trivial", "affine", "affine_cutmix"] | None = None
    max_translation: int | None = MAX_TRANSLATION
    optimizer: OptimizerName = "sgd"
    linear_probe: bool = False
    freeze_batch_norm: bool = False

    def __post_init__(self) -> None:
        require_range("epochs", self.epochs, 1, MAX_EPOCHS)
        require_range("batch_size", self.batch_size, 2, 1_000_000)
        if self.max_translation is not None:
            require_range("max_translation", self.max_translation, 1, 1_000_000)
        for name in ("lr", "weight_decay", "final_lr", "aux_weight"):
            _require_number(name, getattr(self, name), math.inf)
        for name in ("warmup_fraction", "tail_fraction", "drop_path", "label_smoothing", "cutout"):
            _require_number(name, getattr(self, name), 1)
        choices = {
            "lr_decay": get_args(Decay),
            "resized_crop": (True, False, None),
            "auto_augment": ("trivial", *AFFINE_POLICIES, None),
            "optimizer": get_args(OptimizerName),
            "linear_probe": (True, False),
            "freeze_batch_norm": (True, False),
        }
        for name, values in choices.items():
            if getattr(self, name) not in values:
                raise InputError(f"{name} must be one of {', '.join(map(str, values))}, not {getattr(self, name)!r}")
        if self.muon is not None:
            if not isinstance(self.muon, MuonSettings):
                raise InputError(f"muon must be a MuonSettings or None, not {self.muon!r}")
            for name in ("lr_scale", "weight_decay"):
                _require_number(f"muon.{name}", getattr(self.muon, name), math.inf)

    def compute_lr(self, step: float, total_steps: int) -> float:
        decay_factor = compute_decay_factor(self.lr_decay, step / total_steps, self.tail_fraction)
        final_lr = min(self.final_lr, self.lr)
        warmup_factor = compute_warmup_factor(step, self.warmup_fraction * total_steps)
        return warmup_factor * (final_lr + (self.lr - final_lr) * decay_factor)

    def compute_drop_path_rate(self, step: float, total_steps: int) -> float:
        return self.drop_path * step / total_steps


def _require_number(name: str, value: object, upper_bound: float) -> None:
    if not isinstance(value, int | float) or not 0 <= value < upper_bound:
        raise InputError(f"{name} must be a number of at least 0 and below {upper_bound}, not {value!r}")


SEARCH_RECIPE = Recipe(epochs=50, batch_size=64, lr=0.025, weight_decay=3e-4, final_lr=0.001)
RECIPES = {
    "cifar": Recipe(epochs=600, batch_size=96, lr=0.025, weight_decay=3e-4, aux_weight=0.4, drop_path=0.2, cutout=0.5),
    "imagenet": Recipe(
        epochs=250,
        batch_size=256,
        lr=0.1,
        weight_decay=3e-5,
        lr_decay="linear",
        tail_fraction=5 / 250,
        aux_weight=0.4,
        label_smoothing=0.1,
        resized_crop=True,
    ),
    "fast": Recipe(
        epochs=30,
        batch_size=64,
        lr=0.1,
        weight_decay=5e-4,
        lr_decay="linear",
        warmup_fraction=0.1,
        label_smoothing=0.1,
        resized_crop=None,
        muon=MuonSettings(lr_scale=0.2, weight_decay=0.02),
    ),
    "strong": Recipe(
        epochs=200,
        batch_size=256,
        lr=0.1,
        weight_decay=5e-4,
        lr_decay="linear",
        warmup_fraction=0.02,
        aux_weight=0.4,
        drop_path=0.1,
        label_smoothing=0.1,
        cutout=0.5,
        resized_crop=None,
        muon=MuonSettings(lr_scale=0.2, weight_decay=0.03),
        auto_augment="trivial",
    ),
    "compact": Recipe(
        epochs=100,
        batch_size=32,
        lr=0.1,
        weight_decay=5e-4,
        lr_decay="linear",
        warmup_fraction=0.05,
        label_smoothing=0.1,
        muon=MuonSettings(lr_scale=0.2, weight_decay=0.05),
        auto_augment="affine",
    ),
    "finetune": Recipe(
        epochs=8,
        batch_size=32,
        lr=0.004,
        weight_decay=0.0,
        lr_decay="linear",
        warmup_fraction=0.1,
        label_smoothing=0.1,
        resized_crop=None,
        auto_augment="affine",
        optimizer="relative_adamw",
        linear_probe=True,
        freeze_batch_norm=True,
    ),
}


def create_finetune_recipe(has_cifar_stem: bool, is_square: bool) -> Recipe:
    """Adapts `finetune` to a model.

    Args:
        has_cifar_stem: Whether it is one of our networks for small images. Features from CIFAR-10 transfer less well
            than those from ImageNet, so they need a higher rate and the statistics of the new images.
        is_square: Whether its input is square, which the affine augmentation requires.
    """
    recipe = RECIPES["finetune"]
    if has_cifar_stem:
        recipe = replace(recipe, lr=4 * recipe.lr, freeze_batch_norm=False)
    return recipe if is_square else replace(recipe, auto_augment=None)


def create_imagenet_recipe(batch_size: int) -> Recipe:
    """P-DARTS gives rate 0.1 at batch 256, and 0.5 with 5 warm-up epochs at 1024. Other sizes scale from those."""
    if batch_size <= 256:
        return replace(RECIPES["imagenet"], lr=0.1 * batch_size / 256)
    return replace(RECIPES["imagenet"], lr=0.5 * batch_size / 1024, warmup_fraction=5 / 250)
