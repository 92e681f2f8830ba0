"""The CIFAR and ImageNet networks of a genotype, with timm's model interface."""

from itertools import accumulate
from typing import Any

import torch
from timm.layers import ClassifierHead, DropPath
from timm.models import checkpoint
from torch import Tensor, nn

from timm_hdarts._compat import feature_take_indices
from timm_hdarts.backends.compiler.tracer import LazyTensor, Tracer
from timm_hdarts.backends.dispatch import try_fused
from timm_hdarts.errors import InputError, require_range
from timm_hdarts.genotype.loading import DEFAULT_GENOTYPE, GenotypeSource, load_genotype
from timm_hdarts.layers.operations import create_conv_bn
from timm_hdarts.layers.overrides import LayerArgument, LayerOverrides
from timm_hdarts.models.architecture import check_architecture, create_wiring
from timm_hdarts.models.cell import MAX_CHANNELS, Cell, build_cell_configs, check_network_size

MAX_CLASSES = 10_000_000
MAX_IN_CHANS = 4096
CIFAR_STEM_MULTIPLIER = 3
OUTPUT_STRIDES = (8, 16, 32)


class AuxiliaryHead(nn.Module):
    """The training-only classifier on the output of the second reduction cell.

    Args:
        in_channels: The channels of that output.
        num_classes: The number of logits.
        stem: "cifar" or "imagenet", which selects the pooling.
        factory_kwargs: The `device` and `dtype` of the layers.
    """

    def __init__(self, in_channels: int, num_classes: int, stem: str, **factory_kwargs: Any) -> None:
        super().__init__()
        self.relu = nn.ReLU()
        pool_size, stride = (8, 3) if stem == "cifar" else (7, 2)
        # The adaptive pool is an identity at the standard image size, and makes every other size valid.
        self.pool = nn.Sequential(nn.AdaptiveAvgPool2d(pool_size), nn.AvgPool2d(5, stride))
        self.squeeze = create_conv_bn(in_channels, 128, 1, relu=False, **factory_kwargs)
        self.expand = nn.Sequential(
            nn.ReLU(),
            nn.Conv2d(128, 768, 2, bias=False, **factory_kwargs),
            nn.BatchNorm2d(768, **factory_kwargs),
            nn.ReLU(),
        )
        self.fc = nn.Linear(768, num_classes, **factory_kwargs)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.expand(self.squeeze(self.pool(self.relu(x)))).flatten(1))


def resolve_stem_channels(stem_type: str, channels: int, stem_channels: int | None) -> int:
    """Returns `stem_channels`, or if that is None, DARTS's width of this stem for nodes of `channels` channels."""
    if stem_channels is None:
        return CIFAR_STEM_MULTIPLIER * channels if stem_type == "cifar" else channels
    require_range("stem_channels", stem_channels, 2, CIFAR_STEM_MULTIPLIER * MAX_CHANNELS)
    return stem_channels


def create_stem(stem_type: str, in_chans: int, channels: int, **factory_kwargs: Any) -> nn.ModuleList:
    """Returns the stages of the stem. The first cell reads the last two, or the only one twice.

    Args:
        stem_type: "cifar" for one stage with stride 1, or "imagenet" for three stages with stride 2.
        in_chans: The channels of an image.
        channels: The channels of the stages that the first cell reads.
        factory_kwargs: The `device` and `dtype` of the layers.
    """
    if stem_type == "cifar":
        return nn.ModuleList([create_conv_bn(in_chans, channels, 3, relu=False, **factory_kwargs)])
    if stem_type == "imagenet":
        widths = [(in_chans, channels // 2), (channels // 2, channels), (channels, channels)]
        return nn.ModuleList(
            create_conv_bn(*pair, 3, 2, relu=stage > 0, **factory_kwargs) for stage, pair in enumerate(widths)
        )
    raise InputError(f"stem must be 'cifar' or 'imagenet', not {stem_type!r}")


class HdartsNet(nn.Module):
    """A stem, `depth` cells and a classifier. The stem's stages and the cells are numbered together as stages.

    Args:
        genotype: The cells, in any form that `load_genotype` accepts.
        stem: "cifar" or "imagenet".
        depth: The number of cells.
        channels: The channels of a node in the first level.
        num_classes: The number of logits, or 0 for no classifier.
        in_chans: The channels of an image.
        global_pool: The pooling type of timm's `ClassifierHead`.
        drop_rate: The dropout probability before the classifier.
        drop_path_rate: The probability of dropping an edge that is not an identity.
        aux_head: Whether to create the auxiliary head.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
        output_stride: The largest stride of a feature map: 8, 16 or 32. Dilation replaces the strides beyond it.
        norm_layer: The normalization layer or its timm name. The default is `nn.BatchNorm2d`.
        act_layer: The activation layer or its timm name. The default is `nn.ReLU`.
        bn_momentum: The `momentum` of every normalization layer.
        bn_eps: The `eps` of every normalization layer.
        stem_channels: The channels of the stem's output. The default is `channels`, or 3 times that for "cifar".
        squeeze_excite: Whether each cell up to the second reduction cell ends with squeeze-and-excitation.
    """

    __jit_unused_properties__ = ["_model_args"]  # noqa: RUF012 - TorchScript rejects the ClassVar annotation

    def __init__(
        self,
        genotype: GenotypeSource = DEFAULT_GENOTYPE,
        stem: str = "cifar",
        depth: int = 20,
        channels: int = 36,
        num_classes: int = 10,
        in_chans: int = 3,
        global_pool: str = "avg",
        drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
        aux_head: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        output_stride: int = 32,
        norm_layer: LayerArgument = None,
        act_layer: LayerArgument = None,
        bn_momentum: float | None = None,
        bn_eps: float | None = None,
        stem_channels: int | None = None,
        squeeze_excite: bool = False,
    ) -> None:
        super().__init__()
        check_network_size(depth, channels)
        require_range("num_classes", num_classes, 0, MAX_CLASSES)
        require_range("in_chans", in_chans, 1, MAX_IN_CHANS)
        if output_stride not in OUTPUT_STRIDES:
            raise InputError(f"output_stride must be 8, 16 or 32, not {output_stride!r}")
        if not isinstance(squeeze_excite, bool):
            raise InputError(f"squeeze_excite must be true or false, not {squeeze_excite!r}")
        self.layer_overrides = LayerOverrides(norm_layer, act_layer, bn_momentum, bn_eps)
        factory_kwargs: dict[str, Any] = {"device": device, "dtype": dtype}
        self.genotype = load_genotype(genotype)
        self.stem_kind, self.depth, self.channels = stem, depth, channels
        self.stem_channels = resolve_stem_channels(stem, channels, stem_channels)
        self.has_default_stem = stem_channels is None
        self.squeeze_excite = squeeze_excite
        self.num_classes, self.in_chans = num_classes, in_chans
        self.grad_checkpointing = False
        self.wiring: Tensor
        self.register_buffer("wiring", create_wiring(self.genotype, depth, device))

        self.stem = create_stem(stem, in_chans, self.stem_channels, **factory_kwargs)
        stem_convs: list[Any] = [layers[-2] for layers in self.stem]  # type: ignore[index]
        concat_counts = {name: len(cell.concat) for name, cell in self.genotype.cells.items()}
        configs = list(
            build_cell_configs(depth, channels, self.stem_channels, len(self.stem) > 1, concat_counts, squeeze_excite)
        )
        self.cells = nn.ModuleList(
            Cell(self.genotype.cells[config.name], config, 0.0, **factory_kwargs) for config in configs
        )
        self.set_drop_path_rate(drop_path_rate)
        self.layer_overrides.replace_layers(self)

        names = [f"stem.{index}" for index in range(len(self.stem))] + [f"cells.{index}" for index in range(depth)]
        widths = [conv.out_channels for conv in stem_convs] + [config.out_channels for config in configs]
        strides = [conv.stride[0] for conv in stem_convs] + [config.get_stride(0) for config in configs]
        reductions = list(accumulate(strides, int.__mul__))
        dilations = [max(1, reduction // output_stride) for reduction in reductions]
        for stage, cell in enumerate(self.cells, start=len(self.stem)):
            if dilations[stage] > 1:
                cell.dilate(*dilations[stage - 2 : stage + 1])  # type: ignore[operator]
        self.feature_stages = list({reduction: stage for stage, reduction in enumerate(reductions)}.values())
        self.feature_info = [
            {"num_chs": widths[stage], "reduction": min(reductions[stage], output_stride), "module": names[stage]}
            for stage in self.feature_stages
        ]
        self.last_stage = self.feature_stages[-1]
        self.aux_stage = self.feature_stages[-2] + 1

        self.num_features = widths[-1]
        self.aux_channels = widths[self.aux_stage]
        self.aux_head: AuxiliaryHead | None = None
        if aux_head and num_classes:
            self.add_aux_head()
        self.head = ClassifierHead(self.num_features, num_classes, global_pool, drop_rate, **factory_kwargs)
        self.head_hidden_size = self.num_features * self.head.global_pool.feat_mult()

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))

    def forward_features(self, x: Tensor) -> Tensor:
        return self._compute_stage_outputs(x, [self.last_stage])[0]

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        return self.head(x, pre_logits=pre_logits)

    def forward_with_aux(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the logits of the classifier and of the auxiliary head for the batch `x`."""
        if self.aux_head is None:
            raise InputError("this model has no auxiliary head; create it with aux_head=True")
        aux_features, features = self._compute_stage_outputs(x, [self.aux_stage, self.last_stage])
        return self.forward_head(features), self.aux_head(aux_features)

    def forward_intermediates(
        self,
        x: Tensor,
        indices: int | list[int] | None = None,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        """Returns the last feature map at each selected resolution, after the final features if those are requested.

        Args:
            x: The input batch.
            indices: The indices into `feature_info`, the number of last entries, or None for all.
            norm: Ignored, because the network has no final normalization.
            stop_early: Whether to skip the stages after the last selected feature map.
            output_fmt: Must be "NCHW".
            intermediates_only: Whether to omit the final features.
        """
        if output_fmt != "NCHW":
            raise ValueError("output_fmt must be NCHW")
        take_indices, max_index = feature_take_indices(len(self.feature_stages), indices)
        stages = [self.feature_stages[index] for index in sorted(take_indices)]
        if intermediates_only:
            return self._compute_stage_outputs(x, stages)
        stages.append(self.feature_stages[max_index] if stop_early else self.last_stage)
        outputs = self._compute_stage_outputs(x, stages)
        return outputs[-1], outputs[:-1]

    def _compute_stage_outputs(self, x: Tensor, stages: list[int]) -> list[Tensor]:
        if not torch.jit.is_scripting():
            reason = "gradient checkpointing is on" if self.grad_checkpointing and torch.is_grad_enabled() else None
            fused = try_fused(self, [self.stem, self.cells], type(self)._lower, x, tuple(stages), None, reason)
            if fused is not None:
                return fused
        return self._run_portable(x, stages)

    def _run_portable(self, x: Tensor, stages: list[int]) -> list[Tensor]:
        outputs: dict[int, Tensor] = {}
        s0 = x
        for stage, layers in enumerate(self.stem):
            s0, x = x, layers(x)
            if stage == 0:
                s0 = x
            if stage in stages:
                outputs[stage] = x
        for index, cell in enumerate(self.cells):
            stage = len(self.stem) + index
            if stage <= max(stages):
                if self.grad_checkpointing and not torch.jit.is_scripting():
                    s0, x = x, checkpoint(cell, s0, x)
                else:
                    s0, x = x, cell(s0, x)
                if stage in stages:
                    outputs[stage] = x
        return [outputs[stage] for stage in stages]

    def _lower(self, tracer: Tracer, x: LazyTensor, stages: tuple[int, ...]) -> list[LazyTensor]:
        outputs: list[LazyTensor] = []
        for layers in self.stem[: max(stages) + 1]:
            outputs.append(x := tracer.trace_module(layers, x))
        for cell in self.cells[: max(stages) + 1 - len(outputs)]:
            outputs.append(tracer.trace_module(cell, outputs[-2:][0], outputs[-1]))
        return [outputs[stage] for stage in stages]

    def add_aux_head(self) -> None:
        """Creates the auxiliary head, with the device, dtype and mode of the model."""
        reference = next(self.parameters())
        self.aux_head = AuxiliaryHead(
            self.aux_channels, self.num_classes, self.stem_kind, device=reference.device, dtype=reference.dtype
        )
        self.layer_overrides.replace_layers(self.aux_head)
        self.aux_head.train(self.training)

    def set_drop_path_rate(self, rate: float) -> None:
        """Sets the drop-path probability of every cell to `rate`."""
        if not 0 <= rate < 1:
            raise InputError(f"drop_path_rate must be at least 0 and below 1, not {rate}")
        for cell in self.cells:
            if isinstance(cell.drop_path, DropPath):
                cell.drop_path.drop_prob = float(rate)

    @torch.jit.ignore
    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.grad_checkpointing = enable

    @torch.jit.ignore
    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        if not coarse:
            return {"stem": r"^stem", "blocks": r"^cells\.(\d+)"}
        level_ends = [stage + 1 - len(self.stem) for stage in self.feature_stages[-3:]]
        levels = [
            "|".join(map(str, range(start, end))) for start, end in zip([0, *level_ends], level_ends, strict=False)
        ]
        return {
            "stem": r"^stem",
            "blocks": [(rf"^cells\.(?:{cells})\.", (level,)) for level, cells in enumerate(levels)],
        }

    @torch.jit.ignore
    def get_classifier(self) -> nn.Module:
        return self.head.fc

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        self.num_classes = num_classes
        reference = next(self.parameters())
        self.head.reset(num_classes, global_pool)
        self.head_hidden_size = self.num_features * self.head.global_pool.feat_mult()
        if self.aux_head is not None and num_classes:
            self.aux_head.fc = nn.Linear(self.aux_head.fc.in_features, num_classes)
        else:
            self.aux_head = None
        for head in filter(None, (self.head, self.aux_head)):
            head.to(reference.device, reference.dtype).train(self.training)

    def prune_intermediate_layers(
        self, indices: int | list[int] = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        """Removes the stages after the last selected feature map, and returns the selected indices.

        Args:
            indices: The indices into `feature_info`, or the number of last entries.
            prune_norm: Ignored, because the network has no final normalization.
            prune_head: Whether to remove the classifier. It is always removed if a stage is.
        """
        take_indices, max_index = feature_take_indices(len(self.feature_stages), indices)
        removes_stages = self.feature_stages[max_index] < self.last_stage
        self.last_stage = self.feature_stages[max_index]
        self.stem = self.stem[: self.last_stage + 1].train(self.training)
        self.cells = self.cells[: self.last_stage + 1 - len(self.stem)].train(self.training)
        self.num_features = self.head.in_features = self.feature_info[max_index]["num_chs"]
        if prune_head or removes_stages:
            self.reset_classifier(0, "")
        return take_indices

    @property
    def _model_args(self) -> dict[str, Any]:
        """The arguments that timm saves to rebuild the model. The caller's own may be incomplete or name a path."""
        recorded = {name: value for name, value in vars(self).get("_recorded_args", {}).items() if name != "aux_head"}
        architecture = {
            "stem": self.stem_kind,
            "depth": self.depth,
            "channels": self.channels,
            "squeeze_excite": self.squeeze_excite,
        }
        if not self.has_default_stem:  # otherwise the stem follows a caller's override of `channels`
            architecture["stem_channels"] = self.stem_channels
        return recorded | architecture | {"genotype": self.genotype.to_dict(provenance=False)}

    @_model_args.setter
    def _model_args(self, arguments: dict[str, Any]) -> None:
        self._recorded_args = arguments

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            # Weight averaging and `to_empty` overwrite buffers. A CPU tensor spares each EMA update a transfer.
            destination[prefix + "wiring"] = create_wiring(self.genotype, self.depth, "cpu")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if (wiring := state_dict.get(prefix + "wiring")) is not None and not wiring.is_meta:
            tensors = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
            check_architecture(tensors, self)
            state_dict[prefix + "wiring"] = create_wiring(self.genotype, self.depth, "cpu")
        # The auxiliary head never affects predictions, so weights load with or without one.
        aux_prefix = prefix + "aux_head."
        stored = {key: state_dict.pop(key) for key in list(state_dict) if key.startswith(aux_prefix)}
        if self.aux_head is not None:
            for key, current in self.aux_head.state_dict(prefix=aux_prefix).items():
                state_dict[key] = stored[key] if key in stored and stored[key].shape == current.shape else current
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
