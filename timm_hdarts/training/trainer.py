"""The resumable loop that runs a search or a training task."""

import json
import time
from collections.abc import Callable
from contextlib import closing

import torch
from torch import Tensor, nn

from timm_hdarts.data.sampler import derive_seed
from timm_hdarts.errors import HdartsError, InputError
from timm_hdarts.reporting.tensorboard import create_tensorboard_logger
from timm_hdarts.training.config import RunOptions
from timm_hdarts.training.distributed import DistributedContext
from timm_hdarts.training.interrupts import defer_signals, translate_oom_errors
from timm_hdarts.training.run_directory import RunDirectory
from timm_hdarts.training.schema import TrainerState, restore_checkpoint, serialize_checkpoint
from timm_hdarts.training.task import Outcome, StepIterator, Task
from timm_hdarts.utils.logging import format_duration, logger, track_progress
from timm_hdarts.utils.outputs import check_output_directory

_DEVICE_READ_INTERVAL = 50  # steps
_MAX_REPORT_TIME_FRACTION = 0.02  # on a GPU, drawing a report takes a large part of an epoch
_FIRST_REPORT_SECONDS = 1.0  # an estimate, until a report has been timed


class Trainer:
    """Starts or resumes `task` in `directory`. `options.stop_after` counts from the monotonic `start_time`."""

    def __init__(
        self, task: Task, directory: RunDirectory, options: RunOptions, context: DistributedContext, start_time: float
    ) -> None:
        self.task, self.directory, self.options, self.context = task, directory, options, context
        self.deadline = start_time + (float("inf") if options.stop_after is None else options.stop_after)
        self.state = TrainerState()
        self.signals: list[int] = []
        self.checkpoint_time = time.monotonic()
        self.last_warning: str | None = None
        self.next_log_time, self.is_report_stale = 0.0, False
        self.next_report_time = time.monotonic() + _FIRST_REPORT_SECONDS / _MAX_REPORT_TIME_FRACTION
        self.log_scalars = create_tensorboard_logger(directory.path / "tensorboard") if options.tensorboard else None

    def run(self) -> Outcome:
        try:
            with defer_signals() as self.signals, translate_oom_errors():
                is_finished = self._run_task()
        finally:
            self.directory.release_lock()
        if is_finished:
            return Outcome(
                self.directory.path / self.task.result_name, self.state.metrics, None, self.context.is_primary
            )
        return Outcome(None, self.state.metrics, next(iter(self.signals), None), self.context.is_primary)

    def _run_task(self) -> bool:
        """Returns whether the run is finished."""
        task, context, path = self.task, self.context, self.directory.path
        is_resumed, state = self._open_directory(), self.state
        has_result = context.is_primary and (path / task.result_name).exists()
        if state.epoch == task.epochs and context.all_reduce_any(has_result)[0]:
            logger.info(f"The run in {path} has already finished; nothing was changed.")
            return True
        context.run_on_primary(lambda: check_output_directory(path, [task.result_name], " of another run"))
        if is_resumed:
            logger.info(f"Continuing after {state.epoch} epoch(s) and {state.step} step(s).")
        if is_resumed and state.step == 0:
            context.run_on_primary(self._write_epoch_outputs)  # the last process may have died after its checkpoint
        completed_steps = state.epoch * task.steps_per_epoch + state.step
        with track_progress(task.title, task.total_steps, completed_steps) as advance:
            while state.epoch < task.epochs:
                if not self._run_epoch(advance):
                    context.run_on_primary(self._write_report)
                    return False
        context.run_on_primary(lambda: task.save_result(path, state.metrics))
        return True

    def _open_directory(self) -> bool:
        """Locks the directory and restores its checkpoint. Returns whether it had one."""
        context, settings = self.context, json.dumps(self.task.settings).encode()
        if context.all_reduce_any(context.run_on_primary(lambda: settings) != settings)[0]:
            raise InputError("the processes of this run have different settings or data; give every host the same")
        context.run_on_primary(self.directory.acquire_lock)
        context.run_on_primary(lambda: self.directory.validate_config(self.task.settings))
        self.task.prepare_steps()
        if not context.all_reduce_any(context.is_primary and self.directory.checkpoint_path.exists())[0]:
            return False
        checkpoint = self.directory.decode_checkpoint(context.run_on_primary(self.directory.read_checkpoint))
        self.state = restore_checkpoint(checkpoint, self.task.modules, self.task.optimizers)
        self.task.on_resume()
        return True

    def _run_epoch(self, advance: Callable[[int], None]) -> bool:
        """Returns whether the epoch is complete. If not, the run is saved and must stop."""
        try:
            with closing(self.task.iterate_steps(self.state.epoch, self.state.step)) as steps:  # it ends the workers
                if not self._run_steps(steps, advance):
                    return False
            self._finish_epoch()
        except RuntimeError as error:
            # A signal kills a spawned worker that has not yet installed its handlers. Workers start with an epoch or
            # with a validation, so a checkpoint of that moment exists. The current step may be incomplete.
            if not (self.signals and "DataLoader worker" in str(error)):
                raise
            return False
        return True

    def _run_steps(self, steps: StepIterator, advance: Callable[[int], None]) -> bool:
        task, state, context = self.task, self.state, self.context
        state.metric_sums = state.metric_sums.to(context.device)
        task.modules.train()
        while not self._is_epoch_complete():
            start_time = time.monotonic()
            torch.manual_seed(derive_seed(task.seed, state.epoch, state.step, context.rank))
            state.metric_sums += context.all_reduce_sum(next(steps)) / context.world_size
            state.step += 1
            ends_epoch = self._is_epoch_complete()
            if context.device.type == "cpu" or ends_epoch or state.step % _DEVICE_READ_INTERVAL == 0:
                self._require_finite([state.metric_sums])
            now = time.monotonic()
            state.step_seconds += now - start_time
            advance(task.total_steps)
            ends_run = ends_epoch and state.epoch + 1 == task.epochs
            should_stop, should_save = context.all_reduce_any(
                bool(self.signals) or (now >= self.deadline and not ends_run),
                now - self.checkpoint_time >= self.options.checkpoint_every or (ends_epoch and task.starts_workers),
            )
            if should_stop or should_save:
                self._save_checkpoint()
            if should_stop:
                return False
        return True

    def _is_epoch_complete(self) -> bool:
        task, state = self.task, self.state
        return state.step >= min(task.steps_per_epoch, task.total_steps - state.epoch * task.steps_per_epoch)

    def _finish_epoch(self) -> None:
        task, state, start_time = self.task, self.state, time.monotonic()
        self.context.broadcast_tensors(task.modules.buffers())  # BatchNorm statistics differ between processes
        loss, accuracy = (state.metric_sums / state.step).tolist()
        metrics = {"epoch": state.epoch + 1, "steps": state.step, "step_seconds": state.step_seconds / state.step}
        metrics |= {"train_loss": loss, "train_top1": 100 * accuracy, **task.validate()}
        metrics["seconds"] = state.step_seconds + time.monotonic() - start_time
        state.metrics.append(metrics)
        state.epoch, state.step, state.step_seconds, state.metric_sums = state.epoch + 1, 0, 0.0, torch.zeros(2)
        is_due = time.monotonic() - self.checkpoint_time >= task.min_checkpoint_interval
        # The outputs of the first epoch need a checkpoint beside them, or the directory would not count as a run.
        if self.context.all_reduce_any(is_due or state.epoch in (1, task.epochs))[0]:
            self._save_checkpoint()
        self.context.run_on_primary(self._write_epoch_outputs)
        duration = format_duration(metrics["seconds"])
        if state.epoch == task.epochs or start_time >= self.next_log_time:
            self.next_log_time, summary = start_time + task.min_log_interval, task.format_metrics(metrics)
            logger.info(f"Epoch {state.epoch}/{task.epochs} ({duration}): loss {loss:.3f}, {summary}")
        if (warning := task.format_warning()) and warning != self.last_warning:
            logger.warning(f"{warning}.")
        self.last_warning = warning

    def _write_epoch_outputs(self) -> None:
        if metrics := self.state.metrics:
            self.directory.save_metrics(metrics)
            self.task.on_epoch_end(self.directory.path, metrics)
            if self.log_scalars:
                self.log_scalars(metrics[-1])
            self.is_report_stale = True
            if len(metrics) == self.task.epochs or time.monotonic() >= self.next_report_time:
                self._write_report()

    def _write_report(self) -> None:
        if self.is_report_stale:
            start_time = time.monotonic()
            self.task.write_report(self.directory.path, self.state.metrics)
            self.next_report_time = start_time + (time.monotonic() - start_time) / _MAX_REPORT_TIME_FRACTION
            self.is_report_stale = False

    def _require_finite(self, tensors: list[Tensor]) -> None:
        if self.context.all_reduce_any(not nn.utils.get_total_norm(tensors, 1).isfinite().item())[0]:
            checkpoint_note = "The last good checkpoint is intact. " if self.directory.checkpoint_path.exists() else ""
            raise HdartsError(
                f"the loss or the weights stopped being finite in epoch {len(self.state.metrics) + 1}. "
                f"{checkpoint_note}Try a lower --lr, or --precision fp32, in a new directory."
            )

    def _save_checkpoint(self) -> None:
        checkpoint = serialize_checkpoint(self.state, self.task.modules, self.task.optimizers)
        self._require_finite([self.state.metric_sums, *filter(torch.is_floating_point, checkpoint["modules"].values())])
        self.context.run_on_primary(lambda: self.directory.save_checkpoint(checkpoint))
        self.checkpoint_time = time.monotonic()
