"""Searches for the default cells and trains their weights: `python -m benchmarks.reproduce DATA --out DIR --minutes N`.

It runs the paper's search, derives a genotype within the mobile budget, and trains its CIFAR network with the `strong`
recipe for as many epochs as fit in the remaining time. The same command resumes an unfinished run.
"""

import json
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from timm_hdarts import api
from timm_hdarts.models.complexity import MOBILE_BUDGET
from timm_hdarts.training.classification import ClassificationTask
from timm_hdarts.training.distributed import init_distributed
from timm_hdarts.training.run_directory import RunDirectory
from timm_hdarts.training.schema import get_data_version
from timm_hdarts.training.trainer import Trainer
from timm_hdarts.utils.files import write_atomically
from timm_hdarts_cli import exit_on_user_error, options
from timm_hdarts_cli.output import get_result_or_exit

MODEL_NAME = "hdarts_cifar"
TINY_SCALE = {"depth": 5, "channels": 4, "img_size": 8, "limit": 64, "batch_size": 16}
PROBE_EPOCHS = 3  # the first compiles the kernels, and the second may still capture graphs
EPOCH_OVERHEAD_FACTOR = 1.03  # the trainer spends up to 2% of its time on reports


def reproduce(
    data: options.Data,
    out: options.Out,
    minutes: Annotated[float, typer.Option(min=0, help="The wall-clock budget of this invocation.")],
    tiny: Annotated[bool, typer.Option(help="Use small networks and 64 images, to test the command.")] = False,
    precision: options.Precision = "bf16",
    device: options.Device = None,
    data_dir: options.DataDir = None,
) -> None:
    """Search, derive and train within a time budget. --precision applies to training; the search is in fp32."""
    deadline = time.monotonic() + 60 * minutes

    def get_run_options() -> api.RunOptions:
        return api.RunOptions(device=device, data_dir=data_dir, stop_after=max(0.0, deadline - time.monotonic()))

    scale = TINY_SCALE if tiny else {}
    settings = api.TrainSettings(recipe="strong", precision=precision, **scale)
    search_settings = api.SearchSettings(epochs=2 if tiny else None, **scale)
    get_result_or_exit(api.search(data, out / "search", search_settings, get_run_options()))
    genotype = api.derive(out / "search", MOBILE_BUDGET)
    write_atomically(out / "genotype.json", genotype.to_json())

    settings, plan_path = replace(settings, genotype=genotype), out / "plan.json"
    if not plan_path.exists():
        epoch_seconds, fixed_seconds = measure_training_time(data, settings, get_run_options())
        epoch_count = compute_epoch_count(deadline - time.monotonic(), epoch_seconds, fixed_seconds)
        if epoch_count < 1:
            sys.exit(f"No time is left for an epoch of {epoch_seconds:.0f} s. Run the command again to train.")
        write_atomically(plan_path, json.dumps({"epochs": epoch_count, "epoch_seconds": epoch_seconds}) + "\n")
    settings = replace(settings, epochs=json.loads(plan_path.read_bytes())["epochs"])
    outcome = api.train(MODEL_NAME, data, out / "train", settings, get_run_options())
    model_directory, metrics = get_result_or_exit(outcome), outcome.metrics[-1]
    print(f"Top-1 after {settings.epochs} epochs: {metrics['val_top1']:.2f}% of {metrics['val_images']:,} images.")
    print(f"Genotype: {out / 'genotype.json'}\nAlphas:   {out / 'search/alphas.json'}\nModel:    {model_directory}")


def measure_training_time(data: str, settings: api.TrainSettings, run_options: api.RunOptions) -> tuple[float, float]:
    """Returns the seconds per epoch and the fixed seconds of a run, from a discarded run of `PROBE_EPOCHS` epochs.

    The last epoch is timed, with its checkpoint. The fixed part is the remainder: setup, compilation and export.
    """
    start_time, end_times = time.monotonic(), []

    class ProbeTask(ClassificationTask):
        def on_epoch_end(self, *_: object) -> None:
            end_times.append(time.monotonic())

    with tempfile.TemporaryDirectory() as temp_directory, init_distributed(run_options.device) as context:
        dataset = run_options.open_dataset(data, get_data_version(None))
        task = ProbeTask(MODEL_NAME, dataset, replace(settings, epochs=PROBE_EPOCHS), run_options, context, None)
        get_result_or_exit(Trainer(task, RunDirectory(Path(temp_directory)), run_options, context, start_time).run())
    epoch_seconds = end_times[-1] - end_times[-2]
    return epoch_seconds, time.monotonic() - start_time - PROBE_EPOCHS * epoch_seconds


def compute_epoch_count(remaining_seconds: float, epoch_seconds: float, fixed_seconds: float) -> int:
    return int((remaining_seconds - fixed_seconds) // (EPOCH_OVERHEAD_FACTOR * epoch_seconds))


if __name__ == "__main__":
    with exit_on_user_error():
        typer.run(reproduce)
