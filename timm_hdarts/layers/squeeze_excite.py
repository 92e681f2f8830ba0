"""Squeeze-and-excitation (Hu, Shen and Sun, 2018)."""

from typing import Any

import torch
from torch import Tensor, nn

from timm_hdarts.backends.compiler.tracer import LazyTensor, Tracer


class SqueezeExcite(nn.Module):
    """Multiplies each channel by a gate that is computed from the spatial means of all channels.

    Args:
        channels: The channels of the input and of the output.
        hidden_channels: The output features of `fc1`.
        factory_kwargs: The `device` and `dtype` of the layers.
    """

    def __init__(self, channels: int, hidden_channels: int, **factory_kwargs: Any) -> None:
        super().__init__()
        self.fc1 = nn.Linear(channels, hidden_channels, bias=False, **factory_kwargs)
        self.act = nn.ReLU()
        self.fc2 = nn.Linear(hidden_channels, channels, bias=False, **factory_kwargs)

    def forward(self, x: Tensor) -> Tensor:
        gate = torch.sigmoid(self.fc2(self.act(self.fc1(x.mean((2, 3))))))
        return x * gate[:, :, None, None]

    def lower(self, tracer: Tracer, x: LazyTensor) -> LazyTensor:
        """Traces `forward(x)` for the fused backend."""
        hidden = tracer.trace_linear(self.fc1, tracer.add_global_pool(x))
        return tracer.trace_channel_gate(self.fc2, tracer.trace_module(self.act, hidden), x)
