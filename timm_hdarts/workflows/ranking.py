"""The ranking of a selection's candidates, and its table and report."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from timm_hdarts.genotype.schema import Genotype
from timm_hdarts.models.complexity import ModelComplexity
from timm_hdarts.reporting.report import Table, write_report
from timm_hdarts.utils.outputs import RUN_FILE, write_output_file
from timm_hdarts.workflows.tables import Row, format_csv, format_mean

NOISE_STANDARD_ERRORS = 2


@dataclass
class Candidate:
    """A genotype, with the results of the last round that it reached."""

    name: str
    genotype: Genotype
    round_number: int = 0
    epochs: int = 0
    accuracies: list[float] = field(default_factory=list)  # top-1 in percent, one for each seed
    image_count: int = 0
    complexity: ModelComplexity = field(default_factory=lambda: ModelComplexity(0, 0))
    directory: Path | None = None  # that the genotype was loaded from

    @property
    def mean(self) -> float:
        return statistics.mean(self.accuracies)

    def compute_squared_error(self) -> float:
        """Returns the variance of `mean`, from the seeds and from the sample of images."""
        seed_variance = statistics.variance(self.accuracies) if len(self.accuracies) > 1 else 0
        fraction = (self.mean / 100 * self.image_count + 1) / (self.image_count + 2)  # never 0 or 1
        return seed_variance / len(self.accuracies) + 100**2 * fraction * (1 - fraction) / self.image_count


def rank_candidates(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Sorts by the last round reached, then by mean accuracy. The smaller network wins a tie."""
    return sorted(candidates, key=lambda x: (-x.round_number, -x.mean, x.complexity.mult_adds))


def create_rows(ranked: Sequence[Candidate]) -> list[Row]:
    """Returns the rows of results.csv."""
    winner = ranked[0]

    def is_within_noise(candidate: Candidate) -> bool:
        error = math.sqrt(winner.compute_squared_error() + candidate.compute_squared_error())
        return candidate.epochs == winner.epochs and winner.mean - candidate.mean <= NOISE_STANDARD_ERRORS * error

    return [
        {
            "rank": rank,
            "name": candidate.name,
            "top1_mean": round(candidate.mean, 4),
            "top1_std": round(statistics.stdev(candidate.accuracies), 4) if len(candidate.accuracies) > 1 else None,
            "within_noise": is_within_noise(candidate),
            "epochs": candidate.epochs,
            "repeats": len(candidate.accuracies),
            "images": candidate.image_count,
            "params": candidate.complexity.params,
            "mult_adds": candidate.complexity.mult_adds,
        }
        for rank, candidate in enumerate(ranked, start=1)
    ]


def create_ranking_table(rows: Sequence[Row]) -> Table:
    columns = ("Rank", "Genotype", "Top-1 (%)", "Epochs", "Parameters", "Mult-adds")
    cells = [
        (
            row["rank"],
            row["name"],
            format_mean(row["top1_mean"], row["top1_std"]),
            row["epochs"],
            f"{row['params']:,}",
            f"{row['mult_adds']:,}",
        )
        for row in rows
    ]
    return Table("Ranking", columns, cells)


def format_verdict(rows: Sequence[Row]) -> str:
    """Returns a sentence without its period."""
    winner, rivals = rows[0], [row["name"] for row in rows[1:] if row["within_noise"]]
    accuracy = format_mean(winner["top1_mean"], winner["top1_std"])
    sentence = f"{winner['name']} ranks first, with {accuracy}% top-1 on {winner['images']:,} held-out training images"
    if rivals:
        return f"{sentence}. Its lead over {', '.join(rivals)} is within noise"
    return f"{sentence}. Its lead exceeds the noise" if len(rows) > 1 else sentence


def save_ranking(directory: Path, ranked: Sequence[Candidate], settings: dict[str, Any], warning: str | None) -> None:
    """Writes results.csv, report.html and the winner's genotype.json."""
    rows, winner = create_rows(ranked), ranked[0].genotype
    tables = [create_ranking_table(rows)]
    write_output_file(directory / "results.csv", format_csv(rows), RUN_FILE)
    write_report(directory, settings, [], format_verdict(rows), [], winner, warning=warning, tables=tables)
    selection = {key: value for key, value in rows[0].items() if key != "name"}  # a name can be a private path
    provenance = {**winner.provenance, "selection": selection | {"candidates": len(rows)}}
    write_output_file(directory / "genotype.json", replace(winner, provenance=provenance).to_json(), RUN_FILE)
