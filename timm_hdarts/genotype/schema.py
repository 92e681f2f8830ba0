"""The genotype: five validated cells, and their JSON form."""

import json
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from timm_hdarts.errors import GenotypeError

FORMAT = 1
MAX_NODES = 16
MAX_NODE_EDGES = 32
CELL_NAMES = ("low_normal", "low_reduce", "mid_normal", "mid_reduce", "high_normal")
# Stored weights name operations by their index here, so only append.
OPERATIONS = (
    "max_pool_3x3",
    "avg_pool_3x3",
    "skip_connect",
    "sep_conv_3x3",
    "sep_conv_5x5",
    "dil_conv_3x3",
    "dil_conv_5x5",
    "sep_conv_7x7",
    "conv_7x1_1x7",
)
PARAMETER_FREE = OPERATIONS[:3]


class Edge(NamedTuple):
    operation: str
    source: int


@dataclass(frozen=True)
class CellGenotype:
    """States 0 and 1 are the inputs; `nodes[i]` sums one or more edges into state `i + 2`."""

    nodes: tuple[tuple[Edge, ...], ...]
    concat: tuple[int, ...]

    @property
    def edges(self) -> list[Edge]:
        return [edge for node in self.nodes for edge in node]

    @property
    def has_two_edges_per_node(self) -> bool:
        return all(len(node) == 2 for node in self.nodes)

    def count(self, *operations: str) -> int:
        return sum(edge.operation in operations for edge in self.edges)

    def to_dict(self) -> dict[str, Any]:
        return {"nodes": [[list(edge) for edge in node] for node in self.nodes], "concat": list(self.concat)}

    def __str__(self) -> str:
        return "; ".join(map(format_node, self.nodes))


@dataclass(frozen=True)
class Genotype:
    """The cells of a network, by name. Genotypes with the same cells are equal, whatever their provenance."""

    cells: Mapping[str, CellGenotype]
    provenance: Mapping[str, Any] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        _check_keys(self.cells, "the genotype", "cell", required=CELL_NAMES)
        for name, cell in self.cells.items():
            _check_cell(name, cell)
        object.__setattr__(self, "cells", {name: self.cells[name] for name in CELL_NAMES})

    def __hash__(self) -> int:
        return hash(tuple(self.cells.values()))

    @classmethod
    def from_dict(cls, data: object) -> Self:
        version = data.get("format") if isinstance(data, Mapping) else None
        if _is_integer(version) and version != FORMAT:
            raise GenotypeError(
                f"the genotype has format {version}, and this release reads format {FORMAT}; "
                "a newer format needs a newer timm_hdarts"
            )
        fields = _check_keys(data, "the genotype", "key", required=("format", "cells"), optional=("provenance",))
        if not _is_integer(version):
            raise GenotypeError(f'"format" must be the number {FORMAT}, not {reprlib.repr(version)}')
        provenance = fields.get("provenance") or {}
        if not isinstance(provenance, Mapping):
            raise GenotypeError(f'"provenance" must be an object, not {reprlib.repr(provenance)}')
        cells = _check_keys(fields["cells"], '"cells"', "cell", required=CELL_NAMES)
        return cls({name: _read_cell(name, cell) for name, cell in cells.items()}, provenance)

    def to_dict(self, provenance: bool = True) -> dict[str, Any]:
        data = {"format": FORMAT, "cells": {name: cell.to_dict() for name, cell in self.cells.items()}}
        return data | {"provenance": dict(self.provenance)} if provenance and self.provenance else data

    def to_json(self) -> str:
        """Returns JSON with one node per line, which reads and diffs well."""
        cells = ",\n".join(
            f'    "{name}": {{\n      "nodes": [\n'
            + ",\n".join(f"        {json.dumps(node)}" for node in cell.nodes)
            + f'\n      ],\n      "concat": {json.dumps(cell.concat)}\n    }}'
            for name, cell in self.cells.items()
        )
        provenance = json.dumps(dict(self.provenance), indent=2).replace("\n", "\n  ")
        return f'{{\n  "format": {FORMAT},\n  "cells": {{\n{cells}\n  }},\n  "provenance": {provenance}\n}}\n'


def format_node(edges: tuple[Edge, ...]) -> str:
    return " + ".join(f"{operation}({source})" for operation, source in edges)


def is_reduction(cell_name: str) -> bool:
    return cell_name.endswith("reduce")


def _is_integer(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _check_keys(
    data: object, location: str, noun: str, required: tuple[str, ...], optional: tuple[str, ...] = ()
) -> Mapping[str, Any]:
    choices = ", ".join(required + optional)
    if not isinstance(data, Mapping):
        raise GenotypeError(f"{location} must be an object with {choices}, not {reprlib.repr(data)}")
    errors = [f"lacks the {noun} {key}" for key in required if key not in data]
    errors += [f"has the unknown {noun} {reprlib.repr(key)}" for key in data if key not in required + optional][:3]
    if errors:
        raise GenotypeError(f"{location} {' and '.join(errors)}; the {noun}s are {choices}")
    return data


def _check_sequence(value: object, location: str, expected: str, length: int | None = None) -> tuple[Any, ...]:
    if not isinstance(value, list | tuple) or length not in (None, len(value)):
        raise GenotypeError(f"{location} must be {expected}, not {reprlib.repr(value)}")
    return tuple(value)


def _read_cell(name: str, data: object) -> CellGenotype:
    fields = _check_keys(data, f"cell {name}", "key", required=("nodes", "concat"))
    nodes = tuple(
        tuple(
            Edge(
                *_check_sequence(edge, f"cell {name}, node {state}, edge {edge_number}", "[operation, input]", length=2)
            )
            for edge_number, edge in enumerate(
                _check_sequence(node, f"cell {name}, node {state}", "a list of edges"), start=1
            )
        )
        for state, node in enumerate(_check_sequence(fields["nodes"], f"cell {name}: nodes", "a list"), start=2)
    )
    return CellGenotype(nodes, _check_sequence(fields["concat"], f"cell {name}: concat", "a list of nodes"))


def _check_cell(name: str, cell: CellGenotype) -> None:
    if not 1 <= len(cell.nodes) <= MAX_NODES:
        raise GenotypeError(f"cell {name} has {len(cell.nodes)} nodes; it needs from 1 to {MAX_NODES}")
    for state, node in enumerate(cell.nodes, start=2):
        if not 1 <= len(node) <= MAX_NODE_EDGES:
            raise GenotypeError(f"cell {name}, node {state} has {len(node)} edges; it needs from 1 to {MAX_NODE_EDGES}")
        for edge_number, (operation, source) in enumerate(node, start=1):
            location = f"cell {name}, node {state}, edge {edge_number}"
            if operation not in OPERATIONS:
                reason = "exists only during a search" if operation == "none" else "is not an operation"
                choices = ", ".join(OPERATIONS)
                raise GenotypeError(f"{location}: {reprlib.repr(operation)} {reason}; choose from {choices}")
            if not _is_integer(source) or not 0 <= source < state:
                choices = ", ".join(map(str, range(state)))
                raise GenotypeError(
                    f"{location}: input {reprlib.repr(source)} does not exist yet; choose from {choices}"
                )
    states = range(2, len(cell.nodes) + 2)
    is_valid = all(_is_integer(state) and state in states for state in cell.concat)
    if not cell.concat or not is_valid or len(set(cell.concat)) < len(cell.concat):
        raise GenotypeError(
            f"cell {name}: concat is {reprlib.repr(list(cell.concat))}; "
            f"choose one or more different nodes from {', '.join(map(str, states))}"
        )
