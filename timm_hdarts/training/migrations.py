"""Upgrades settings.json and checkpoint.pt to the current format, in memory.

A migration gives each new key the value under which the run computes what it did in the release that began it.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from timm_hdarts.data.readers.base import disambiguate_class_names
from timm_hdarts.errors import HdartsError
from timm_hdarts.training.recipes import Recipe
from timm_hdarts.training.schema import RUN_FORMAT

Migration = Callable[[dict[str, Any]], dict[str, Any]]


def _migrate_settings_from_1(settings: dict[str, Any]) -> dict[str, Any]:
    data = settings["data"]
    classes = disambiguate_class_names(data["classes"])
    if classes != data["classes"] and "validation" in data:  # its digest covers labels that were merged by name
        data = data | {"validation": None}
    settings = settings | {"data": data | {"classes": classes, "version": 1}}
    if settings["command"] == "train":
        # The first releases of format 1 had neither Muon nor TrivialAugment.
        return {"muon": None, "distortions": None} | settings | {"lr_tail": 0.0, "max_translation": None}
    return settings


def _migrate_settings_from_2(settings: dict[str, Any]) -> dict[str, Any]:
    if settings["command"] != "search":
        return settings
    convs = [f"{kind}_conv_{size}x{size}" for kind in ("sep", "dil") for size in (3, 5)]
    space = {"ops": ["none", "max_pool_3x3", "avg_pool_3x3", "skip_connect", *convs], "nodes": 4}
    return settings | space | {"method": "paper"} | dict.fromkeys(("holdout", "budget", "architecture_loss", "recipe"))


def _migrate_settings_from_3(settings: dict[str, Any]) -> dict[str, Any]:
    recipe_values = {"optimizer": "sgd", "linear_probe": False, "freeze_batch_norm": False}
    if settings["command"] == "train":
        return settings | recipe_values
    if settings["command"] == "search" and settings["recipe"]:
        return settings | {"recipe": settings["recipe"] | recipe_values}
    return settings


# By the format that they upgrade from.
SETTINGS_MIGRATIONS: dict[int, Migration] = {
    1: _migrate_settings_from_1,
    2: _migrate_settings_from_2,
    3: _migrate_settings_from_3,
}
CHECKPOINT_MIGRATIONS: dict[int, Migration] = {1: dict, 2: dict, 3: dict}  # only the key `format` changed


def restore_option_defaults(recipe: Recipe, settings: Mapping[str, Any]) -> Recipe:
    """Returns the named `recipe` with the default epochs, batch size and rate of the release that wrote `settings`."""
    if settings["recipe"] == "finetune" and settings["optimizer"] == "sgd":  # up to format 3
        return replace(recipe, epochs=20, batch_size=64, lr=0.01)
    return recipe


def migrate(stored: dict[str, Any], migrations: Mapping[int, Migration], name: object) -> dict[str, Any]:
    """Returns `stored` in the current format. `name` is its path, for the error message."""
    stored_format = stored.get("format", 1)
    if stored_format > RUN_FORMAT:
        raise HdartsError(f"{name} has run format {stored_format}, which needs a newer timm_hdarts")
    for version in range(stored_format, RUN_FORMAT):
        stored = migrations[version](stored)
    return stored | {"format": RUN_FORMAT}
