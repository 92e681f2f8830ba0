"""The stored keys of settings.json and checkpoint.pt, which are independent of the names in the code.

To add a key or change its meaning, raise `RUN_FORMAT` and add a step to `migrations.py`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from timm_hdarts.data.config import DATA_VERSION
from timm_hdarts.optim.weight_optimizer import MuonSettings
from timm_hdarts.training.recipes import Recipe

RUN_FORMAT = 4

EpochMetrics = dict[str, Any]  # a line of metrics.jsonl

# Each table maps a stored key to an attribute.
RECIPE_KEYS = {
    "epochs": "epochs",
    "batch_size": "batch_size",
    "lr": "lr",
    "weight_decay": "weight_decay",
    "decay": "lr_decay",
    "final_lr": "final_lr",
    "warmup": "warmup_fraction",
    "lr_tail": "tail_fraction",
    "aux_weight": "aux_weight",
    "drop_path": "drop_path",
    "label_smoothing": "label_smoothing",
    "cutout": "cutout",
    "resized_crop": "resized_crop",
    "muon": "muon",
    "distortions": "auto_augment",
    "max_translation": "max_translation",
    "optimizer": "optimizer",
    "linear_probe": "linear_probe",
    "freeze_batch_norm": "freeze_batch_norm",
}
MUON_KEYS = {"lr_share": "lr_scale", "weight_decay": "weight_decay"}
TRAINER_STATE_KEYS = {
    "epoch": "epoch",
    "step": "step",
    "step_seconds": "step_seconds",
    "totals": "metric_sums",
    "rows": "metrics",
}
# These keys are the names of public options, which do not change.
TRAIN_OPTION_KEYS = ("flip", "seed", "precision", "limit", "holdout")
OPTIONAL_TRAIN_OPTION_KEYS = ("stem_channels", "squeeze_excite")  # stored only if they are not None
SEARCH_OPTION_KEYS = (
    *("epochs", "batch_size", "lr", "depth", "channels", "img_size", "limit", "flip", "seed", "precision"),
    *("gamma", "sharing", "order", "arch_lr"),
    *("method", "ops", "nodes", "holdout", "budget", "architecture_loss", "recipe"),
)


@dataclass
class TrainerState:
    epoch: int = 0
    step: int = 0  # within the epoch
    step_seconds: float = 0.0  # summed over the epoch's steps
    metric_sums: Tensor = field(default_factory=lambda: torch.zeros(2))  # loss and accuracy, likewise
    metrics: list[EpochMetrics] = field(default_factory=list)


def get_data_version(resumed: Mapping[str, Any] | None) -> int:
    """Returns the data version of a run, given its settings if it resumes."""
    return resumed["data"]["version"] if resumed else DATA_VERSION


def serialize_recipe(recipe: Recipe) -> dict[str, Any]:
    return _serialize(recipe, RECIPE_KEYS) | {"muon": recipe.muon and _serialize(recipe.muon, MUON_KEYS)}


def deserialize_recipe(settings: Mapping[str, Any]) -> Recipe:
    fields = _deserialize(settings, RECIPE_KEYS)
    fields["muon"] = fields["muon"] and MuonSettings(**_deserialize(fields["muon"], MUON_KEYS))
    return Recipe(**fields)


def serialize_checkpoint(
    state: TrainerState, modules: nn.Module, optimizers: Sequence[torch.optim.Optimizer]
) -> dict[str, Any]:
    return {
        "format": RUN_FORMAT,
        **_serialize(state, TRAINER_STATE_KEYS),
        "modules": modules.state_dict(),
        "optimizers": [optimizer.state_dict()["state"] for optimizer in optimizers],
    }


def restore_checkpoint(
    checkpoint: Mapping[str, Any], modules: nn.Module, optimizers: Sequence[torch.optim.Optimizer]
) -> TrainerState:
    """Loads `modules` and `optimizers`, which keep their own options, because those depend on the device."""
    modules.load_state_dict(checkpoint["modules"])
    for optimizer, state in zip(optimizers, checkpoint["optimizers"], strict=True):
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    return TrainerState(**_deserialize(checkpoint, TRAINER_STATE_KEYS))


def _serialize(instance: object, keys: Mapping[str, str]) -> dict[str, Any]:
    return {key: getattr(instance, attribute) for key, attribute in keys.items()}


def _deserialize(stored: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Any]:
    return {attribute: stored[key] for key, attribute in keys.items()}
