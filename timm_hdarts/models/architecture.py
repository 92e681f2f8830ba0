"""The genotype and depth as a small tensor: the `wiring` entry of a state dict, which is compared on loading."""

from collections import deque
from collections.abc import Callable
from itertools import chain

import numpy as np
from torch import Tensor

from timm_hdarts.errors import GenotypeError, WeightsError
from timm_hdarts.genotype.loading import load_builtin_genotypes
from timm_hdarts.genotype.schema import CELL_NAMES, MAX_NODES, OPERATIONS, CellGenotype, Edge, Genotype

# The first value is the encoding, and the second the depth.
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
            raise GenotypeError(f"it has format {encoding}, which needs a newer timm_hdarts")
        return Genotype(dict(zip(CELL_NAMES, cells, strict=True))), depth
    except (ValueError, IndexError, TypeError) as error:
        raise WeightsError(f"the genotype recorded in these weights is unreadable: {error}") from None


def check_architecture(encoded: Tensor, genotype: Genotype, depth: int, stored_channels: int) -> None:
    """Refuses weights of another genotype or depth, whose shapes may still fit."""
    stored, stored_depth = decode_architecture(encoded)
    differences = [
        f"cell {name} is\n    {cell}; concat {list(cell.concat)}\n  in the weights, but\n    {actual}; "
        f"concat {list(actual.concat)}\n  in the model"
        for name, cell in stored.cells.items()
        if cell != (actual := genotype.cells[name])
    ]
    if stored_depth != depth:
        differences.append(f"the depth is {stored_depth} in the weights, but {depth} in the model")
    if differences:
        names = [name for name, builtin in load_builtin_genotypes().items() if builtin == stored]
        argument = repr(names[0]) if names else "<the genotype they were trained with>"
        raise WeightsError(
            "these weights belong to another network:\n  " + "\n  ".join(differences) + "\nBuild the model with "
            f"genotype={argument}, depth={stored_depth}, channels={stored_channels}; or let `hdarts convert CHECKPOINT "
            "--out DIR` read them from the weights, and load local-dir:DIR."
        )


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
