"""One training step."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from timm.layers import DropPath
from torch import Tensor, nn
from torch.nn import functional

from timm_hdarts.backends.runtime.cuda_graph import CudaGraphRunner, supports_cuda_graphs
from timm_hdarts.layers.drop_path import DeviceDropPath
from timm_hdarts.models.network import HdartsNet
from timm_hdarts.optim.weight_optimizer import WeightOptimizer
from timm_hdarts.training.config import Precision, autocast
from timm_hdarts.training.distillation import Distiller
from timm_hdarts.training.distributed import DistributedContext
from timm_hdarts.training.linear_probe import list_batch_norms, list_classifier_layers
from timm_hdarts.training.recipes import Recipe
from timm_hdarts.training.teacher import extract_features


class TrainingStep:
    def __init__(
        self,
        model: Any,
        recipe: Recipe,
        context: DistributedContext,
        precision: Precision = "fp32",
        distiller: Distiller | None = None,
    ) -> None:
        self.model, self.recipe, self.precision, self.distiller = model, recipe, precision, distiller
        parameters = [*model.parameters(), *(distiller.parameters() if distiller else ())]
        self.optimizer = WeightOptimizer(
            parameters,
            recipe.weight_decay,
            recipe.muon,
            context.all_reduce_mean_,
            _list_hidden_matrices(model),
            recipe.optimizer,
            [] if recipe.optimizer == "sgd" else _list_classifier_weights(model),
        )
        self._frozen_batch_norms = list_batch_norms(model) if recipe.freeze_batch_norm else []
        # timm's models give each layer a final rate of its own, which grows with its depth.
        self._final_drop_rates = {x: x.drop_prob for x in model.modules() if isinstance(x, DropPath)}
        self._step_fn: Callable[..., Tensor] = self._train_step
        self._drop_path: DeviceDropPath | None = None
        # Other models may have control flow in Python, which a CUDA graph would freeze.
        if supports_cuda_graphs(context.device, context.world_size) and isinstance(model, HdartsNet):
            self._step_fn = CudaGraphRunner(self._train_step, self.optimizer.optimizers, context.device)
            if recipe.drop_path:
                self._drop_path = DeviceDropPath(torch.ones((), device=context.device))
                for cell in model.cells:
                    cell.drop_path = self._drop_path

    def __call__(
        self, images: Tensor, labels: Tensor, lr: float, drop_path: float = 0.0, teacher_targets: Sequence[Tensor] = ()
    ) -> Tensor:
        """Returns the loss, with all its terms, and the accuracy. `labels` are class indices or probabilities."""
        for batch_norm in self._frozen_batch_norms:
            if batch_norm.training:  # the trainer sets the mode of the whole model at each epoch
                batch_norm.eval()
        if self._drop_path is not None:
            self._drop_path.keep_prob.fill_(1 - drop_path)
        elif self.recipe.drop_path and isinstance(self.model, HdartsNet):
            self.model.set_drop_path_rate(drop_path)
        elif self.recipe.drop_path:
            for layer, final_rate in self._final_drop_rates.items():
                layer.drop_prob = final_rate * drop_path / self.recipe.drop_path
        return self._step_fn(images, labels, lr, *teacher_targets)

    def _train_step(self, images: Tensor, labels: Tensor, lr: float | Tensor, *teacher_targets: Tensor) -> Tensor:
        model, recipe = self.model, self.recipe
        compute_label_loss = partial(functional.cross_entropy, target=labels, label_smoothing=recipe.label_smoothing)
        with autocast(images.device, self.precision):
            if self.distiller:
                features, maps = extract_features(model, images, len(self.distiller.projections))
                logits = model.forward_head(features)
                loss = self.distiller.compute_loss(compute_label_loss(logits), logits, maps, teacher_targets)
            elif recipe.aux_weight:
                logits, aux_logits = model.forward_with_aux(images)
                loss = compute_label_loss(logits) + recipe.aux_weight * compute_label_loss(aux_logits)
            else:
                logits = model(images)
                loss = compute_label_loss(logits)
        self.optimizer.backward_and_step(loss, lr)
        return stack_loss_and_accuracy(loss, logits, labels if labels.ndim == 1 else labels.argmax(1))


def _list_hidden_matrices(model: Any) -> list[Tensor]:
    """Returns the weights of the linear layers, except classifiers, which have one output per class."""
    return [x.weight for x in model.modules() if isinstance(x, nn.Linear) and x.out_features != model.num_classes]


def _list_classifier_weights(model: Any) -> list[Tensor]:
    return [weight for layer in list_classifier_layers(model) for weight in layer.parameters()]


def stack_loss_and_accuracy(loss: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
    return torch.stack([loss.detach().float(), (logits.argmax(1) == labels).float().mean()])
