"""A model's prediction for each labeled image, and the error analysis that follows from them."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np
import torch
from torch import Tensor

from timm_hdarts.data.loader import Loader
from timm_hdarts.data.subset import Subset
from timm_hdarts.errors import InputError
from timm_hdarts.reporting.error_analysis import Accuracy, ErrorAnalysis, Mistake, summarize_predictions
from timm_hdarts.training.config import Precision, autocast
from timm_hdarts.training.distributed import DistributedContext

MISTAKE_COUNT = 24
_THUMBNAIL_SIZE = 160

Forward = Callable[[Tensor], Tensor]  # from normalized images to logits


@dataclass(frozen=True)
class SubsetPredictions:
    """Each array has one element for each image of `subset`."""

    subset: Subset
    bit_depth: int | None
    predicted: np.ndarray
    probabilities: np.ndarray
    is_top5: np.ndarray


def select_top_classes(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns the probabilities and indices of up to `count` classes per image. The lower index wins a tie."""
    sorted_logits, indices = logits.float().sort(dim=1, descending=True, stable=True)
    return sorted_logits.softmax(1)[:, :count], indices[:, :count]


@torch.no_grad()
def collect_predictions(
    forward: Forward,
    loader: Loader,
    indices: np.ndarray,
    batch_size: int,
    context: DistributedContext,
    precision: Precision,
    advance: Callable[[], None] = lambda: None,
) -> SubsetPredictions:
    """Scores each image in one process, and returns the predictions of all images to every process.

    Args:
        forward: The model, in eval mode.
        loader: The images.
        indices: The indices in `loader` of the images to score.
        batch_size: The images per step in each process.
        context: The processes.
        precision: "fp32", or "bf16" for autocast.
        advance: A function to call after each batch.
    """
    local_slice = slice(context.rank, None, context.world_size)
    local_indices = indices[local_slice]
    starts = range(0, len(local_indices), batch_size)
    results = torch.zeros(len(indices), 3, device=context.device)  # float32 holds class indices below 2**24 exactly
    batches = loader.load_batches([local_indices[start : start + batch_size] for start in starts])
    for start, (images, labels) in zip(starts, batches, strict=True):
        with autocast(context.device, precision):
            logits = forward(images)
        probabilities, classes = select_top_classes(logits, 5)
        columns = classes[:, 0], probabilities[:, 0], (classes == labels[:, None]).any(1)
        results[local_slice][start : start + batch_size] = torch.stack([column.float() for column in columns], 1)
        advance()
    predicted, top_probabilities, is_top5 = context.all_reduce_sum(results).cpu().numpy().T
    subset, bit_depth = loader.dataset.subset.select(indices), loader.dataset.config.bit_depth
    return SubsetPredictions(subset, bit_depth, predicted.astype(np.int64), top_probabilities, is_top5.astype(bool))


def summarize_subsets(parts: Sequence[SubsetPredictions], excluded_count: int = 0) -> Accuracy:
    """Returns the accuracy on all `parts`, which share their classes. `excluded_count` is only recorded."""
    return summarize_predictions(
        np.concatenate([part.subset.labels for part in parts]),
        np.concatenate([part.predicted for part in parts]),
        sum(int(part.is_top5.sum()) for part in parts),
        parts[0].subset.classes,
        " + ".join(part.subset.name for part in parts),
        excluded_count,
    )


def analyze_subsets(parts: Sequence[SubsetPredictions], excluded_count: int = 0) -> ErrorAnalysis:
    """Like `summarize_subsets`, with the most confident mistakes. It decodes only their images."""
    candidates = []
    for part in parts:
        wrong_indices = np.flatnonzero(part.predicted != part.subset.labels)
        order = np.argsort(-part.probabilities[wrong_indices], kind="stable")[:MISTAKE_COUNT]
        candidates += [(part, index) for index in wrong_indices[order].tolist()]
    candidates.sort(key=lambda candidate: -candidate[0].probabilities[candidate[1]])
    mistakes = [_load_mistake(part, index) for part, index in candidates[:MISTAKE_COUNT]]
    return ErrorAnalysis(summarize_subsets(parts, excluded_count), mistakes)


def _load_mistake(part: SubsetPredictions, index: int) -> Mistake:
    subset, reader_index = part.subset, int(part.subset.indices[index])
    return Mistake(
        image_name="/".join(PurePath(subset.reader.get_image_name(reader_index)).parts[-2:]),  # reports are shared
        label=subset.classes[subset.labels[index]],
        prediction=subset.classes[part.predicted[index]],
        probability=float(part.probabilities[index]),
        thumbnail=_render_thumbnail(part, reader_index),
    )


def _render_thumbnail(part: SubsetPredictions, reader_index: int) -> bytes | None:
    try:
        image = part.subset.reader.load_sample(reader_index, part.bit_depth, _THUMBNAIL_SIZE).decoded.image.copy()
    except InputError:  # a run on cached pixels must not fail because a file has since been removed
        return None
    image.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
    image.info.clear()  # Pillow would copy a JPEG comment
    image.save(buffer := io.BytesIO(), "JPEG", quality=90, subsampling=0)
    return buffer.getvalue()
