"""The arguments that several commands share."""

import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer


def parse_duration(text: str) -> float:
    """Returns the seconds in 90, 90s, 9m or 1h30m."""
    number = r"(\d+(?:\.\d+)?)\s*"
    match = re.fullmatch(rf"(?:{number}h\s*)?(?:{number}m(?:in)?\s*)?(?:{number}s?)?", str(text).strip().lower())
    if not match or not any(match.groups()):
        raise typer.BadParameter(f"{text!r} is not a duration such as 90s, 9m or 1h30m")
    return sum(float(amount or 0) * unit for amount, unit in zip(match.groups(), (3600, 60, 1), strict=True))


def _create_run_option(help: str, **kwargs: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="May change when a run resumes", **kwargs)


_DURATION: dict[str, Any] = {"parser": parse_duration, "metavar": "TIME"}

Data = Annotated[
    str, typer.Argument(help="An image directory or .zip, a label table, an .npz file or a name such as torch/cifar10.")
]
Model = Annotated[str, typer.Argument(help="A model directory, hf-hub:USER/REPO or a timm name.")]
Out = Annotated[Path, typer.Option(help="The run directory. The same command resumes an unfinished run.")]
Genotype = Annotated[str | None, typer.Option(help="A built-in name, a file or Genotype(...) text.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Epochs = Annotated[int | None, typer.Option(help="Passes over the training images.")]
BatchSize = Annotated[int | None, typer.Option(help="Images per step, over all processes together.")]
LearningRate = Annotated[float | None, typer.Option(help="The peak learning rate of the weights.")]
Depth = Annotated[int | None, typer.Option(help="The number of cells; at least 5.")]
Channels = Annotated[int | None, typer.Option(help="The width of the first level; even.")]
ImageSize = Annotated[int | None, typer.Option(help="The side, in pixels, that images are resized and cropped to.")]
Limit = Annotated[int | None, typer.Option(help="Use at most this many images of a split, stratified by class.")]
Flip = Annotated[bool, typer.Option(help="Mirror training images at random. Turn it off for text or digits.")]
Seed = Annotated[int, typer.Option(help="The seed of the initial weights, the data order and the augmentation.")]
Precision = Annotated[str, typer.Option(metavar="fp32|bf16", help="On a CPU, bf16 bypasses the fused kernels.")]
ImageColumn = Annotated[str | None, typer.Option(help="The image column of a label table or an hfds/ dataset.")]
LabelColumn = Annotated[str | None, typer.Option(help="The label column of a label table or an hfds/ dataset.")]
SplitColumn = Annotated[
    str | None, typer.Option(metavar="NAME|none", help="The column that gives each row's split, or none.")
]
Device = Annotated[str | None, _create_run_option("cpu, cuda or cuda:N. By default a GPU if there is one.")]
StopAfter = Annotated[float | None, _create_run_option("Save and stop after this time, such as 9m.", **_DURATION)]
CheckpointEvery = Annotated[float, _create_run_option("The time between checkpoints within an epoch.", **_DURATION)]
Workers = Annotated[int | None, _create_run_option("Threads or processes that decode large images.")]
DataDir = Annotated[Path | None, _create_run_option("The directory that holds or receives a named dataset.")]
TensorBoard = Annotated[bool, _create_run_option("Also log to the run's tensorboard directory.")]


def _declare_settings(
    *,
    epochs: Epochs = None,
    batch_size: BatchSize = None,
    lr: LearningRate = None,
    depth: Depth = None,
    channels: Channels = None,
    img_size: ImageSize = None,
    limit: Limit = None,
    flip: Flip = True,
    seed: Seed = 0,
    precision: Precision = "fp32",
) -> None:
    """The fields of `Settings`."""


def _declare_data_options(
    *,
    workers: Workers = None,
    data_dir: DataDir = None,
    image_column: ImageColumn = None,
    label_column: LabelColumn = None,
    split_column: SplitColumn = None,
) -> None:
    """The fields of `RunOptions` that read a dataset."""


def _declare_run_options(
    *,
    device: Device = None,
    stop_after: StopAfter = None,
    checkpoint_every: CheckpointEvery = 180,
    tensorboard: TensorBoard = False,
) -> None:
    """The other fields of `RunOptions`."""


_OPTION_GROUPS: dict[str, list[Callable[..., None]]] = {
    "settings": [_declare_settings],
    "data_options": [_declare_data_options],
    "run_options": [_declare_run_options, _declare_data_options],
}


def add_shared_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces each parameter that `_OPTION_GROUPS` names with the options that it receives as a dict."""
    declared = inspect.signature(command).parameters
    groups = {
        name: {key: x for declaration in declarations for key, x in inspect.signature(declaration).parameters.items()}
        for name, declarations in _OPTION_GROUPS.items()
        if name in declared
    }
    parameters = [parameter for name, parameter in declared.items() if name not in groups]
    parameters += [parameter for group in groups.values() for parameter in group.values()]

    @functools.wraps(command)
    def call_command(**kwargs: Any) -> None:
        grouped = {group_name: {name: kwargs.pop(name) for name in group} for group_name, group in groups.items()}
        command(**kwargs, **grouped)

    call_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call_command
