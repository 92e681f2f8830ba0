"""Runs each measurement in a fresh process, and prints the rows of the table."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
# glibc then keeps freed memory, which spares PyTorch its page faults. Only the tuned baselines get this.
MALLOC_RETAIN_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": "4000000000", "MALLOC_TRIM_THRESHOLD_": "30000000000"}
CIFAR = {"stem": "cifar", "depth": 20, "channels": 36, "size": 32}
IMAGENET = {"stem": "imagenet", "depth": 14, "channels": 48, "size": 224}


def run_python(*arguments: object, timeout: float | None = None, **environment: str) -> str:
    """Returns the output of the process. It raises `subprocess.SubprocessError` if it fails or runs out of time."""
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | environment,
        timeout=timeout,
        check=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ).stdout


def run_for_json(*arguments: object, timeout: float | None = None, **environment: str) -> dict[str, Any]:
    """Returns the JSON that the process prints last, or {"error": why there is none}."""
    try:
        lines = run_python(*arguments, timeout=timeout, **environment).splitlines()
    except subprocess.TimeoutExpired:
        return {"error": f"unfinished after {timeout:.0f} s"}
    except subprocess.CalledProcessError as error:
        return {"error": f"failed ({error.returncode}): {error.output.strip().rpartition(chr(10))[2][:150]}"}
    return json.loads(next(line for line in reversed(lines) if line.startswith("{")))  # type: ignore[no-any-return]


def measure_step(work: str, setting: str, timeout: float | None = None, **case: Any) -> dict[str, Any]:
    environment = MALLOC_RETAIN_ENVIRONMENT if setting in ("tuned", "compiled") else {}
    arguments = json.dumps({"work": work, "setting": setting, **case})
    return run_for_json("-m", "benchmarks.workloads", arguments, timeout=timeout, **environment)


class Table:
    def __init__(self) -> None:
        self.missed_count = 0
        print("| Work | Ours | Baseline | Ratio | Target |\n|---|---|---|---|---|", flush=True)

    def print_row(
        self, work: str, result: str, baseline: str = "", ratio: str = "", target: str = "", meets_target: bool = True
    ) -> None:
        self.missed_count += not meets_target
        print(
            f"| {work} | {result} | {baseline} | {ratio} | {target}{'' if meets_target else ' (not met)'} |", flush=True
        )

    def print_comparison(
        self, work: str, result: dict[str, Any], name: str, baseline: dict[str, Any], minimum: float | None
    ) -> None:
        ratio = baseline["seconds"] / result["seconds"] if "seconds" in result and "seconds" in baseline else None
        meets_target = minimum is None or (ratio is not None and ratio >= minimum)
        self.print_row(
            work,
            _format_time(result),
            f"{name}: {_format_time(baseline)}",
            f"{ratio:.{2 if ratio < 2 else 1}f}x" if ratio else "",
            f"{minimum}x" if minimum else "",
            meets_target,
        )

    def print_comparisons(
        self, work: str, result: dict[str, Any], baselines: dict[str, dict[str, Any]], minimum: float
    ) -> None:
        fastest = min(baselines, key=lambda name: baselines[name].get("seconds", float("inf")))
        for name, baseline in baselines.items():
            self.print_comparison(work, result, name, baseline, minimum if name == fastest else None)


def _format_time(result: dict[str, Any]) -> str:
    if "error" in result:
        return str(result["error"])
    return f"{result['seconds']:.2f} s" if result["seconds"] >= 1 else f"{1000 * result['seconds']:.3g} ms"
