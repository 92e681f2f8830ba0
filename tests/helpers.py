import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
PUBLISHED = json.loads((FIXTURES / "published_cells.json").read_text())
TINY_SEARCH = {"depth": 5, "channels": 2, "epochs": 2, "batch_size": 8}
TINY_TRAINING = {"genotype": "darts_v2", "depth": 5, "channels": 4, "epochs": 2, "batch_size": 8}


def write_images(root, counts, size=(12, 12), seed=0, suffix="png"):
    """Noise in which each class has a bright channel of its own."""
    rng = np.random.default_rng(seed)
    for label, (name, count) in enumerate(counts.items()):
        (root / name).mkdir(parents=True)
        for index in range(count):
            pixels = rng.integers(0, 120, (*size, 3), dtype=np.uint8)
            pixels[..., label % 3] += 130
            Image.fromarray(pixels).save(root / name / f"{index:03}.{suffix}")
    return root


def run_python(*arguments, check=True, cwd=ROOT, **environment):
    """The child inherits no HF_* variable: timeouts, tokens and endpoints of the machine must not reach a test."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=inherited | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"} | environment,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def load_checkpoint_tensors(directory):
    state = torch.load(directory / "checkpoint.pt", weights_only=True)
    optimizers = {
        f"{optimizer_index}.{index}.{name}": tensor
        for optimizer_index, optimizer in enumerate(state["optimizers"])
        for index, tensors in optimizer.items()
        for name, tensor in tensors.items()
    }
    return state["modules"] | optimizers


def read_metrics(directory):
    return [json.loads(line) for line in (directory / "metrics.jsonl").read_text().splitlines()]


def assert_same_run(actual, expected):
    torch.testing.assert_close(load_checkpoint_tensors(actual), load_checkpoint_tensors(expected), rtol=0, atol=0)
    untimed = [[row | {"seconds": 0, "step_seconds": 0} for row in read_metrics(run)] for run in (actual, expected)]
    assert untimed[0] == untimed[1]
