"""Measures accuracy, for validation during a run and for `hdarts eval`."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from timm.data import ImageNetInfo, resolve_model_data_config
from torch import nn

from timm_hdarts.data.cache import compute_hashes, preprocess_dataset
from timm_hdarts.data.config import DATA_VERSION, DataConfig
from timm_hdarts.data.identity import match_images
from timm_hdarts.data.loader import Loader
from timm_hdarts.data.readers.base import disambiguate_class_names
from timm_hdarts.data.split_names import TRAIN_NAMES, parse_split_word
from timm_hdarts.data.splits import DatasetSplits, DataSource
from timm_hdarts.data.subset import Subset
from timm_hdarts.errors import InputError, require_range
from timm_hdarts.models.io import get_class_names, load_model, load_model_metadata
from timm_hdarts.reporting.error_analysis import Accuracy, ErrorAnalysis
from timm_hdarts.reporting.report import write_evaluation_report
from timm_hdarts.training.config import Precision, RunOptions, Settings
from timm_hdarts.training.distributed import DistributedContext, init_distributed
from timm_hdarts.training.interrupts import translate_oom_errors
from timm_hdarts.training.leakage import find_training_fingerprints, log_excluded_images
from timm_hdarts.training.predictions import (
    Forward,
    SubsetPredictions,
    analyze_subsets,
    collect_predictions,
    summarize_subsets,
)
from timm_hdarts.utils.logging import logger, track_progress
from timm_hdarts.utils.outputs import EVALUATION_REPORT, check_output_file

_IMAGENET_CLASS_COUNT = 1000


def evaluate(
    model: str | os.PathLike[str],
    data: DataSource,
    *,
    split: str | None = None,
    batch_size: int = 128,
    limit: int | None = None,
    precision: Precision = "fp32",
    report: str | os.PathLike[str] | None = None,
    options: RunOptions | None = None,
) -> Accuracy:
    """Measures a model's accuracy, with its own preprocessing, on images that it was not trained on.

    Args:
        model: A model directory, a run directory, `hf-hub:USER/REPO` or a timm name with pretrained weights.
        data: An image directory, a label table, an .npz file, a dataset name or a dataset object.
        split: The split to score. By default it is the validation split, else the test split, else all images. "all"
            scores every image of every split. That and the name of the training split include training images.
        batch_size: The images per step in each process.
        limit: The maximum number of images of each split.
        precision: "fp32", or "bf16" for autocast.
        report: An .html file to write the error analysis to, with thumbnails of the most confident mistakes.
        options: The device, the workers and the directory of a named dataset.
    """
    require_range("batch_size", batch_size, 1, 1_000_000)
    Settings(limit=limit, precision=precision)
    options = options or RunOptions()
    with init_distributed(options.device) as context, translate_oom_errors():
        if report is not None:
            context.run_on_primary(lambda: check_output_file(report, EVALUATION_REPORT))
        evaluator = Evaluator(model, data, options, context, split, limit)
        parts = evaluator.score_images(evaluator.network, batch_size, precision)
        if report is None:
            return summarize_subsets(parts, evaluator.excluded_count)
        analysis = analyze_subsets(parts, evaluator.excluded_count)
        settings = {"model": model, "data": evaluator.dataset.name, "limit": limit, "precision": precision}
        context.run_on_primary(lambda: write_evaluation_report(Path(report), settings, analysis))
        return analysis.accuracy


class Evaluator:
    """A saved model and the images to evaluate it on. The arguments are those of `evaluate`."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        data: DataSource,
        options: RunOptions,
        context: DistributedContext,
        split: str | None = None,
        limit: int | None = None,
    ) -> None:
        self.options, self.context = options, context
        self.network, metadata = load_model(model).to(context.device).eval(), load_model_metadata(model)
        self.bit_depth, self.excluded_count = metadata.bit_depth, 0
        has_lossy_names = metadata.data_version == 1 and any("\ufffd" in name for name in get_class_names(self.network))
        self.dataset = options.open_dataset(data, 1 if has_lossy_names else DATA_VERSION)
        subsets = [_remap_labels_to_model(self.network, subset) for subset in self.dataset.load_evaluation(split)]
        if split is None or not (split.lower() == "all" or parse_split_word(split) in TRAIN_NAMES):
            unseen = _exclude_training_images(subsets[0], model, self.dataset)
            subsets, self.excluded_count = [unseen], len(subsets[0]) - len(unseen)
        self.loaders = []
        for subset in (subset.subsample(limit) for subset in subsets):
            logger.info(subset.format_class_counts())
            self.loaders.append(self.create_loader(subset))

    def create_loader(self, subset: Subset) -> Loader:
        """Returns a loader of `subset` with the model's preprocessing."""
        timm_config, device = resolve_model_data_config(self.network), self.context.device
        config = DataConfig.from_timm(timm_config, self.bit_depth)
        images = preprocess_dataset(subset, config, config.is_cacheable, self.options.workers, shares_bit_depth=False)
        return Loader(images, timm_config["mean"], timm_config["std"], device, self.options.get_loader_workers(device))

    def score_images(self, forward: Forward, batch_size: int, precision: Precision = "fp32") -> list[SubsetPredictions]:
        """Returns the predictions of `forward`, which is the network or an export of it, on each split."""
        parts = []
        for loader in self.loaders:
            indices = np.arange(len(loader.dataset.subset))
            with track_progress("Evaluating", -(-len(indices) // (batch_size * self.context.world_size))) as advance:
                parts.append(
                    collect_predictions(forward, loader, indices, batch_size, self.context, precision, advance)
                )
        return parts


@dataclass
class Validator:
    """Validates a model during a run, and keeps the last predictions for the run's report.

    Attributes:
        model: The model, which is left in eval mode.
        loader: The validation images.
        indices: The indices in `loader` of the images to score.
        training_batch_size: The images per training step in one process.
        context: The processes of the run.
        precision: "fp32", or "bf16" for autocast.
    """

    model: nn.Module
    loader: Loader
    indices: np.ndarray
    training_batch_size: int
    context: DistributedContext
    precision: Precision

    def __post_init__(self) -> None:
        self._predictions: SubsetPredictions | None = None

    def compute_accuracy(self) -> Accuracy:
        """Scores the images. Every process must call it."""
        return summarize_subsets([self._score_images(self.context)])

    def analyze_errors(self) -> ErrorAnalysis:
        """Analyzes the last validation, without communication between the processes.

        A resumed run writes its report before it has validated. The calling process then scores all images itself.
        """
        return analyze_subsets([self._predictions or self._score_images(DistributedContext(self.context.device))])

    def _score_images(self, context: DistributedContext) -> SubsetPredictions:
        batch_size = _get_validation_batch_size(self.training_batch_size, context)
        self._predictions = collect_predictions(
            self.model.eval(), self.loader, self.indices, batch_size, context, self.precision
        )
        return self._predictions


def compute_accuracy(
    predict: Forward,
    loader: Loader,
    indices: np.ndarray,
    training_batch_size: int,
    context: DistributedContext,
    precision: Precision,
) -> Accuracy:
    """Validates the function `predict` during a run. The other arguments are those of `Validator`."""
    batch_size = _get_validation_batch_size(training_batch_size, context)
    return summarize_subsets([collect_predictions(predict, loader, indices, batch_size, context, precision)])


def _get_validation_batch_size(training_batch_size: int, context: DistributedContext) -> int:
    # Validation has no CUDA graph, so on a GPU a batch of the training size would wait for Python.
    return training_batch_size * (4 if context.device.type == "cuda" else 1)


def _exclude_training_images(subset: Subset, model: str | os.PathLike[str], dataset: DatasetSplits) -> Subset:
    if not len(training_fingerprints := find_training_fingerprints(model, dataset)):
        return subset
    is_seen = match_images(compute_hashes(subset, dataset.workers), training_fingerprints)
    if is_seen.all():
        raise InputError(
            f"the model was trained on all {len(subset):,} {subset.name} images of {dataset.name}. Evaluate on other "
            "images, or pass --split all to score training images too"
        )
    log_excluded_images(int(is_seen.sum()), len(subset), subset.name)
    return subset.select(~is_seen)


def _remap_labels_to_model(network: Any, subset: Subset) -> Subset:
    """Matches classes by name or WordNet ID. Failing those, an unnamed model takes indices, or timm's sorted order."""
    names = get_class_names(network)
    class_count = network.num_classes
    wordnet_ids = ImageNetInfo().label_names() if class_count == _IMAGENET_CLASS_COUNT else []
    if names and names != wordnet_ids:
        return subset.remap_labels(disambiguate_class_names(names), "the model")
    if set(subset.classes) <= set(wordnet_ids):
        return subset.remap_labels(wordnet_ids, "the model")
    indices = list(map(str, range(class_count)))
    # Small integers may number other classes than the model's, unless they reach its last index.
    if set(subset.classes) <= set(indices) and indices[-1] in subset.classes:
        return subset.remap_labels(indices, "the model")
    if len(subset.classes) != class_count:
        remedy = ". Name ImageNet's classes by their WordNet IDs, such as n01440764" if wordnet_ids else ""
        raise InputError(
            f"the model has {class_count} {'ImageNet' if names else 'unnamed'} classes and the data has "
            f"{len(subset.classes)}, so they cannot be matched{remedy}"
        )
    return subset
