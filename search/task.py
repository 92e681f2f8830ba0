"""A whole search, from images to a genotype."""

import os
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import timm_hdarts
from timm_hdarts.data.cache import estimate_median_size, preprocess_dataset
from timm_hdarts.data.config import DATA_VERSION, DataConfig
from timm_hdarts.data.loader import Loader
from timm_hdarts.data.sampler import DistributedBatchSampler, derive_seed
from timm_hdarts.data.sampling import sample_stratified, split_stratified_halves
from timm_hdarts.data.splits import DataSource
from timm_hdarts.data.subset import Subset
from timm_hdarts.search.alphas import derive_from_file, derive_from_scores, load_scores, save_alphas
from timm_hdarts.search.architect import ARCH_LR, SearchStep
from timm_hdarts.search.data_location import save_data_location
from timm_hdarts.search.derivation.argmax import compute_log_probabilities, format_collapse_warning
from timm_hdarts.search.derivation.budget import CandidateScores
from timm_hdarts.search.holdout import select_search_images
from timm_hdarts.search.image_record import save_image_record
from timm_hdarts.search.pruning import PrunedAlphas, Pruner
from timm_hdarts.search.report import compute_alpha_metrics, write_search_report
from timm_hdarts.search.settings import SearchSettings
from timm_hdarts.search.space import Choice
from timm_hdarts.search.supernet import Alphas, Supernet
from timm_hdarts.search.validation import create_one_hot_weights, recalibrate_batch_norm
from timm_hdarts.training.classification_setup import create_augmentation
from timm_hdarts.training.config import RunOptions, autocast
from timm_hdarts.training.distributed import DistributedContext, init_distributed
from timm_hdarts.training.evaluation import compute_accuracy
from timm_hdarts.training.run_directory import RunDirectory
from timm_hdarts.training.schema import SEARCH_OPTION_KEYS, EpochMetrics, get_data_version
from timm_hdarts.training.task import Outcome, StepIterator, Task
from timm_hdarts.training.trainer import Trainer
from timm_hdarts.utils.logging import logger
from timm_hdarts.utils.outputs import RUN_FILE, write_output_file

DEFAULT_IMAGE_SIZE = 32
PAPER_STEPS = 50 * 391
MAX_DEFAULT_ARCH_LR = 0.03
MIN_VALIDATION_IMAGES, MAX_VALIDATION_IMAGES = 500, 2_500
CALIBRATION_BATCHES = 4


def search(
    data: DataSource,
    out: str | os.PathLike[str],
    settings: SearchSettings | None = None,
    options: RunOptions | None = None,
    data_version: int = DATA_VERSION,
) -> Outcome:
    """Searches on the training images, and writes `out/genotype.json`. Calling it again resumes the run.

    Args:
        data: An image directory, a label table, an .npz file, a dataset name or a dataset object.
        out: The run directory.
        settings: The options that determine the result.
        options: The options that may change when the run resumes.
        data_version: The data version of a new run. A run that resumes keeps its own.
    """
    start_time, options, directory = time.monotonic(), options or RunOptions(), RunDirectory(Path(out))
    with init_distributed(options.device) as context:
        task = SearchTask(data, directory, settings or SearchSettings(), options, context, data_version)
        return Trainer(task, directory, options, context, start_time).run()


class SearchTask(Task):
    title, result_name = "Searching", "genotype.json"
    _warning: str | None = None  # of the last validation

    def __init__(
        self,
        data: DataSource,
        directory: RunDirectory,
        settings: SearchSettings,
        options: RunOptions,
        context: DistributedContext,
        data_version: int = DATA_VERSION,
    ) -> None:
        settings = settings.apply_preset()
        self.context, self.seed, self.recipe = context, settings.seed, settings.get_recipe()
        self.space, self.data, self.options = settings.get_space(), data, options
        if resumed := directory.load_resumed_settings("search", context):
            data_version = get_data_version(resumed)
        images = select_search_images(options.open_dataset(data, data_version), settings.holdout, settings.limit)
        logger.info(images.format_class_counts())
        settings = _resolve_budget(settings, len(images.classes), resumed)
        assert settings.depth is not None and settings.channels is not None
        self.budget = settings.budget
        torch.manual_seed(settings.seed)
        self.supernet = Supernet(settings.depth, settings.channels, len(images.classes), space=self.space)
        self.alphas = (PrunedAlphas if settings.method == "prune" else Alphas)(settings.sharing, self.space)
        self.modules = nn.ModuleDict({"supernet": self.supernet, "alphas": self.alphas}).to(context.device)

        self.native_size = estimate_median_size(images)
        size = settings.img_size or max(4, min(DEFAULT_IMAGE_SIZE, self.native_size))
        config = DataConfig((3, size, size), bit_depth=16 if data_version == 1 else None)
        self.augmentation = create_augmentation(settings, self.recipe, config)
        self._create_loader(images, config, options)
        total_steps = self.epochs * self.steps_per_epoch
        arch_lr = compute_default_arch_lr(total_steps) if settings.arch_lr is None else settings.arch_lr
        self.step = SearchStep(
            self.supernet,
            self.alphas,
            context,
            self.recipe,
            settings.gamma,
            settings.order,
            arch_lr,
            settings.precision,
            settings.architecture_loss,
        )
        self.optimizers, self.pruner = self.step.optimizers, None
        if isinstance(self.alphas, PrunedAlphas):
            self.pruner = Pruner(self.step, self.alphas, total_steps, self.budget)

        settings = replace(
            settings, batch_size=self.recipe.batch_size, lr=self.recipe.lr, img_size=size, arch_lr=arch_lr
        )
        self.settings = {
            "command": "search",
            **settings.serialize(),
            "data": {
                "version": data_version,
                "classes": images.classes,
                "training": self.loader.dataset.get_identity(),
            },
        }
        logger.info(
            f"Searching {settings.depth} cells of {settings.channels} channels on {len(self.weight_indices):,} + "
            f"{len(self.alpha_indices):,} images of {len(images.classes)} classes, at {size} px, on {context.device}."
        )

    def _create_loader(self, images: Subset, config: DataConfig, options: RunOptions) -> None:
        context = self.context
        keep_pixels = config.is_cacheable and not self.augmentation.resized_crop
        dataset = preprocess_dataset(images, config, keep_pixels, options.workers)
        self.loader = Loader(
            dataset, dataset.mean, dataset.std, context.device, options.get_loader_workers(context.device)
        )
        self.weight_indices, self.alpha_indices = split_stratified_halves(images.labels, self.seed)
        half_size = len(self.alpha_indices)
        self.sampler = DistributedBatchSampler(half_size, self.recipe.batch_size, context.rank, context.world_size)
        validation_count = min(MAX_VALIDATION_IMAGES, max(half_size // 5, min(MIN_VALIDATION_IMAGES, half_size)))
        sample = sample_stratified(images.labels[self.alpha_indices], validation_count, self.seed)
        self.validation_indices = self.alpha_indices[sample]
        self.epochs, self.steps_per_epoch = self.recipe.epochs, self.sampler.steps_per_epoch
        self.starts_workers = self.loader.starts_workers

    def iterate_steps(self, epoch: int, first_step: int) -> StepIterator:
        training, validation = (
            self.loader.load_batches(
                self.sampler.get_epoch_batches(indices, self.seed, epoch, half)[first_step:],
                self.augmentation,
                derive_seed(self.seed, epoch),
            )
            for half, indices in enumerate((self.weight_indices, self.alpha_indices))
        )
        start = epoch * self.steps_per_epoch + first_step
        for step, batches in enumerate(zip(training, validation, strict=True), start):
            if self.pruner:
                self.pruner.prepare_step(step)
            yield self.step(*batches, self.recipe.compute_lr(step, self.epochs * self.steps_per_epoch))

    def compute_scores(self) -> CandidateScores:
        if self.pruner:
            return self.pruner.alphas.compute_scores()
        return CandidateScores(self.space, self.alphas.sharing, compute_log_probabilities(self.alphas()))

    def validate(self) -> EpochMetrics:
        alphas, scores = self.alphas().detach(), self.compute_scores()
        choices = scores.select_choices(self.budget)
        remaining = self.pruner.alphas.get_remaining_choices() if self.pruner else None
        val_top1 = self.evaluate_supernet(self.alphas.compute_mixing(alphas), remaining)
        genotype, is_fully_pruned = self.space.build_genotype(choices), remaining == frozenset(choices)
        # Until the last cut, the leading candidates change from epoch to epoch.
        self._warning = format_collapse_warning(genotype) if is_fully_pruned or not self.pruner else None
        return {
            "val_top1": val_top1,
            "derived_top1": val_top1 if is_fully_pruned else self.evaluate_choices(choices),
            "val_images": len(self.validation_indices),
            "entropy": self.alphas.compute_entropy(alphas).item() + 0.0,  # not -0.0
            **compute_alpha_metrics(scores, genotype),
        }

    def evaluate_choices(self, choices: list[Choice]) -> float:
        """Returns the top-1 accuracy of a derived network with the supernet's weights."""
        mixing = create_one_hot_weights(self.space, choices, self.context.device)
        return self.evaluate_supernet(mixing, frozenset(choices))

    def evaluate_supernet(self, mixing: Tensor, nonzero: frozenset[Choice] | None = None) -> float:
        """Returns the top-1 accuracy under these mixing weights, with BatchNorm statistics recalibrated for them."""
        size, precision = self.sampler.local_batch_size, self.step.precision
        order = np.random.default_rng(self.seed).permutation(self.weight_indices)  # the same in every process
        starts = range(0, min(len(order) - size + 1, CALIBRATION_BATCHES * size), size)
        batches = [images for images, _ in self.loader.load_batches([order[start : start + size] for start in starts])]
        with autocast(self.context.device, precision), recalibrate_batch_norm(self.supernet, batches, mixing, nonzero):
            predict = partial(self.supernet, mixing=mixing, nonzero=nonzero)
            return compute_accuracy(predict, self.loader, self.validation_indices, size, self.context, precision).top1

    def format_metrics(self, metrics: EpochMetrics) -> str:
        return (
            f"supernet {metrics['val_top1']:.1f}%, derived {metrics['derived_top1']:.1f}%, "
            f"entropy {metrics['entropy']:.3f}, skips {'/'.join(map(str, metrics['skips'].values()))}, "
            + (f"candidates {metrics['candidates']}" if self.pruner else f"led by none {metrics['none_share']:.0%}")
        )

    def format_warning(self) -> str | None:
        return self._warning

    def on_epoch_end(self, directory: Path, metrics: list[EpochMetrics]) -> None:
        device, data = self.context.device, self.settings["data"]
        hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        data_details = {"classes": len(data["classes"]), "image_size": self.native_size, "version": data["version"]}
        provenance = {
            "source": f"a search with timm_hdarts {timm_hdarts.__version__}",
            "settings": {key: self.settings[key] for key in SEARCH_OPTION_KEYS},
            "data": data["training"] | data_details,
            "epochs_done": len(metrics),
            "seconds": round(sum(row["seconds"] for row in metrics)),
            "hardware": f"{self.context.world_size} x {hardware}, {torch.get_num_threads()} threads",
        }
        save_image_record(directory, self.loader.dataset)
        save_alphas(directory, self.alphas().detach(), self.compute_scores(), provenance)
        save_data_location(directory, self.data, self.options)

    def write_report(self, directory: Path, metrics: list[EpochMetrics]) -> None:
        scores, provenance = load_scores(directory)
        genotype = derive_from_scores(scores, provenance)
        write_search_report(directory, self.settings, metrics, self.format_metrics(metrics[-1]), scores, genotype)

    def save_result(self, directory: Path, metrics: list[EpochMetrics]) -> None:
        write_output_file(directory / self.result_name, derive_from_file(directory).to_json(), RUN_FILE)


def _resolve_budget(settings: SearchSettings, class_count: int, resumed: dict[str, Any] | None) -> SearchSettings:
    """Counts the data's classes in a budget that names none. A run that resumes keeps the count that it began with."""
    budget = settings.budget
    if budget is None or budget.num_classes is not None:
        return settings
    if resumed and resumed["budget"]:
        return replace(settings, budget=replace(budget, num_classes=resumed["budget"]["num_classes"]))
    return replace(settings, budget=budget.resolve_classes(class_count))


def compute_default_arch_lr(total_steps: int) -> float:
    """Adam changes each alpha by about one learning rate per step, so fewer steps need a larger rate."""
    return round(min(MAX_DEFAULT_ARCH_LR, ARCH_LR * max(1.0, PAPER_STEPS / total_steps)), 6)
