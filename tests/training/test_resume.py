import multiprocessing
import random
import signal

import pytest
import torch

from tests import runners
from tests.helpers import assert_same_run, read_metrics
from timm_hdarts import load_genotype
from timm_hdarts.training import classification

COMMANDS = ["search", "train"]
# Forked from a server that has imported PyTorch, a process starts in a fraction of a second.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["tests.runners", "torch._dynamo"])


def run_in_process(*arguments):
    process = PROCESSES.Process(target=runners.run_until_signalled, args=arguments)
    process.start()
    process.join()
    return process.exitcode


@pytest.fixture(scope="module", params=COMMANDS)
def baseline_run(request, images, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp(request.param)
    assert run_in_process(request.param, images, output_directory, "step", 10**6, 0) == 0
    return request.param, output_directory


def assert_same_result(command, output_directory, expected):
    assert_same_run(output_directory, expected)
    if command == "search":
        assert load_genotype(output_directory) == load_genotype(expected)
    else:
        assert (output_directory / "model/model.safetensors").read_bytes() == (
            expected / "model/model.safetensors"
        ).read_bytes()
    assert not list(output_directory.glob("*.partial")) and not list(output_directory.glob(".*.partial"))


def test_killed_run_resumes_bit_identically(baseline_run, images, tmp_path):
    (command, expected), rng = baseline_run, random.Random(0)
    triggers = [("checkpoint", 1), ("step", rng.randint(2, 3)), ("checkpoint", 2), ("metrics", 1)]
    for trigger, count in [*triggers, ("step", rng.randint(1, 2)), ("report", 1), ("report", 1)]:
        assert run_in_process(command, images, tmp_path, trigger, count, signal.SIGKILL) == -signal.SIGKILL
    runners.run_command(command, images, tmp_path)
    assert_same_result(command, tmp_path, expected)


def test_signal_and_deadline_save_and_stop(baseline_run, images, tmp_path):
    command, expected = baseline_run
    for number in (signal.SIGINT, signal.SIGTERM):
        assert run_in_process(command, images, tmp_path, "step", 2, number) == number
    assert runners.run_command(command, images, tmp_path, stop_after=0).result is None
    saved = torch.load(tmp_path / "checkpoint.pt", weights_only=True)
    assert saved["epoch"] * read_metrics(expected)[0]["steps"] + saved["step"] == 2 + 2 + 1
    assert runners.run_command(command, images, tmp_path).result.exists()
    assert_same_result(command, tmp_path, expected)


def test_finished_run_is_unchanged(baseline_run, images, caplog):
    command, output_directory = baseline_run
    files = {path: path.stat().st_mtime_ns for path in output_directory.rglob("*") if path.name != ".lock"}
    assert runners.run_command(command, images, output_directory).metrics == read_metrics(output_directory)
    assert {path: path.stat().st_mtime_ns for path in files} == files
    assert "already finished" in caplog.text


def test_seed_changes_result(baseline_run, images, tmp_path):
    command, expected = baseline_run
    assert (
        runners.run_command(command, images, tmp_path, {"seed": 1}).metrics[0]["train_loss"]
        != read_metrics(expected)[0]["train_loss"]
    )


@pytest.mark.parametrize(("number", "start_method"), [(signal.SIGTERM, "fork"), (signal.SIGINT, "spawn")])
def test_signal_to_all_processes_saves_checkpoint(number, start_method, images, tmp_path):
    process = PROCESSES.Process(
        target=runners.stream_until_signalled, args=(images, tmp_path, int(number), start_method)
    )
    process.start()
    process.join()
    assert process.exitcode == number
    assert torch.load(tmp_path / "checkpoint.pt", weights_only=True)["step"] == 2


def test_worker_killed_at_startup_stops_the_run_cleanly(images, tmp_path, monkeypatch):
    def fail_to_load(*_):
        signal.raise_signal(signal.SIGINT)
        raise RuntimeError("DataLoader worker (pid(s) 1) exited unexpectedly")

    monkeypatch.setattr(classification.Validator, "compute_accuracy", fail_to_load)
    outcome = runners.run_command("train", images, tmp_path, {"recipe": "fast", "img_size": 130, "limit": 8}, workers=1)
    assert (outcome.result, outcome.signal) == (None, signal.SIGINT)
    assert torch.load(tmp_path / "checkpoint.pt", weights_only=True)["step"] == 1
