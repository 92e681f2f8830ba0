"""Where a search last found its images, so that `derive` can open them again.

It is a file of its own, because settings.json and the provenance of a genotype are shared and hold no paths.
"""

import json
import os
from dataclasses import replace
from pathlib import Path

from timm_hdarts.data.splits import DataSource
from timm_hdarts.errors import InputError
from timm_hdarts.training.config import RunOptions
from timm_hdarts.utils.outputs import RUN_FILE, write_output_file

FILE_NAME = "data_location.json"


def save_data_location(directory: Path, data: DataSource, options: RunOptions) -> None:
    if isinstance(data, str | os.PathLike):
        location = {
            "data": str(Path(data).resolve() if Path(data).exists() else data),
            "data_dir": options.data_dir and str(Path(options.data_dir).resolve()),
            "image_column": options.image_column,
            "label_column": options.label_column,
            "split_column": options.split_column,
        }
        write_output_file(directory / FILE_NAME, json.dumps(location, indent=2) + "\n", RUN_FILE)


def load_data_location(directory: Path, options: RunOptions) -> tuple[str, RunOptions]:
    """Returns the data of the search in `directory`, and `options` with the search's values for those that it lacks."""
    try:
        location = json.loads((directory / FILE_NAME).read_bytes())
        return str(location["data"]), replace(
            options,
            data_dir=options.data_dir or (location["data_dir"] and Path(location["data_dir"])),
            image_column=options.image_column or location["image_column"],
            label_column=options.label_column or location["label_column"],
            split_column=options.split_column or location.get("split_column"),  # absent from older files
        )
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        raise InputError(f"{directory} does not record where its images are; name them with --data") from None
