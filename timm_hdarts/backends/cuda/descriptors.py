"""The schemas of the launch descriptors, which the planners pack and the kernels load by field name.

A launch runs many tasks of one kernel, one for each index of the third grid axis. Each task is described by one row of
int32 values, in the field order of its schema. Fields have the same meaning in all schemas:

    source, output              Activations before normalization.
    source_bn, output_bn, bn    BatchNorm coefficients.
    grad_output                 The gradient of the normalized output, to be multiplied by the sum coefficient, if any.
    grad_input                  The gradient of the normalized source, which the task overwrites.
    coefficient_index           The index of a sum coefficient, or NULL_OFFSET for 1.
    batch_size, height, width   The shape of the source.
    pixel_count, image_pixels   The number of pixels in the batch, and in one image.
    tiles_per_program           The number of tiles that each program processes in sequence.
    moments                     Each program's mean and sum of squared deviations, or NULL_OFFSET if not needed.
"""

from typing import Any, NamedTuple, TypeAlias

LANES = 8  # channels in a block; a vector is one block of one pixel
NULL_OFFSET = -1  # an absent buffer or coefficient

# The fields of a program's partial sums over a gradient: of grad, of grad * (x - mean), and of grad * normalized
# without the sum coefficient, which is that coefficient's gradient.
GRAD_SUM_FIELD_COUNT = 3
GRAD_SUM, GRAD_DOT, GRAD_COEFFICIENT = range(GRAD_SUM_FIELD_COUNT)

# A planner passes a `BufferView` or NULL_OFFSET, and a kernel loads the offset in its address space, in vectors.
BufferField: TypeAlias = Any


class PointwiseForward(NamedTuple):
    source: BufferField
    source_bn: BufferField
    relu: int
    weight: BufferField
    pixel_count: int
    input_blocks: int
    output_blocks: int
    output: BufferField
    moments: BufferField


class PointwiseBackward(NamedTuple):
    source: BufferField
    source_bn: BufferField
    relu: int
    weight: BufferField
    pixel_count: int
    input_blocks: int
    output_blocks: int
    output: BufferField
    output_bn: BufferField
    grad_output: BufferField
    coefficient_index: int
    image_pixels: int
    tiles_per_program: int
    grad_input: BufferField
    grad_weight: BufferField  # partial sums as [program][output channel][input channel]


class DepthwiseForward(NamedTuple):
    source: BufferField
    source_bn: BufferField
    weight: BufferField
    batch_size: int
    height: int
    width: int
    output: BufferField


class DepthwiseBackward(NamedTuple):
    source: BufferField
    source_bn: BufferField
    weight: BufferField
    batch_size: int
    height: int
    width: int
    grad_output: BufferField
    tiles_per_program: int
    grad_input: BufferField
    grad_sums: BufferField  # partial sums over `grad_input`, for the source's BatchNorm
    grad_weight: BufferField  # partial sums as [block][program][tap][lane]


class PoolForward(NamedTuple):
    source: BufferField
    source_bn: BufferField
    batch_size: int
    height: int
    width: int
    output: BufferField
    argmax: BufferField  # the tap of each maximum
    moments: BufferField


class PoolBackward(NamedTuple):
    output: BufferField
    output_bn: BufferField
    batch_size: int
    height: int
    width: int
    argmax: BufferField
    grad_output: BufferField
    coefficient_index: int
    grad_input: BufferField


class GlobalPoolForward(NamedTuple):
    source: BufferField
    source_bn: BufferField
    image_pixels: int
    output: BufferField


class GlobalPoolBackward(NamedTuple):
    image_pixels: int
    grad_output: BufferField
    grad_input: BufferField


class ChannelGateForward(NamedTuple):
    source: BufferField
    source_bn: BufferField
    image_pixels: int
    logits: BufferField
    output: BufferField


class ChannelGateBackward(NamedTuple):
    source: BufferField
    source_bn: BufferField
    image_pixels: int
    logits: BufferField
    grad_output: BufferField
    grad_logits: BufferField
    grad_input: BufferField


class Im2col(NamedTuple):
    source: BufferField
    source_bn: BufferField
    relu: int
    batch_size: int
    height: int
    width: int
    row_step: int
    column_step: int
    output: BufferField
    tap_row: int
    tap_column: int


class Col2im(NamedTuple):
    """It is followed by `tap_count` `Tap` entries."""

    source: BufferField
    source_bn: BufferField
    relu: int
    batch_size: int
    height: int
    width: int
    row_step: int
    column_step: int
    grad_input: BufferField
    grad_output: BufferField
    tap_count: int


class Tap(NamedTuple):
    row: int
    column: int


class SumHeader(NamedTuple):
    """It is followed by `term_count` `SumOperand` entries, padded to a multiple of BLOCK_TERMS."""

    output: BufferField
    pixel_count: int
    image_pixels: int
    term_count: int


class SumOperand(NamedTuple):
    source: BufferField
    source_bn: BufferField
    coefficient_index: int


class BatchNormForward(NamedTuple):
    bn: BufferField
    channels: int
    running_mean: int  # this and the next two are element offsets in the state space
    running_var: int
    momentum_and_eps: int
    moments: BufferField
    pixel_count: int
    pixels_per_program: int  # of the kernel that wrote `moments`


class BatchNormBackward(NamedTuple):
    bn: BufferField
    grad_sums: BufferField
    program_count: int  # of the kernel that wrote `grad_sums`
    pixel_count: int
    use_batch_stats: int
    grad_parameters: BufferField  # [block][weight, bias][lane]


class GradReduction(NamedTuple):
    source: BufferField
    source_bn: BufferField
    grad_output: BufferField
    coefficient_index: int
    pixel_count: int
    image_pixels: int
    tiles_per_program: int
    grad_sums: BufferField


class PartialSumReduction(NamedTuple):
    partial_sums: BufferField  # [block][program][vector]
    program_count: int
    vector_count: int
    totals: BufferField  # [block][vector]


def format_schemas() -> str:
    """Returns the name and the fields of every schema in this module."""
    schemas = [value for value in globals().values() if isinstance(value, type) and issubclass(value, tuple)]
    return "; ".join(f"{schema.__name__}({', '.join(vars(schema)['_fields'])})" for schema in schemas)
