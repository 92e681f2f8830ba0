"""The commands that train a model."""

import time
from pathlib import Path
from typing import Annotated, Any

import typer

from timm_hdarts_cli import options
from timm_hdarts_cli.output import format_command, get_result_or_exit
from timm_hdarts_cli.startup import import_package

app = typer.Typer()

Teacher = Annotated[
    str | None, typer.Option(metavar="MODEL", help="Distill this pretrained model, such as timm/resnet18.a1_in1k.")
]


@app.command()
@options.add_shared_options
def fit(
    data: options.Data,
    out: options.Out,
    max_mult_adds: Annotated[
        str | None, typer.Option(metavar="N", help="The limit for one image, such as 50M.")
    ] = None,
    max_params: Annotated[
        str | None, typer.Option(metavar="N", help="The limit on the parameters, such as 500k.")
    ] = None,
    time_limit: Annotated[
        float | None,
        typer.Option(
            "--time",
            parser=options.parse_duration,
            metavar="TIME",
            help="The wall-clock budget of the whole run. By default 30m, or none with --epochs.",
        ),
    ] = None,
    teacher: Teacher = None,
    epochs: Annotated[int | None, typer.Option(help="Train for at most this many passes over the images.")] = None,
    limit: options.Limit = None,
    flip: options.Flip = True,
    seed: options.Seed = 0,
    device: options.Device = None,
    stop_after: options.StopAfter = None,
    *,
    data_options: dict[str, Any],
) -> None:
    """Choose, search, train and export a model for your images, within budgets of size and time."""
    start_time = time.monotonic()  # the imports count too
    import_package()
    from timm_hdarts.models.complexity import parse_mult_adds
    from timm_hdarts.training.config import RunOptions
    from timm_hdarts.workflows.fit import FitSettings, fit

    settings = FitSettings(
        max_mult_adds=None if max_mult_adds is None else parse_mult_adds(max_mult_adds),
        max_params=None if max_params is None else parse_mult_adds(max_params),
        time=time_limit,
        teacher=teacher,
        epochs=epochs,
        limit=limit,
        flip=flip,
        seed=seed,
    )
    run_options = RunOptions(device=device, stop_after=stop_after, **data_options)
    model = get_result_or_exit(fit(data, out, settings, run_options, start_time=start_time))
    _print_fit_result(model)
    print("Next, label new images:")
    print(format_command("predict", model, "IMAGES"))


@app.command()
def demo(
    out: Annotated[Path, typer.Option(help="The directory for the digits and the results.")] = Path("runs/demo"),
    device: options.Device = None,
) -> None:
    """Run fit on the embedded handwritten digits."""
    import_package()
    from timm_hdarts import api

    _print_fit_result(get_result_or_exit(api.demo(out, api.RunOptions(device=device))))
    print("Next, count and draw the cells, or fit a model to your own images:")
    print(format_command("inspect", out / "search/genotype.json", "--draw", out / "cells.png"))
    print(format_command("fit", "IMAGES", "--out", "runs/fit", "--time", "10m"))


@app.command()
@options.add_shared_options
def train(
    model: options.Model,
    data: options.Data,
    out: options.Out,
    genotype: options.Genotype = None,
    recipe: Annotated[
        str | None,
        typer.Option(
            metavar="cifar|imagenet|fast|strong|compact|finetune",
            help="By default the model's own, finetune if pretrained, or compact with a teacher.",
        ),
    ] = None,
    pretrained: Annotated[bool, typer.Option(help="Start from the model's weights.")] = False,
    stem_channels: Annotated[int | None, typer.Option(help="The width of the stem. By default the model's.")] = None,
    squeeze_excite: Annotated[
        bool | None, typer.Option(help="End cells with squeeze-and-excitation. By default as in the model.")
    ] = None,
    holdout: Annotated[float | None, typer.Option(help="Validate on this fraction of the training images.")] = None,
    teacher: Teacher = None,
    *,
    settings: dict[str, Any],
    run_options: dict[str, Any],
) -> None:
    """Train a model, and write it as a timm model directory."""
    import_package()
    from timm_hdarts.training.classification import TrainSettings, train
    from timm_hdarts.training.config import RunOptions

    settings |= {
        "genotype": genotype,
        "recipe": recipe,
        "pretrained": pretrained,
        "stem_channels": stem_channels,
        "squeeze_excite": squeeze_excite,
        "holdout": holdout,
        "teacher": teacher,
    }
    directory = get_result_or_exit(train(model, data, out, TrainSettings(**settings), RunOptions(**run_options)))
    _print_accuracy(directory)
    print(f"Model:  {directory}\nReport: {out / 'report.html'}\nNext, load, export or publish it:")
    print(f"  timm.create_model({f'local-dir:{directory}'!r}, pretrained=True)  # after import timm, timm_hdarts")
    print(format_command("export", directory, out / "model.onnx"))
    print(format_command("push", directory, "USER/REPO"))


def _print_accuracy(model: Path) -> None:
    from timm_hdarts.models.io import load_model_metadata

    if evaluation := load_model_metadata(model).evaluation:
        print("\nThe last model scores {top1:.2f}% top-1 on {images:,} {split} images.".format(**evaluation))


def _print_fit_result(model: Path) -> None:
    from timm_hdarts.models.io import load_model
    from timm_hdarts.workflows.fit_plan import load_plan

    plan, onnx_file = load_plan(model.with_name("plan.json")), model.with_name("model.onnx")
    complexity = plan.shape.compute_complexity(load_model(model).genotype, plan.class_count)
    _print_accuracy(model)
    print(f"Network: {plan.shape}; {complexity.params:,} parameters, {complexity.mult_adds:,} mult-adds")
    print(f"Model:   {model}\nReport:  {model.with_name('report.html')}")
    if onnx_file.exists():
        print(f"ONNX:    {onnx_file}")
