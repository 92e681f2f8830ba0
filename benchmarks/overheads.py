"""What a run costs besides its steps. `python -m benchmarks.overheads search|train|memory DATA` measures one."""

import json
import os
import sys
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import torch
from PIL import Image

from benchmarks.workloads import GENOTYPE
from timm_hdarts import api
from timm_hdarts.search.architect import SearchStep


def write_noise(root: Path, counts: dict[str, int], size: int, suffix: str = "png") -> Path:
    """Ten classes per split. Most files are links to a few, which spares the disk and changes nothing for a reader."""
    rng, distinct = np.random.default_rng(0), 20
    for split, count in counts.items():
        for label in range(10):
            (directory := root / split / str(label)).mkdir(parents=True)
            for index in range(count // 10):
                if index < distinct:
                    Image.fromarray(rng.integers(0, 256, (size, size, 3), np.uint8)).save(
                        directory / f"{index}.{suffix}"
                    )
                else:
                    os.link(directory / f"{index % distinct}.{suffix}", directory / f"{index}.{suffix}")
    return root


def measure_epoch_overhead(command: str, data: Path, output_directory: Path) -> dict[str, float]:
    """One paper-size epoch whose steps do nothing: listing, loading, validation, checkpoints and the report remain."""
    options, start_time = api.RunOptions(device="cpu"), time.perf_counter()
    with (
        mock.patch.object(SearchStep, "__call__", lambda *_: torch.zeros(2)),
        mock.patch("timm_hdarts.training.step.TrainingStep.__call__", lambda *_: torch.zeros(2)),
    ):
        if command == "search":
            outcome = api.search(data, output_directory, api.SearchSettings(epochs=1), options)
        else:
            outcome = api.train(f"{GENOTYPE}_cifar", data, output_directory, api.TrainSettings(epochs=1), options)
    return {"seconds": time.perf_counter() - start_time, "steps": outcome.metrics[0]["steps"]}


def measure_peak_memory(data: Path, output_directory: Path) -> dict[str, float]:
    """Measures a small network's first epoch, without memory-mapped files. It runs on Linux only."""
    process, peak = psutil.Process(), [0]

    def poll_memory() -> None:
        while True:
            memory = process.memory_info()
            peak[0] = max(peak[0], memory.rss - memory.shared)
            time.sleep(0.02)

    threading.Thread(target=poll_memory, daemon=True).start()
    settings = api.TrainSettings(recipe="fast", depth=5, channels=2, epochs=1, batch_size=1000)
    api.train(f"{GENOTYPE}_cifar", data, output_directory, settings, api.RunOptions(device="cpu"))
    return {"gb": peak[0] / 1e9}


if __name__ == "__main__":
    command, directory = sys.argv[1], Path(sys.argv[2])
    with tempfile.TemporaryDirectory() as temp_directory:
        run = Path(temp_directory)
        print(
            json.dumps(
                measure_peak_memory(directory, run)
                if command == "memory"
                else measure_epoch_overhead(command, directory, run)
            )
        )
