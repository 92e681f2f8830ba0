"""Tests the CUDA target, and times it beside the baselines: `python -m benchmarks.cuda`.

It runs from a checkout that has the package's dependencies, pytest, pytest-xdist and hypothesis. The tests of train.py
and validate.py need TIMM_SCRIPTS to name a checkout of timm.
"""

import argparse
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from benchmarks.harness import CIFAR, IMAGENET, ROOT, Table
from benchmarks.worker import Worker
from benchmarks.workloads import REPLAYED, Case

WORK: dict[str, dict[str, Any]] = {
    "The paper's search step": {"work": "search"},
    "Training step, CIFAR, batch 96": CIFAR | {"work": "train", "batch": 96},
    "Training step, ImageNet, batch 128": IMAGENET | {"work": "train", "batch": 128},
    "Inference, ImageNet, batch 128": IMAGENET | {"work": "infer", "batch": 128},
    "Inference, ImageNet, batch 1": IMAGENET | {"work": "infer", "batch": 1},
}
TINY = {"depth": 5, "channels": 4, "batch": 4, "size": 16}
TARGET_RATIO = 2
TIMING_TIMEOUT_SECONDS = 60
Workers = dict[tuple[str, str, str], Worker]  # by the name of the work, the setting and the precision


def run_tests() -> bool:
    """Runs tests/gpu, and returns whether it passes."""
    command = [sys.executable, "-m", "pytest", "-q", "-rfEs", "-n", "4", "tests/gpu"]
    return subprocess.run(command, cwd=ROOT, check=False).returncode == 0


def create_workers(names: list[str], device: str, tiny: bool) -> Workers:
    """Returns a worker for each case of the `WORK` in `names`, with the slowest to compile first."""
    reduced = "fp32" if device == "cpu" else "bf16"  # the CPU kernels do not run under autocast
    variants = [*((x, reduced) for x in reversed(REPLAYED)), ("hdarts", reduced), ("hdarts", "fp32"), ("stock", "fp32")]
    return {
        (name, setting, precision): Worker(
            Case(**WORK[name] | (TINY if tiny else {}), setting=setting, precision=precision, device=device)
        )
        for setting, precision in variants
        for name in names
        if (WORK[name]["work"], setting) != ("search", "compiled whole")  # it has two graphs of over 5,000 operators
    }


def compile_cases(workers: Workers, timeout: float, job_count: int) -> None:
    """Compiles `job_count` cases at a time, and abandons those that are unfinished after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    with ThreadPoolExecutor(job_count) as pool:
        list(pool.map(lambda worker: worker.compile_case(deadline - time.monotonic()), workers.values()))


def print_timings(workers: Workers) -> bool:
    """Times the cases one after another, prints the table, and returns whether every target is met."""
    table = Table()
    for name in dict.fromkeys(key[0] for key in workers):
        results = {key[1:]: x.measure_step(TIMING_TIMEOUT_SECONDS) for key, x in workers.items() if key[0] == name}
        table.print_comparison(f"{name}, fp32", results["hdarts", "fp32"], "stock", results["stock", "fp32"], None)
        baselines = {setting: result for (setting, _), result in results.items() if setting in REPLAYED}
        precision = next(precision for setting, precision in results if setting in REPLAYED)
        table.print_comparisons(f"{name}, {precision}", results["hdarts", precision], baselines, TARGET_RATIO)
    return table.missed_count == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--work", choices=["search", "train", "infer"], help="time only this kind of work")
    parser.add_argument("--minutes", type=float, default=15, help="the timeout for compiling all cases")
    parser.add_argument("--jobs", type=int, default=min(8, os.cpu_count() or 1), help="the cases to compile at once")
    parser.add_argument("--tiny", action="store_true", help="small networks, to try the command itself")
    arguments = parser.parse_args()
    device = arguments.device
    if device != "cpu" and not torch.cuda.is_available():
        sys.exit("PyTorch finds no CUDA device.")
    print(f"{'CPU' if device == 'cpu' else torch.cuda.get_device_name(device)}, torch {torch.__version__}", flush=True)
    tests_pass = device == "cpu" or run_tests()
    names = [name for name, case in WORK.items() if arguments.work in (None, case["work"])]
    workers = create_workers(names, device, arguments.tiny)
    compile_cases(workers, 60 * arguments.minutes, arguments.jobs)
    sys.exit(0 if print_timings(workers) and tests_pass else 1)


if __name__ == "__main__":
    main()
