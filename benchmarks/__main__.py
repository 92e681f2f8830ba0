"""The CPU benchmark: `python -m benchmarks [SECTION ...]`. Exits with 1 if a target is missed."""

import argparse
import functools
import itertools
import os
import platform
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.commands import benchmark_commands, benchmark_readers, benchmark_short_commands
from benchmarks.harness import CIFAR, IMAGENET, MALLOC_RETAIN_ENVIRONMENT, Table, measure_step, run_for_json, run_python
from benchmarks.inference import Contender, time_in_turns
from benchmarks.overheads import write_noise
from benchmarks.runtimes import RUNTIMES
from benchmarks.workloads import GENOTYPE, Case, count_operator_calls

# Where the paper's batch would take the baseline past about 12 GB, both sides use a smaller one.
OTHER_SEARCHES: list[dict[str, int]] = [
    {"channels": 8},
    {"channels": 24, "batch": 32},
    {"channels": 36, "batch": 24},
    {"depth": 5},
    {"depth": 14, "batch": 32},
    {"size": 28},
    {"size": 64, "batch": 16},
    {"batch": 16},
    {"batch": 128, "depth": 5},
    {"order": 2, "batch": 32},
]
INFERENCE_GENOTYPES = (GENOTYPE, "pcdarts", "hdarts")  # the kernels were tuned on the first
NETWORKS: dict[str, dict[str, Any]] = {"CIFAR": CIFAR | {"batch": 96}, "ImageNet": IMAGENET | {"batch": 32}}


@functools.cache
def measure_default_step(work: str) -> dict[str, Any]:
    return measure_step(work, "hdarts", **(NETWORKS["CIFAR"] if work == "train" else {}))


def benchmark_search(table: Table, _: Path) -> None:
    result = measure_default_step("search")
    baselines = {setting: measure_step("search", setting) for setting in ("stock", "tuned", "compiled")}
    for (setting, baseline), minimum in zip(baselines.items(), (10, 8, 3.5), strict=True):
        table.print_comparison("The paper's search step", result, setting, baseline, minimum)
    stock = baselines["stock"]["gb"]
    table.print_row(
        "Its peak memory",
        f"{result['gb']:.1f} GB",
        f"stock: {stock:.1f} GB",
        f"{stock / result['gb']:.1f}x",
        "3.5 GB",
        result["gb"] <= 3.5,
    )


def benchmark_other_searches(table: Table, _: Path) -> None:
    for case in OTHER_SEARCHES:
        work = "Search, " + ", ".join(f"{name} {value}" for name, value in case.items())
        table.print_comparison(
            work, measure_step("search", "hdarts", **case), "tuned", measure_step("search", "tuned", **case), 2.5
        )


def benchmark_training(table: Table, _: Path) -> None:
    for name, case in NETWORKS.items():
        baselines = {setting: measure_step("train", setting, **case) for setting in ("stock", "tuned")}
        # Where the CPU only emulates bf16, a step takes minutes; the limit allows for three steps as slow as stock's.
        baselines["tuned, bf16"] = measure_step(
            "train", "tuned", 20 + 4 * baselines["stock"]["seconds"], precision="bf16", **case
        )
        result = measure_default_step("train") if name == "CIFAR" else measure_step("train", "hdarts", **case)
        table.print_comparisons(f"`hdarts train` step, {name}, batch {case['batch']}", result, baselines, 2)


def benchmark_train_py(table: Table, temp_directory: Path) -> None:
    if not (scripts := os.environ.get("TIMM_SCRIPTS")):
        table.print_row("train.py", "set TIMM_SCRIPTS to a checkout of timm", meets_target=False)
        return

    def measure_train_py_step(
        model: str, data: Path, case: dict[str, Any], *flags: str, **environment: str
    ) -> dict[str, float]:
        log = run_python(
            "-m",
            "timm_hdarts",
            "run",
            Path(scripts, "train.py").resolve(),
            "--data-dir",
            data,
            "--model",
            model,
            "--device-modules",
            "benchmarks.timm_models",
            "--device",
            "cpu",
            "--img-size",
            case["size"],
            "-b",
            case["batch"],
            "--epochs",
            1,
            "--log-interval",
            1,
            "--workers",
            1,
            "--output",
            temp_directory / "output",
            *flags,
            **environment,
        )
        return {"seconds": statistics.median(map(float, re.findall(r"Train: .*?Time: ([\d.]+)s", log)[1:]))}

    for name, case in NETWORKS.items():
        steps = 4 if name == "CIFAR" else 10
        data = write_noise(
            temp_directory / name, {"train": steps * case["batch"] + 10, "validation": 10}, case["size"], "jpg"
        )
        baseline_model = f"reference_{case['stem']}"
        baselines = {
            "stock": measure_train_py_step(baseline_model, data, case),
            "tuned": measure_train_py_step(baseline_model, data, case, "--channels-last", **MALLOC_RETAIN_ENVIRONMENT),
        }
        result = measure_train_py_step(f"{GENOTYPE}_{case['stem']}", data, case)
        table.print_comparisons(f"train.py step, {name}, batch {case['batch']}", result, baselines, 2)


def benchmark_runtimes(table: Table, _: Path) -> None:
    comparisons = [
        [
            Contender(f"{genotype}_{network['stem']}", network["size"], batch_size, setting)
            for setting in ("hdarts", *RUNTIMES, *["unfolded"] * (batch_size == 1 and genotype == GENOTYPE))
        ]
        for batch_size, genotype, network in itertools.product((1, 32), INFERENCE_GENOTYPES, (IMAGENET, CIFAR))
    ]
    for (first, *_others), timings in zip(comparisons, time_in_turns(comparisons), strict=True):
        results = {contender.setting: result for contender, result in timings.items()}
        work, fastest = (
            f"`{first.model_name}`, batch {first.batch_size}",
            min(RUNTIMES, key=lambda name: results[name]["seconds"]),
        )
        table.print_comparisons(work, results["hdarts"], {name: results[name] for name in RUNTIMES}, 1.5)
        if "unfolded" in results:
            table.print_comparison(f"{work}, not reparameterized", results["unfolded"], fastest, results[fastest], None)


def benchmark_threads(table: Table, _: Path) -> None:
    comparisons = [
        [Contender(f"{genotype}_imagenet", size, 1, thread_count=count) for count in (1, 2)]
        for genotype, size in itertools.product(INFERENCE_GENOTYPES[:2], (224, 512))
    ]
    for (one, two), timings in zip(comparisons, time_in_turns(comparisons), strict=True):
        work = f"`{one.model_name}`, one {one.size} px image, 2 threads"
        table.print_comparison(work, timings[two], "1 thread", timings[one], 1.7)


def benchmark_inference(table: Table, _: Path) -> None:
    for name, network in NETWORKS.items():
        case = network | {"batch": 128 if name == "CIFAR" else 64}
        work, result = f"Inference, {name}, batch {case['batch']}", measure_step("infer", "hdarts", **case)
        for setting, minimum in (("stock", 2), ("tuned", 1)):
            table.print_comparison(work, result, setting, measure_step("infer", setting, **case), minimum)


def benchmark_overheads(table: Table, temp_directory: Path) -> None:
    data = write_noise(temp_directory / "epoch", {"train": 50_000, "test": 10_000}, 32)
    for command in ("search", "train"):
        overhead = run_for_json(
            "-m", "benchmarks.overheads", command, data, HDARTS_CACHE=str(temp_directory / f"cache-{command}")
        )
        steps = overhead["steps"] * measure_default_step(command)["seconds"]
        fraction = overhead["seconds"] / (overhead["seconds"] + steps)
        work = f"A first {command} epoch apart from its steps"
        table.print_row(
            work, f"{overhead['seconds']:.0f} s", f"its steps: {steps:.0f} s", f"{fraction:.1%}", "10%", fraction < 0.1
        )


def benchmark_memory(table: Table, temp_directory: Path) -> None:
    def measure_peak_memory(count: int) -> Any:
        data = write_noise(temp_directory / str(count), {"train": count, "test": 100}, 16)
        return run_for_json("-m", "benchmarks.overheads", "memory", data, HDARTS_CACHE=str(temp_directory / "cache"))[
            "gb"
        ]

    small_gb, large_gb = measure_peak_memory(50_000), measure_peak_memory(500_000)
    work = "Peak unmapped memory, 500,000 images"
    table.print_row(
        work,
        f"{large_gb:.2f} GB",
        f"50,000: {small_gb:.2f} GB",
        f"{large_gb / small_gb:.2f}x",
        "1.1x",
        large_gb <= 1.1 * small_gb,
    )


def benchmark_input_pipeline(table: Table, _: Path) -> None:
    rates = run_for_json("-m", "benchmarks.input_pipeline")
    for key, work in (("streamed", "from files"), ("retained", "kept in memory")):
        ratio, baseline = rates[key] / rates["timm"], f"timm: {rates['timm']:.0f}/s"
        table.print_row(
            f"Training images at 224 px per core, {work}",
            f"{rates[key]:.0f}/s",
            baseline,
            f"{ratio:.1f}x",
            "3x",
            ratio >= 3,
        )


def benchmark_start_up(table: Table, temp_directory: Path) -> None:
    def time_statement(before: str, statement: str, **environment: str) -> float:
        script = f"import time, torch, timm; {before}; t = time.time(); {statement}; print(time.time() - t)"
        return float(run_python("-c", script, **environment).split()[-1])

    added = statistics.median(time_statement("pass", "import timm_hdarts") for _ in range(3))
    table.print_row(
        "`import timm_hdarts` after `import timm`", f"{added:.2f} s", target="0.2 s", meets_target=added < 0.2
    )
    start_time = time.perf_counter()
    for _ in range(5):
        run_python(Path(sys.executable).with_name("hdarts"), "--help")
    helped = (time.perf_counter() - start_time) / 5
    table.print_row("`hdarts --help`", f"{helped:.2f} s", target="0.5 s", meets_target=helped < 0.5)
    model = "import timm_hdarts; model = timm.create_model('hdarts_cifar').eval().requires_grad_(False)"
    first, later = (
        time_statement(model, "model(torch.zeros(1, 3, 32, 32))", NUMBA_CACHE_DIR=str(temp_directory / "numba"))
        for _ in range(2)
    )
    table.print_row(
        "A process's first forward pass",
        f"{later:.1f} s",
        f"a machine's first: {first:.0f} s",
        f"{first / later:.0f}x",
        "compiles once",
        later < first / 4,
    )


def benchmark_operators(table: Table, _: Path) -> None:
    result, stock, tuned = (
        count_operator_calls(Case("search", setting, batch=2, size=8)) for setting in ("hdarts", "stock", "tuned")
    )
    work = "Operator calls in a portable search step"
    table.print_row(work, f"{result:,}", f"stock: {stock:,}", f"{stock / result:.1f}x", "5x", stock >= 5 * result)
    table.print_row(work, f"{result:,}", f"tuned: {tuned:,}", f"{tuned / result:.1f}x")


SECTIONS = (
    benchmark_runtimes,
    benchmark_threads,
    benchmark_search,
    benchmark_input_pipeline,
    benchmark_short_commands,
    benchmark_readers,
    benchmark_commands,
    benchmark_training,
    benchmark_inference,
    benchmark_start_up,
    benchmark_operators,
    benchmark_overheads,
    benchmark_other_searches,
    benchmark_train_py,
    benchmark_memory,
)


def main() -> None:
    sections = {function.__name__.removeprefix("benchmark_"): function for function in SECTIONS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", choices=[[], *sections], metavar="SECTION", help=", ".join(sections))
    section_names = parser.parse_args().sections or sections
    capability = torch.backends.cpu.get_cpu_capability()
    print(f"{platform.machine()}, {capability}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    table = Table()
    with tempfile.TemporaryDirectory() as temp_directory:
        for name in section_names:
            sections[name](table, Path(temp_directory))
    sys.exit(1 if table.missed_count else 0)


if __name__ == "__main__":
    main()
