"""Assigns the reads of memory-bound kernels to earlier compute-bound kernels, which prefetch them."""

from timm_hdarts.backends.compiler.memory_planner import Buffer
from timm_hdarts.backends.cpu.calls import Address, AddressSpace, Arguments, Call
from timm_hdarts.backends.cpu.kernels import convolution, sparse_matmul

_PRODUCT_KERNELS = {*convolution.POINTWISE_CONV_KERNELS.values(), *sparse_matmul.SPARSE_MATMUL_KERNELS.values()}
_PREFETCHING_KERNELS = convolution.PREFETCHING_KERNELS | _PRODUCT_KERNELS
_RANGES_PER_CALL = 2
_MAX_LOOKAHEAD_CALLS = 16
_MAX_PREFETCH_BYTES = 256 * 1024  # more would evict the activations in use from the cache


def assign_prefetches(calls: list[Call], prefetch_activations: bool = True) -> list[Arguments]:
    """Returns the prefetch arguments of each call, which are () for a kernel that takes none.

    Args:
        calls: The calls that one worker runs in order, after memory planning.
        prefetch_activations: Whether the calls repeat for each image, and read saved activations from main memory.
    """
    ranges: dict[int, list[Address]] = {i: [] for i, (kernel, _) in enumerate(calls) if kernel in _PREFETCHING_KERNELS}
    _assign_weights(calls, ranges)
    if prefetch_activations:
        _assign_activations(calls, ranges)
    return [_create_arguments(ranges[index]) if index in ranges else () for index in range(len(calls))]


def _assign_weights(calls: list[Call], ranges_by_call: dict[int, list[Address]]) -> None:
    previous_ranges: list[Address] = []
    for index, (kernel, arguments) in enumerate(calls):
        previous_ranges += [argument for argument in arguments if isinstance(argument, Address) and argument.is_weight]
        if kernel in _PRODUCT_KERNELS:
            previous_ranges = ranges_by_call[index]


def _assign_activations(calls: list[Call], ranges_by_call: dict[int, list[Address]]) -> None:
    prefetchers, visited, preceding_count = list(ranges_by_call.values()), set[Address](), 0
    lookahead = min(_MAX_LOOKAHEAD_CALLS, len(prefetchers))
    for index, (_, arguments) in enumerate(calls):
        for argument in arguments:
            if not isinstance(argument, Address) or not isinstance(buffer := argument.base, Buffer):
                continue
            if buffer.space != AddressSpace.SAVED or argument in visited:
                continue
            visited.add(argument)
            # A negative index selects one of the last calls for the previous image.
            for prefetcher_index in range(preceding_count - 1, preceding_count - 1 - lookahead, -1):
                if len(ranges := prefetchers[prefetcher_index]) < _RANGES_PER_CALL:
                    space = AddressSpace.SAVED if prefetcher_index >= 0 else AddressSpace.NEXT_SAVED
                    ranges.append(Address(space, buffer.offset + argument.offset, argument.num_bytes))
                    break
        preceding_count += index in ranges_by_call


def _create_arguments(ranges: list[Address]) -> Arguments:
    if not ranges:
        return 0, 0, 0
    if len(ranges) == 1:
        half_bytes = ranges[0].num_bytes // 2
        ranges = [ranges[0].add_offset(offset, half_bytes) for offset in (0, half_bytes)]
    return ranges[0], ranges[1], min(_MAX_PREFETCH_BYTES, max(address.num_bytes for address in ranges))
