"""One search step: update the alphas on one half of the data, then the weights on the other."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional

from timm_hdarts._compat import foreach_add, foreach_add_, foreach_copy_, foreach_div_, foreach_mul, foreach_mul_
from timm_hdarts.backends.runtime.cuda_graph import CudaGraphRunner, supports_cuda_graphs
from timm_hdarts.backends.runtime.plan_cache import clear_plans
from timm_hdarts.data.loader import Batch
from timm_hdarts.errors import InputError
from timm_hdarts.optim.weight_optimizer import MOMENTUM, WeightOptimizer, has_fused_optimizers
from timm_hdarts.search.objective import ArchitectureLoss, compute_architecture_loss
from timm_hdarts.search.space import Choice
from timm_hdarts.search.supernet import Alphas, Supernet
from timm_hdarts.training.config import Precision, autocast
from timm_hdarts.training.distributed import DistributedContext
from timm_hdarts.training.recipes import SEARCH_RECIPE, Recipe
from timm_hdarts.training.step import stack_loss_and_accuracy

ARCH_LR = 3e-4
ARCH_BETAS = (0.5, 0.999)
ARCH_WEIGHT_DECAY = 1e-3


class SearchStep:
    def __init__(
        self,
        supernet: Supernet,
        alphas: Alphas,
        context: DistributedContext,
        recipe: Recipe = SEARCH_RECIPE,
        gamma: float | Tensor = 1.0,
        order: int = 1,
        arch_lr: float = ARCH_LR,
        precision: Precision = "fp32",
        architecture_loss: ArchitectureLoss | None = None,
    ) -> None:
        self.supernet, self.alphas, self.context, self.recipe = supernet, alphas, context, recipe
        self.gamma, self.order, self.precision, self.architecture_loss = gamma, order, precision, architecture_loss
        self.compute_penalty: Callable[[Tensor], Tensor] | None = None  # a further loss, given the alphas
        self.difference_radius = 0.01  # the norm of the perturbation in the second order's central difference
        self.weight_optimizer = WeightOptimizer(
            supernet.parameters(), recipe.weight_decay, recipe.muon, context.all_reduce_mean_
        )
        self.weights = self.weight_optimizer.weights
        self.alpha_optimizer = torch.optim.Adam(
            alphas.parameters(),
            arch_lr,
            ARCH_BETAS,
            weight_decay=ARCH_WEIGHT_DECAY,
            fused=has_fused_optimizers(context.device),
        )
        self.optimizers = [*self.weight_optimizer.optimizers, self.alpha_optimizer]
        self.select_candidates(None, updates_alphas=True)

    def select_candidates(self, nonzero: frozenset[Choice] | None, updates_alphas: bool) -> None:
        """Sets the work of the following steps, and frees the plans and the CUDA graphs of the previous ones.

        Args:
            nonzero: The candidates to compute, or None for all.
            updates_alphas: Whether a step updates the alphas before the weights.
        """
        self.nonzero, self.updates_alphas = nonzero, updates_alphas
        self._step_fn: Callable[..., Tensor] = self._train_step
        clear_plans(self.supernet)
        # A user's loss may have control flow in Python, which a CUDA graph would freeze.
        if supports_cuda_graphs(self.context.device, self.context.world_size) and self.architecture_loss is None:
            self._step_fn = CudaGraphRunner(self._train_step, self.optimizers, self.context.device)

    def __call__(self, training: Batch, validation: Batch, lr: float) -> Tensor:
        """Returns the training batch's loss and accuracy."""
        return self._step_fn(*training, *validation, lr)

    def _train_step(
        self, images: Tensor, labels: Tensor, val_images: Tensor, val_labels: Tensor, lr: float | Tensor
    ) -> Tensor:
        training, validation = (images, labels), (val_images, val_labels)
        if self.updates_alphas:
            self.alphas.values.grad = (
                self.compute_first_order_grad(validation)
                if self.order == 1
                else self.compute_second_order_grad(training, validation, lr)
            )
            self.alpha_optimizer.step()
        loss, logits = self._compute_loss(training, self.alphas().detach(), self.precision)
        self.weight_optimizer.backward_and_step(loss, lr)
        return stack_loss_and_accuracy(loss, logits, labels)

    def compute_first_order_grad(self, validation: Batch) -> Tensor:
        """Returns the alphas' gradient at fixed weights."""
        with _freeze_parameters(self.weights):
            return self._compute_grads(self._compute_architecture_loss(validation), [self.alphas.values])[0]

    def compute_second_order_grad(self, training: Batch, validation: Batch, lr: float | Tensor) -> Tensor:
        """Returns the alphas' gradient through one virtual SGD step of the weights."""
        grads = self._compute_grads(
            self._compute_loss(training, self.alphas().detach(), self.precision)[0], self.weights
        )
        with torch.no_grad():
            velocity = foreach_add(grads, list(self.weights), alpha=self.recipe.weight_decay)
            if state := self.weight_optimizer.sgd.state:
                momenta = [state[weight]["momentum_buffer"] for weight in self.weights]
                foreach_add_(velocity, momenta, alpha=MOMENTUM)
            foreach_mul_(velocity, lr)
        with _perturb_parameters(self.weights, velocity, -1):
            direct_grad, *direction = self._compute_grads(
                self._compute_architecture_loss(validation), [self.alphas.values, *self.weights]
            )

        norm = nn.utils.get_total_norm(direction).clamp_min(1e-20)
        foreach_div_(direction, norm)
        perturbed_grads = []
        for sign in (1, -1):
            with (
                _perturb_parameters(self.weights, direction, sign * self.difference_radius),
                _freeze_parameters(self.weights),
            ):
                loss, _ = self._compute_loss(training, self.alphas(), "fp32")  # bf16 would round the difference away
                perturbed_grads += self._compute_grads(loss, [self.alphas.values])
        return direct_grad - lr * norm * (perturbed_grads[0] - perturbed_grads[1]) / (2 * self.difference_radius)

    def _compute_loss(self, batch: Batch, alphas: Tensor, precision: Precision) -> tuple[Tensor, Tensor]:
        (images, labels), mixing = batch, self.alphas.compute_mixing(alphas)
        with autocast(images.device, precision):
            logits = self.supernet(images, mixing, self.nonzero)
            return functional.cross_entropy(logits, labels, label_smoothing=self.recipe.label_smoothing), logits

    def _compute_architecture_loss(self, validation: Batch) -> Tensor:
        alphas = self.alphas()
        validation_loss = self._compute_loss(validation, alphas, self.precision)[0]
        if self.architecture_loss is None:
            loss = compute_architecture_loss(validation_loss, self.alphas.compute_entropy(alphas), self.gamma)
        else:
            loss = self.architecture_loss(validation_loss, alphas, self.alphas.compute_mixing(alphas))
            if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
                raise InputError("architecture_loss must return a tensor of one element that depends on its arguments")
        return loss if self.compute_penalty is None else loss + self.compute_penalty(alphas)

    def _compute_grads(self, loss: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
        grads = list(torch.autograd.grad(loss, tensors, materialize_grads=True))  # removed candidates get zeros
        self.context.all_reduce_mean_(grads)
        return grads


@contextmanager
def _freeze_parameters(weights: Sequence[Tensor]) -> Iterator[None]:
    """Lets both backends skip the weight gradients."""
    for weight in weights:
        weight.requires_grad = False
    try:
        yield
    finally:
        for weight in weights:
            weight.requires_grad = True


@contextmanager
def _perturb_parameters(weights: Sequence[Tensor], direction: Sequence[Tensor], distance: float) -> Iterator[None]:
    with torch.no_grad():
        originals = foreach_mul(list(weights), 1.0)  # subtracting again would leave rounding errors
        foreach_add_(list(weights), list(direction), alpha=distance)
    try:
        yield
    finally:
        with torch.no_grad():
            foreach_copy_(list(weights), originals)
