"""Fits a model's classifier to its frozen embeddings of the training images."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.transforms.functional import center_crop

from timm_hdarts.data.loader import Loader
from timm_hdarts.data.sampling import sample_stratified
from timm_hdarts.training.config import Precision, autocast
from timm_hdarts.training.distributed import DistributedContext
from timm_hdarts.training.recipes import Recipe
from timm_hdarts.utils.logging import logger, track_progress

MAX_IMAGES = 10_000
MAX_CLASSES = 1_000  # the history of L-BFGS holds up to 120 copies of the classifier
_WEIGHT_DECAY = 3e-2

ClassifierLayer = nn.Linear | nn.Conv2d


def list_classifier_layers(model: Any) -> list[ClassifierLayer]:
    """Returns the layers that compute the logits of the timm `model`, which averages them if there are several."""
    classifier = model.get_classifier()
    modules = (nn.ModuleList(classifier) if isinstance(classifier, tuple) else classifier).modules()
    return [x for x in modules if isinstance(x, ClassifierLayer) and len(x.weight) == model.num_classes]


def list_batch_norms(model: nn.Module) -> list[nn.Module]:
    """Returns the BatchNorm layers of `model`, except those of an auxiliary head, which is never pretrained."""
    return [
        module
        for name, module in model.named_modules()
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d) and not name.startswith("aux_head.")
    ]


@torch.enable_grad()
def fit_logistic_regression(
    embeddings: Tensor,
    labels: Tensor,
    class_count: int,
    label_smoothing: float = 0.0,
    has_bias: bool = True,
    weight_decay: float = 1e-2,
    max_iterations: int = 60,
) -> tuple[Tensor, Tensor]:
    """Returns the weight and the bias of an L2-regularized classifier, whose logits ignore the scale of `embeddings`.

    Args:
        embeddings: The inputs, as (image, feature).
        labels: The class index of each image.
        class_count: The number of logits.
        label_smoothing: The label smoothing of the loss.
        has_bias: Whether to fit the bias. Otherwise it is zero.
        weight_decay: The factor of the squared weights in the loss. Above 1,000 images it decreases in proportion.
        max_iterations: The limit of L-BFGS.
    """
    mean = embeddings.mean(0) * has_bias
    inputs = embeddings - mean
    scale = inputs.std().clamp_min(1e-3 * embeddings.abs().mean() + 1e-12)  # constant embeddings have rounding errors
    inputs /= scale
    weight = inputs.new_zeros(class_count, inputs.shape[1], requires_grad=True)
    bias = inputs.new_zeros(class_count, requires_grad=has_bias)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=max_iterations, line_search_fn="strong_wolfe")
    weight_decay *= min(1, 1000 / len(inputs))

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        logits = functional.linear(inputs, weight, bias)
        loss = functional.cross_entropy(logits, labels, label_smoothing=label_smoothing)
        loss = loss + weight_decay * weight.square().sum()
        loss.backward()
        return loss.detach()

    optimizer.step(compute_loss)
    unscaled_weight = weight.detach() / scale
    return unscaled_weight, bias.detach() - unscaled_weight @ mean


@torch.no_grad()
def initialize_classifier(
    model: Any,
    loader: Loader,
    image_size: Sequence[int],
    batch_size: int,
    recipe: Recipe,
    context: DistributedContext,
    precision: Precision,
) -> None:
    """Sets the classifier to a linear probe, so that the first gradients do not distort the pretrained features.

    This is LP-FT (Kumar et al., 2022). Every process must call it, and gets the same classifier. The probe reads at
    most `MAX_IMAGES` images. With more than `MAX_CLASSES` classes the classifier is set to zero instead.

    Args:
        model: A timm model. The caller must set its mode afterwards.
        loader: The training images.
        image_size: The (height, width) of the central crop that the model takes.
        batch_size: The images per step in each process.
        recipe: The recipe, whose label smoothing and BatchNorm mode the probe shares.
        context: The processes.
        precision: "fp32", or "bf16" for autocast.
    """
    layers = list_classifier_layers(model.eval())
    parameters = [parameter for layer in layers for parameter in layer.parameters()]
    for parameter in parameters:
        parameter.zero_()
    if model.num_classes > MAX_CLASSES:
        return
    for batch_norm in list_batch_norms(model):
        batch_norm.train(not recipe.freeze_batch_norm)
    all_labels = loader.dataset.subset.labels
    indices = sample_stratified(all_labels, min(len(all_labels), MAX_IMAGES), seed=0)
    indices = np.random.default_rng(0).permutation(indices)  # batch statistics must not depend on the class
    logger.info(f"Fitting the new classifier to the embeddings of {len(indices):,} training images.")
    labels = torch.tensor(all_labels[indices], device=context.device).long()
    embeddings = [labels.new_zeros(len(indices), layer.weight.shape[1], dtype=torch.float32) for layer in layers]
    local_rows = np.arange(context.rank, len(indices), context.world_size)
    row_batches = np.array_split(local_rows, max(1, len(local_rows) // batch_size))  # no batch has a single image
    batches = loader.load_batches([indices[rows] for rows in row_batches])
    with track_progress("Computing embeddings", len(row_batches)) as advance:
        for rows, (images, _) in zip(row_batches, batches, strict=True):
            with autocast(context.device, precision):
                inputs = _capture_inputs(model, layers, center_crop(images, list(image_size)))
            for layer_embeddings, values in zip(embeddings, inputs, strict=True):
                layer_embeddings[rows] = values
            advance()
    for layer, layer_embeddings in zip(layers, embeddings, strict=True):
        weight, bias = fit_logistic_regression(
            context.all_reduce_sum(layer_embeddings),
            labels,
            model.num_classes,
            recipe.label_smoothing,
            has_bias=layer.bias is not None,
            weight_decay=_WEIGHT_DECAY,
        )
        layer.weight.copy_(weight.view_as(layer.weight))
        if layer.bias is not None:
            layer.bias.copy_(bias)
    context.broadcast_tensors(parameters)  # hosts may round differently


def _capture_inputs(model: nn.Module, layers: Sequence[ClassifierLayer], images: Tensor) -> list[Tensor]:
    """Returns the input of each layer as (image, feature), averaged over positions if the model pools after it."""
    inputs: dict[nn.Module, Tensor] = {}

    def record_input(layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        features = arguments[0].movedim(1, -1) if isinstance(layer, nn.Conv2d) else arguments[0]
        inputs[layer] = features.reshape(len(images), -1, features.shape[-1]).float().mean(1)

    handles = [layer.register_forward_pre_hook(record_input) for layer in layers]
    model(images)
    for handle in handles:
        handle.remove()
    return [inputs[layer] for layer in layers]
