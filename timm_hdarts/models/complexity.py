"""Parameters and mult-adds, and the mobile budget."""

import functools
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Self

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from timm_hdarts.backends.dispatch import use_backend
from timm_hdarts.errors import InputError, require_range
from timm_hdarts.genotype.loading import GenotypeSource, load_genotype
from timm_hdarts.genotype.schema import Genotype
from timm_hdarts.layers.operations import FactorizedReduce, create_operation
from timm_hdarts.models.cell import CellConfig, build_cell_configs, check_network_size
from timm_hdarts.models.network import MAX_CLASSES, MAX_IN_CHANS, create_stem, resolve_stem_channels
from timm_hdarts.models.registry import DATA_CFGS, SIZES

MAX_IMAGE_SIZE = 16_384
MOBILE_BUDGET = 600_000_000


@dataclass(frozen=True)
class ModelComplexity:
    """The fields are keys of `hdarts inspect --json`."""

    params: int
    mult_adds: int

    def __add__(self, other: Self) -> Self:
        return type(self)(self.params + other.params, self.mult_adds + other.mult_adds)

    def __str__(self) -> str:
        return f"{self.params / 1e6:.2f}M parameters, {self.mult_adds / 1e6:.1f}M mult-adds"


@dataclass(frozen=True)
class Inspection:
    genotype: Genotype
    cifar: ModelComplexity
    imagenet: ModelComplexity

    @property
    def within_budget(self) -> bool:
        return self.imagenet.mult_adds <= MOBILE_BUDGET


def compute_complexity(module: nn.Module, input_size: tuple[int, ...]) -> ModelComplexity:
    """Runs any module on one image, and counts the mult-adds of its convolutions and matrix products.

    The matrix products include linear layers and both products of attention. It leaves `module` in eval mode.

    Args:
        module: A module with float32 parameters on the CPU.
        input_size: The (channels, height, width) of the image.
    """
    # The counter has no formula for the CPU's fused attention kernel.
    with torch.no_grad(), use_backend("portable"), sdpa_kernel(SDPBackend.MATH):  # noqa: SIM117
        with FlopCounterMode(display=False) as counter:
            module.eval()(torch.zeros(1, *input_size))
    return ModelComplexity(_count_parameters(module), counter.get_total_flops() // 2)


def compute_network_complexity(
    genotype: Genotype,
    stem: str,
    depth: int,
    channels: int,
    img_size: int,
    num_classes: int,
    in_chans: int = 3,
    stem_channels: int | None = None,
    squeeze_excite: bool = False,
) -> ModelComplexity:
    """Returns what `compute_complexity` counts for an `HdartsNet` without auxiliary head, without building it.

    Args:
        genotype: The cells.
        stem: "cifar" or "imagenet".
        depth: The number of cells.
        channels: The channels of a node in the first level.
        img_size: The height and width of the image.
        num_classes: The number of logits, or 0 for no classifier.
        in_chans: The channels of the image.
        stem_channels: The channels of the stem's output, or None for the default.
        squeeze_excite: Whether the network has squeeze-and-excitation.
    """
    check_network_size(depth, channels)
    require_range("img_size", img_size, 1, MAX_IMAGE_SIZE)
    require_range("num_classes", num_classes, 0, MAX_CLASSES)
    require_range("in_chans", in_chans, 1, MAX_IN_CHANS)
    stem_channels = resolve_stem_channels(stem, channels, stem_channels)
    stages = create_stem(stem, in_chans, stem_channels, device="meta")
    total, size = _count_layers(stages, img_size)
    concat_counts = {name: len(cell.concat) for name, cell in genotype.cells.items()}
    for config in build_cell_configs(depth, channels, stem_channels, len(stages) > 1, concat_counts, squeeze_excite):
        total += _count_preprocessors(config, size)
        se_weight_count = 2 * config.out_channels * config.se_channels
        total += ModelComplexity(params=se_weight_count, mult_adds=se_weight_count)
        output_size = -(-size // config.get_stride(0))
        for operation, source in genotype.cells[config.name].edges:
            input_size = size if source < 2 else output_size
            total += compute_operation_complexity(operation, config.channels, config.get_stride(source), input_size)
        size = output_size
    return total + ModelComplexity((config.out_channels + 1) * num_classes, config.out_channels * num_classes)


@functools.lru_cache(maxsize=4096)
def compute_operation_complexity(name: str, channels: int, stride: int, input_size: int) -> ModelComplexity:
    """Counts the operation on one edge.

    Args:
        name: The name of the operation in a genotype.
        channels: The channels of the input and of the output.
        stride: 1 or 2.
        input_size: The height and width of the input.
    """
    return _count_layers(create_operation(name, channels, stride, device="meta"), input_size)[0]


def compute_genotype_complexity(genotype: Genotype, kind: str) -> ModelComplexity:
    """Counts the genotype's standard "cifar" or "imagenet" network, without the auxiliary head."""
    config = DATA_CFGS[kind]
    return compute_network_complexity(
        genotype, **SIZES[kind], img_size=config["input_size"][-1], num_classes=config["num_classes"]
    )


def inspect_genotype(source: GenotypeSource) -> Inspection:
    """Counts the parameters and mult-adds of a genotype's CIFAR and ImageNet networks.

    Args:
        source: Anything that `load_genotype` accepts.
    """
    genotype = load_genotype(source)
    return Inspection(
        genotype, compute_genotype_complexity(genotype, "cifar"), compute_genotype_complexity(genotype, "imagenet")
    )


def parse_mult_adds(text: str) -> int:
    """Reads a count of mult-adds or parameters: 500k, 450M, 0.6G, 4.5e8 or 450,000,000."""
    number = r"\d{1,3}(?:[,_]\d{3}){2,5}|\d{1,18}(?:\.\d{0,18})?(?:e\+?\d{1,2})?"
    if not (match := re.fullmatch(rf"({number})\s*([kmgb]?)", text.strip().lower())):
        raise InputError(f"{text!r} is not a number of mult-adds or parameters, such as 450M, 0.6G, 500k or 450000000")
    exponent = {"": 0, "k": 3, "m": 6, "g": 9, "b": 9}[match[2]]
    return int(Decimal(re.sub("[,_]", "", match[1])).scaleb(exponent))


def _count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _count_layers(module: nn.Module, input_size: int) -> tuple[ModelComplexity, int]:
    """Returns the counts and the output size of a FactorizedReduce, or of a sequence of padded convolutions."""
    height = width = -(-input_size // 2) if isinstance(module, FactorizedReduce) else input_size
    mult_adds = 0
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d):
            height, width = -(-height // layer.stride[0]), -(-width // layer.stride[1])
            mult_adds += layer.weight.numel() * height * width
    return ModelComplexity(_count_parameters(module), mult_adds), height


@functools.lru_cache(maxsize=4096)
def _count_preprocessors(config: CellConfig, s1_size: int) -> ModelComplexity:
    preprocess0, preprocess1 = config.create_preprocessors(device="meta")
    s0_size = 2 * s1_size if config.reduction_prev else s1_size
    return _count_layers(preprocess0, s0_size)[0] + _count_layers(preprocess1, s1_size)[0]
