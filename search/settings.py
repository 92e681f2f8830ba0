"""The settings of a search, and their stored form."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np

from timm_hdarts.errors import InputError
from timm_hdarts.search.budget import Budget
from timm_hdarts.search.derivation.budget import CandidateScores
from timm_hdarts.search.function_identity import describe_function
from timm_hdarts.search.objective import ArchitectureLoss
from timm_hdarts.search.space import PAPER_CANDIDATES, SearchSpace
from timm_hdarts.search.supernet import Sharing
from timm_hdarts.training.config import Settings, require_choice, require_holdout, require_non_negative
from timm_hdarts.training.recipes import AFFINE_POLICIES, SEARCH_RECIPE, Recipe
from timm_hdarts.training.schema import SEARCH_OPTION_KEYS, deserialize_recipe, serialize_recipe

# A pruned supernet must recover from each cut, and does so sooner at a higher learning rate.
METHOD_RECIPES = {"paper": SEARCH_RECIPE, "prune": replace(SEARCH_RECIPE, lr=0.1)}
PRESETS: dict[str, dict[str, Any]] = {
    "paper": {"depth": 8, "channels": 16, "epochs": SEARCH_RECIPE.epochs},
    "quick": {"depth": 5, "channels": 8, "epochs": 10, "limit": 12_800},
}


@dataclass(frozen=True, kw_only=True)
class SearchSettings(Settings):
    """The settings of `search`, besides those of `Settings`.

    Attributes:
        preset: "paper" or "quick", which gives the defaults of `depth`, `channels`, `epochs` and `limit`.
        method: "paper", or "prune" to remove candidates until the supernet is the derived network.
        ops: The candidates on each edge, as names or one comma-separated string. "prune" leaves out `none`.
        nodes: The nodes of each cell, from 2 to 8.
        holdout: The fraction of the training images that the search leaves unseen, for `select`.
        budget: The size that the genotype's network must fit.
        gamma: The weight of the entropy loss.
        sharing: "level" for separate alphas at each level, or "shared" for those of DARTS.
        order: 1 or 2, the order of the alphas' gradient.
        arch_lr: The learning rate of the alphas. By default it is the paper's, scaled up for a shorter search.
        architecture_loss: The alphas' objective, in place of the validation loss plus `gamma` times the entropy. It is
            called as `loss(validation_loss, alphas, mixing_weights)`, with the dimensions (cell type, edge, candidate).
        recipe: The training of the weights, in place of the method's. Its `epochs` replace the preset's.
    """

    preset: str = "paper"
    method: Literal["paper", "prune"] = "paper"
    ops: Sequence[str] | str = PAPER_CANDIDATES
    nodes: int = 4
    holdout: float | None = None
    budget: Budget | None = None
    gamma: float = 1.0
    sharing: Sharing = "level"
    order: int = 1
    arch_lr: float | None = None
    architecture_loss: ArchitectureLoss | None = None
    recipe: Recipe | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("preset", self.preset, PRESETS)
        require_choice("method", self.method, METHOD_RECIPES)
        require_choice("sharing", self.sharing, ("level", "shared"))
        require_choice("order", self.order, (1, 2))
        require_non_negative("gamma", self.gamma)
        require_non_negative("arch_lr", self.arch_lr)
        require_holdout(self.holdout)
        for name, kind in (("budget", Budget), ("recipe", Recipe)):
            if not isinstance(getattr(self, name), kind | None):
                raise InputError(f"{name} must be a {kind.__name__}, not {getattr(self, name)!r}")
        space = self.get_space()
        if self.budget and self.budget.num_classes is not None:  # otherwise the search sets that, and checks again
            CandidateScores(space, self.sharing, np.zeros(space.shape)).select_choices(self.budget)  # some must fit
        if self.architecture_loss is not None and not callable(self.architecture_loss):
            raise InputError(f"architecture_loss must be a function, not {self.architecture_loss!r}")
        if self.recipe and (self.recipe.aux_weight or self.recipe.drop_path):
            raise InputError("a supernet has no auxiliary head or drop path; set aux_weight and drop_path to 0")
        if self.recipe and self.recipe.auto_augment in AFFINE_POLICIES:
            raise InputError(f"a search has no {self.recipe.auto_augment} augmentation; use 'trivial' or None")
        if self.recipe and self.recipe.optimizer != "sgd":
            raise InputError(f"a search needs a recipe with optimizer='sgd', not {self.recipe.optimizer!r}")
        if self.recipe and self.recipe.muon and self.order == 2:
            raise InputError("order=2 differentiates through an SGD step, so the recipe needs muon=None")

    def get_space(self) -> SearchSpace:
        names = re.findall(r"[^\s,]+", self.ops) if isinstance(self.ops, str) else self.ops
        return SearchSpace(tuple(name for name in names if self.method == "paper" or name != "none"), self.nodes)

    def get_recipe(self) -> Recipe:
        return self.override_recipe(self.recipe or METHOD_RECIPES[self.method])

    def apply_preset(self) -> Self:
        defaults: dict[str, Any] = PRESETS[self.preset] | ({"epochs": self.recipe.epochs} if self.recipe else {})
        return replace(self, **{name: value for name, value in defaults.items() if getattr(self, name) is None})

    def serialize(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in SEARCH_OPTION_KEYS} | {
            "ops": list(self.get_space().candidates),
            "budget": self.budget and self.budget.to_dict(),
            "architecture_loss": None if self.architecture_loss is None else describe_function(self.architecture_loss),
            "recipe": self.recipe and serialize_recipe(self.get_recipe()),
        }

    @classmethod
    def deserialize(cls, stored: dict[str, Any]) -> Self:
        """Inverts `serialize`, except for `architecture_loss`, which is stored only as a description."""
        fields: dict[str, Any] = {key: stored[key] for key in SEARCH_OPTION_KEYS} | {
            "budget": stored["budget"] and Budget(**stored["budget"]),
            "architecture_loss": None,
            "recipe": stored["recipe"] and deserialize_recipe(stored["recipe"]),
        }
        return cls(**fields)
