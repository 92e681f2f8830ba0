"""Every command checks its outputs before its inputs, and replaces only its own unchanged files."""

import json
import shutil
from pathlib import Path

import pytest

from tests import runners
from tests.cli.test_cli import hdarts  # noqa: F401
from tests.helpers import FIXTURES, TINY_SEARCH
from timm_hdarts import InputError, api
from timm_hdarts.training.distributed import DistributedContext
from timm_hdarts.workflows.selection_directory import require_same_trial_settings

# ruff: noqa: F811 - the tests take the imported fixture

RUN_COMMANDS = {
    "train missing missing --out .": "settings.json checkpoint.pt metrics.jsonl report.html model model.onnx plan.json",
    "search missing --out .": "genotype.json alphas.json data_location.json tensorboard perturbation-2-1 trials",
    "search missing --seeds 2 --out .": "genotype.json results.csv report.html settings.json",
    "select missing snas --out .": "genotype.json results.csv report.html settings.json plan.json",
    "fit missing --out .": "plan.json model model.onnx report.html search train",
    "demo --out .": "plan.json model.onnx digits",
}
FILE_COMMANDS = {
    "predict missing missing --out labels.csv": "labels.csv",
    "eval missing missing --report index.html": "index.html",
    "export missing net.onnx": "net.onnx",
    "export missing net.onnx --int8 missing": "net.onnx",
    "inspect missing --draw photo.png": "photo.png",
    "derive missing --out notes.txt": "notes.txt",
    "convert missing --out .": "config.json",
}


@pytest.mark.parametrize(("command", "names"), (FILE_COMMANDS | RUN_COMMANDS).items())
def test_foreign_file_is_refused_before_the_missing_input(hdarts, command, names):
    for name in names.split():
        Path(name).write_text('{"mine": 1}')
        code, _, error = hdarts(*command.split())
        assert code == 2
        assert name in error
        assert {path.name: path.read_text() for path in Path().iterdir()} == {name: '{"mine": 1}'}
        Path(name).unlink()


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("predict model images --out", "out.csv"),
        ("eval model images --report", "out.html"),
        ("export model", "out.onnx"),
        ("inspect snas --darts --draw", "out.svg"),
        ("derive search --out", "out.json"),
    ],
)
def test_command_repeats_over_its_output_until_that_is_edited(hdarts, command, name):
    shutil.unpack_archive(FIXTURES / "format1.zip")
    arguments = (*command.split(), name)
    assert hdarts(*arguments)[0] == 0
    Path(f".{name}.hdarts").unlink()  # an earlier release wrote no record
    assert hdarts(*arguments)[0] == 0
    assert hdarts(*arguments)[0] == 0
    edited = Path(name).read_bytes() + b"\n"
    Path(name).write_bytes(edited)
    code, _, error = hdarts(*arguments)
    assert (code, Path(name).read_bytes()) == (2, edited)
    assert "was changed after" in error


@pytest.fixture(scope="module")
def finished_search(images, tmp_path_factory):
    directory = tmp_path_factory.mktemp("search")
    settings = {"epochs": 1, "nodes": 2, "ops": "skip_connect,max_pool_3x3"}
    runners.run_command("search", images, directory, settings)
    return directory, settings


def test_command_does_not_replace_the_files_of_a_run(hdarts, finished_search):
    shutil.copytree(finished_search[0], "run")
    for command in (
        "derive run --out run/genotype.json",
        "derive run --out run/alphas.json",
        "eval missing missing --report run/report.html",
    ):
        assert "is the output of another command" in hdarts(*command.split())[2]


@pytest.mark.parametrize("name", ["metrics.jsonl", "report.html", "alphas.json", "data_location.json"])
def test_run_does_not_resume_over_an_edited_file(name, finished_search, images, tmp_path):
    directory, settings = finished_search
    shutil.copytree(directory, tmp_path, dirs_exist_ok=True)
    with (tmp_path / name).open("a") as file:
        file.write("\n")
    assert runners.run_command("search", images, tmp_path, settings).result  # a finished run writes nothing
    (tmp_path / "genotype.json").unlink()
    with pytest.raises(InputError, match=f"{name} was changed"):
        runners.run_command("search", "missing", tmp_path, settings)


def test_run_does_not_resume_beside_a_foreign_result(images, tmp_path):
    runners.run_command("search", images, tmp_path, stop_after=0)
    (tmp_path / "genotype.json").write_text("mine")
    with pytest.raises(InputError, match=r"holds genotype\.json of another run"):
        runners.run_command("search", images, tmp_path)


def test_selection_does_not_mix_two_experiments(finished_search, trained_run_directory, tmp_path):
    shutil.copytree(finished_search[0], tmp_path / "seed-0")
    with pytest.raises(InputError, match="begins with seed-0, not seed-5"):
        api.search("missing", tmp_path, api.SearchSettings(**TINY_SEARCH, seed=5), seeds=2)

    shutil.copytree(trained_run_directory, tmp_path / "trials/first")
    settings = json.loads((trained_run_directory / "settings.json").read_text()) | {"seed": 1, "epochs": 1}
    context = DistributedContext("cpu")
    require_same_trial_settings(tmp_path / "trials/second", settings, context)
    with pytest.raises(InputError, match=r"lr: stored=0\.025, requested=1"):
        require_same_trial_settings(tmp_path / "trials/second", settings | {"lr": 1}, context)
