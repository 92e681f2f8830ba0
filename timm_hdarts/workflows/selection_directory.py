"""The output directory of `select`, and of a search with several seeds."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from timm_hdarts.errors import InputError
from timm_hdarts.training.distributed import DistributedContext
from timm_hdarts.training.run_directory import RunDirectory, require_same_settings
from timm_hdarts.utils.outputs import RUN_FILE, check_output_directory, check_output_file

TRIALS_NAME = "trials"
_RESULT_NAMES = ("genotype.json", "results.csv", "report.html")
_OTHER_RUN_NAMES = ("settings.json", "checkpoint.pt", "plan.json")
_TRIAL_KEYS = ("genotype", "epochs", "seed")  # the settings in which the trials of one selection differ


def check_selection_directory(path: Path, context: DistributedContext) -> None:
    """Refuses a directory that holds another kind of run, or files that the selection must not overwrite.

    Args:
        path: The output directory.
        context: The processes of the run.
    """

    def check_files() -> None:
        check_output_directory(path, _OTHER_RUN_NAMES, " but no selection to resume")
        if not (path / TRIALS_NAME).is_dir():
            check_output_directory(path, (*_RESULT_NAMES, TRIALS_NAME), " but no selection to resume")
        for name in _RESULT_NAMES:
            check_output_file(path / name, RUN_FILE)

    context.run_on_primary(check_files)


@contextmanager
def lock_selection_directory(path: Path, context: DistributedContext) -> Iterator[None]:
    """Creates the directory, and excludes other processes from it.

    Args:
        path: The output directory.
        context: The processes of the run.
    """
    directory = RunDirectory(path)
    try:
        context.run_on_primary(directory.acquire_lock)
        check_selection_directory(path, context)
        context.run_on_primary(lambda: (path / TRIALS_NAME).mkdir(exist_ok=True))
        yield
    finally:
        directory.release_lock()


def require_same_trial_settings(path: Path, settings: Mapping[str, Any], context: DistributedContext) -> None:
    """Refuses to add a trial to those of a selection with other settings or data.

    Args:
        path: The run directory of the trial.
        settings: The content of its settings.json.
        context: The processes of the run.
    """

    def compare_settings() -> None:
        if (path / "checkpoint.pt").exists() or not (checkpoint := next(path.parent.glob("*/checkpoint.pt"), None)):
            return
        if stored := RunDirectory(checkpoint.parent).read_settings():
            requested = {**settings, **{key: stored.get(key) for key in _TRIAL_KEYS}}
            require_same_settings(stored, requested, checkpoint.with_name("settings.json"))

    context.run_on_primary(compare_settings)


def require_same_seed_series(path: Path, first_seed_name: str, context: DistributedContext) -> None:
    """Refuses to start a series of searches beside another one.

    A series that resumes begins with a search that has a checkpoint, which checks the settings and the data.

    Args:
        path: The output directory.
        first_seed_name: The name of the first search's run directory.
        context: The processes of the run.
    """

    def check_seeds() -> None:
        names = sorted(checkpoint.parent.name for checkpoint in path.glob("seed-*/checkpoint.pt"))
        if names and first_seed_name not in names:
            raise InputError(
                f"{path} holds a series of searches that begins with {names[0]}, not {first_seed_name}. Repeat its "
                "command, with more --seeds if needed, or choose another --out"
            )

    context.run_on_primary(check_seeds)
