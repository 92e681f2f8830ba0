"""Small runs, for this process or a child process."""

import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

from tests.helpers import TINY_SEARCH, TINY_TRAINING
from timm_hdarts import api
from timm_hdarts.optim.weight_optimizer import WeightOptimizer


def run_command(command, images, output_directory, settings=(), **options):
    options = api.RunOptions(**{"device": "cpu"} | options)
    if command in ("search", "prune"):
        method = "prune" if command == "prune" else "paper"
        search_settings = api.SearchSettings(**TINY_SEARCH | {"method": method} | dict(settings))
        return api.search(images, output_directory, search_settings, options)
    return api.train(
        "hdarts_cifar", images, output_directory, api.TrainSettings(**TINY_TRAINING | dict(settings)), options
    )


def stream_until_signalled(images, output_directory, number, start_method):
    """Signals the loader's workers too, as a terminal or a scheduler does, at the second weight update."""
    multiprocessing.set_start_method(start_method, force=True)
    backward_and_step, step_indices = WeightOptimizer.backward_and_step, itertools.count()

    def signal_all_processes(*arguments):
        if next(step_indices) == 1:
            for process in [*multiprocessing.active_children(), multiprocessing.current_process()]:
                subprocess.run(f"kill -{number} {process.pid}", shell=True, check=True)  # a worker obeys its parent
            time.sleep(2)  # long enough for a worker to exit
        backward_and_step(*arguments)

    WeightOptimizer.backward_and_step = signal_all_processes
    sys.exit(run_command("train", images, output_directory, {"recipe": "imagenet"}, workers=1).signal)


def run_until_signalled(command, images, output_directory, trigger, count, number):
    """Sends this process a signal at the `count`th weight update, or halfway through its `count`th file write."""
    torch.set_num_threads(1)
    remaining = [count]

    def count_down():
        remaining[0] -= 1
        if remaining[0] == 0:
            os.kill(os.getpid(), number)

    backward_and_step, write_bytes = WeightOptimizer.backward_and_step, Path.write_bytes

    def interrupted_write(path, content):
        if trigger in path.name:
            write_bytes(path, bytes(content)[: len(content) // 2])
            count_down()
        return write_bytes(path, content)

    if trigger == "step":
        WeightOptimizer.backward_and_step = lambda *arguments: (count_down(), backward_and_step(*arguments))
    else:
        Path.write_bytes = interrupted_write
    outcome = run_command(command, images, output_directory, checkpoint_every=0 if number == signal.SIGKILL else 180)
    sys.exit(outcome.signal or 0)
