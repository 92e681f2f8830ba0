"""Times the training loader beside timm's, in images per second of CPU time in one process.

python -m benchmarks.input_pipeline [IMAGE_DIRECTORY] [--img-size 224]
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image
from timm.data import create_dataset, create_loader

from timm_hdarts.data import streaming
from timm_hdarts.data.augmentation import Augmentation
from timm_hdarts.data.cache import preprocess_dataset
from timm_hdarts.data.color_jitter import STRENGTHS
from timm_hdarts.data.config import DataConfig
from timm_hdarts.data.loader import Loader
from timm_hdarts.data.splits import DatasetSplits

BATCH_SIZE, MAX_BATCHES, REPEATS = 32, 8, 6
CPU = torch.device("cpu")


def write_photos(directory: Path, size: tuple[int, int] = (500, 375)) -> None:
    """Writes JPEG files of ImageNet's most common size, with noise at three scales as their content."""
    rng = np.random.default_rng(0)
    for index in range(4 * BATCH_SIZE):
        layers = [
            Image.fromarray(rng.integers(0, 256, (side, side, 3), np.uint8)).resize(size) for side in (4, 32, 256)
        ]
        (directory / str(index % 2)).mkdir(exist_ok=True)
        image = Image.blend(Image.blend(layers[0], layers[1], 0.3), layers[2], 0.2)
        image.save(directory / f"{index % 2}/{index}.jpg", quality=90)


def measure_loaders(directory: Path, img_size: int) -> dict[str, float]:
    """Returns the best rate of each loader.

    `streamed` is the rate for a dataset that is too large to retain in memory, and `retained` that of a smaller one
    after its first epoch. `streamed_host` leaves out the work that runs on the device: color jitter and normalization.
    """
    config = DataConfig((3, img_size, img_size), 0.875, "bicubic")
    subset = DatasetSplits(directory).load_evaluation()[0]
    dataset = preprocess_dataset(subset, config, keep_pixels=False)
    indices = np.random.default_rng(0).permutation(len(subset))[: MAX_BATCHES * BATCH_SIZE]
    batches = np.split(indices, range(BATCH_SIZE, len(indices), BATCH_SIZE))
    timm_dataset = create_dataset("", str(directory))
    timm_dataset.reader.samples = [(subset.reader.get_image_name(index), 0) for index in indices]
    timm_loader = create_loader(
        timm_dataset,
        config.input_size,
        BATCH_SIZE,
        is_training=True,
        color_jitter=STRENGTHS,
        interpolation=config.interpolation,
        num_workers=0,
        persistent_workers=False,
        device=CPU,
    )

    augmentation, retaining_loader = Augmentation(resized_crop=True), Loader(dataset, dataset.mean, dataset.std, CPU, 0)
    with mock.patch.object(streaming, "MAX_RETAINED_BYTES", 0):
        loader, stream = Loader(dataset, dataset.mean, dataset.std, CPU, 0), streaming.ImageStream(dataset, 0, False)
    epochs: dict[str, Callable[[int], Iterable[Any]]] = {
        "timm": lambda seed: timm_loader,
        "streamed": lambda seed: loader.load_batches(batches, augmentation, seed),
        "streamed_host": lambda seed: zip(stream.load_pixels(batches, augmentation, seed), batches, strict=True),
        "retained": lambda seed: retaining_loader.load_batches(batches, augmentation, seed),
    }
    rates = dict.fromkeys(epochs, 0.0)
    for seed in range(REPEATS):
        for name, iterate_batches in epochs.items():
            start_time = time.process_time()
            image_count = sum(len(images) for images, _ in iterate_batches(seed))
            rates[name] = max(rates[name], round(image_count / (time.process_time() - start_time)))
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", nargs="?", type=Path, help="Class directories; by default synthetic photos.")
    parser.add_argument("--img-size", type=int, default=224)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as temp_directory:
        if arguments.directory is None:
            write_photos(Path(temp_directory))
        print(json.dumps(measure_loaders(arguments.directory or Path(temp_directory), arguments.img_size)))


if __name__ == "__main__":
    main()
