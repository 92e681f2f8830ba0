"""Chooses the stem, image size, depth and width of a network for a dataset, a size budget and a time budget."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

from timm_hdarts.errors import InputError
from timm_hdarts.genotype.loading import load_genotype
from timm_hdarts.genotype.schema import Genotype
from timm_hdarts.models.cell import MIN_DEPTH
from timm_hdarts.models.complexity import ModelComplexity, compute_network_complexity

REFERENCE_GENOTYPE = "darts_v2"  # it sizes the network before the search, and is used if there is no search
MIN_PHOTO_SIZE = 96  # the ImageNet stem, which divides the side by 8, is used from this size
_PHOTO_SIZES = (96, 128, 160, 224)
_DEPTHS = (MIN_DEPTH, 8, 11, 14)
_CHANNELS = (2, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_BASE_CHANNELS = 16  # a short time budget does not make a network narrower than this
_MAX_MEASUREMENTS = 4


@dataclass(frozen=True)
class NetworkShape:
    stem: str
    img_size: int
    depth: int
    channels: int

    def __str__(self) -> str:
        return f"{self.depth} cells of {self.channels} channels, the {self.stem} stem, {self.img_size} px"

    def compute_complexity(self, genotype: Genotype, class_count: int) -> ModelComplexity:
        return compute_network_complexity(genotype, self.stem, self.depth, self.channels, self.img_size, class_count)

    def estimate_work(self) -> float:
        """Returns a number that a step's time is roughly proportional to, among networks with the same stem."""
        return self.img_size**2 * (self.depth + 1) * self.channels * (1 + self.channels / 48)


def list_network_shapes(
    native_size: int, image_count: int, class_count: int, max_params: int | None, max_mult_adds: int | None
) -> list[NetworkShape]:
    """Returns the shapes within the budget, best first if time were unlimited.

    Args:
        native_size: The median shorter side of the images.
        image_count: The number of training images. It limits the parameters, because a larger network would overfit.
        class_count: The number of logits.
        max_params: The limit on the parameters.
        max_mult_adds: The limit on the mult-adds for one image.
    """
    if native_size >= MIN_PHOTO_SIZE:
        stem, sizes, reduced_sizes = "imagenet", {size for size in _PHOTO_SIZES if size <= native_size}, (64, 32)
    else:
        stem, sizes = "cifar", {min(size, max(16, native_size)) for size in (32, 48, 64)}
        reduced_sizes = (16, 8)
    genotype = load_genotype(REFERENCE_GENOTYPE)
    useful_params = max(600_000, 100 * image_count) + 256 * class_count
    param_limit = useful_params if max_params is None else min(max_params, useful_params)

    def list_within_budget(sizes: set[int], min_channels: int) -> list[NetworkShape]:
        shapes = []
        for size, depth in itertools.product(sizes, _DEPTHS):
            for channels in (channels for channels in _CHANNELS if channels >= min_channels):
                complexity = (shape := NetworkShape(stem, size, depth, channels)).compute_complexity(
                    genotype, class_count
                )
                if complexity.params > param_limit or (
                    max_mult_adds is not None and complexity.mult_adds > max_mult_adds
                ):
                    break
                shapes.append((math.log(channels**2 * size**1.5 * depth**0.7), shape))
        return [shape for _, shape in sorted(shapes, key=lambda entry: -entry[0])]

    # A tight budget first reduces the images, then the width below one vector of the CPU kernels.
    for min_channels, extra_sizes in ((8, ()), (8, reduced_sizes[:1]), (2, reduced_sizes[:1]), (2, reduced_sizes)):
        if shapes := list_within_budget(sizes | set(extra_sizes), min_channels):
            return shapes
    smallest = NetworkShape(stem, reduced_sizes[-1], MIN_DEPTH, 2).compute_complexity(genotype, class_count)
    raise InputError(
        f"no network fits the budget: the smallest for {class_count:,} classes has {smallest.params:,} parameters and "
        f"{smallest.mult_adds:,} mult-adds. Raise --max-params or --max-mult-adds to at least that"
    )


def compute_target_views(stem: str, image_count: int) -> float:
    """Returns the number of augmented images that a network should train on before a larger one is worth its time."""
    return (400_000 if stem == "imagenet" else 55_000) * math.sqrt(image_count / 1000)


def choose_network_shape(
    shapes: list[NetworkShape], max_step_seconds: float, measure_step: Callable[[NetworkShape], float]
) -> tuple[NetworkShape, float]:
    """Returns the first of `shapes` whose step is fast enough, and the measured seconds of that step.

    Args:
        shapes: The result of `list_network_shapes`.
        max_step_seconds: The limit on a step. If no shape meets it, the result is the cheapest of the base width.
        measure_step: Times a training step. Only a few shapes are timed, and the others are extrapolated.
    """
    min_channels = min(_BASE_CHANNELS, max(shape.channels for shape in shapes))
    shapes = [shape for shape in shapes if shape.channels >= min_channels]
    cheapest = min(shapes, key=NetworkShape.estimate_work)
    measured: dict[NetworkShape, float] = {}

    def estimate_seconds(shape: NetworkShape) -> float:
        nearest = min(measured, key=lambda other: abs(math.log(other.estimate_work() / shape.estimate_work())))
        return measured.get(shape, measured[nearest] * shape.estimate_work() / nearest.estimate_work())

    candidate = cheapest
    while candidate not in measured and len(measured) < _MAX_MEASUREMENTS:
        measured[candidate] = measure_step(candidate)
        candidate = next((shape for shape in shapes if estimate_seconds(shape) <= max_step_seconds), cheapest)
    best = next((shape for shape in shapes if measured.get(shape, math.inf) <= max_step_seconds), cheapest)
    return best, measured[best]
