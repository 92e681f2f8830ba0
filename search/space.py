"""The search space. Alphas have the dimensions (cell type, edge, candidate)."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass

from timm_hdarts.errors import InputError, require_range
from timm_hdarts.genotype.schema import CELL_NAMES, OPERATIONS, CellGenotype, Edge, Genotype

MIN_NODES, MAX_NODES = 2, 8
PAPER_CANDIDATES = (
    "none",
    "max_pool_3x3",
    "avg_pool_3x3",
    "skip_connect",
    "sep_conv_3x3",
    "sep_conv_5x5",
    "dil_conv_3x3",
    "dil_conv_5x5",
)

Choice = tuple[int, int, int]  # an index into the alphas


@dataclass(frozen=True)
class SearchSpace:
    """The genotypes in which each node sums one candidate on each of two different edges.

    Attributes:
        candidates: The operations on each edge.
        node_count: The nodes of each cell.
    """

    candidates: tuple[str, ...] = PAPER_CANDIDATES
    node_count: int = 4

    def __post_init__(self) -> None:
        require_range("nodes", self.node_count, MIN_NODES, MAX_NODES)
        for index, name in enumerate(self.candidates):
            if name not in ("none", *OPERATIONS):
                raise InputError(f"ops has the unknown operation {name!r}; choose from none, {', '.join(OPERATIONS)}")
            if name in self.candidates[:index]:
                raise InputError(f"ops names {name} twice")
        if not self.operation_indices:
            raise InputError("ops needs at least one operation other than none")

    @functools.cached_property
    def edges(self) -> list[tuple[int, int]]:
        """The (target, source) states, node by node with the sources ascending. States 0 and 1 are the inputs."""
        return [(target, source) for target in range(2, self.node_count + 2) for source in range(target)]

    @functools.cached_property
    def node_edges(self) -> list[range]:
        """The indices of the incoming edges of each node."""
        starts = [self.edges.index((target, 0)) for target in range(2, self.node_count + 2)]
        return list(map(range, starts, [*starts[1:], len(self.edges)]))

    @property
    def operation_indices(self) -> list[int]:
        """The candidates that a genotype can contain."""
        return [index for index, name in enumerate(self.candidates) if name != "none"]

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(CELL_NAMES), len(self.edges), len(self.candidates)

    def build_genotype(self, choices: Iterable[Choice]) -> Genotype:
        nodes: list[list[list[Edge]]] = [[[] for _ in range(self.node_count)] for _ in CELL_NAMES]
        for cell, edge, candidate in choices:
            target, source = self.edges[edge]
            nodes[cell][target - 2].append(Edge(self.candidates[candidate], source))
        cells = (CellGenotype(tuple(map(tuple, cell)), tuple(range(2, self.node_count + 2))) for cell in nodes)
        return Genotype(dict(zip(CELL_NAMES, cells, strict=True)))


PAPER_SPACE = SearchSpace()
