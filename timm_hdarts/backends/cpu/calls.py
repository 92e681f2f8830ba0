"""A planned kernel call, whose symbolic arguments are resolved to addresses at run time."""

from enum import IntEnum
from typing import Any, NamedTuple

from timm_hdarts.backends.compiler.memory_planner import Buffer


class AddressSpace(IntEnum):
    """The base that an argument's offset is added to at run time."""

    IMMEDIATE = 0  # the base is 0
    BATCH_SIZE = 1  # this and the next two are run-time scalars, not addresses
    WORKER_COUNT = 2
    WORKER_STRIDE = 3
    SHARED = 4  # packed weights and BatchNorm coefficients; zero-initialized
    ACCUMULATORS = 5  # per worker: sums over its images; each pass first zeroes those that it uses
    SCRATCH = 6  # per worker: activations that live within one stage, and stay in the cache
    SAVED = 7  # per image: activations that outlive a stage
    NEXT_SAVED = 8  # SAVED of the next image, for prefetching
    COEFFICIENTS = 9  # per image: the sum coefficients
    GRAD_COEFFICIENTS = 10
    GRAD_PARAMETERS = 11
    INPUT = 12
    GRAD_INPUT = 13
    TENSORS = 14  # one space for each output (its gradient in the backward pass), then for each of the graph's tensors


class ParallelMode(IntEnum):
    """How a stage is distributed over the workers."""

    PER_CALL = 0  # each call runs once, in any order
    PER_IMAGE = 1  # the calls run in order for each image
    PER_WORKER = 2  # the calls run in order once for each worker that has images
    TASK = 3  # the calls run in order on one worker, for the only image, once the task's predecessors have finished


class Address(NamedTuple):
    """A byte offset into an address space, or into a per-image buffer that the memory planner locates later."""

    base: Buffer[AddressSpace] | int
    offset: int = 0
    num_bytes: int = 0  # the size of the data at this address, for prefetching
    is_weight: bool = False  # whether the previous matrix product prefetches it

    def add_offset(self, offset: int, num_bytes: int = 0) -> "Address":
        """Returns the address of a range of `num_bytes` that starts `offset` bytes after this address."""
        return Address(self.base, self.offset + offset, num_bytes, self.is_weight)


Argument = Address | int
Arguments = tuple[Argument, ...]
Call = tuple[Any, Arguments]  # a kernel and its arguments
