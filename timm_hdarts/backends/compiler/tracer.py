"""Lowers PyTorch modules to the IR."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

from timm.layers import DropPath
from torch import Tensor, nn

from timm_hdarts._compat import get_tensor_dict
from timm_hdarts.backends.compiler.guards import Guards, TrackedModule, is_kernel_input
from timm_hdarts.backends.compiler.ir import (
    ChannelGate,
    ConvGroup,
    Filter,
    FusedConv,
    GlobalPool,
    Graph,
    Normalization,
    Offset,
    ParameterSlice,
    Pool,
    TensorNode,
    WeightedSum,
)
from timm_hdarts.errors import UnsupportedError


class ChannelChunk(NamedTuple):
    """Selects one of several independent operations that a module stacks along the channel dimension."""

    chunk_index: int
    chunk_count: int


ALL_CHANNELS = ChannelChunk(0, 1)


@dataclass(frozen=True)
class LazyTensor:
    """A node, with the pending layers that will be fused into the next dense convolution."""

    node: TensorNode
    relu: bool = False
    depthwise: Filter | None = None
    stride: Offset = (1, 1)

    def require_materialized(self) -> TensorNode:
        """Returns the node. Raises UnsupportedError if a layer is pending."""
        _require(
            not self.relu and self.depthwise is None,
            "a ReLU or depthwise convolution is not followed by a dense convolution",
        )
        return self.node


class SumTerm(NamedTuple):
    """A term of a `WeightedSum`."""

    value: LazyTensor
    coefficient_index: int | None


class Tracer:
    """Builds `graph` from calls by the modules' `lower` methods, and records the `guards` under which it is valid.

    Its methods raise UnsupportedError for any layer or setting that the IR cannot express.

    Args:
        roots: The modules that contain every module that is traced.
        images: An example input batch.
        mixing_count: The number of mixing weights.
    """

    def __init__(self, roots: Sequence[nn.Module], images: Tensor, mixing_count: int) -> None:
        _, channels, height, width = images.shape
        self.graph = Graph(TensorNode((channels,), height, width), mixing_count)
        self.guards = Guards(roots)
        self._device = images.device
        self._used_slices: set[tuple[int, ChannelChunk]] = set()
        self._conv_groups: dict[object, ConvGroup] = {}
        self._last_output: TensorNode | None = None  # has no consumer yet, so a BatchNorm can be attached to it

    def track_module(self, module: nn.Module) -> Any:
        """Returns a proxy of `module`. Lowering reads modules only through proxies, which record its guards."""
        return TrackedModule(module, self.guards)

    def trace_module(self, module: Any, *inputs: LazyTensor, chunk: ChannelChunk = ALL_CHANNELS) -> LazyTensor:
        """Adds the operations of `module(*inputs)`, and returns the result.

        Args:
            module: A supported `torch.nn` layer, or a module whose own class defines `lower(tracer, *inputs)`.
            inputs: The arguments of the module.
            chunk: The operation to trace, if the layer stacks several.
        """
        x, module_type, tracked = inputs[0], type(module), self.track_module(module)
        if "lower" in vars(module_type):
            return tracked.lower(self, *inputs)
        if module_type.forward is nn.Sequential.forward:
            for layer in module:
                x = self.trace_module(layer, x, chunk=chunk)
            return x
        if module_type is nn.Identity:
            return x
        if module_type is nn.ReLU:
            _require(not tracked.inplace, "a ReLU has inplace=True")
            return LazyTensor(x.require_materialized(), relu=True)
        if module_type is nn.Conv2d:
            return self._trace_conv(tracked, x, chunk)
        if module_type is nn.BatchNorm2d:
            return self._trace_batch_norm(tracked, x, chunk)
        if module_type in (nn.MaxPool2d, nn.AvgPool2d):
            return self._trace_pool(tracked, x.require_materialized(), is_max=module_type is nn.MaxPool2d)
        raise UnsupportedError(f"{module_type.__name__} has no fused kernel")

    def trace_shifted_convs(self, convs: Sequence[nn.Conv2d], x: LazyTensor, chunk: ChannelChunk) -> LazyTensor:
        """Adds the concatenation of `convs[i](x[:, :, i::2, i::2])` over i, and returns it.

        Args:
            convs: 1x1 convolutions with stride 1.
            x: Their input.
            chunk: The operation to trace, if the convolutions stack several.
        """
        filters: list[Filter] = []
        biases, channel_offset = [], 0
        reason = "a convolution of a FactorizedReduce is not a 1x1 Conv2d with stride=1 and groups=1"
        for shift, conv in enumerate(map(self.track_module, convs)):
            _require(type(conv.untracked) is nn.Conv2d and conv.stride == (1, 1) and conv.groups == 1, reason)
            weight, taps = self._create_filter(conv, chunk)
            _require(len(taps) == 1, reason)
            filters.append(Filter(weight._replace(channel_offset=channel_offset), ((shift, shift),)))
            biases += [bias._replace(channel_offset=channel_offset) for bias in self._slice_tensor(conv, "bias", chunk)]
            channel_offset += weight.shape[0]
        _require(len(biases) in (0, len(filters)), "only one convolution of a FactorizedReduce has a bias")
        return self._add_fused_conv(x, filters, biases, (2, 2))

    def trace_linear(self, layer: nn.Module, x: LazyTensor, chunk: ChannelChunk = ALL_CHANNELS) -> LazyTensor:
        """Adds a linear layer on the channels of `x`, as a 1x1 convolution, and returns its output.

        Args:
            layer: An `nn.Linear` without bias.
            x: Its input.
            chunk: The output features to compute.
        """
        _require(type(layer) is nn.Linear, f"{type(layer).__name__} has no fused kernel")
        tracked = self.track_module(layer)
        _require(not self._slice_tensor(tracked, "bias", chunk), "a linear layer has a bias")
        (weight,) = self._slice_tensor(tracked, "weight", chunk)
        _require(weight.numel, "a linear layer has no input or no output features")
        return self._add_fused_conv(x, [Filter(weight._replace(shape=(*weight.shape, 1, 1)), ((0, 0),))], [], (1, 1))

    def trace_channel_gate(self, layer: nn.Module, features: LazyTensor, x: LazyTensor) -> LazyTensor:
        """Adds `x * sigmoid(layer(features))`, and returns it. Each input of a concatenation is gated separately.

        Args:
            layer: An `nn.Linear` without bias, with one output feature for each channel of `x`.
            features: Its input, of one pixel.
            x: The tensor to gate.
        """
        sources = _list_concat_inputs(x)
        outputs = []
        for index, source in enumerate(sources):
            logits = self.trace_linear(layer, features, ChannelChunk(index, len(sources))).node
            _require(logits.segments == source.segments, "out_features of a gate's linear layer differs from its input")
            output = TensorNode(source.segments, source.height, source.width)
            outputs.append(self._add_operation(ChannelGate(source, logits, output)))
        return self.add_concat(outputs) if x.node.concat_inputs else outputs[0]

    def trace_drop_path(self, module: nn.Module) -> int | None:
        """Adds a mask that `module` samples, and returns its coefficient index, or None if `module` is inactive."""
        _require(
            type(module) in (DropPath, nn.Identity) or is_device_drop_path(module),
            f"{type(module).__name__} has no fused kernel",
        )
        if not self.guards.evaluate_predicate(_is_drop_path_active, module):
            return None
        self.graph.drop_paths.append(module)
        return self.graph.mixing_count + len(self.graph.drop_paths) - 1

    def add_sum(self, terms: Sequence[SumTerm]) -> LazyTensor:
        """Adds the weighted sum of `terms`, and returns it."""
        node_terms = [(term.value.require_materialized(), term.coefficient_index) for term in terms]
        shapes = {(node.segments, node.height, node.width) for node, _ in node_terms}
        _require(len(shapes) == 1, "the terms of a sum differ in shape")
        return self._add_operation(WeightedSum(node_terms, TensorNode(*shapes.pop())))

    def add_global_pool(self, x: LazyTensor) -> LazyTensor:
        """Adds the mean of each channel of `x`, and returns it as a tensor of one pixel."""
        means = [
            self._add_operation(GlobalPool(source, TensorNode(source.segments, 1, 1)))
            for source in _list_concat_inputs(x)
        ]
        return self.add_concat(means) if x.node.concat_inputs else means[0]

    def add_concat(self, sums: Sequence[LazyTensor]) -> LazyTensor:
        """Returns the channel concatenation of `sums`. It needs no copy: each sum writes to a slice of the result."""
        nodes = [value.require_materialized() for value in sums]
        _require(
            len({(node.segments, node.height, node.width) for node in nodes}) == 1,
            "the inputs of a concatenation differ in shape",
        )
        segments = tuple(node.channels for node in nodes)
        return LazyTensor(TensorNode(segments, nodes[0].height, nodes[0].width, concat_inputs=nodes))

    def _add_operation(self, operation: WeightedSum | GlobalPool | ChannelGate) -> LazyTensor:
        """Appends an operation whose output takes no BatchNorm."""
        self.graph.operations.append(operation)
        self._last_output = None
        return LazyTensor(operation.output)

    def _trace_conv(self, conv: nn.Conv2d, x: LazyTensor, chunk: ChannelChunk) -> LazyTensor:
        conv_filter, stride = self._create_filter(conv, chunk), (conv.stride[0], conv.stride[1])
        biases = self._slice_tensor(conv, "bias", chunk)
        if conv.groups == chunk.chunk_count:
            return self._add_fused_conv(x, [conv_filter], biases, stride)
        _require(
            conv.groups == x.node.channels * chunk.chunk_count and conv_filter.weight.shape[:2] == (x.node.channels, 1),
            "a grouped convolution is not depthwise",
        )
        _require(
            not biases and x.depthwise is None and stride[0] == stride[1],
            "a depthwise convolution has a bias or unequal strides, or follows another",
        )
        return replace(x, depthwise=conv_filter, stride=stride)

    def _add_fused_conv(
        self, x: LazyTensor, dense_filters: list[Filter], biases: list[ParameterSlice], stride: Offset
    ) -> LazyTensor:
        _require(
            all(dense.weight.shape[1] == x.node.channels for dense in dense_filters),
            "in_channels of a convolution differs from its input",
        )
        taps = tuple(tap for dense in dense_filters for tap in dense.taps)
        _require(
            x.depthwise is None or (taps == ((0, 0),) and stride == (1, 1)),
            "a depthwise convolution is not followed by a 1x1 convolution",
        )
        key = (x.node, x.relu, x.stride, None) if x.depthwise else (x.node, x.relu, stride, taps)
        if key not in self._conv_groups:
            self._conv_groups[key] = ConvGroup(*key)
            self.graph.operations.append(self._conv_groups[key])
        group = self._conv_groups[key]
        channels = sum(dense.weight.shape[0] for dense in dense_filters)
        norm = Normalization(bias=biases) if biases else None
        self._last_output = TensorNode((channels,), *_compute_output_size(x.node, group.stride), norm)
        group.convs.append(FusedConv(x.depthwise, dense_filters, self._last_output))
        return LazyTensor(self._last_output)

    def _trace_batch_norm(self, layer: Any, x: LazyTensor, chunk: ChannelChunk) -> LazyTensor:
        node = x.require_materialized()
        _require(
            node is self._last_output and node.norm is None,
            "a BatchNorm does not directly follow a pooling or a convolution without bias",
        )
        weight, bias, mean, variance = (
            self._slice_tensor(layer, name, chunk) for name in ("weight", "bias", "running_mean", "running_var")
        )
        _require(
            all(parameter.shape == (node.channels,) for parameter in weight + bias + mean + variance),
            "num_features of a BatchNorm differs from its input",
        )
        if layer.momentum is None or not (layer.track_running_stats and mean and variance):
            raise UnsupportedError("a BatchNorm has momentum=None or no running statistics")
        node.norm = Normalization(weight, bias, (mean[0], variance[0]), layer.training, layer.momentum, layer.eps)
        if layer.training:
            self.graph.training_batch_norms[layer.untracked] = None
        else:
            self.graph.frozen_stats_indices |= dict.fromkeys(stats.tensor_index for stats in mean + variance)
        return x

    def _trace_pool(self, layer: Any, source: TensorNode, is_max: bool) -> LazyTensor:
        reason = "the settings of a pooling layer differ from those of max_pool_3x3 and avg_pool_3x3"
        _require(
            (layer.kernel_size, layer.padding, layer.ceil_mode) == (3, 1, False) and layer.stride in (1, 2), reason
        )
        if is_max:
            _require(layer.dilation == 1 and not layer.return_indices, reason)
        else:
            _require(not layer.count_include_pad and layer.divisor_override is None, reason)
        _require(len(source.segments) == 1, "a pooling layer reads a concatenation")
        self._last_output = TensorNode(source.segments, *_compute_output_size(source, (layer.stride, layer.stride)))
        self.graph.operations.append(Pool(source, is_max, layer.stride, self._last_output))
        return LazyTensor(self._last_output)

    def _create_filter(self, conv: nn.Conv2d, chunk: ChannelChunk) -> Filter:
        (weight,) = self._slice_tensor(conv, "weight", chunk)
        rows, columns = (
            range(-(size // 2) * dilation, (size // 2) * dilation + 1, dilation)
            for size, dilation in zip(weight.shape[2:], conv.dilation, strict=True)
        )
        _require((len(rows), len(columns)) == weight.shape[2:], "a convolution has an even kernel size")
        _require(
            conv.padding == (rows[-1], columns[-1]) and conv.padding_mode == "zeros",
            "a convolution is not padded with zeros to its input size",
        )
        return Filter(weight, tuple((row, column) for row in rows for column in columns))

    def _slice_tensor(self, module: nn.Module, name: str, chunk: ChannelChunk) -> list[ParameterSlice]:
        """Returns a list with the slice of the module's tensor `name` for `chunk`, or [] if the tensor is None."""
        tensors = get_tensor_dict(module, name)
        index = self.guards.record_tensor(tensors, name)
        _require(name in tensors, f"the {name} of a layer is neither a parameter nor a buffer")
        if index is None:
            return []
        tensor = tensors[name]
        _require(
            is_kernel_input(tensor, self._device),
            "a parameter or buffer is not a plain float32 tensor on the input's device",
        )
        _require(len(tensor) % chunk.chunk_count == 0, "the output channels of a layer do not split into equal chunks")
        # The kernels overwrite parameter gradients instead of accumulating them.
        _require((index, chunk) not in self._used_slices, "a layer is applied twice")
        self._used_slices.add((index, chunk))
        if not tensor.is_contiguous():
            self.graph.noncontiguous_indices.add(index)
        shape = (len(tensor) // chunk.chunk_count, *tensor.shape[1:])
        return [ParameterSlice(index, chunk.chunk_index * prod(shape), shape)]


# Called as `lower(model, tracer, input, variant)`. It returns the outputs of the graph.
LowerFunction = Callable[[Any, Tracer, LazyTensor, Any], list[LazyTensor]]


def is_device_drop_path(module: nn.Module) -> bool:
    """Returns whether the class of `module` itself sets `keep_prob_on_device`. A subclass may compute anything else."""
    return "keep_prob_on_device" in type(module).__dict__


def _is_drop_path_active(module: nn.Module) -> bool:
    return isinstance(module, DropPath) and module.training and (module.drop_prob > 0 or is_device_drop_path(module))


def _list_concat_inputs(x: LazyTensor) -> Sequence[TensorNode]:
    """Returns the inputs of `x` if it is a concatenation, and otherwise its own node."""
    node = x.require_materialized()
    return node.concat_inputs or [node]


def _compute_output_size(source: TensorNode, stride: Offset) -> tuple[int, int]:
    return -(-source.height // stride[0]), -(-source.width // stride[1])


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise UnsupportedError(reason)
