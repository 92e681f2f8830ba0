"""The output directory of `fit`."""

from pathlib import Path

from timm_hdarts.utils.outputs import ONNX_MODEL, RUN_FILE, check_output_directory, check_output_file
from timm_hdarts.workflows.fit_plan import FitPlan, load_plan

_RESULT_NAMES = ("model", "model.onnx", "report.html")
_RUN_NAMES = ("search", "train", "settings.json", "trials")
# Without any of these, a plan is made again.
_WORK_NAMES = ("search/checkpoint.pt", "search/genotype.json", "train/checkpoint.pt", "train/model")


def check_fit_directory(path: Path) -> FitPlan | None:
    """Refuses a directory with files that are not those of one fit. Returns the plan to resume, if there is one.

    Args:
        path: The output directory.
    """
    plan_path = path / "plan.json"
    check_output_directory(path, ())
    if not plan_path.exists():
        check_output_directory(path, (*_RESULT_NAMES, *_RUN_NAMES), " but no plan.json to resume")
        return None
    plan = load_plan(plan_path)
    if not (path / "train/model").exists():
        check_output_directory(path, _RESULT_NAMES, " but not the finished training run in train/")
    elif not (path / "model").exists():  # the export is incomplete, so it is repeated
        check_output_file(path / "model.onnx", ONNX_MODEL)
        check_output_file(path / "report.html", RUN_FILE)
    if any((path / name).exists() for name in _WORK_NAMES):
        return plan
    check_output_file(plan_path, RUN_FILE)
    return None
