"""A limit on the size of one network, and what each choice of a search space adds to that network."""

import functools
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from timm_hdarts.errors import InputError, require_range
from timm_hdarts.genotype.schema import CELL_NAMES, CellGenotype, Edge, Genotype
from timm_hdarts.models.complexity import ModelComplexity, compute_network_complexity
from timm_hdarts.models.registry import DATA_CFGS, SIZES
from timm_hdarts.search.space import SearchSpace
from timm_hdarts.training.config import require_choice

MAX_LIMIT = 10**18
_OPTIONAL_FIELDS = ("stem_channels", "squeeze_excite")
_FREE_OPERATION = "max_pool_3x3"  # it has no parameters and no mult-adds


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Limits on the network that will be trained. A size that is None is that of the stem's standard network.

    Attributes:
        max_mult_adds: The limit on the mult-adds for one image.
        max_params: The limit on the parameters, without the auxiliary head.
        stem: "imagenet" or "cifar".
        depth: The number of cells.
        channels: The width of the first level.
        img_size: The side of an image in pixels.
        num_classes: The number of logits. By default a search takes it from its data; see `resolve_classes`.
        stem_channels: The width of the stem's output.
        squeeze_excite: Whether the network has squeeze-and-excitation.
    """

    max_mult_adds: int | None = None
    max_params: int | None = None
    stem: str = "imagenet"
    depth: int | None = None
    channels: int | None = None
    img_size: int | None = None
    num_classes: int | None = None
    stem_channels: int | None = None
    squeeze_excite: bool = False

    def __post_init__(self) -> None:
        if not self.limits:
            raise InputError("the network's size applies only to a budget; give --max-mult-adds or --max-params")
        for name, limit in self.limits.items():
            require_range(f"max_{name}", limit, 0, MAX_LIMIT)
        require_choice("stem", self.stem, list(SIZES))
        require_choice("squeeze_excite", self.squeeze_excite, (False, True))
        defaults = SIZES[self.stem] | {"img_size": DATA_CFGS[self.stem]["input_size"][-1]}
        for name, value in defaults.items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, value)

    @property
    def limits(self) -> dict[str, int]:
        """The limits that are set, by field of `ModelComplexity`."""
        limits = {"mult_adds": self.max_mult_adds, "params": self.max_params}
        return {name: limit for name, limit in limits.items() if limit is not None}

    @property
    def is_mobile_network(self) -> bool:
        """Whether only the limits are given, so that they apply to the standard ImageNet network."""
        return self == Budget(max_mult_adds=self.max_mult_adds, max_params=self.max_params)

    def resolve_classes(self, class_count: int | None) -> Self:
        """Returns the budget with `num_classes` set, unless it already is.

        Args:
            class_count: The classes of the searched data, or None for those of the stem's standard network. The
                standard ImageNet network never counts fewer than its own.
        """
        if self.num_classes is not None:
            return self
        standard_count = DATA_CFGS[self.stem]["num_classes"]
        class_count = class_count or standard_count
        return replace(self, num_classes=max(class_count, standard_count) if self.is_mobile_network else class_count)

    def compute_complexity(self, genotype: Genotype) -> ModelComplexity:
        sizes = {name: value for name, value in vars(self.resolve_classes(None)).items() if not name.startswith("max_")}
        return compute_network_complexity(genotype, **sizes)

    def to_dict(self) -> dict[str, Any]:
        """Returns the stored form, which has the last two fields only if they are set."""
        return {name: value for name, value in asdict(self).items() if value or name not in _OPTIONAL_FIELDS}

    def format_network(self) -> str:
        stem_width = f" of {self.stem_channels} channels" if self.stem_channels else ""
        gates = "squeeze-and-excitation, " if self.squeeze_excite else ""
        return (
            f"{self.stem} stem{stem_width}, {self.depth} cells, {self.channels} channels, {gates}{self.img_size} px, "
            f"{self.resolve_classes(None).num_classes} classes"
        )


class ChoiceCosts(NamedTuple):
    """The last dimension of each array is that of `Budget.limits`."""

    limits: np.ndarray
    fixed: np.ndarray  # of everything but the edges
    choices: np.ndarray  # by cell type, edge and candidate, summed over the network's cells of that type


@functools.lru_cache(maxsize=8)
def compute_choice_costs(space: SearchSpace, budget: Budget) -> ChoiceCosts:
    """Measures each choice as the growth of a network in which every other edge is free."""

    def count_network(cell_name: str, edge: Edge) -> np.ndarray:
        node, concat = (Edge(_FREE_OPERATION, 0), Edge(_FREE_OPERATION, 1)), tuple(range(2, space.node_count + 2))
        cells = dict.fromkeys(CELL_NAMES, CellGenotype((node,) * space.node_count, concat))
        cells[cell_name] = CellGenotype((node,) * (space.node_count - 1) + ((node[0], edge),), concat)
        complexity = budget.compute_complexity(Genotype(cells))
        return np.array([getattr(complexity, name) for name in budget.limits])

    fixed = count_network(CELL_NAMES[0], Edge(_FREE_OPERATION, 1))
    costs = np.zeros((*space.shape, len(fixed)), np.int64)
    reads_input = np.array([source < 2 for _, source in space.edges])  # only these edges can have a stride
    for cell, cell_name in enumerate(CELL_NAMES):
        for candidate in space.operation_indices:
            for source, mask in ((1, reads_input), (2, ~reads_input)):
                costs[cell, mask, candidate] = (
                    count_network(cell_name, Edge(space.candidates[candidate], source)) - fixed
                )
    return ChoiceCosts(np.array(list(budget.limits.values())), fixed, costs)
