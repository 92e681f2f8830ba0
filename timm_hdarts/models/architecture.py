"""The architecture that a state dict records, in its `wiring` entry and its shapes, which is compared on loading."""

from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from timm_hdarts.errors import GenotypeError, WeightsError
from timm_hdarts.genotype.loading import load_builtin_genotypes
from timm_hdarts.genotype.schema import CELL_NAMES, MAX_NODES, OPERATIONS, PARAMETER_FREE, CellGenotype, Edge, Genotype

_HEADER_LENGTH = 2  # the encoding and the depth
# A table follows if every node has two edges. The row of a node has two (operation + 1, input) pairs and the node's
# position in the concatenation + 1. Zeros mean absent.
_TABLE_ENCODING = 1
_TABLE_SHAPE = (len(CELL_NAMES), MAX_NODES, 5)
# Otherwise each cell follows as its concatenated states, then its nodes, each a list of (operation, input) pairs.
# Every list starts with its length.
_LIST_ENCODING = 2


def encode_architecture(genotype: Genotype, depth: int) -> list[int]:
    """Returns the values of the `wiring` buffer, each of which fits in a byte."""
    cells = genotype.cells.values()
    if all(cell.has_two_edges_per_node for cell in cells):
        return [_TABLE_ENCODING, depth, *chain.from_iterable(map(_encode_cell_table, cells))]
    return [_LIST_ENCODING, depth, *chain.from_iterable(map(_encode_cell_lists, cells))]


def create_wiring(genotype: Genotype, depth: int, device: torch.device | str | None) -> Tensor:
    return torch.tensor(encode_architecture(genotype, depth), dtype=torch.uint8, device=device)


def decode_architecture(encoded: Tensor) -> tuple[Genotype, int]:
    """Returns the genotype and depth. Any dtype is accepted, as checkpoint averaging casts everything to float."""
    values = encoded.detach().cpu().float().numpy()
    try:
        if (values != values.round()).any():
            raise GenotypeError("it looks like an average over different genotypes")
        encoding, depth, *payload = values.astype(int).tolist()
        if encoding == _TABLE_ENCODING:
            cells = [_decode_cell_table(rows) for rows in np.reshape(payload, _TABLE_SHAPE).tolist()]
        elif encoding == _LIST_ENCODING:
            remaining_values = deque(payload)
            cells = [_decode_cell_lists(remaining_values.popleft) for _ in CELL_NAMES]
        else:
            raise GenotypeError(f"it has format {encoding}, so it was altered or needs a newer timm_hdarts")
        genotype = Genotype(dict(zip(CELL_NAMES, cells, strict=True)))
        if encode_architecture(genotype, depth) != values.tolist():
            raise GenotypeError("its values were altered")
        return genotype, depth
    except (ValueError, IndexError, TypeError) as error:
        raise WeightsError(f"the genotype recorded in these weights is unreadable: {error}") from None


def infer_width_arguments(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Returns the model arguments that the first cell's tensors determine, or none if `tensors` lacks that cell."""
    weight = tensors.get("cells.0.preprocess1.1.weight")
    if weight is None or weight.ndim != 4:
        return {}
    return {
        "channels": weight.shape[0],
        "stem_channels": weight.shape[1],
        "squeeze_excite": "cells.0.se.fc1.weight" in tensors,
    }


def check_architecture(tensors: Mapping[str, Tensor], model: Any) -> None:
    """Refuses the state dict `tensors` if it is of another network than the `HdartsNet` `model`."""
    if _has_overwritten_wiring(tensors, model):
        return
    stored, stored_depth = decode_architecture(tensors["wiring"])
    differences = [
        f"cell {name} is\n    {cell}; concat {list(cell.concat)}\n  in the weights, but\n    {actual}; "
        f"concat {list(actual.concat)}\n  in the model"
        for name, cell in stored.cells.items()
        if cell != (actual := model.genotype.cells[name])
    ]
    arguments = {"depth": stored_depth} | infer_width_arguments(tensors)
    differences += [
        f"{name} is {value} in the weights, but {getattr(model, name)} in the model"
        for name, value in arguments.items()
        if value != getattr(model, name)
    ]
    if differences:
        names = [name for name, builtin in load_builtin_genotypes().items() if builtin == stored]
        genotype_argument = repr(names[0]) if names else "<the genotype they were trained with>"
        other_arguments = ", ".join(f"{name}={value}" for name, value in arguments.items())
        raise WeightsError(
            "these weights belong to another network:\n  " + "\n  ".join(differences) + "\nBuild the model with "
            f"genotype={genotype_argument}, {other_arguments}; or let `hdarts convert CHECKPOINT --out DIR` read them "
            "from the weights, and load local-dir:DIR."
        )


def _has_overwritten_wiring(tensors: Mapping[str, Tensor], model: Any) -> bool:
    """Returns whether `tensors` is a state dict of `model` whose `wiring` buffer was overwritten before it was saved.

    A moving average in floating point truncates some integers, each to the same value wherever it occurs. `to_empty`
    leaves arbitrary bytes. Only the shapes can then confirm the architecture, so those of all cells must match.
    """
    stored = tensors["wiring"].detach().cpu().float().numpy()
    expected = np.array(encode_architecture(model.genotype, model.depth))
    if stored.shape != expected.shape or (stored == expected).all() or (stored != stored.round()).any():
        return False
    is_near = np.isin(expected - stored, (0, 1))
    is_truncated = is_near.all() and len(set(zip(expected, stored, strict=True))) == len(set(expected))
    is_uninitialized = not is_near[:_HEADER_LENGTH].all()
    if not (is_truncated or is_uninitialized):
        return False
    with suppress(WeightsError):
        stored_operations = _list_weighted_operations(*decode_architecture(tensors["wiring"]))
        if stored_operations == _list_weighted_operations(model.genotype, model.depth):
            return False  # a valid record of another network with the same shapes
    stored_shapes = {name: tensor.shape for name, tensor in tensors.items() if name.startswith("cells.")}
    expected_shapes = {name: tensor.shape for name, tensor in model.cells.state_dict(prefix="cells.").items()}
    return len(model.cells) == model.depth and stored_shapes == expected_shapes


def _list_weighted_operations(genotype: Genotype, depth: int) -> tuple[list[str], int]:
    """Returns the operations that always have weights, and `depth`. Networks that differ in them differ in shapes."""
    operations = [edge.operation for cell in genotype.cells.values() for edge in cell.edges]
    return [operation for operation in operations if operation not in PARAMETER_FREE], depth


def _encode_cell_lists(cell: CellGenotype) -> list[int]:
    values = [len(cell.concat), *cell.concat, len(cell.nodes)]
    for node in cell.nodes:
        values += [len(node), *(value for operation, source in node for value in (OPERATIONS.index(operation), source))]
    return values


def _decode_cell_lists(read_value: Callable[[], int]) -> CellGenotype:
    concat = tuple(read_value() for _ in range(read_value()))
    nodes = tuple(
        tuple(Edge(OPERATIONS[read_value()], read_value()) for _ in range(read_value())) for _ in range(read_value())
    )
    return CellGenotype(nodes, concat)


def _encode_cell_table(cell: CellGenotype) -> list[int]:
    rows = np.zeros(_TABLE_SHAPE[1:], dtype=int)
    for row, node in zip(rows, cell.nodes, strict=False):
        row[:4] = [value for operation, source in node for value in (OPERATIONS.index(operation) + 1, source)]
    for position, state in enumerate(cell.concat, start=1):
        rows[state - 2, 4] = position
    return rows.ravel().tolist()


def _decode_cell_table(rows: list[list[int]]) -> CellGenotype:
    rows = [row for row in rows if row[0]]
    nodes = tuple((Edge(OPERATIONS[row[0] - 1], row[1]), Edge(OPERATIONS[row[2] - 1], row[3])) for row in rows)
    positions = sorted((row[4], state) for state, row in enumerate(rows, start=2) if row[4])
    return CellGenotype(nodes, tuple(state for _, state in positions))
