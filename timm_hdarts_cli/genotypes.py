"""The command that describes a genotype or a model."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from timm_hdarts_cli import options
from timm_hdarts_cli.output import print_cells, print_inspection
from timm_hdarts_cli.startup import import_package

if TYPE_CHECKING:
    from timm_hdarts.models.complexity import Inspection
    from timm_hdarts.workflows.inspection import ModelInspection

app = typer.Typer()


@app.command()
def inspect(
    source: Annotated[
        str,
        typer.Argument(
            metavar="GENOTYPE_OR_MODEL",
            help="A built-in genotype, FILE, FILE:NAME, FILE:last or Genotype(...) text; or a model directory, a run "
            "directory, hf-hub:USER/REPO or a timm name.",
        ),
    ],
    as_json: options.Json = False,
    draw: Annotated[Path | None, typer.Option(help="Draw the cells into this .svg or .png file.")] = None,
    darts: Annotated[bool, typer.Option("--darts", help="Print only the cells, as Genotype(...) text.")] = False,
    check: Annotated[
        bool, typer.Option("--check", help="Only count the mult-adds with fvcore, and exit with 1 above 600M.")
    ] = False,
    img_size: Annotated[int | None, typer.Option(help="The input size of a model. By default its own.")] = None,
    device: Annotated[
        str | None, typer.Option(help="The device that runs a model. By default a GPU if there is one.")
    ] = None,
) -> None:
    """Show a genotype's cells and counts, or a model's parameters, mult-adds and latency.

    Exits with 1 if a genotype's ImageNet network is over 600M mult-adds.
    """
    import_package()
    from timm_hdarts.errors import InputError
    from timm_hdarts.genotype.darts_text import format_darts_text
    from timm_hdarts.utils.outputs import DRAWING, check_output_file
    from timm_hdarts.workflows import inspection

    if darts and as_json:
        raise InputError("--darts and --json are different output formats; give only one")
    if darts and check:
        raise InputError("--darts and --check are different outputs; give only one")
    if draw:
        check_output_file(draw, DRAWING)
    result = inspection.inspect(source, img_size, device, latency=not (darts or check))
    if draw or darts:
        if result.genotype is None:
            raise InputError(f"{source} has no genotype, which --draw and --darts need")
        if draw:
            from timm_hdarts.reporting.cells import draw_genotype

            draw_genotype(result.genotype, draw)
        if darts:
            print(format_darts_text(result.genotype))
            return
    if check:
        _check_budget(inspection.count_with_fvcore(source, img_size), as_json)
    elif isinstance(result, inspection.ModelInspection):
        _print_model_inspection(result, as_json)
    else:
        _print_genotype_inspection(result, as_json)
        raise typer.Exit(0 if result.within_budget else 1)


def _check_budget(mult_adds: int, as_json: bool) -> None:
    from timm_hdarts.models.complexity import MOBILE_BUDGET

    within_budget = mult_adds <= MOBILE_BUDGET
    if as_json:
        print(json.dumps({"mult_adds": mult_adds, "budget": MOBILE_BUDGET, "within_budget": within_budget}))
    else:
        relation = "within" if within_budget else "over"
        print(f"fvcore counts {mult_adds:,} mult-adds, {relation} the {MOBILE_BUDGET // 10**6}M budget")
    raise typer.Exit(0 if within_budget else 1)


def _print_genotype_inspection(result: "Inspection", as_json: bool) -> None:
    from timm_hdarts.models.complexity import MOBILE_BUDGET

    if as_json:
        counts = {"cifar": asdict(result.cifar), "imagenet": asdict(result.imagenet)}
        budget = {"budget": MOBILE_BUDGET, "within_budget": result.within_budget}
        print(json.dumps(counts | budget | {"genotype": result.genotype.to_dict()}))
    else:
        print_inspection(result)


def _print_model_inspection(result: "ModelInspection", as_json: bool) -> None:
    if as_json:
        fields: dict[str, Any] = {"model": result.name, "input_size": result.input_size, **asdict(result.complexity)}
        fields["latency"] = result.latency and asdict(result.latency)
        fields["genotype"] = result.genotype and result.genotype.to_dict()
        print(json.dumps(fields))
        return
    if result.genotype is not None:
        print_cells(result.genotype)
    print(f"Model:   {result.name}")
    print(f"Input:   {' x '.join(map(str, result.input_size))}")
    print(f"Size:    {result.complexity}")
    print(f"Latency: {result.latency}")
