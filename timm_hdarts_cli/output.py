"""The text that several commands print."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

import typer

if TYPE_CHECKING:
    from timm_hdarts import Genotype
    from timm_hdarts.models.complexity import Inspection
    from timm_hdarts.training.task import Outcome


def format_command(*arguments: object) -> str:
    """Returns a command to suggest, quoted so that it can be pasted whatever the arguments contain."""
    return "  " + shlex.join(["hdarts", *map(str, arguments)])


def format_train_command(genotype: "Genotype", genotype_path: Path, data: str, *arguments: object) -> str:
    """Returns the command that trains the network for images of the size that `genotype` was searched on."""
    from timm_hdarts.models.registry import suggest_model

    searched_data = genotype.provenance.get("data")
    image_size = searched_data.get("image_size") if isinstance(searched_data, dict) else None
    model, *size_arguments = suggest_model(image_size if isinstance(image_size, int) else 224)
    return format_command(
        "train", model, data, "--genotype", genotype_path, "--recipe", "fast", *size_arguments, *arguments
    )


def print_cells(genotype: "Genotype") -> None:
    from timm_hdarts.genotype.schema import format_node

    for name, cell in genotype.cells.items():
        print(f"{name} (concatenates {', '.join(map(str, cell.concat))})")
        for state, node in enumerate(cell.nodes, start=2):
            print(f"  {state} = {format_node(node)}")


def print_inspection(inspection: "Inspection") -> None:
    from timm_hdarts.models.complexity import MOBILE_BUDGET
    from timm_hdarts.search.derivation.argmax import format_collapse_warning

    print_cells(inspection.genotype)
    if warning := format_collapse_warning(inspection.genotype):
        print(f"Warning: {warning}.")
    relation = "within" if inspection.within_budget else "over"
    print(f"CIFAR network:    {inspection.cifar}")
    print(f"ImageNet network: {inspection.imagenet}, {relation} the {MOBILE_BUDGET // 10**6}M budget")


def get_result_or_exit(outcome: "Outcome") -> Path:
    if outcome.result is not None and outcome.leads:
        return outcome.result
    if outcome.leads:
        print("Stopped and saved. Run the same command again to continue.")
    raise typer.Exit(0 if outcome.signal is None else 128 + outcome.signal)
