"""A benchmark process that compiles its case beside other processes, and times it only on request."""

import json
import subprocess
import sys
import threading
import time
from dataclasses import asdict
from typing import Any

from benchmarks.harness import ROOT
from benchmarks.workloads import READY_MESSAGE, Case


class Worker:
    """Runs `benchmarks.workloads` for `case`. A failure or a timeout becomes the result {"error": message}."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self._process: subprocess.Popen[str] | None = None
        self._error: str | None = "no time was left to start it"

    def compile_case(self, timeout: float) -> None:
        """Starts the process, and returns when its first step has run, or after `timeout` seconds."""
        if timeout > 0:
            command = [sys.executable, "-m", "benchmarks.workloads", json.dumps(asdict(self.case)), "--wait"]
            self._process = subprocess.Popen(
                command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
            )
            self._read_line(READY_MESSAGE, timeout)

    def measure_step(self, timeout: float) -> dict[str, Any]:
        """Times the compiled case within `timeout` seconds, and ends the process."""
        if self._error is None:
            assert self._process and self._process.stdin
            self._process.stdin.close()
            if line := self._read_line('{"seconds"', timeout):
                self._process.kill()
                return json.loads(line)  # type: ignore[no-any-return]
        return {"error": self._error}

    def _read_line(self, prefix: str, timeout: float) -> str | None:
        """Returns the next output line that starts with `prefix`. If there is none, it records the error."""
        assert self._process and self._process.stdout
        deadline, timer, line = time.monotonic() + timeout, threading.Timer(timeout, self._process.kill), ""
        timer.start()
        try:
            for line in self._process.stdout:
                if line.startswith(prefix):
                    self._error = None
                    return line
        finally:
            timer.cancel()
        is_timed_out = time.monotonic() >= deadline
        self._error = (
            f"unfinished after {timeout:.0f} s"
            if is_timed_out
            else f"failed ({self._process.wait()}): {line.strip()[:150]}"
        )
        return None
