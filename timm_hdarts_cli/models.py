"""The commands that act on a model."""

import io
import json
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer

from timm_hdarts_cli import options
from timm_hdarts_cli.output import format_command
from timm_hdarts_cli.startup import import_package

app = typer.Typer()


@app.command("eval")
@options.add_shared_options
def evaluate(
    model: options.Model,
    data: options.Data,
    split: Annotated[
        str | None, typer.Option(help="By default val, else test. all includes the training images.")
    ] = None,
    batch_size: Annotated[int, typer.Option(help="Images per step in each process.")] = 128,
    limit: options.Limit = None,
    precision: options.Precision = "fp32",
    report: Annotated[
        Path | None, typer.Option(help="An .html file for the confusion matrix and the most confident mistakes.")
    ] = None,
    device: options.Device = None,
    as_json: options.Json = False,
    *,
    data_options: dict[str, Any],
) -> None:
    """Measure top-1 and top-5 accuracy, overall and by class."""
    import_package()
    from timm_hdarts.reporting.accuracy_text import format_accuracy
    from timm_hdarts.training.config import RunOptions
    from timm_hdarts.training.evaluation import evaluate
    from timm_hdarts.utils.logging import is_primary_process, logger

    settings: dict[str, Any] = {"split": split, "batch_size": batch_size, "limit": limit, "precision": precision}
    accuracy = evaluate(model, data, **settings, report=report, options=RunOptions(device=device, **data_options))
    if is_primary_process():
        print(json.dumps(accuracy, default=vars) if as_json else format_accuracy(accuracy))
    if report:
        logger.info(f"Report: {report}")


@app.command()
def predict(
    model: Annotated[str, typer.Argument(help="A model directory, an .onnx file, hf-hub:USER/REPO or a timm name.")],
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="Image files, or directories to search.")],
    top_k: Annotated[int, typer.Option(help="The number of classes, and so of rows, for each image.")] = 1,
    out: Annotated[Path | None, typer.Option(help="The .csv file to write. By default standard output.")] = None,
    batch_size: Annotated[int, typer.Option(help="Images per step.")] = 128,
    precision: options.Precision = "fp32",
    device: options.Device = None,
    workers: options.Workers = None,
) -> None:
    """Label images, as CSV. The exit status is 1 if some files were unreadable."""
    import_package()
    from timm_hdarts.training.config import RunOptions
    from timm_hdarts.utils.logging import logger
    from timm_hdarts.utils.outputs import PREDICTIONS, check_output_file
    from timm_hdarts.workflows.predict import predict, write_predictions

    settings: dict[str, Any] = {"top_k": top_k, "batch_size": batch_size, "precision": precision}
    if out:
        check_output_file(out, PREDICTIONS)
    predictions = predict(model, paths, **settings, options=RunOptions(device=device, workers=workers))
    with _open_csv_output(out) as file:
        image_count, error_count = write_predictions(predictions, file)
    if out:
        logger.info(f"Wrote the labels of {image_count:,} image(s) to {out}.")
    if error_count:
        logger.warning(f"{error_count:,} path(s) could not be read; {image_count:,} image(s) were labeled.")
        raise typer.Exit(1)


@contextmanager
def _open_csv_output(path: Path | None) -> Iterator[TextIO]:
    """Yields standard output if `path` is None. A file name that is not valid UTF-8 keeps its bytes."""
    from timm_hdarts.utils.outputs import PREDICTIONS, create_output_file

    text_options: dict[str, Any] = {"encoding": "utf-8", "errors": "surrogateescape", "newline": ""}
    if path is None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(**text_options)
        yield sys.stdout
        return
    with create_output_file(path, PREDICTIONS) as temp_path, temp_path.open("w", **text_options) as file:
        yield file


@app.command()
def convert(
    file: Annotated[Path, typer.Argument(help="A DARTS-family, FairDARTS, XNAS or train.py checkpoint.")],
    out: Annotated[Path, typer.Option(help="The model directory to write.")],
    genotype: options.Genotype = None,
    ema: Annotated[bool, typer.Option(help="Take a train.py checkpoint's EMA weights.")] = False,
    base_model: Annotated[
        str | None, typer.Option(help="The model that train.py started from, if it has moved.")
    ] = None,
) -> None:
    """Turn a checkpoint into a model directory."""
    import_package()
    from timm_hdarts.interop.convert import convert

    model = convert(file, out, genotype, ema=ema, base_model=base_model)
    size = f"{model.depth} cells, {model.channels} channels, {model.num_classes} classes"
    print(f"Wrote {out}: {model.stem_kind} stem, {size}.")
    print("Next, check its accuracy:\n" + format_command("eval", out, "DATA"))


@app.command()
@options.add_shared_options
def export(
    model: options.Model,
    file: Annotated[Path, typer.Argument(help="The .onnx file to write.")],
    int8: Annotated[
        str | None, typer.Option(metavar="DATA", help="Quantize on DATA's training images, and compare the accuracy.")
    ] = None,
    limit: options.Limit = None,
    *,
    data_options: dict[str, Any],
) -> None:
    """Export to ONNX, with a dynamic batch size, and check the result with ONNX Runtime."""
    if int8 is None and any(value is not None for value in (limit, *data_options.values())):
        raise typer.BadParameter("the options that read a dataset need --int8 DATA")
    import_package()
    from timm_hdarts.interop.onnx import export_onnx
    from timm_hdarts.interop.quantization import export_int8
    from timm_hdarts.training.config import RunOptions

    if int8 is None:
        error = export_onnx(model, file)
        print(f"Wrote {file}. Its logits match PyTorch's to a relative error of {error:.1e}.")
        return
    result = export_int8(model, file, int8, limit=limit, options=RunOptions(**data_options))
    print(f"Wrote {file}, calibrated on {result.calibration_images:,} training images.")
    print(f"float32: {result.float_bytes / 1e6:.2f} MB, {result.float_accuracy.format_summary()}")
    print(f"int8:    {result.int8_bytes / 1e6:.2f} MB, {result.int8_accuracy.format_summary()}")


@app.command()
def push(
    model: options.Model,
    repo: Annotated[str, typer.Argument(help="USER/NAME on the Hugging Face Hub.")],
    public: Annotated[bool, typer.Option("--public/--private", help="Who can see the repository.")] = False,
    license: Annotated[str | None, typer.Option(help="A license for the card, such as apache-2.0.")] = None,
) -> None:
    """Upload a model and its card to the Hugging Face Hub."""
    import_package()
    from timm_hdarts.interop.hub import push

    print(f"Uploaded to {push(model, repo, public=public, license=license)} ({'public' if public else 'private'}).")


@app.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
def run(
    script: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A script, such as timm's validate.py.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="The script's own arguments.")] = None,
) -> None:
    """Run one of timm's scripts, unmodified, with the models registered."""
    import_package()
    sys.argv = [str(script), *(arguments or ())]
    sys.path.append(str(script.resolve().parent))  # last, so that a checkout's timm does not shadow the installed one
    runpy.run_path(str(script), run_name="__main__")
