"""Weighted sums of activations and of gradients, and the reduction of per-program partial sums."""

import triton
import triton.language as tl

from timm_hdarts.backends.cuda.descriptors import PartialSumReduction, SumHeader, SumOperand
from timm_hdarts.backends.cuda.kernels.common import (
    LANES,
    SCALE,
    SHIFT,
    get_block_offsets,
    get_channel_block_ptr,
    get_pointer,
    jit_kernel,
    load_bn_coefficient,
    load_descriptor,
    load_float32,
    load_sum_coefficient,
)


@triton.jit
def _get_operand(fields: tl.tuple, TERM: tl.constexpr) -> SumOperand:
    """Returns entry `TERM` of the consecutive `SumOperand` entries in `fields`."""
    operand_fields = ()
    for index in tl.static_range(len(SumOperand._fields)):
        operand_fields += (fields[TERM * len(SumOperand._fields) + index],)
    return SumOperand(*operand_fields)  # type: ignore[call-arg]  # mypy infers an empty tuple


@triton.jit
def _compute_weighted_sum(
    descriptor_ptr: tl.tensor,
    descriptor_stride: tl.tensor,
    space_ptr: tl.tensor,
    param_ptr: tl.tensor,
    coefficient_ptr: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_TERMS: tl.constexpr,
    PER_IMAGE: tl.constexpr,
) -> None:
    """Loads `BLOCK_TERMS` terms before it uses any, to overlap their latencies. `param_ptr=None` skips BatchNorm."""
    OPERAND_FIELDS: tl.constexpr = len(SumOperand._fields)
    task = SumHeader(*load_descriptor(descriptor_ptr, descriptor_stride, len(SumHeader._fields)))
    pixel_count = task.pixel_count
    pixel = get_block_offsets(tl.program_id(0), BLOCK_M)[:, None]
    accumulator = tl.zeros((BLOCK_M, LANES), tl.float32)
    for first_term in range(0, task.term_count, BLOCK_TERMS):
        operands_ptr = descriptor_ptr + len(SumHeader._fields) + OPERAND_FIELDS * first_term
        fields, values = load_descriptor(operands_ptr, descriptor_stride, OPERAND_FIELDS * BLOCK_TERMS), ()
        for term in tl.static_range(BLOCK_TERMS):
            operand = _get_operand(fields, term)
            mask = (pixel < pixel_count) & (first_term + term < task.term_count)
            x_ptr = get_channel_block_ptr(space_ptr, operand.source, pixel_count)
            values += (tl.load(x_ptr + pixel * LANES, mask=mask, other=0.0),)
        for term in tl.static_range(BLOCK_TERMS):
            operand = _get_operand(fields, term)
            value = values[term].to(tl.float32)
            if param_ptr is not None:
                value *= load_bn_coefficient(param_ptr, operand.source_bn, SCALE)
                value += load_bn_coefficient(param_ptr, operand.source_bn, SHIFT)
            accumulator += value * load_sum_coefficient(
                coefficient_ptr, operand.coefficient_index, pixel, pixel_count, task.image_pixels, PER_IMAGE
            )
    output_ptr = get_channel_block_ptr(space_ptr, task.output, pixel_count)
    tl.store(output_ptr + pixel * LANES, accumulator, mask=pixel < pixel_count)


@jit_kernel
def weighted_sum_kernel(
    descriptor_ptr: tl.tensor,
    descriptor_stride: tl.tensor,
    activation_ptr: tl.tensor,
    param_ptr: tl.tensor,
    coefficient_ptr: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_TERMS: tl.constexpr,
    PER_IMAGE: tl.constexpr,
) -> None:
    """Computes a weighted sum of normalized activations."""
    _compute_weighted_sum(
        descriptor_ptr, descriptor_stride, activation_ptr, param_ptr, coefficient_ptr, BLOCK_M, BLOCK_TERMS, PER_IMAGE
    )


@jit_kernel
def sum_grads_kernel(
    descriptor_ptr: tl.tensor,
    descriptor_stride: tl.tensor,
    grad_ptr: tl.tensor,
    coefficient_ptr: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_TERMS: tl.constexpr,
    PER_IMAGE: tl.constexpr,
) -> None:
    """Computes a weighted sum of gradients."""
    _compute_weighted_sum(
        descriptor_ptr, descriptor_stride, grad_ptr, None, coefficient_ptr, BLOCK_M, BLOCK_TERMS, PER_IMAGE
    )


@jit_kernel
def reduce_partial_sums_kernel(
    descriptor_ptr: tl.tensor,
    descriptor_stride: tl.tensor,
    workspace_ptr: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Reduces a [block][program][column] array over its programs. BLOCK_M tiles those, and BLOCK_N the columns."""
    task = PartialSumReduction(*load_descriptor(descriptor_ptr, descriptor_stride, len(PartialSumReduction._fields)))
    program_count, vector_count = task.program_count, task.vector_count
    column, block = get_block_offsets(tl.program_id(0), BLOCK_N)[None, :], tl.program_id(1)
    accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for chunk in range(tl.cdiv(program_count, BLOCK_M)):
        program = get_block_offsets(chunk, BLOCK_M)[:, None]
        sums_ptr = get_pointer(workspace_ptr, task.partial_sums + block * program_count * vector_count)
        sums_ptr += program * vector_count * LANES + column
        accumulator += load_float32(sums_ptr, (program < program_count) & (column < vector_count * LANES))
    totals_ptr = get_pointer(workspace_ptr, task.totals + block * vector_count)
    tl.store(totals_ptr + column, tl.sum(accumulator, 0)[None, :], mask=column < vector_count * LANES)
