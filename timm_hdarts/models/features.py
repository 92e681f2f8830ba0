"""The `features_only` model."""

from typing import Any

from torch import Tensor

from timm_hdarts._compat import FeatureGetterNet
from timm_hdarts.models.network import HdartsNet


class HdartsFeatures(FeatureGetterNet):
    """Returns feature maps through `forward_intermediates`, which keeps the fused backend.

    Like timm's `FeatureListNet`, it has `return_layers`, which transformers' `TimmBackbone` replaces to get the hidden
    states. It also loads the state dict of a classifier.

    Args:
        model: The network. The stages after the last selected feature map are removed from it.
        kwargs: The arguments of `FeatureGetterNet`.
    """

    def __init__(self, model: HdartsNet, **kwargs: Any) -> None:
        layer_names = [str(info["module"]) for info in model.feature_info]
        classifier_keys = set(model.state_dict())
        super().__init__(model, **kwargs)
        self.removed_keys = sorted(classifier_keys - set(model.state_dict()) | {"head.fc.weight", "head.fc.bias"})
        self.layer_names = layer_names[: model.feature_stages.index(model.last_stage) + 1]
        self.return_layers = {info["module"]: str(info["index"]) for info in self.feature_info.get_dicts()}

    def forward(self, x: Tensor) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        indices: list[int] = []
        for index, name in enumerate(self.layer_names):
            if name in self.return_layers:
                indices.append(index)
        return self.model.forward_intermediates(  # type: ignore[operator]
            x, indices=indices, output_fmt=self.output_fmt, intermediates_only=True
        )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if not any(key.startswith(prefix + "model.") for key in state_dict):
            for key in self.removed_keys:
                state_dict.pop(prefix + key, None)
            for key in [key for key in state_dict if key.startswith(prefix)]:
                state_dict[f"{prefix}model.{key.removeprefix(prefix)}"] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
