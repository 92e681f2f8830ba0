"""Runs one command, and prints the time of its model's arithmetic.

python -m benchmarks.command_timer cli|api COMMAND IMAGE_DIRECTORY OUTPUT_DIRECTORY MODEL_DIRECTORY

That time is of the steps and forward passes. It leaves out the tracing and compilation of plans within them.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from pkgutil import resolve_name
from typing import Any
from unittest import mock

from timm_hdarts_cli import app
from timm_hdarts_cli.startup import import_package

_IS_ARITHMETIC = {
    "timm_hdarts.training.step.TrainingStep.__call__": True,
    "timm_hdarts.search.architect.SearchStep.__call__": True,
    "timm_hdarts.search.supernet.Supernet.forward": True,
    "timm_hdarts.models.network.HdartsNet.forward": True,
    "timm_hdarts.training.teacher.Teacher.run_batch": True,
    "timm_hdarts.backends.runtime.plan_cache._trace_model": False,
    "timm_hdarts.backends.runtime.targets.CpuTarget.compile": False,
    "torch.onnx.export": False,
}


def read_clock() -> float:
    """Returns the wall time or, with one thread, the CPU time with that of children, which other load cannot change."""
    if os.environ.get("OMP_NUM_THREADS") != "1":
        return time.perf_counter()
    return time.process_time() + sum(os.times()[2:4])


class ArithmeticTimer:
    """Sums the intervals in which functions of `_IS_ARITHMETIC` are running, and all of those are arithmetic."""

    def __init__(self) -> None:
        self.seconds, self._stack, self._last_time = 0.0, [], read_clock()

    @contextmanager
    def patch_functions(self) -> Iterator[None]:
        with ExitStack() as patches:
            for name, is_arithmetic in _IS_ARITHMETIC.items():
                patches.enter_context(mock.patch(name, self._wrap_function(resolve_name(name), is_arithmetic)))
            yield

    def _wrap_function(self, function: Callable[..., Any], is_arithmetic: bool) -> Callable[..., Any]:
        def call_function(*arguments: Any, **keywords: Any) -> Any:
            self._end_interval()
            self._stack.append(is_arithmetic)
            try:
                return function(*arguments, **keywords)
            finally:
                self._end_interval()
                self._stack.pop()

        return call_function

    def _end_interval(self) -> None:
        now = read_clock()
        self.seconds += (now - self._last_time) * (bool(self._stack) and all(self._stack))
        self._last_time = now


def run_command(interface: str, command: str, data: Path, out: Path, models: Path) -> None:
    from timm_hdarts import api

    genotypes, teacher, classifier = ["pdarts", "snas"], models / "teacher", models / "classifier"
    student = {"depth": 8, "channels": 16, "epochs": 3, "teacher": teacher}
    search = {"preset": "quick", "method": "prune", "epochs": 3}
    fit, select = {"max_params": 150_000, "epochs": 6}, {"epochs": 1}
    arguments, settings, call_api = {
        "fit": (["fit", data], fit, lambda: api.fit(data, out, api.FitSettings(**fit))),
        "select": (
            ["select", data, *genotypes],
            select,
            lambda: api.select(data, genotypes, out, api.SelectSettings(**select)),
        ),
        "predict": (["predict", classifier, data], {}, lambda: list(api.predict(classifier, data))),
        "distill": (
            ["train", "snas_cifar", data],
            student,
            lambda: api.train("snas_cifar", data, out, api.TrainSettings(**student)),
        ),
        "prune": (["search", data], search, lambda: api.search(data, out, api.SearchSettings(**search))),
    }[command]
    if interface == "api":
        call_api()
        return
    settings |= {"out": out.with_suffix(".csv") if command == "predict" else out}
    options = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    app([*map(str, arguments), *options], standalone_mode=False)


def main() -> None:
    interface, command, *paths = sys.argv[1:]
    if interface == "cli":
        import_package()
    import torch

    from timm_hdarts import HdartsNet

    with torch.no_grad():
        HdartsNet(depth=5, channels=2)(torch.zeros(2, 3, 8, 8))  # loading the kernels is not arithmetic
    timer = ArithmeticTimer()
    with timer.patch_functions():
        run_command(interface, command, *map(Path, paths))
    print(json.dumps({"arithmetic_seconds": timer.seconds}))


if __name__ == "__main__":
    main()
