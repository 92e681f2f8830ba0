"""A small `fit` on the embedded handwritten digits (UCI, E. Alpaydin and C. Kaynak, CC BY 4.0)."""

import os
from importlib import resources
from pathlib import Path

import numpy as np
from PIL import Image

from timm_hdarts.data.sampling import sample_stratified_holdout
from timm_hdarts.training.config import RunOptions
from timm_hdarts.training.task import Outcome
from timm_hdarts.utils.files import create_atomic_path
from timm_hdarts.utils.outputs import check_output_directory
from timm_hdarts.workflows.fit import FitSettings, fit
from timm_hdarts.workflows.fit_directory import check_fit_directory

_MAX_INTENSITY = 16  # the digits count the inked pixels in 4x4 blocks


def write_digits(directory: Path) -> None:
    """Writes the 1,797 digits as an image directory, with a fifth of each class under `test`, unless it has them."""
    with resources.files("timm_hdarts.workflows").joinpath("digits.npz").open("rb") as file, np.load(file) as archive:
        images, labels = archive["images"], archive["labels"]
    names = [
        Path("test" if is_test else "train", str(labels[index]), f"{index:04}.png")
        for index, is_test in enumerate(sample_stratified_holdout(labels, 0.2))
    ]
    if {path.relative_to(directory) for path in directory.glob("*/*/[!.]*")} == set(names):
        return
    check_output_directory(directory, reason=" but not the embedded digits")
    with create_atomic_path(directory) as temp_path:
        for name, image in zip(names, images, strict=True):
            (temp_path / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray((image * (255 / _MAX_INTENSITY)).round().astype(np.uint8)).save(temp_path / name)


def demo(out: str | os.PathLike[str] = "runs/demo", options: RunOptions | None = None) -> Outcome:
    """Runs `fit` on the embedded digits.

    Args:
        out: The directory that receives `digits` and the outputs of `fit`.
        options: The options of the run.
    """
    digits = Path(out, "digits")
    check_fit_directory(Path(out))
    write_digits(digits)
    return fit(digits, out, FitSettings(max_params=100_000, epochs=12, flip=False), options)
