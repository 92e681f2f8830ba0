"""Assigns offsets to buffers, so that buffers with disjoint lifetimes share memory."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from timm_hdarts.backends.compiler.layout import round_up

SpaceT = TypeVar("SpaceT")
Lifetime = tuple[int, int]  # the first and the last time step that use a buffer, both inclusive


@dataclass(eq=False)
class Buffer(Generic[SpaceT]):
    """A range of one of a target's address spaces. The target defines the unit of `size` and `offset`."""

    space: SpaceT
    size: int
    offset: int = 0


def plan_memory(
    lifetimes: Mapping[Buffer[SpaceT], Lifetime], space: SpaceT, alignment: int = 1, reuse_larger: bool = False
) -> int:
    """Sets the offset of each buffer in an address space, and returns the size of that space.

    A buffer reuses the most recently freed range of the same size, which is the most likely to be in the cache.

    Args:
        lifetimes: The lifetime of each buffer. Its order breaks ties within a time step.
        space: The address space to plan. Buffers in other spaces are ignored.
        alignment: Each offset is a multiple of this value.
        reuse_larger: Whether a buffer that finds no such range takes the smallest larger one. That suits a forward
            pass by itself, whose buffers are short-lived and shrink from one level to the next.
    """
    allocations: dict[int, list[Buffer[SpaceT]]] = defaultdict(list)
    releases: dict[int, list[Buffer[SpaceT]]] = defaultdict(list)
    for buffer, (first_use, last_use) in lifetimes.items():
        if buffer.space == space:
            allocations[first_use].append(buffer)
            releases[last_use].append(buffer)
    free_offsets: dict[int, list[int]] = defaultdict(list)  # by range size
    range_sizes: dict[Buffer[SpaceT], int] = {}
    space_size = 0
    for time_step in sorted(allocations.keys() | releases.keys()):
        for buffer in allocations.get(time_step, ()):
            range_size = buffer.size
            if reuse_larger and not free_offsets[range_size]:
                larger_sizes = [size for size, offsets in free_offsets.items() if offsets and size > range_size]
                range_size = min(larger_sizes, default=range_size)
            range_sizes[buffer] = range_size
            if offsets := free_offsets[range_size]:
                buffer.offset = offsets.pop()
            else:
                buffer.offset = space_size
                space_size += round_up(buffer.size, alignment)
        for buffer in releases.get(time_step, ()):
            free_offsets[range_sizes[buffer]].append(buffer.offset)
    return space_size
