"""torchvision's ColorJitter for a batch on its device, with other factors and another order for each image.

The parameters are drawn on the host, so grouping the images by them reads nothing back from a GPU.
"""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from timm_hdarts.backends.runtime.settings import get_backend
from timm_hdarts.utils.fork_safety import fork_lock

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
STRENGTHS = (0.4, 0.4, 0.4, 0.2)  # the hue's is a fraction of a turn
GRAY_WEIGHTS = (0.299, 0.587, 0.114)
_CPU_CHUNK_VALUES = 2**17  # the intermediate results then stay in the CPU's cache


def sample_color_jitter(image_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the arguments `amounts` and `orders` of `apply_color_jitter`, from PyTorch's CPU generator."""
    amounts, sort_keys = torch.rand(2, image_count, 4).numpy()
    orders = sort_keys.argsort(1)
    # Sorting makes long runs for `apply_color_jitter`. After the random rotation each image's order is uniform again.
    orders = orders[np.lexsort([*orders.T, (orders == HUE).argmax(1)])]
    orders = np.roll(orders, int(torch.randint(image_count, ())), 0)
    return (2 * amounts - 1) * np.array(STRENGTHS, np.float32), orders


def apply_color_jitter(images: Tensor, amounts: np.ndarray, orders: np.ndarray) -> Tensor:
    """Returns float32 pixels from 0 to 255. Consecutive images with the hue at one position are processed together.

    Args:
        images: Pixels from 0 to 255, as (image, row, column, channel).
        amounts: Each operation's factor minus 1, or the hue shift, as (image, operation).
        orders: Each image's permutation of the four operations.
    """
    if images.is_cpu and images.shape[3] == 3 and get_backend() == "fused":
        output = np.empty(images.shape, np.float32)  # NumPy requests huge pages, which saves most page faults
        with fork_lock:  # a fork during the compilation would leave Numba's lock held in the child
            from timm_hdarts.data.color_jitter_cpu import jitter_rgb_images  # it imports Numba

            jitter_rgb_images(images.flatten(1).numpy(), amounts, orders, output.reshape(len(images), -1))
        return torch.from_numpy(output)
    result = torch.empty(images.shape, device=images.device)
    source, destination = images.permute(0, 3, 1, 2), result.permute(0, 3, 1, 2)
    chunk_size = max(1, _CPU_CHUNK_VALUES // images[0].numel()) if images.is_cpu else len(images)
    workspace = torch.empty(source[:chunk_size].shape, device=images.device)
    amounts = np.take_along_axis(amounts, orders, 1)
    values = np.stack([amounts, 1 + amounts, amounts * (orders == CONTRAST), amounts * (orders == SATURATION)])
    coefficients = torch.from_numpy(values[..., None, None, None]).to(images.device, torch.float32, non_blocking=True)
    boundaries = np.flatnonzero(np.diff((orders == HUE).argmax(1), prepend=-1, append=-1)).tolist()
    for run_start, run_end in pairwise(boundaries):
        for start in range(run_start, run_end, chunk_size):
            end = min(start + chunk_size, run_end)
            pixels = workspace[: end - start].copy_(source[start:end])
            for position, operations in enumerate(orders[start:end].T.tolist()):
                amount, factor, contrast, saturation = coefficients[:, start:end, position].unbind()
                if HUE in operations:
                    _shift_hue_(pixels, amount)
                else:
                    _blend_(
                        pixels,
                        factor,
                        contrast if CONTRAST in operations else None,
                        saturation if SATURATION in operations else None,
                    )
            destination[start:end] = pixels
    return result


def _blend_(pixels: Tensor, factor: Tensor, contrast: Tensor | None, saturation: Tensor | None) -> None:
    """Computes `factor` * pixels - `contrast` * mean gray level - `saturation` * gray level, and clips it."""
    offsets = []
    if contrast is not None:
        offsets.append(contrast * _compute_gray(pixels.mean((2, 3), keepdim=True)))
    if saturation is not None:
        offsets.append(_compute_gray(pixels).mul_(saturation))
    pixels.mul_(factor)
    for offset in offsets:
        pixels.sub_(offset)
    pixels.clamp_(0, 255)


def _compute_gray(pixels: Tensor) -> Tensor:
    if pixels.shape[1] == 1:
        return pixels.clone()
    red, green, blue = pixels.split(1, 1)
    return (GRAY_WEIGHTS[0] * red).add_(green, alpha=GRAY_WEIGHTS[1]).add_(blue, alpha=GRAY_WEIGHTS[2])


def _shift_hue_(pixels: Tensor, shift: Tensor) -> None:
    """Shifts the HSV hue of (image, channel, row, column) pixels by at most a third of a turn.

    Hues are in sixths of a turn and multiplied by the chroma, which avoids all divisions and branches. A channel is at
    the maximum within one sixth of its own hue, at the minimum beyond two sixths, and linear in between.
    """
    if pixels.shape[1] == 1:
        return
    red, green, blue = pixels.split(1, 1)
    maximum, minimum = red.maximum(green).clamp_(min=blue), red.minimum(green).clamp_(max=blue)
    chroma = maximum - minimum
    hue = (maximum - red).add_(green).add_(blue).sub_(minimum, alpha=2)
    hue.copysign_(green.sub_(blue))
    torch.mul(chroma, 6 * shift, out=red).add_(hue)  # each channel becomes the signed distance from its own hue
    torch.sub(red, chroma, alpha=2, out=green)
    torch.add(red, chroma, alpha=2, out=blue)
    pixels.abs_().sub_(chroma, alpha=3).abs_()  # the distance from the opposite hue
    pixels.add_(torch.sub(minimum, chroma, out=hue)).clamp_(min=minimum).clamp_(max=maximum)
