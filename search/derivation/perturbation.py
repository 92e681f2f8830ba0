"""Derivation by perturbation (DARTS-PT; Wang et al., 2021): keep what the supernet's accuracy depends on most."""

import json
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from timm_hdarts.data.loader import Batch
from timm_hdarts.data.sampler import derive_seed
from timm_hdarts.errors import InputError
from timm_hdarts.search.alphas import load_scores, save_alphas
from timm_hdarts.search.removal import RemovableAlphas
from timm_hdarts.search.task import SearchTask
from timm_hdarts.training.config import autocast
from timm_hdarts.training.run_directory import RunDirectory
from timm_hdarts.training.schema import EpochMetrics
from timm_hdarts.training.task import StepIterator, Task

DEFAULT_SCORING_IMAGES, DEFAULT_TUNING_STEPS = 512, 10
TUNING_LR_SCALE = 0.1
_RECOMPILATION_INTERVAL = 4  # decisions
_TIE_WEIGHT = 1e-6  # of the mean loss, which then only orders equal accuracies


class PerturbedAlphas(RemovableAlphas):
    """The paper's softmax, except that an edge with one remaining candidate gives it the weight 1."""

    def compute_mixing(self, alphas: Tensor) -> Tensor:
        is_remaining = ~self.get_removed_mask()
        return torch.where(is_remaining.sum(-1, keepdim=True) > 1, alphas.softmax(-1), is_remaining)


class PerturbationTask(Task):
    """Each step decides one edge's operation or, after those, one node's edges. It then tunes the weights briefly.

    A removed candidate's score is minus the accuracy by which it lost, which orders the alternatives under a budget.

    Args:
        search: The task of the search.
        directory: The run directory of the search.
        scoring_images: The number of validation images on which each removal is scored.
        tuning_steps: The weight updates after each decision.
    """

    title, result_name, epochs = "Deriving", "alphas.json", 1

    def __init__(self, search: SearchTask, directory: RunDirectory, scoring_images: int, tuning_steps: int) -> None:
        context, space = search.context, search.space
        checkpoint = directory.decode_checkpoint(context.run_on_primary(directory.read_checkpoint))
        if checkpoint["epoch"] < search.epochs:
            raise InputError(f"perturbation needs a finished search; repeat the command of {directory.path} first")
        search.modules.load_state_dict(checkpoint["modules"])
        self.provenance = json.loads(
            context.run_on_primary(lambda: json.dumps(load_scores(directory.path)[1]).encode())
        )
        self.search, self.seed, self.tuning_steps = search, search.seed, tuning_steps
        self.alphas = PerturbedAlphas(search.alphas.sharing, space).to(context.device)
        self.alphas.values = search.alphas.values
        search.step.alphas = self.alphas
        self.modules = nn.ModuleDict({"supernet": search.supernet, "alphas": self.alphas})
        self.optimizers, self.starts_workers = search.step.weight_optimizer.optimizers, search.starts_workers

        rng, slices = np.random.default_rng(self.seed), range(len(self.alphas.values))
        edges = [(index, range(edge, edge + 1)) for index in slices for edge in range(len(space.edges))]
        nodes = [(index, node_edges) for index in slices for node_edges in space.node_edges if len(node_edges) > 2]
        self.decisions = [group[index] for group in (edges, nodes) for index in rng.permutation(len(group))]
        self.steps_per_epoch = len(self.decisions)
        indices = rng.permutation(search.validation_indices)[:scoring_images]
        batch_size = min(len(indices), search.sampler.batch_size)
        self.scoring_indices = indices[: len(indices) // batch_size * batch_size].reshape(-1, batch_size)
        self.derivation = {"scoring_images": self.scoring_indices.size, "tuning_steps": tuning_steps}
        self.settings = {"command": "derive", **self.derivation, "data": search.settings["data"]}

    def iterate_steps(self, epoch: int, first_step: int) -> StepIterator:
        context = self.search.context
        local_indices = list(self.scoring_indices[context.rank :: context.world_size])
        batches = list(self.search.loader.load_batches(local_indices)) if local_indices else []
        self._select_computed_choices(first_step)
        for step in range(first_step, self.steps_per_epoch):
            slice_index, edges = self.decisions[step]
            self.decide(slice_index, edges, batches, step + 1)
            yield self.tune_weights(step)

    def decide(self, slice_index: int, edges: range, batches: list[Batch], step_number: int) -> None:
        """Keeps one operation of a single edge, or two of the edges of a node."""
        alphas, kept_count = self.alphas, min(2, len(edges))
        candidates = alphas.space.operation_indices
        options = [(edge, x) for edge in edges for x in candidates if not alphas.removal_steps[slice_index, edge, x]]
        accuracies = [self.score_without(slice_index, option, batches) for option in options]
        ranking = np.argsort(accuracies, kind="stable")
        steps, scores = alphas.removal_steps[slice_index], alphas.removal_scores[slice_index]
        for rank in ranking[kept_count:]:
            edge, candidate = options[rank]
            # A removed edge lowers the scores of all its candidates.
            scores[edge, candidate if len(edges) == 1 else slice(None)] -= (
                accuracies[rank] - accuracies[ranking[kept_count - 1]]
            )
            steps[edge, candidate] = step_number
        if len(edges) == 1 and "none" in alphas.space.candidates:
            steps[edges[0], alphas.space.candidates.index("none")] = step_number
        self._select_computed_choices(step_number)

    def _select_computed_choices(self, step_number: int) -> None:
        """Stops computing removed candidates only every few steps, because each new set needs its own compiled plans.

        Until then their mixing weights are 0, which gives the same result.
        """
        steps, search_step = self.alphas.removal_steps[self.alphas.slice_indices], self.search.step
        is_computed = (steps == 0) | (steps > step_number - step_number % _RECOMPILATION_INTERVAL)
        if (choices := frozenset(map(tuple, is_computed.nonzero().tolist()))) != search_step.nonzero:
            search_step.select_candidates(choices, updates_alphas=False)

    @torch.no_grad()
    def score_without(self, slice_index: int, option: tuple[int, int], batches: list[Batch]) -> float:
        """Returns the accuracy with one mixing weight at 0. BatchNorm uses batch statistics, which fit that network."""
        search, alphas = self.search, self.alphas
        mixing = alphas.compute_mixing(alphas())
        mixing[alphas.slice_indices == slice_index, *option] = 0
        totals = torch.zeros(2, device=mixing.device)
        for images, labels in batches:
            with autocast(mixing.device, search.step.precision):
                logits = search.supernet(images, mixing, search.step.nonzero).float()
            loss = functional.cross_entropy(logits, labels, reduction="sum")
            totals += torch.stack([(logits.argmax(1) == labels).sum(), loss])
        correct_count, total_loss = search.context.all_reduce_sum(totals).tolist()
        return (correct_count - _TIE_WEIGHT * total_loss) / self.scoring_indices.size

    def tune_weights(self, step: int) -> Tensor:
        """Returns the mean loss and accuracy of the training batches."""
        search, results = self.search, []
        indices = search.sampler.get_epoch_batches(search.weight_indices, self.seed, search.epochs + step, 0)
        for batch in search.loader.load_batches(
            indices[: self.tuning_steps], search.augmentation, derive_seed(self.seed, step)
        ):
            results.append(search.step(batch, batch, TUNING_LR_SCALE * search.recipe.lr))
        return torch.stack(results).mean(0)

    def validate(self) -> EpochMetrics:
        return {"derived_top1": self.search.evaluate_choices(sorted(self.alphas.get_remaining_choices()))}

    def format_metrics(self, metrics: EpochMetrics) -> str:
        return f"derived {metrics['derived_top1']:.1f}%"

    def write_report(self, directory: Path, metrics: list[EpochMetrics]) -> None:
        """The derivation has no report of its own."""

    def save_result(self, directory: Path, metrics: list[EpochMetrics]) -> None:
        alphas = self.alphas().detach()
        provenance = self.provenance | {"derivation": {"method": "perturbation", **self.derivation}}
        save_alphas(directory, alphas, self.alphas.get_candidate_scores(torch.zeros_like(alphas)), provenance)
