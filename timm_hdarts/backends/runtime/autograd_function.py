"""Runs a compiled graph under autograd."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from timm_hdarts._compat import foreach_add_, is_forward_ad_active, is_functorch_transform_active
from timm_hdarts.backends.compiler.ir import Graph
from timm_hdarts.backends.compiler.tracer import is_device_drop_path
from timm_hdarts.backends.runtime.eager import evaluate_graph
from timm_hdarts.backends.runtime.targets import Executable


@dataclass(frozen=True)
class CompiledCall:
    """An executable, with what its backward pass needs to fall back to PyTorch operators."""

    executable: Executable
    graph: Graph
    report_fallback: Callable[[str], None]


def run_call(
    call: CompiledCall, images: Tensor, mixing: Tensor, tensors: list[Tensor], needs_grad: bool
) -> list[Tensor]:
    """Runs the forward pass, and returns the outputs of the graph.

    Args:
        call: The compiled graph.
        images: The input batch.
        mixing: The mixing weights.
        tensors: The parameters and buffers, in the order of `Guards.list_tensors`.
        needs_grad: Whether to record the call for autograd.
    """
    masks = _sample_drop_path_masks(call.graph.drop_paths, images)
    if needs_grad:
        outputs = list(_FusedFunction.apply(call, masks, images, mixing, *tensors))
    else:
        outputs = call.executable.forward(images, _concatenate_coefficients(mixing.detach(), masks), tensors)[0]
    if counters := [layer.num_batches_tracked for layer in call.graph.training_batch_norms]:
        foreach_add_(counters, 1)
    return outputs


def _sample_drop_path_masks(drop_paths: list[nn.Module], images: Tensor) -> Tensor:
    """Returns a (batch_size, len(drop_paths)) tensor."""
    if not drop_paths:
        return images.new_empty(len(images), 0)
    if len(set(drop_paths)) == 1 and is_device_drop_path(drop_paths[0]):  # one sample saves hundreds of launches
        return drop_paths[0](images.new_ones(len(images) * len(drop_paths))).view(len(images), -1)
    ones = images.new_ones(len(images), 1)
    return torch.cat([drop_path(ones) for drop_path in drop_paths], 1)  # the same samples as the portable backend's


def _concatenate_coefficients(mixing: Tensor, masks: Tensor) -> Tensor:
    return torch.cat([mixing.flatten().expand(len(masks), -1), masks], dim=1)


class _FusedFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: CompiledCall, masks: Tensor, images: Tensor, mixing: Tensor, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        outputs, saved = call.executable.forward(images, _concatenate_coefficients(mixing, masks), list(tensors))
        saved_inputs = list(tensors)
        # A later pass in training mode updates running statistics in place, without changing their version.
        for index in call.graph.frozen_stats_indices:
            saved_inputs[index] = tensors[index].clone()
        ctx.call, ctx.input_count = call, 2 + len(tensors)
        ctx.save_for_backward(masks, images, mixing, *saved_inputs, *saved)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        call, (masks, *saved) = ctx.call, ctx.saved_tensors
        inputs, saved = saved[: ctx.input_count], saved[ctx.input_count :]
        if reason := _find_backward_fallback_reason(grad_outputs):
            call.report_fallback(reason)
            return None, None, *_compute_eager_grads(call, masks, inputs, ctx.needs_input_grad[2:], grad_outputs)
        images, mixing, *tensors = inputs
        grad_input, grad_mixing, flat_grads = call.executable.backward(saved, images, grad_outputs)
        grads: list[Tensor | None] = [None] * len(tensors)
        for index, offset in call.executable.grad_offsets.items():
            grads[index] = flat_grads[offset : offset + tensors[index].numel()].view(tensors[index].shape)
        return None, None, grad_input, grad_mixing.view(mixing.shape), *grads


def _find_backward_fallback_reason(grad_outputs: Sequence[Tensor]) -> str | None:
    if torch.is_grad_enabled():
        return "the backward pass has create_graph=True"
    if is_functorch_transform_active() or not all(map(_has_storage, grad_outputs)):
        return "the backward pass is vectorized or transformed"
    if is_forward_ad_active():
        return "the backward pass runs under forward-mode differentiation"
    return None


def _has_storage(tensor: Tensor) -> bool:
    """The batched tensors of a vectorized backward pass have none."""
    try:
        tensor.data_ptr()
    except RuntimeError:
        return False
    return True


def _compute_eager_grads(
    call: CompiledCall,
    masks: Tensor,
    inputs: Sequence[Tensor],
    needs_input_grad: Sequence[bool],
    grad_outputs: Sequence[Tensor],
) -> list[Tensor | None]:
    """Recomputes the forward pass with PyTorch operators and differentiates it."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(masks.device.type, enabled=False):
        # Views make each derivative partial: one input may depend on another, or be the same tensor.
        images, mixing, *tensors = views = [tensor.view_as(tensor) for tensor in inputs]
        outputs = evaluate_graph(call.graph, images, _concatenate_coefficients(mixing, masks), tensors)
    differentiable = [index for index, output in enumerate(outputs) if output.requires_grad]
    grads = iter(
        torch.autograd.grad(
            [outputs[index] for index in differentiable],
            [view for view, needs_grad in zip(views, needs_input_grad, strict=True) if needs_grad],
            [grad_outputs[index].float() for index in differentiable],
            create_graph=create_graph,
            allow_unused=True,
        )
    )
    return [next(grads) if needs_grad else None for needs_grad in needs_input_grad]
