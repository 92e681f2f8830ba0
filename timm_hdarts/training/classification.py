"""Trains a timm model with a recipe, and saves it as a model directory."""

import os
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from timm.data import resolve_model_data_config
from torch import nn

from timm_hdarts.data.loader import Loader
from timm_hdarts.data.sampler import DistributedBatchSampler, derive_seed
from timm_hdarts.data.splits import DatasetSplits, DataSource
from timm_hdarts.models.io import ModelMetadata, save_model
from timm_hdarts.models.network import HdartsNet
from timm_hdarts.reporting.report import Chart, Table, write_report
from timm_hdarts.training import classification_setup as setup
from timm_hdarts.training.classification_setup import TrainSettings
from timm_hdarts.training.config import RunOptions
from timm_hdarts.training.distillation import Distiller
from timm_hdarts.training.distributed import DistributedContext, init_distributed
from timm_hdarts.training.evaluation import Validator
from timm_hdarts.training.leakage import find_training_fingerprints
from timm_hdarts.training.linear_probe import initialize_classifier
from timm_hdarts.training.run_directory import RunDirectory
from timm_hdarts.training.schema import (
    OPTIONAL_TRAIN_OPTION_KEYS,
    TRAIN_OPTION_KEYS,
    EpochMetrics,
    get_data_version,
    serialize_recipe,
)
from timm_hdarts.training.step import TrainingStep
from timm_hdarts.training.task import Outcome, StepIterator, Task
from timm_hdarts.training.teacher import Teacher
from timm_hdarts.training.trainer import Trainer
from timm_hdarts.utils.logging import logger


def train(
    model: str | os.PathLike[str],
    data: DataSource,
    out: str | os.PathLike[str],
    settings: TrainSettings | None = None,
    options: RunOptions | None = None,
) -> Outcome:
    """Trains a timm model into `out/model`. Calling it again resumes the run.

    Args:
        model: A timm name, a model directory, a run directory or `hf-hub:USER/REPO`.
        data: An image directory, an .npz file or a dataset name.
        out: The run directory.
        settings: The options that determine the result.
        options: The options that may change when the run resumes.
    """
    start_time, options, directory = time.monotonic(), options or RunOptions(), RunDirectory(Path(out))
    with init_distributed(options.device) as context:
        resumed = directory.load_resumed_settings("train", context)
        dataset = options.open_dataset(data, get_data_version(resumed))
        task = ClassificationTask(model, dataset, settings or TrainSettings(), options, context, resumed)
        return Trainer(task, directory, options, context, start_time).run()


class ClassificationTask(Task):
    title, result_name = "Training", "model"

    def __init__(
        self,
        model: str | os.PathLike[str],
        dataset: DatasetSplits,
        settings: TrainSettings,
        options: RunOptions,
        context: DistributedContext,
        resumed: dict[str, Any] | None,
    ) -> None:
        self.context, self.seed, self.data_version = context, settings.seed, dataset.data_version
        splits = setup.load_splits(dataset, settings.holdout, settings.limit)
        self.classes = splits[0].classes
        self.model, weights_digest = setup.create_model(model, settings, self.classes)
        self.recipe_name, recipe = setup.resolve_recipe(settings, self.model, resumed)
        self.model, self.recipe = setup.add_drop_path(model, self.model, recipe)
        if self.recipe.aux_weight:
            self.model.add_aux_head()
        teacher = Teacher(settings.teacher, context.device) if settings.teacher else None

        config = setup.resolve_data_config(settings, self.model, self.recipe_name, splits[0])
        self.affine, config = setup.create_affine_augmentation(settings, self.recipe, config)
        self.augmentation = setup.create_augmentation(settings, self.recipe, config)
        sources = [*([model] if settings.pretrained else []), *([teacher.source] if teacher else [])]
        seen = np.concatenate([np.empty(0, np.uint64), *(find_training_fingerprints(x, dataset) for x in sources)])
        self.data = setup.prepare_data(dataset, splits, config, self.affine or self.augmentation, settings.limit, seen)
        self.config = replace(config, bit_depth=self.data.training.config.bit_depth)
        self._create_loaders(settings, options)
        self.settings = self._serialize_settings(settings, weights_digest, teacher, resumed)
        self._teacher = teacher
        self._precision = settings.precision
        self._is_resumed = resumed is not None

    def prepare_steps(self) -> None:
        self._create_step()
        parameter_count = sum(
            x.numel() for name, x in self.model.named_parameters() if not name.startswith("aux_head.")
        )
        logger.info(
            f"Training {self.settings['model']} ({parameter_count / 1e6:.2f}M parameters) with the {self.recipe_name} "
            f"recipe on {len(self.data.training.subset):,} images of {len(self.classes)} classes, at "
            f"{self.settings['img_size']} px, on {self.context.device}."
        )
        if self._is_resumed:  # the checkpoint holds the classifier
            return
        if self.recipe.linear_probe and not setup.has_pretrained_classifier(self.model, self.classes):
            initialize_classifier(
                self.model,
                self.loader,
                self.config.input_size[1:],
                self.sampler.local_batch_size,
                self.recipe,
                self.context,
                self._precision,
            )

    def _create_step(self) -> None:
        self.modules, self.distiller = nn.ModuleDict({"model": self.model}), None
        if self._teacher:  # only the affine augmentation can be applied to feature maps
            targets = self._teacher.load_targets(self.data.training, self.affine is not None, self.loader.workers)
            self._teacher = None  # frees its weights
            torch.manual_seed(derive_seed(self.seed))  # whether or not the targets were cached
            self.modules["distiller"] = self.distiller = Distiller(self.model, self.config.input_size, targets)
        self.modules.to(self.context.device)
        self.step = TrainingStep(self.model, self.recipe, self.context, self._precision, self.distiller)
        self.optimizers = self.step.optimizer.optimizers

    def _create_loaders(self, settings: TrainSettings, options: RunOptions) -> None:
        context, training = self.context, self.data.training
        self.mean, self.std = training.mean, training.std
        if settings.pretrained:  # the weights expect the normalization that they were trained with
            self.mean, self.std = (resolve_model_data_config(self.model)[name] for name in ("mean", "std"))
        self.loader, self.validation_loader = (
            Loader(dataset, self.mean, self.std, context.device, options.get_loader_workers(context.device))
            for dataset in (training, self.data.validation)
        )
        self.sampler = DistributedBatchSampler(
            len(training.subset), self.recipe.batch_size, context.rank, context.world_size
        )
        self.epochs, self.steps_per_epoch = self.recipe.epochs, self.sampler.steps_per_epoch
        self.starts_workers = self.validation_loader.starts_workers
        self.validator = Validator(
            self.model,
            self.validation_loader,
            self.data.validation_indices,
            self.sampler.local_batch_size,
            context,
            settings.precision,
        )

    def _serialize_settings(
        self,
        settings: TrainSettings,
        weights_digest: str | None,
        teacher: Teacher | None,
        resumed: dict[str, Any] | None,
    ) -> dict[str, Any]:
        is_hdarts = isinstance(self.model, HdartsNet)
        checks_validation = resumed is None or resumed["data"].get("validation") is not None
        return {
            "command": "train",
            "model": self.model.pretrained_cfg["architecture"],
            **({"depth": self.model.depth, "channels": self.model.channels} if is_hdarts else {}),
            "genotype": self.model.genotype.to_dict(provenance=False)["cells"] if is_hdarts else None,
            "pretrained": weights_digest,
            "teacher": teacher and teacher.identity,
            "recipe": self.recipe_name,
            **serialize_recipe(self.recipe),
            "img_size": self.config.input_size[-1],
            **{key: getattr(settings, key) for key in TRAIN_OPTION_KEYS},
            **{key: value for key in OPTIONAL_TRAIN_OPTION_KEYS if (value := getattr(settings, key)) is not None},
            "data": {
                "version": self.data_version,
                "classes": self.classes,
                "training": self.data.training.get_identity(),
                "validation": self.data.validation.get_identity() if checks_validation else None,
            },
        }

    def iterate_steps(self, epoch: int, first_step: int) -> StepIterator:
        batches = self.sampler.get_epoch_batches(np.arange(len(self.data.training.subset)), self.seed, epoch)
        augmentation = None if self.affine else self.augmentation
        loaded = self.loader.load_batches(batches[first_step:], augmentation, derive_seed(self.seed, epoch))
        for index, (images, labels) in enumerate(loaded, start=first_step):
            transform = None
            if self.affine:
                images, transform = self.affine.augment_batch(images)
                labels = transform.apply_to_labels(labels, len(self.classes))
            targets = (
                self.distiller.load_batch_targets(batches[index], transform, images.device) if self.distiller else ()
            )
            position = self.advance_schedule(epoch * self.steps_per_epoch + index), self.total_steps
            lr, drop_path = self.recipe.compute_lr(*position), self.recipe.compute_drop_path_rate(*position)
            yield self.step(images, labels, lr, drop_path, targets)

    def advance_schedule(self, step: int) -> float:
        """Returns the position, from 0 to `total_steps`, at which the step with this index reads the schedules."""
        return step

    def validate(self) -> EpochMetrics:
        accuracy = self.validator.compute_accuracy()
        return {"val_top1": accuracy.top1, "val_top5": accuracy.top5, "val_images": accuracy.images}

    def format_metrics(self, metrics: EpochMetrics) -> str:
        return f"top-1 {metrics['val_top1']:.2f}% on the {self.data.validation_name} images"

    def get_report_settings(self) -> dict[str, Any]:
        return self.settings | {"epochs": self.epochs}

    def list_report_tables(self) -> list[Table]:
        return []

    def write_report(self, directory: Path, metrics: list[EpochMetrics]) -> None:
        charts = [
            Chart.from_metrics("Top-1 accuracy (%)", metrics, train_top1="training batches", val_top1="validation"),
            Chart.from_metrics("Training loss", metrics, train_loss="loss"),
        ]
        genotype = getattr(self.model, "genotype", None)
        settings, summary = self.get_report_settings(), self.format_metrics(metrics[-1])
        tables, analysis = self.list_report_tables(), self.validator.analyze_errors()
        write_report(directory, settings, metrics, summary, charts, genotype, tables=tables, analysis=analysis)

    def save_result(self, directory: Path, metrics: list[EpochMetrics]) -> None:
        """Saves the last model, because choosing the best epoch would select on test data."""
        evaluation = {
            "top1": metrics[-1]["val_top1"],
            "top5": metrics[-1]["val_top5"],
            "images": metrics[-1]["val_images"],
            "split": self.data.validation_name,
            "recipe": self.recipe_name,
            "epochs": self.epochs,
            "training_images": len(self.data.training.subset),
        }
        config = self.config
        save_model(
            self.model,
            directory / self.result_name,
            preprocessing=config.to_timm() | {"mean": self.mean, "std": self.std},
            classes=self.classes,
            metadata=ModelMetadata(evaluation, config.bit_depth, self.data_version),
            training_fingerprints=self.data.seen_fingerprints,
        )
