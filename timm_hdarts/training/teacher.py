"""Runs a teacher once over the training images, and caches its logits and compressed feature maps."""

import hashlib
import itertools
import os
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from timm.data import resolve_model_data_config
from torch import Tensor
from torch.nn import functional

from timm_hdarts.backends.dispatch import use_backend
from timm_hdarts.data.cache import PreprocessedDataset, get_cache_directory
from timm_hdarts.data.config import DataConfig
from timm_hdarts.data.loader import Loader
from timm_hdarts.errors import InputError
from timm_hdarts.models.io import get_class_names, load_model, load_model_metadata
from timm_hdarts.training.linear_probe import fit_logistic_regression
from timm_hdarts.utils.files import create_atomic_path
from timm_hdarts.utils.logging import logger, track_progress
from timm_hdarts.utils.memory import get_available_memory

CACHE_FORMAT = 1
LEVEL_COUNT = 3
COMPONENT_COUNT = 64
MAX_MAP_SIZE = 14
MAX_MAP_BYTES = 2**31  # a large dataset gets smaller maps
BATCH_SIZE = 16
_PCA_BATCH_COUNT = 16


def extract_features(model: Any, images: Tensor, level_count: int) -> tuple[Tensor, list[Tensor]]:
    """Returns the input of `forward_head`, and up to `level_count` last NCHW feature maps.

    A model without timm's `forward_intermediates` gives its pooled embedding as one 1x1 map.
    """
    if hasattr(model, "forward_intermediates"):
        return model.forward_intermediates(images, indices=min(level_count, len(model.feature_info)))
    features = model.forward_features(images)
    return features, [model.forward_head(features, pre_logits=True).flatten(1)[..., None, None]]


class Teacher:
    """A pretrained model, with its own input size and normalization.

    Args:
        source: A model directory, a run directory, `hf-hub:USER/REPO`, `timm/NAME` or a name with pretrained weights.
        device: The device to run it on.
    """

    def __init__(self, source: str | os.PathLike[str], device: torch.device) -> None:
        self.source = str(source)
        self.device = device
        self.model = load_model(self.source).eval()
        self.timm_config = resolve_model_data_config(self.model)
        digest = hashlib.sha256(repr((self.timm_config, get_class_names(self.model))).encode())
        for tensor in self.model.state_dict().values():
            digest.update(tensor.flatten().view(torch.uint8).numpy().tobytes())
        self.identity = {"model": self.model.pretrained_cfg["architecture"], "digest": digest.hexdigest()[:16]}
        self.model.to(device)
        self._require_head()

    def _require_head(self) -> None:
        """Runs one image, because an encoder such as mobilenetv5_300m_enc has a `forward_head` that only raises."""
        images = torch.zeros(1, *self.timm_config["input_size"], device=self.device)
        try:
            with use_backend("portable"):  # one call does not repay a compilation
                self.run_batch(images, LEVEL_COUNT, uses_logits=False)
        except Exception as error:  # timm's models raise many types for what they do not support
            raise InputError(
                f"the teacher {self.source} cannot give a pooled embedding and feature maps; choose a model with a "
                f"classifier ({type(error).__name__}: {str(error)[:300]})"
            ) from None

    def load_targets(self, training: PreprocessedDataset, is_spatial: bool, workers: int) -> list[Tensor]:
        """Returns float16 tensors with one row per image: the logits for its classes, and then the feature maps.

        Args:
            training: The training images.
            is_spatial: Whether to keep several maps. Otherwise the last one is pooled to 1x1.
            workers: The number of decoding processes.
        """
        key = (CACHE_FORMAT, self.identity, training.digest, training.subset.classes, training.config.bit_depth)
        name = hashlib.sha256(repr((*key, is_spatial)).encode()).hexdigest()[:32]
        path = get_cache_directory() / "images" / f"{name}.npz"  # it expires as the cached images do
        with FileLock(path.with_suffix(".lock")):  # under torchrun, one process of each host runs the teacher
            if (targets := _read_targets(path)) is None:
                targets = self._compute_targets(training, is_spatial, workers)
                with create_atomic_path(path) as temp_path, temp_path.open("wb") as file:
                    np.savez(file, *(tensor.numpy() for tensor in targets))
            path.touch()
        return targets

    @torch.no_grad()
    def run_batch(self, images: Tensor, level_count: int, uses_logits: bool) -> tuple[Tensor, list[Tensor]]:
        """Returns the logits or the pooled embedding of normalized `images`, and their feature maps."""
        features, maps = extract_features(self.model, images, level_count)
        return self.model.forward_head(features, pre_logits=not uses_logits).flatten(1), maps

    def _compute_targets(self, training: PreprocessedDataset, is_spatial: bool, workers: int) -> list[Tensor]:
        subset, names = training.subset, get_class_names(self.model)
        # A model whose classifier was removed may still list its class names.
        has_classes = len(names) == self.model.num_classes and set(subset.classes) <= set(names)
        columns = [names.index(name) for name in subset.classes] if has_classes else slice(None)
        order = np.random.default_rng(0).permutation(len(subset))  # the first batches are a sample for the PCA
        batches = [order[start : start + BATCH_SIZE] for start in range(0, len(order), BATCH_SIZE)]
        outputs = self._iterate_outputs(training, batches, is_spatial, has_classes, workers)
        sample = list(itertools.islice(outputs, _PCA_BATCH_COUNT))
        projections = [fit_pca(torch.cat(level)) for level in zip(*(maps for _, maps in sample), strict=True)]
        targets: list[Tensor] = []
        for (head_output, maps), indices in zip(itertools.chain(sample, outputs), batches, strict=True):
            rows = [head_output[:, columns]]
            rows += [functional.conv2d(x, *projection) for x, projection in zip(maps, projections, strict=True)]
            targets = targets or _allocate_targets(len(subset), rows)
            for target, values in zip(targets, rows, strict=True):
                target[indices] = values.half()
        if not all(target.isfinite().all() for target in targets):
            raise InputError(f"the teacher {self.source} has outputs that are not finite in float16")
        if not has_classes:
            logger.info(f"Adapting the teacher to {len(subset.classes)} classes on {len(subset):,} training images.")
            labels = torch.tensor(subset.labels, device=self.device).long()
            embeddings = targets[0].to(self.device).float()
            weight, bias = fit_logistic_regression(embeddings, labels, len(subset.classes))
            targets[0] = functional.linear(embeddings, weight, bias).half().cpu()
        return targets

    def _iterate_outputs(
        self,
        training: PreprocessedDataset,
        batches: list[np.ndarray],
        is_spatial: bool,
        uses_logits: bool,
        workers: int,
    ) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """Decodes each original file at the teacher's size. The whole central square is what the student crops."""
        bit_depth = max(load_model_metadata(self.source).bit_depth or 0, training.config.bit_depth or 0) or None
        config = replace(DataConfig.from_timm(self.timm_config, bit_depth), crop_pct=1.0, crop_mode="center")
        mean, std = self.timm_config["mean"], self.timm_config["std"]
        loader = Loader(replace(training, config=config, pixels=None), mean, std, self.device, workers)
        max_positions = MAX_MAP_BYTES // (2 * LEVEL_COUNT * COMPONENT_COUNT * len(training.subset))
        max_size = min(MAX_MAP_SIZE, max(1, int(max_positions**0.5))) if is_spatial else 1
        with track_progress("Running the teacher", len(batches)) as advance:
            for images, _ in loader.load_batches(batches):
                head_output, maps = self.run_batch(images, LEVEL_COUNT if is_spatial else 1, uses_logits)
                pooled = [functional.adaptive_avg_pool2d(x, min(max_size, *x.shape[2:])).cpu() for x in maps]
                advance()
                yield head_output.cpu(), pooled


def fit_pca(maps: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the weight and bias of a 1x1 convolution to the main components of `maps`, with a mean variance of 1."""
    vectors = maps.movedim(1, -1).flatten(0, 2)
    mean = vectors.mean(0)
    centered = vectors - mean
    variances, components = torch.linalg.eigh((centered.T @ centered).double() / len(vectors))
    variances, components = variances[-COMPONENT_COUNT:], components[:, -COMPONENT_COUNT:]
    signs = components.gather(0, components.abs().argmax(0, keepdim=True)).sign()  # solvers differ in their signs
    weight = (signs * components / variances.mean().clamp_min(1e-12).sqrt()).T.float()
    return weight[..., None, None], -weight @ mean


def _allocate_targets(image_count: int, rows: list[Tensor]) -> list[Tensor]:
    byte_count = 2 * image_count * sum(values[0].numel() for values in rows)
    if byte_count > get_available_memory() / 2:
        raise InputError(
            f"the teacher's outputs for {image_count:,} images need {byte_count / 1e9:.1f} GB, over half of the "
            "available memory; use fewer images with --limit"
        )
    return [torch.empty(image_count, *values.shape[1:], dtype=torch.float16) for values in rows]


def _read_targets(path: Path) -> list[Tensor] | None:
    with (
        suppress(FileNotFoundError, zipfile.BadZipFile, ValueError, EOFError),
        path.open("rb") as file,
        np.load(file, allow_pickle=False) as archive,  # it verifies the CRC-32 of each array
    ):
        return [torch.from_numpy(array) for array in archive.values()]
    return None
