"""Evaluates a graph with PyTorch operators, for the backward passes that the fused kernels cannot run.

It reads only the graph and the tensors that it is given. The modules may have changed since the forward pass, as they
do under `torch.func.functional_call` or after `model.train()`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from timm_hdarts.backends.compiler.ir import (
    ChannelGate,
    Filter,
    GlobalPool,
    Graph,
    Offset,
    ParameterSlice,
    Pool,
    TensorNode,
    WeightedSum,
)


def evaluate_graph(graph: Graph, images: Tensor, coefficients: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns the outputs of a graph. It does not update the running statistics of BatchNorm.

    Args:
        graph: The graph to evaluate.
        images: The input batch.
        coefficients: The sum coefficients, with one row for each image.
        tensors: The parameters and buffers, in the order of `Guards.list_tensors`.
    """
    values = {graph.input: images}

    def get_value(node: TensorNode) -> Tensor:
        return torch.cat([values[source] for source in node.concat_inputs], 1) if node.concat_inputs else values[node]

    def get_slice(parameter: ParameterSlice) -> Tensor:
        flat = tensors[parameter.tensor_index].flatten()
        return flat[parameter.start : parameter.start + parameter.numel].view(parameter.shape)

    def apply_filter(x: Tensor, conv_filter: Filter, stride: Offset) -> Tensor:
        return _apply_conv(x, get_slice(conv_filter.weight), conv_filter.taps, stride)

    def set_normalized(node: TensorNode, x: Tensor) -> None:
        if (norm := node.norm) is not None:
            weight, bias = (
                torch.cat(list(map(get_slice, slices))) if slices else None for slices in (norm.weight, norm.bias)
            )
            if norm.running_stats is not None:
                mean, variance = (None, None) if norm.use_batch_stats else map(get_slice, norm.running_stats)
                x = functional.batch_norm(x, mean, variance, weight, bias, norm.use_batch_stats, eps=norm.eps)
            elif bias is not None:
                x = x + bias[:, None, None]
        values[node] = x

    for operation in graph.operations:
        if isinstance(operation, WeightedSum):
            terms = [
                get_value(node) * (1 if index is None else coefficients[:, index, None, None, None])
                for node, index in operation.terms
            ]
            values[operation.output] = sum(terms[1:], terms[0])
        elif isinstance(operation, GlobalPool):
            values[operation.output] = get_value(operation.source).mean((2, 3), keepdim=True)
        elif isinstance(operation, ChannelGate):
            values[operation.output] = get_value(operation.source) * get_value(operation.logits).sigmoid()
        elif isinstance(operation, Pool):
            x = get_value(operation.source)
            if operation.is_max:
                x = functional.max_pool2d(x, 3, operation.stride, 1)
            else:
                x = functional.avg_pool2d(x, 3, operation.stride, 1, count_include_pad=False)
            set_normalized(operation.output, x)
        else:
            source = get_value(operation.source).relu() if operation.relu else get_value(operation.source)
            for conv in operation.convs:
                x, stride = source, operation.stride
                if conv.depthwise is not None:
                    x, stride = apply_filter(x, conv.depthwise, stride), (1, 1)
                outputs = [apply_filter(x, dense, stride) for dense in conv.dense_filters]
                set_normalized(conv.output, torch.cat(outputs, 1))
    return [get_value(node) for node in graph.outputs]


def _apply_conv(x: Tensor, weight: Tensor, taps: Sequence[Offset], stride: Offset) -> Tensor:
    (top, left), (bottom, right) = taps[0], taps[-1]
    if taps != ((0, 0),):
        x = functional.pad(x, (-left, right, -top, bottom))
    if len(taps) == 1:  # see FactorizedReduce for why a 1x1 convolution takes its stride by slicing
        x, stride = x[:, :, :: stride[0], :: stride[1]], (1, 1)
    extents = zip((bottom - top, right - left), weight.shape[2:], strict=True)
    dilation = [extent // (size - 1) if size > 1 else 1 for extent, size in extents]
    return functional.conv2d(x, weight, None, stride, 0, dilation, x.shape[1] // weight.shape[1])
