"""The functions behind the `hdarts` commands."""

from timm_hdarts.interop.convert import convert
from timm_hdarts.interop.hub import push
from timm_hdarts.interop.onnx import export_onnx
from timm_hdarts.interop.quantization import Quantization, export_int8
from timm_hdarts.models.complexity import inspect_genotype
from timm_hdarts.optim.weight_optimizer import MuonSettings
from timm_hdarts.reporting.cells import draw_genotype
from timm_hdarts.reporting.error_analysis import Accuracy
from timm_hdarts.search.budget import Budget
from timm_hdarts.search.derive import derive
from timm_hdarts.search.settings import SearchSettings
from timm_hdarts.training.classification import TrainSettings, train
from timm_hdarts.training.config import RunOptions
from timm_hdarts.training.evaluation import evaluate
from timm_hdarts.training.recipes import RECIPES, SEARCH_RECIPE, Recipe
from timm_hdarts.training.task import Outcome
from timm_hdarts.workflows.compare import compare
from timm_hdarts.workflows.demo import demo
from timm_hdarts.workflows.fit import fit
from timm_hdarts.workflows.fit_plan import FitSettings
from timm_hdarts.workflows.inspection import ModelInspection, inspect
from timm_hdarts.workflows.multi_seed import search
from timm_hdarts.workflows.predict import Prediction, predict
from timm_hdarts.workflows.select import SelectSettings, select

__all__ = [
    "RECIPES",
    "SEARCH_RECIPE",
    "Accuracy",
    "Budget",
    "FitSettings",
    "ModelInspection",
    "MuonSettings",
    "Outcome",
    "Prediction",
    "Quantization",
    "Recipe",
    "RunOptions",
    "SearchSettings",
    "SelectSettings",
    "TrainSettings",
    "compare",
    "convert",
    "demo",
    "derive",
    "draw_genotype",
    "evaluate",
    "export_int8",
    "export_onnx",
    "fit",
    "inspect",
    "inspect_genotype",
    "predict",
    "push",
    "search",
    "select",
    "train",
]
