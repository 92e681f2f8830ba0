"""Moves test inputs away from the points where a ReLU or a max pooling is not differentiable.

At such a tie, float32 rounding selects another branch than float64 does, and the gradients differ by far more than
the rounding error, in PyTorch's own kernels too. Only the float64 reference is consulted here, so a comparison on
the adjusted inputs must pass every time.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# Relative to the root mean square of the activations. Their float32 error is about 1e-6.
MIN_MARGIN = 2e-5
# Closer values are copies of one activation, as after two max poolings. Either branch gives the same gradient.
EXACT_TIE = 1e-12
MAX_ITERATIONS = 100


class TieMonitor(TorchFunctionMode):
    """Collects in `margins` the distances from a tie that are below `MIN_MARGIN`."""

    def __init__(self) -> None:
        super().__init__()
        self.margins: list[Tensor] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (functional.relu, Tensor.relu):
            self._record_margins(args[0].abs(), args[0])
        elif function is functional.max_pool2d:
            windows = _unfold(functional.pad(args[0], (1, 1, 1, 1), value=-1e30), 3, kwargs["stride"], 1)
            self._record_margins(windows.amax(2, keepdim=True) - windows, args[0])
        elif function is functional.conv2d and args[6] > 1:  # PyTorch's float64 depthwise kernel is 20 times slower
            x, weight, _, stride, padding, dilation, _ = args
            return _convolve_depthwise(functional.pad(x, padding * 2), weight, stride[0], dilation[0])
        return function(*args, **kwargs or {})

    def _record_margins(self, distances: Tensor, activations: Tensor) -> None:
        scale = activations.detach().square().mean().sqrt()
        if (mask := (distances > EXACT_TIE * scale) & (distances < MIN_MARGIN * scale)).any():
            self.margins.append(distances[mask] / scale)


def separate_ties(run_forward: Callable[[], object], leaves: Sequence[Tensor]) -> None:
    """Changes `leaves` slightly, in place, until no activation of `run_forward` is within `MIN_MARGIN` of a tie."""
    for _ in range(MAX_ITERATIONS):
        with TieMonitor() as monitor:
            run_forward()
        if not monitor.margins:
            return
        # The smallest step that raises the mean of these margins to three times the minimum, to first order.
        deficit = (3 * MIN_MARGIN - torch.cat(monitor.margins)).sum()
        grads = torch.autograd.grad(deficit, leaves, materialize_grads=True)
        step_size = deficit.item() / sum(grad.square().sum().item() for grad in grads)
        with torch.no_grad():
            for leaf, grad in zip(leaves, grads, strict=True):
                leaf.add_(grad, alpha=-step_size)
    raise AssertionError(f"ties remain after {MAX_ITERATIONS} iterations")


def _unfold(x: Tensor, size: int, stride: int, dilation: int) -> Tensor:
    """Returns the windows as (image, channel, tap, pixel)."""
    return functional.unfold(x, size, dilation, 0, stride).unflatten(1, (x.shape[1], -1))


def _convolve_depthwise(x: Tensor, weight: Tensor, stride: int, dilation: int) -> Tensor:
    size = weight.shape[-1]
    height = (x.shape[2] - dilation * (size - 1) - 1) // stride + 1
    return (weight.flatten(2) @ _unfold(x, size, stride, dilation)).view(*x.shape[:2], height, -1)
