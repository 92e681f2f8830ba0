"""What the commands and the data readers cost besides a model's arithmetic, on a small and a ten times larger input."""

import os
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import timm
import torch
from PIL import Image

from benchmarks.command_timer import read_clock
from benchmarks.harness import Table, run_for_json, run_python
from timm_hdarts.data.cache import preprocess_dataset
from timm_hdarts.data.config import DataConfig
from timm_hdarts.data.splits import DatasetSplits
from timm_hdarts.models.io import save_model
from timm_hdarts.search.alphas import save_alphas
from timm_hdarts.search.derivation.argmax import compute_log_probabilities
from timm_hdarts.search.derivation.budget import CandidateScores
from timm_hdarts.search.space import PAPER_SPACE

IMAGE_COUNTS = (500, 5000)
IMAGE_SIZE, CLASS_COUNT = 28, 7
COMMANDS = {
    "fit": "`fit`",
    "select": "`select`",
    "predict": "`predict`",
    "distill": "`train --teacher`",
    "prune": "`search --method prune`",
}
MAX_OVERHEAD_FRACTION = 0.1
MAX_READER_RATIO = 15  # linear growth, with a margin for noise


def create_images(count: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns distinct images, because a run validates only on images that it does not train on, and their labels."""
    images = np.random.default_rng(count).integers(0, 256, (count, size, size, 3), np.uint8)
    return images, np.arange(count) % CLASS_COUNT


def write_image_directory(temp_directory: Path, count: int) -> Path:
    """Writes the directory unless it exists."""
    if not (root := temp_directory / f"images-{count}").exists():
        for index, (pixels, label) in enumerate(zip(*create_images(count, IMAGE_SIZE), strict=True)):
            (root / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(root / f"{label}/{index}.png")
    return root


def write_models(temp_directory: Path) -> Path:
    if not (root := temp_directory / "models").exists():
        save_model(timm.create_model("pcdarts_cifar"), root / "classifier")
        save_model(timm.create_model("resnet18"), root / "teacher", {"input_size": (3, 64, 64)})
        save_model(timm.create_model("pdarts_imagenet"), root / "imagenet")
    return root


def time_call(function: Callable[..., Any], *arguments: object, **keywords: Any) -> tuple[float, Any]:
    start_time = read_clock()
    result = function(*arguments, **keywords)
    return read_clock() - start_time, result


def benchmark_short_commands(table: Table, temp_directory: Path) -> None:
    """Compares whole processes, with the faster of two runs each."""
    alphas, run = torch.randn(PAPER_SPACE.shape, generator=torch.Generator().manual_seed(0)), temp_directory / "alphas"
    save_alphas(run, alphas, CandidateScores(PAPER_SPACE, "level", compute_log_probabilities(alphas)), {})
    commands: dict[str, list[object]] = {
        "`inspect` of a genotype": ["inspect", "pdarts"],
        "`inspect` of an ImageNet model directory": ["inspect", write_models(temp_directory) / "imagenet"],
        "`derive`": ["derive", run],
        "`derive` with two limits": ["derive", run, "--max-mult-adds", "400M", "--max-params", "3.7M"],
    }

    programs = [["import timm"], *(["from timm_hdarts_cli import main; main()", *x] for x in commands.values())]
    baseline, *durations = np.min([[time_call(run_python, "-c", *x)[0] for x in programs] for _ in range(2)], axis=0)
    for work, seconds in zip(commands, durations, strict=True):
        added = seconds - baseline
        table.print_row(
            work, f"{seconds:.1f} s", f"`import timm`: {baseline:.1f} s", f"{added:+.1f} s", "1 s", added <= 1
        )


def benchmark_commands(table: Table, temp_directory: Path) -> None:
    """Runs the small input through the API and the large one through the CLI, each with an empty image cache.

    The overhead is the whole process, imports included, less the arithmetic.
    """
    models = write_models(temp_directory)
    for command, name in COMMANDS.items():
        for interface, count in zip(("api", "cli"), IMAGE_COUNTS, strict=True):
            data, out = write_image_directory(temp_directory, count), temp_directory / f"{command}-{count}"
            arguments = ("-m", "benchmarks.command_timer", interface, command, data, out, models)
            seconds, result = time_call(run_for_json, *arguments, HDARTS_CACHE=f"{out}-cache")
            work = f"{name} apart from its arithmetic, {count:,} images, {interface.upper()}"
            if "error" in result:
                table.print_row(work, result["error"], meets_target=False)
                continue
            overhead, has_target = seconds - result["arithmetic_seconds"], count == max(IMAGE_COUNTS)
            table.print_row(
                work,
                f"{overhead:.1f} s",
                f"the process: {seconds:.0f} s",
                f"{overhead / seconds:.1%}",
                f"{MAX_OVERHEAD_FRACTION:.0%}" if has_target else "",
                not has_target or overhead < MAX_OVERHEAD_FRACTION * seconds,
            )


def create_sources(temp_directory: Path, count: int) -> dict[str, Any]:
    """Returns `count` images in the form of each reader."""
    directory, (images, labels) = write_image_directory(temp_directory, count), create_images(count, 32)
    (root := temp_directory / f"sources-{count}").mkdir()
    paths = sorted(directory.glob("*/*.png"))
    (root / "images").mkdir()
    for path in paths:
        os.link(path, root / "images" / path.name)
    (root / "labels.csv").write_text("id,label\n" + "".join(f"{x.name},class-{x.parent.name}\n" for x in paths))
    np.savez(root / "arrays.npz", images=images, labels=labels)
    (cifar := temp_directory / f"cifar-{count}").mkdir()
    (cifar / "batches.meta.txt").write_text("\n".join(f"class-{label}" for label in range(CLASS_COUNT)))
    records = np.column_stack([labels.astype(np.uint8), images.reshape(count, -1)])
    for number, batch in enumerate(np.array_split(records, 5), start=1):
        batch.tofile(cifar / f"data_batch_{number}.bin")
    sources = {
        "a directory": directory,
        "a label table": root / "labels.csv",
        "an .npz file": root / "arrays.npz",
        "a CIFAR directory": cifar,
        "a PyTorch dataset": torch.utils.data.TensorDataset(torch.from_numpy(images), torch.from_numpy(labels)),
    }
    if find_spec("datasets"):
        import datasets

        columns = {"image": [{"bytes": x.read_bytes(), "path": None} for x in paths], "label": labels}
        sources["a Hugging Face dataset"] = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    return sources


def benchmark_readers(table: Table, temp_directory: Path) -> None:
    """Times what precedes a run's first step: listing, the holdout, decoding and writing the image cache."""

    def read_source(source: Any) -> None:
        with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, HDARTS_CACHE=cache):
            for subset in DatasetSplits(source).load_training_and_validation():
                preprocess_dataset(subset, DataConfig((3, 32, 32)), keep_pixels=True)

    (small_count, large_count), sources = IMAGE_COUNTS, [create_sources(temp_directory, x) for x in IMAGE_COUNTS]
    for name in sources[0]:
        read_source(sources[0][name])  # the first call imports modules
        small, large = (time_call(read_source, x[name])[0] for x in sources)
        table.print_row(
            f"Reading {large_count:,} images from {name}",
            f"{large:.2f} s",
            f"{small_count:,}: {small:.2f} s",
            f"{large / small:.1f}x",
            f"at most {MAX_READER_RATIO}x",
            large <= MAX_READER_RATIO * small,
        )
