"""From labeled images to a trained and exported model, within budgets of size and time."""

import math
import os
import shutil
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import Any

from timm_hdarts.data.splits import DatasetSplits, DataSource
from timm_hdarts.errors import InputError
from timm_hdarts.interop.classifier import MISSING_EXTRA_MESSAGE
from timm_hdarts.interop.onnx import export_onnx, has_onnx_extra
from timm_hdarts.models.cell import MIN_DEPTH
from timm_hdarts.reporting.report import Table
from timm_hdarts.search.budget import Budget
from timm_hdarts.search.settings import SearchSettings
from timm_hdarts.search.task import SearchTask
from timm_hdarts.training.classification import TrainSettings
from timm_hdarts.training.config import RunOptions
from timm_hdarts.training.distributed import DistributedContext, init_distributed
from timm_hdarts.training.interrupts import translate_oom_errors
from timm_hdarts.training.recipes import RECIPES
from timm_hdarts.training.run_directory import RunDirectory, require_same_settings
from timm_hdarts.training.schema import EpochMetrics, get_data_version
from timm_hdarts.training.task import Outcome
from timm_hdarts.training.timed_classification import TimedClassificationTask
from timm_hdarts.training.trainer import Trainer
from timm_hdarts.utils.files import create_atomic_path
from timm_hdarts.utils.logging import format_duration, logger
from timm_hdarts.utils.outputs import RUN_FILE, record_output_file, write_output_file
from timm_hdarts.workflows.fit_directory import check_fit_directory
from timm_hdarts.workflows.fit_network import REFERENCE_GENOTYPE
from timm_hdarts.workflows.fit_plan import (
    SEARCH_BATCH_SIZE,
    SEARCH_CHANNELS,
    FitPlan,
    FitSettings,
    create_plan,
)
from timm_hdarts.workflows.multi_seed import deduct_elapsed_time

# A short search cannot tell similar candidates apart, and the 5x5 convolutions would double its cost.
SEARCH_OPERATIONS = ("max_pool_3x3", "skip_connect", "sep_conv_3x3", "dil_conv_3x3")
EXPORT_SECONDS = 9.0  # reserved for the report, the model directory and the ONNX file
_MAX_SEARCH_FRACTION = 0.3  # of the time budget


def fit(
    data: DataSource,
    out: str | os.PathLike[str],
    settings: FitSettings | None = None,
    options: RunOptions | None = None,
    *,
    start_time: float | None = None,
) -> Outcome:
    """Chooses, searches, trains and exports a network. Calling it again resumes the run.

    It writes `out/model`, `out/report.html` and, if the onnx extra is installed, `out/model.onnx`.

    Args:
        data: An image directory, a label table, an .npz file, a dataset name or a dataset object.
        out: The output directory.
        settings: The budgets, and the other options that determine the result.
        options: The options that may change when the run resumes.
        start_time: The `time.monotonic()` from which the time budget counts. By default it is that of the call.
    """
    start_time, options = monotonic() if start_time is None else start_time, options or RunOptions()
    with init_distributed(options.device) as context, translate_oom_errors():
        if context.world_size > 1:
            raise InputError("fit runs in one process; under torchrun, use `hdarts search` and `hdarts train`")
        directory = RunDirectory(Path(out))
        check_fit_directory(directory.path)
        options.open_dataset(data)  # refuses a wrong name before `out` is created
        directory.acquire_lock()
        try:
            return _FitRun(data, directory.path, settings or FitSettings(), options, context, start_time).run()
        finally:
            directory.release_lock()


class _FitRun:
    def __init__(
        self,
        data: DataSource,
        path: Path,
        settings: FitSettings,
        options: RunOptions,
        context: DistributedContext,
        start_time: float,
    ) -> None:
        self.data, self.path, self.settings, self.options, self.context = data, path, settings, options, context
        self.start_time, self.plan_path = start_time, path / "plan.json"
        self.genotype_path = path / "search/genotype.json"
        self.search_directory = RunDirectory(path / "search")
        self.training_directory = RunDirectory(path / "train")
        stored_plan = check_fit_directory(path)
        if stored_plan:
            require_same_settings(stored_plan.settings, settings.serialize(), self.plan_path)
        self.is_resumed = stored_plan is not None
        self.resumed_training = self.training_directory.load_resumed_settings("train", context)
        resumed = self.resumed_training
        if resumed is None and not self.genotype_path.exists():
            resumed = self.search_directory.load_resumed_settings("search", context)
        elif resumed is None:
            resumed = self.search_directory.read_settings()
        # The training takes the search's data version, because both must hold out the same images.
        self.dataset: DatasetSplits = options.open_dataset(data, get_data_version(resumed))
        self.plan = stored_plan or self._create_plan()
        self.clock_origin = start_time - self.plan.elapsed_seconds  # as if the earlier calls had just ended

    def run(self) -> Outcome:
        if (self.path / "model").exists():  # it is written last
            return self._train_and_export(self._create_training_task())
        self._log_plan()
        # This task reads every image and the teacher, so no search starts on inputs that training would refuse.
        task = self._create_training_task()
        if self.is_resumed:
            record_output_file(self.plan_path, RUN_FILE)
        self.save_plan()
        try:
            if self.plan.uses_search and not self.genotype_path.exists():
                del task
                if stopped := self._search():
                    return stopped
                self.save_plan()
                task = self._create_training_task()  # from the image cache
            return self._train_and_export(task)
        finally:
            self.save_plan()

    def save_plan(self) -> None:
        self.plan.elapsed_seconds = round(monotonic() - self.clock_origin, 1)
        self.plan.save(self.plan_path)

    def _create_plan(self) -> FitPlan:
        logger.info("Planning.")
        deadline = self.start_time + self.settings.time_limit - EXPORT_SECONDS
        return create_plan(self.dataset, self.settings, self.context, lambda: deadline - monotonic())

    def _log_plan(self) -> None:
        plan = self.plan
        lines = [f"Plan, on {self.context.device}:", f"Network:  {plan.shape}"]
        if plan.uses_search:
            duration = "" if plan.search_seconds is None else f", about {format_duration(plan.search_seconds)}"
            lines.append(f"Search:   {plan.search_epochs} epoch(s) on {plan.search_images:,} images{duration}")
        else:
            lines.append(f"Search:   none, for lack of time; the cells are {REFERENCE_GENOTYPE}")
        approximation = "" if plan.search_seconds is None else "about "
        lines.append(f"Training: {approximation}{plan.expected_epochs} epoch(s)")
        logger.info("\n  ".join(lines))
        if plan.limit != self.settings.limit:
            logger.warning(f"there is time to prepare only {plan.limit:,} images of each split; raise --time for more.")

    def _search(self) -> Outcome | None:
        """Returns an outcome only if the run must stop."""
        plan, settings = self.plan, self.settings
        limits: dict[str, Any] = {"max_mult_adds": settings.max_mult_adds, "max_params": settings.max_params}
        has_limits = any(limit is not None for limit in limits.values())
        search_settings = SearchSettings(
            method="prune",
            preset="quick",
            ops=SEARCH_OPERATIONS,
            budget=Budget(**limits, **vars(plan.shape), num_classes=plan.class_count) if has_limits else None,
            recipe=replace(RECIPES["fast"], resized_crop=False),
            depth=MIN_DEPTH,
            channels=SEARCH_CHANNELS,
            epochs=plan.search_epochs,
            batch_size=SEARCH_BATCH_SIZE,
            img_size=plan.search_img_size,
            limit=plan.search_images,
            flip=settings.flip,
            seed=settings.seed,
        )
        timeout = _MAX_SEARCH_FRACTION * settings.time_limit
        options = deduct_elapsed_time(self.options, self.start_time)
        uses_timeout = timeout < (math.inf if options.stop_after is None else options.stop_after)
        options = replace(options, stop_after=timeout) if uses_timeout else options
        start_time = monotonic()
        task = _FitSearchTask(self.data, self.search_directory, search_settings, options, self.context)
        outcome = Trainer(task, self.search_directory, options, self.context, start_time).run()
        if outcome.result is None and (outcome.signal is not None or not uses_timeout):
            return outcome
        if outcome.result is None:
            logger.warning(
                f"the search did not end within {format_duration(timeout)}, so the cells are {REFERENCE_GENOTYPE}."
            )
            plan.uses_search = False
        return None

    def _create_training_task(self) -> "_FitTask":
        """Refuses inputs that differ from the plan's. Until the search ends, the task has the reference genotype."""
        plan, settings = self.plan, self.settings
        train_settings = TrainSettings(
            genotype=self.genotype_path if plan.uses_search and self.genotype_path.exists() else REFERENCE_GENOTYPE,
            recipe=plan.create_recipe(),
            teacher=settings.teacher,
            depth=plan.depth,
            channels=plan.channels,
            img_size=plan.img_size,
            limit=plan.limit,
            flip=settings.flip,
            seed=settings.seed,
        )
        task = _FitTask(self, train_settings, self.clock_origin + settings.time_limit - EXPORT_SECONDS)
        inputs = {key: task.settings[key] for key in ("data", "teacher")}
        if plan.inputs:
            require_same_settings(plan.inputs, inputs, self.plan_path)
        elif not self.is_resumed:
            plan.inputs = inputs
        return task

    def _train_and_export(self, task: "_FitTask") -> Outcome:
        plan, is_finished = self.plan, (self.path / "model").exists()
        outcome = Trainer(task, self.training_directory, self.options, self.context, self.start_time).run()
        if outcome.result is None:
            return outcome
        if 2 * task.epochs < plan.expected_epochs and not is_finished:
            logger.warning(f"the time budget allowed only {task.epochs} of the {plan.expected_epochs} planned epochs.")
        self._export(outcome.result)
        return replace(outcome, result=self.path / "model")

    def _export(self, trained_model: Path) -> None:
        """Writes all outputs, or those that are missing beside a finished model."""
        model, onnx_file, report = (self.path / name for name in ("model", "model.onnx", "report.html"))
        is_finished = model.exists()
        if not (is_finished and report.exists()):
            write_output_file(report, (trained_model.parent / report.name).read_bytes(), RUN_FILE)
        if not (is_finished and onnx_file.exists()):
            if has_onnx_extra():
                export_onnx(trained_model, onnx_file)
            else:
                logger.warning(
                    f"{MISSING_EXTRA_MESSAGE}. The same command then writes {onnx_file}, without training again."
                )
        if not is_finished:
            with create_atomic_path(model) as temp_path:
                shutil.copytree(trained_model, temp_path)


class _FitSearchTask(SearchTask):
    min_log_interval = TimedClassificationTask.min_log_interval
    min_checkpoint_interval = TimedClassificationTask.min_checkpoint_interval

    def format_warning(self) -> None:
        """Cells with few convolutions need no action here, because the network is widened to use the budget."""


class _FitTask(TimedClassificationTask):
    def __init__(self, run: _FitRun, settings: TrainSettings, deadline: float) -> None:
        arguments = (f"hdarts_{run.plan.stem}", run.dataset, settings, run.options, run.context, run.resumed_training)
        super().__init__(*arguments, deadline=deadline)
        self.run = run
        if len(self.classes) != run.plan.class_count:
            raise InputError(
                f"the data has {len(self.classes):,} classes, but {run.plan_path} was made for "
                f"{run.plan.class_count:,}; choose another --out"
            )

    def on_epoch_end(self, directory: Path, metrics: list[EpochMetrics]) -> None:
        if not (self.run.path / "model").exists():
            self.run.save_plan()  # a killed process then loses the time of one epoch from the count

    def get_report_settings(self) -> dict[str, Any]:
        return super().get_report_settings() | {"command": "fit"}

    def list_report_tables(self) -> list[Table]:
        plan, settings = self.run.plan, self.run.settings
        complexity = plan.shape.compute_complexity(self.model.genotype, plan.class_count)
        time_limit = format_duration(settings.time_limit) if math.isfinite(settings.time_limit) else None
        rows: list[tuple[str, Any, str | None]] = [
            ("Network", plan.shape, None),
            ("Cells", "searched" if plan.uses_search else REFERENCE_GENOTYPE, None),
            ("Parameters", f"{complexity.params:,}", _format_limit(settings.max_params)),
            ("Mult-adds", f"{complexity.mult_adds:,}", _format_limit(settings.max_mult_adds)),
            ("Time, before the export", format_duration(plan.elapsed_seconds), time_limit),
        ]
        return [Table("Model", ("", "Result", "Budget"), rows)]


def _format_limit(limit: int | None) -> str | None:
    return None if limit is None else f"{limit:,}"
