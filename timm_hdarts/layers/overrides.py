"""timm's `norm_layer`, `act_layer`, `bn_momentum` and `bn_eps` arguments."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from timm.layers import get_act_layer, get_norm_layer
from torch import nn

from timm_hdarts.errors import InputError

LayerArgument = str | Callable[..., nn.Module] | None


@dataclass(frozen=True)
class LayerOverrides:
    """What replaces a network's BatchNorm and ReLU layers. None keeps a default.

    Attributes:
        norm_layer: A timm name, or a callable that takes the number of channels.
        act_layer: A timm name, or a callable without arguments.
        bn_momentum: The `momentum` argument of `norm_layer`.
        bn_eps: The `eps` argument of `norm_layer`.
    """

    norm_layer: LayerArgument = None
    act_layer: LayerArgument = None
    bn_momentum: float | None = None
    bn_eps: float | None = None

    def __post_init__(self) -> None:
        momentum, eps = self.bn_momentum, self.bn_eps
        if momentum is not None and not (isinstance(momentum, int | float) and 0 <= momentum <= 1):
            raise InputError(f"bn_momentum must be a number from 0 to 1, not {momentum!r}")
        if eps is not None and not (isinstance(eps, int | float) and 0 < eps < math.inf):
            raise InputError(f"bn_eps must be a positive number, not {eps!r}")

    def replace_layers(self, root: nn.Module) -> None:
        """Replaces the default layers in the newly created module `root`, keeping its device and dtype."""
        if self == LayerOverrides():
            return
        reference = next(root.parameters())
        for name, layer in list(root.named_modules()):
            if isinstance(layer, nn.BatchNorm2d | nn.ReLU):
                replacement = self._create_activation() if isinstance(layer, nn.ReLU) else self._create_norm(layer)
                root.set_submodule(name, replacement.to(reference.device, reference.dtype))

    def _create_norm(self, default: nn.BatchNorm2d) -> nn.Module:
        options = {"momentum": self.bn_momentum, "eps": self.bn_eps}
        options = {name: value for name, value in options.items() if value is not None}
        return _create_layer(
            "norm_layer", self.norm_layer or nn.BatchNorm2d, get_norm_layer, default.num_features, **options
        )

    def _create_activation(self) -> nn.Module:
        layer: Any = _create_layer("act_layer", self.act_layer or nn.ReLU, get_act_layer)
        if getattr(layer, "inplace", False):
            layer.inplace = False  # several edges read the same state
        return layer


def _create_layer(
    argument_name: str, layer: Any, resolve_name: Callable[[str], Any], *args: Any, **kwargs: Any
) -> nn.Module:
    try:
        return (resolve_name(layer) if isinstance(layer, str) else layer)(*args, **kwargs)
    except KeyError:
        raise InputError(f"{argument_name}={layer!r} is not the name of a timm layer") from None
    except (TypeError, ValueError) as error:
        raise InputError(f"cannot create {argument_name}={layer!r}: {error}") from None
