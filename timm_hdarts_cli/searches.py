"""The commands that find a genotype, and compare runs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from timm_hdarts_cli import options
from timm_hdarts_cli.output import format_command, format_train_command, get_result_or_exit, print_inspection
from timm_hdarts_cli.startup import import_package

if TYPE_CHECKING:
    from timm_hdarts import Genotype
    from timm_hdarts.search.budget import Budget
    from timm_hdarts.training.task import Outcome

app = typer.Typer()


def _create_budget_option(help: str, **kwargs: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="Budget, for the network that you will train", **kwargs)


MaxMultAdds = Annotated[str | None, _create_budget_option("The limit on its mult-adds, such as 450M.", metavar="N")]
MaxParams = Annotated[str | None, _create_budget_option("The limit on its parameters, such as 500k.", metavar="N")]
Stem = Annotated[str | None, _create_budget_option("Its stem; by default imagenet.", metavar="imagenet|cifar")]
Depth = Annotated[int | None, _create_budget_option("Its cells; by default 14, or 20 with the cifar stem.")]
Channels = Annotated[int | None, _create_budget_option("Its width; by default 48, or 36 with the cifar stem.")]
ImageSize = Annotated[int | None, _create_budget_option("Its image size; by default 224, or 32 with the cifar stem.")]
ClassCount = Annotated[int | None, _create_budget_option("Its classes; by default those of the searched data.")]
StemChannels = Annotated[int | None, _create_budget_option("The width of its stem.")]
SqueezeExcite = Annotated[bool | None, _create_budget_option("Whether it has squeeze-and-excitation.")]
Random = Annotated[int, typer.Option(help="Add this many uniformly sampled genotypes to the selection, as a baseline.")]


@app.command()
@options.add_shared_options
def search(
    data: options.Data,
    out: options.Out,
    preset: Annotated[str, typer.Option(metavar="paper|quick", help="The paper's search, or a small one.")] = "paper",
    method: Annotated[
        str, typer.Option(metavar="paper|prune", help="prune removes candidates until only the genotype remains.")
    ] = "paper",
    ops: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="The candidates; by default the paper's 8.")
    ] = None,
    nodes: Annotated[int, typer.Option(help="The nodes of each cell, from 2 to 8.")] = 4,
    seeds: Annotated[int | None, typer.Option(help="Run this many searches, and select among them.")] = None,
    random: Random = 0,
    holdout: Annotated[
        float | None, typer.Option(help="Leave this fraction of the images unseen, for select. 0.1 with --seeds.")
    ] = None,
    gamma: Annotated[float, typer.Option(help="The weight of the entropy loss.")] = 1.0,
    sharing: Annotated[str, typer.Option(metavar="level|shared", help="Alphas per level, or DARTS's.")] = "level",
    order: Annotated[int, typer.Option(metavar="1|2", help="The order of the alphas' gradient.")] = 1,
    arch_lr: Annotated[float | None, typer.Option(help="By default 3e-4, raised for a shorter search.")] = None,
    max_mult_adds: MaxMultAdds = None,
    max_params: MaxParams = None,
    target_stem: Stem = None,
    target_depth: Depth = None,
    target_channels: Channels = None,
    target_img_size: ImageSize = None,
    target_num_classes: ClassCount = None,
    target_stem_channels: StemChannels = None,
    target_squeeze_excite: SqueezeExcite = None,
    *,
    settings: dict[str, Any],
    run_options: dict[str, Any],
) -> None:
    """Search for a genotype on the training images."""
    import_package()
    from timm_hdarts.search.settings import SearchSettings
    from timm_hdarts.training.config import RunOptions
    from timm_hdarts.workflows.multi_seed import search

    budget = _parse_budget(
        max_mult_adds,
        max_params,
        stem=target_stem,
        depth=target_depth,
        channels=target_channels,
        img_size=target_img_size,
        num_classes=target_num_classes,
        stem_channels=target_stem_channels,
        squeeze_excite=target_squeeze_excite,
    )
    settings |= {"preset": preset, "method": method, "nodes": nodes, "holdout": holdout, "budget": budget}
    settings |= {"gamma": gamma, "sharing": sharing, "order": order, "arch_lr": arch_lr}
    settings |= {} if ops is None else {"ops": ops}
    outcome = search(data, out, SearchSettings(**settings), RunOptions(**run_options), seeds=seeds, random=random)
    _print_result(outcome, data, settings, run_options, is_selection=seeds is not None)


@app.command()
def derive(
    run: Annotated[Path, typer.Argument(help="A search's run directory or its alphas.json.")],
    method: Annotated[
        str, typer.Option(metavar="argmax|perturbation", help="Rank by the alphas, or by the effect on accuracy.")
    ] = "argmax",
    out: Annotated[Path | None, typer.Option(help="The file to write; by default one in the run directory.")] = None,
    max_mult_adds: MaxMultAdds = None,
    max_params: MaxParams = None,
    stem: Stem = None,
    depth: Depth = None,
    channels: Channels = None,
    img_size: ImageSize = None,
    num_classes: ClassCount = None,
    stem_channels: StemChannels = None,
    squeeze_excite: SqueezeExcite = None,
    data: Annotated[str | None, typer.Option(help="For perturbation: the search's images, if they have moved.")] = None,
    limit: Annotated[int | None, typer.Option(help="For perturbation: the images that score each removal.")] = None,
    tuning_steps: Annotated[int | None, typer.Option(help="For perturbation: the updates after each decision.")] = None,
    device: options.Device = None,
    stop_after: options.StopAfter = None,
) -> None:
    """Derive a genotype from a search's latest alphas, optionally the best one within a budget."""
    import_package()
    from timm_hdarts.search.derive import derive
    from timm_hdarts.training.config import RunOptions
    from timm_hdarts.utils.logging import is_primary_process
    from timm_hdarts.utils.outputs import DERIVED_GENOTYPE, check_output_file, write_output_file

    budget = _parse_budget(
        max_mult_adds,
        max_params,
        stem=stem,
        depth=depth,
        channels=channels,
        img_size=img_size,
        num_classes=num_classes,
        stem_channels=stem_channels,
        squeeze_excite=squeeze_excite,
    )
    arguments: dict[str, Any] = {"method": method, "data": data, "limit": limit, "tuning_steps": tuning_steps}
    arguments = {name: value for name, value in arguments.items() if value is not None}
    out = out or (run if run.is_dir() else Path()) / _name_derived_file(method, budget)
    if is_primary_process():
        check_output_file(out, DERIVED_GENOTYPE)
    genotype = derive(run, budget=budget, **arguments, options=RunOptions(device=device, stop_after=stop_after))
    if is_primary_process():
        write_output_file(out, genotype.to_json(), DERIVED_GENOTYPE)
        _print_genotype(genotype, out)
        _print_train_command(genotype, out, data or "DATA", "--out", "runs/train")


@app.command()
@options.add_shared_options
def select(
    data: options.Data,
    out: options.Out,
    candidates: Annotated[
        list[str] | None, typer.Argument(help="Genotype files, search directories or built-in names.")
    ] = None,
    random: Random = 0,
    repeats: Annotated[int, typer.Option(help="The seeds with which each genotype is trained in each round.")] = 2,
    rounds: Annotated[
        int | None, typer.Option(help="At most this many rounds. 1 trains all genotypes equally.")
    ] = None,
    holdout: Annotated[float, typer.Option(help="Score on this fraction of the training images.")] = 0.1,
    recipe: Annotated[str, typer.Option(help="The recipe of the training runs.")] = "fast",
    *,
    settings: dict[str, Any],
    run_options: dict[str, Any],
) -> None:
    """Rank genotypes by short training, on training images that no search saw."""
    import_package()
    from timm_hdarts.training.config import RunOptions
    from timm_hdarts.workflows.select import SelectSettings, select

    settings |= {"random": random, "repeats": repeats, "rounds": rounds, "holdout": holdout, "recipe": recipe}
    outcome = select(data, candidates or [], out, SelectSettings(**settings), RunOptions(**run_options))
    _print_result(outcome, data, settings, run_options, is_selection=True)


@app.command()
def compare(
    runs: Annotated[list[Path], typer.Argument(help="Run directories, or directories that hold some.")],
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
) -> None:
    """Tabulate runs: their settings, size and accuracy, with the mean and standard deviation over seeds."""
    import_package()
    from timm_hdarts.workflows.compare import compare, create_comparison_table
    from timm_hdarts.workflows.tables import format_csv, format_table

    rows = compare(*runs)
    print(format_csv(rows) if as_csv else format_table(create_comparison_table(rows)), end="")


def _parse_budget(max_mult_adds: str | None, max_params: str | None, **network: str | int | None) -> "Budget | None":
    """`network` holds the other fields of `Budget`, with None for those that were not given."""
    from timm_hdarts.models.complexity import parse_mult_adds
    from timm_hdarts.search.budget import Budget

    limits = {"max_mult_adds": max_mult_adds, "max_params": max_params}
    fields: dict[str, Any] = {name: parse_mult_adds(text) for name, text in limits.items() if text is not None}
    fields |= {name: value for name, value in network.items() if value is not None}
    return Budget(**fields) if fields else None


def _name_derived_file(method: str, budget: "Budget | None") -> str:
    """Each budget has its own file, so that one derivation does not overwrite another."""
    parts = [] if method == "argmax" else [method]
    if budget is not None:
        for name, limit in budget.limits.items():
            parts.append(f"{limit / 1e6:.10g}M" + "-params" * (name == "params"))
        if not budget.is_mobile_network:
            parts.append(f"{budget.stem}-d{budget.depth}-c{budget.channels}-{budget.img_size}px")
            parts += [f"k{budget.num_classes}"] if budget.num_classes is not None else []
            parts += [f"s{budget.stem_channels}"] if budget.stem_channels else []
            parts += ["se"] if budget.squeeze_excite else []
    return f"genotype-{'-'.join(parts) or 'derived'}.json"


def _print_result(
    outcome: "Outcome", data: str, settings: dict[str, Any], run_options: dict[str, Any], is_selection: bool
) -> None:
    from timm_hdarts import load_genotype
    from timm_hdarts.models.complexity import inspect_genotype
    from timm_hdarts.search.alphas import get_search_budget
    from timm_hdarts.workflows.ranking import create_ranking_table, format_verdict
    from timm_hdarts.workflows.tables import format_table

    path = get_result_or_exit(outcome)
    genotype, out = load_genotype(path), path.parent
    if is_selection:
        print(f"\n{format_table(create_ranking_table(outcome.metrics))}\n{format_verdict(outcome.metrics)}.\n")
    _print_genotype(genotype, path)
    print(f"Report:   {out / 'report.html'}")
    if not (is_selection or get_search_budget(genotype.provenance) or inspect_genotype(genotype).within_budget):
        print("For the best genotype that fits:\n" + format_command("derive", out, "--max-mult-adds", "600M"))
    arguments: list[object] = [] if settings["flip"] else ["--no-flip"]
    for name in ("data_dir", "image_column", "label_column", "split_column"):
        arguments += [f"--{name.replace('_', '-')}", run_options[name]] if run_options[name] else []
    train_directory = f"{out.resolve() if out.name in ('', '..') else out}-train"
    _print_train_command(genotype, path, data, *arguments, "--out", train_directory)


def _print_genotype(genotype: "Genotype", path: Path) -> None:
    from timm_hdarts.models.complexity import inspect_genotype
    from timm_hdarts.search.alphas import get_search_budget

    print_inspection(inspect_genotype(genotype))
    if budget := get_search_budget(genotype.provenance):
        complexity = budget.compute_complexity(genotype)
        print(f"Budget's network: {complexity.params:,} parameters, {complexity.mult_adds:,} mult-adds", end=" ")
        print(f"({budget.format_network()})")
    print(f"Genotype: {path}")


def _print_train_command(genotype: "Genotype", path: Path, data: str, *arguments: object) -> None:
    from timm_hdarts.search.alphas import get_search_budget

    print("Next, train its network:")
    if budget := get_search_budget(genotype.provenance):
        sizes: list[object] = ["--depth", budget.depth, "--channels", budget.channels, "--img-size", budget.img_size]
        sizes += ["--stem-channels", budget.stem_channels] if budget.stem_channels else []
        sizes += ["--squeeze-excite"] if budget.squeeze_excite else []
        model = f"hdarts_{budget.stem}"
        print(format_command("train", model, data, "--genotype", path, "--recipe", "fast", *sizes, *arguments))
    else:
        print(format_train_command(genotype, path, data, *arguments))
