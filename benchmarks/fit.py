"""Measures `hdarts fit`: `python -m benchmarks.fit [NAME...] --imagenette DIR --cifar10 DIR --out DIR`.

Each measurement is one process with an empty image cache, timed from outside. The same command skips finished
measurements and resumes an interrupted one.
"""

import json
import os
import random
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from timm_hdarts_cli import exit_on_user_error

BASELINE_MODEL = "mobilenetv3_small_050"
TEACHER = "timm/resnet18.a1_in1k"
CIFAR_IMAGES_PER_CLASS = 200
BASELINE_EXPORT_SECONDS = 2  # the baseline writes a report and a model, but no ONNX file


class Measurement(NamedTuple):
    title: str
    max_params: str | None  # None for the baseline
    seconds: float


MEASUREMENTS = {
    "imagenette": Measurement("Imagenette, `fit --max-params 500k`", "500k", 1200),
    "baseline": Measurement(f"Imagenette, `{BASELINE_MODEL}` from scratch", None, 1200),
    "teacher": Measurement("Imagenette, `fit --max-params 500k --teacher`", "500k", 1200),
    "cifar": Measurement("CIFAR-10, 200 images per class, `fit --max-params 200k`", "200k", 360),
}


def measure(
    out: Annotated[Path, typer.Option(help="The directory for the runs and their results.")],
    names: Annotated[
        list[str] | None, typer.Argument(help=f"Any of {', '.join(MEASUREMENTS)}; by default all.")
    ] = None,
    imagenette: Annotated[Path | None, typer.Option(help="A directory with train and val.")] = None,
    cifar10: Annotated[Path | None, typer.Option(help="A directory with train and test.")] = None,
    teacher: Annotated[str, typer.Option(help="The teacher.")] = TEACHER,
    time_scale: Annotated[float, typer.Option(min=0, help="Multiplies each time budget, to test the command.")] = 1,
    run_baseline: Annotated[float | None, typer.Option(hidden=True)] = None,
) -> None:
    """Run the selected measurements, and print all finished ones as a Markdown table."""
    if run_baseline is not None:
        train_baseline(imagenette, out, run_baseline)
        return
    if unknown := set(names or ()) - set(MEASUREMENTS):
        raise typer.BadParameter(f"unknown measurements: {', '.join(sorted(unknown))}")
    for name, (_, max_params, seconds) in MEASUREMENTS.items():
        if (names and name not in names) or "top1" in read_result(out, name):
            continue
        if (data := cifar10 if name == "cifar" else imagenette) is None:
            raise typer.BadParameter(f"{name} needs {'--cifar10' if name == 'cifar' else '--imagenette'}")
        if name == "cifar":
            data = link_cifar_sample(data, out / "cifar_sample")
        if max_params:
            command = ["timm_hdarts", "fit", data, "--out", out / name, "--max-params", max_params]
            command += [
                "--time",
                f"{time_scale * seconds:.1f}s",
                *(["--teacher", teacher] if name == "teacher" else []),
            ]
        elif "top1" not in (fit_result := read_result(out, "imagenette")):
            raise typer.BadParameter(
                "baseline takes its recipe, image size and wall time from imagenette; run that first"
            )
        else:
            remaining_seconds = max(time_scale * seconds, fit_result["seconds"]) - read_result(out, name)["seconds"]
            command = ["benchmarks.fit", "--imagenette", data, "--out", out, "--run-baseline", remaining_seconds]
        run_measurement(out, name, command, data)
    print(format_table(out))


def read_result(out: Path, name: str) -> dict[str, float]:
    path = out / f"{name}.json"
    return json.loads(path.read_bytes()) if path.exists() else {"seconds": 0.0}


def run_measurement(out: Path, name: str, command: list[object], data: Path) -> None:
    """Runs `python -m COMMAND`, adds its wall time to that of earlier attempts, and evaluates its model."""
    out.mkdir(parents=True, exist_ok=True)
    result, path, start_time = read_result(out, name), out / f"{name}.json", time.monotonic()
    environment = os.environ | {"HDARTS_CACHE": str(out / f"{name}_cache")}
    try:
        exit_code = subprocess.run(
            [sys.executable, "-m", *map(str, command)], stdout=sys.stderr, env=environment
        ).returncode
    finally:
        result["seconds"] += time.monotonic() - start_time
        path.write_text(json.dumps(result) + "\n")
    if exit_code:
        raise typer.Exit(exit_code)

    from timm_hdarts import api
    from timm_hdarts.models.complexity import compute_complexity
    from timm_hdarts.models.io import load_model, load_model_metadata

    accuracy, network = api.evaluate(out / name, data), load_model(out / name)
    input_size = network.pretrained_cfg["input_size"]
    result |= vars(compute_complexity(network, input_size)) | {"img_size": input_size[-1]}
    result |= {"epochs": load_model_metadata(out / name).evaluation["epochs"], "top1": accuracy.top1}
    result["low"], result["high"] = accuracy.top1_interval
    path.write_text(json.dumps(result) + "\n")


def train_baseline(data: Path, out: Path, seconds: float) -> None:
    """Trains the baseline for `seconds`, with the recipe, image size, schedule and validation of the `fit` run."""
    start_time = time.monotonic()
    from timm_hdarts import api
    from timm_hdarts.training.distributed import init_distributed
    from timm_hdarts.training.run_directory import RunDirectory
    from timm_hdarts.training.timed_classification import TimedClassificationTask
    from timm_hdarts.training.trainer import Trainer
    from timm_hdarts.workflows.fit_plan import load_plan
    from timm_hdarts_cli.output import get_result_or_exit

    plan, options, directory = load_plan(out / "imagenette/plan.json"), api.RunOptions(), RunDirectory(out / "baseline")
    recipe = replace(plan.create_recipe(), epochs=100_000)  # only the deadline ends it
    settings = api.TrainSettings(recipe=recipe, img_size=plan.img_size, limit=plan.limit)
    with init_distributed(options.device) as context:
        resumed = directory.load_resumed_settings("train", context)
        arguments = BASELINE_MODEL, options.open_dataset(data), settings, options, context, resumed
        task = TimedClassificationTask(*arguments, deadline=start_time + seconds - BASELINE_EXPORT_SECONDS)
        get_result_or_exit(Trainer(task, directory, options, context, start_time).run())


def link_cifar_sample(cifar10: Path, directory: Path) -> Path:
    """Links a seeded sample of the training images, and all test images."""
    from timm_hdarts.utils.files import create_atomic_path

    if not directory.exists():
        rng = random.Random(0)
        with create_atomic_path(directory) as temp_path:
            for class_directory in sorted((cifar10 / "train").resolve().iterdir()):
                (links := temp_path / "train" / class_directory.name).mkdir(parents=True)
                for path in rng.sample(sorted(class_directory.iterdir()), CIFAR_IMAGES_PER_CLASS):
                    (links / path.name).symlink_to(path)
            (temp_path / "test").symlink_to((cifar10 / "test").resolve())
    return directory


def format_table(out: Path) -> str:
    lines = ["| Run | Top-1 | 95% interval | Parameters | Mult-adds | Input | Epochs | Wall time |", "|---" * 8 + "|"]
    for name, measurement in MEASUREMENTS.items():
        if "top1" in (result := read_result(out, name)):
            minutes, seconds = divmod(round(result["seconds"]), 60)
            lines.append(
                f"| {measurement.title} | {result['top1']:.1f}% | {result['low']:.1f} to {result['high']:.1f} | "
                f"{result['params']:,} | {result['mult_adds'] / 1e6:.1f}M | {result['img_size']} px | "
                f"{result['epochs']} | {minutes} min {seconds} s |"
            )
    return "\n".join(lines)


if __name__ == "__main__":
    with exit_on_user_error():
        typer.run(measure)
