"""Determines which nodes of a graph need a gradient in the backward pass."""

from typing import NamedTuple

from timm_hdarts.backends.compiler.ir import (
    ConvGroup,
    Graph,
    ParameterSlice,
    TensorNode,
    WeightedSum,
    get_inputs,
    get_outputs,
)


class RequiresGrad(NamedTuple):
    """The `requires_grad` flags of a call's inputs. `tensors` is in the order of `Guards.list_tensors`."""

    images: bool
    mixing: bool
    tensors: tuple[bool, ...]


class GradAnalysis:
    """Computes `nodes`, the set of nodes that depend on an input that requires a gradient.

    Args:
        graph: The graph to analyze.
        needs_input_grad: The inputs that require a gradient.
    """

    def __init__(self, graph: Graph, needs_input_grad: RequiresGrad) -> None:
        self._needs_input_grad, self._mixing_count = needs_input_grad, graph.mixing_count
        nodes = {graph.input} if needs_input_grad.images else set()
        for operation in graph.operations:
            inputs = get_inputs(operation)
            nodes |= {node for node in inputs if nodes.intersection(node.concat_inputs)}
            has_input_grad = not nodes.isdisjoint(inputs)
            nodes |= {node for node in get_outputs(operation) if has_input_grad or self.requires_norm_grad(node)}
            if isinstance(operation, WeightedSum):
                if any(self.requires_coefficient_grad(index) for _, index in operation.terms):
                    nodes.add(operation.output)
            elif isinstance(operation, ConvGroup):
                for conv in operation.convs:
                    filters = filter(None, (conv.depthwise, *conv.dense_filters))
                    if self.requires_grad([conv_filter.weight for conv_filter in filters]):
                        nodes.add(conv.output)
        self.nodes = nodes | {node for node in graph.outputs if nodes.intersection(node.concat_inputs)}

    def requires_grad(self, parameters: list[ParameterSlice]) -> bool:
        """Returns whether any of `parameters` requires a gradient."""
        return any(self._needs_input_grad.tensors[parameter.tensor_index] for parameter in parameters)

    def requires_coefficient_grad(self, index: int | None) -> bool:
        """Returns whether the sum coefficient at `index` is a mixing weight that requires a gradient."""
        return self._needs_input_grad.mixing and index is not None and index < self._mixing_count

    def requires_norm_grad(self, node: TensorNode) -> bool:
        """Returns whether the weight or bias of the normalization of `node` requires a gradient."""
        return node.norm is not None and self.requires_grad(node.norm.weight + node.norm.bias)
