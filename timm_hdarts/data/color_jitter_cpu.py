"""Color jitter as a Numba kernel: one vectorized loop for each operation, where PyTorch needs up to twenty."""

from contextlib import suppress

import numba
import numpy as np

from timm_hdarts.data.color_jitter import BRIGHTNESS, CONTRAST, GRAY_WEIGHTS, HUE

_jit = numba.njit(nogil=True, fastmath=True, error_model="numpy")
_ZERO, _ONE, _TWO, _THREE, _SIX, _WHITE = map(np.float32, (0, 1, 2, 3, 6, 255))  # Python numbers promote to float64
_RED_WEIGHT, _GREEN_WEIGHT, _BLUE_WEIGHT = map(np.float32, GRAY_WEIGHTS)


@_jit
def jitter_rgb_images(images: np.ndarray, amounts: np.ndarray, orders: np.ndarray, result: np.ndarray) -> None:
    """Computes `apply_color_jitter`.

    Args:
        images: The uint8 pixels, with each image's interleaved RGB values in one row.
        amounts: As in `apply_color_jitter`.
        orders: As in `apply_color_jitter`.
        result: The float32 output, of the shape of `images`.
    """
    pixel_count = images.shape[1] // 3
    planes = np.empty((3, pixel_count), np.float32)
    red, green, blue = planes[0], planes[1], planes[2]
    for index in range(len(images)):
        source, destination = images[index], result[index]
        for pixel in range(pixel_count):
            red[pixel], green[pixel], blue[pixel] = source[3 * pixel], source[3 * pixel + 1], source[3 * pixel + 2]
        for operation in orders[index]:
            amount = amounts[index, operation]
            if operation == HUE:
                _shift_hue(red, green, blue, amount)
            elif operation == BRIGHTNESS:
                _blend(red, green, blue, _ONE + amount, _ZERO, _ZERO)
            elif operation == CONTRAST:
                _blend(red, green, blue, _ONE + amount, amount * _compute_mean_gray(red, green, blue), _ZERO)
            else:
                _blend(red, green, blue, _ONE + amount, _ZERO, amount)
        for pixel in range(pixel_count):
            destination[3 * pixel] = red[pixel]
            destination[3 * pixel + 1] = green[pixel]
            destination[3 * pixel + 2] = blue[pixel]


with suppress(RuntimeError):  # no cache directory is writable, so each process compiles
    jitter_rgb_images.enable_caching()


@_jit
def _compute_gray(red: np.float32, green: np.float32, blue: np.float32) -> np.float32:
    return _RED_WEIGHT * red + _GREEN_WEIGHT * green + _BLUE_WEIGHT * blue


@_jit
def _compute_mean_gray(red: np.ndarray, green: np.ndarray, blue: np.ndarray) -> np.float32:
    total = np.float64(0)
    for pixel in range(len(red)):
        total += _compute_gray(red[pixel], green[pixel], blue[pixel])
    return np.float32(total / len(red))


@_jit
def _clip(value: np.float32, minimum: np.float32, maximum: np.float32) -> np.float32:
    return min(max(value, minimum), maximum)


@_jit
def _blend(
    red: np.ndarray, green: np.ndarray, blue: np.ndarray, factor: np.float32, offset: np.float32, saturation: np.float32
) -> None:
    """Computes `factor` * pixel - `offset` - `saturation` * gray level, and clips it."""
    for pixel in range(len(red)):
        r, g, b = red[pixel], green[pixel], blue[pixel]
        subtrahend = offset + saturation * _compute_gray(r, g, b)
        red[pixel] = _clip(factor * r - subtrahend, _ZERO, _WHITE)
        green[pixel] = _clip(factor * g - subtrahend, _ZERO, _WHITE)
        blue[pixel] = _clip(factor * b - subtrahend, _ZERO, _WHITE)


@_jit
def _shift_hue(red: np.ndarray, green: np.ndarray, blue: np.ndarray, shift: np.float32) -> None:
    """`color_jitter._shift_hue_` explains the formula."""
    for pixel in range(len(red)):
        r, g, b = red[pixel], green[pixel], blue[pixel]
        minimum, maximum = min(r, g, b), max(r, g, b)
        chroma = maximum - minimum
        hue = np.copysign(maximum - r + g + b - _TWO * minimum, g - b) + _SIX * shift * chroma
        red[pixel] = _compute_channel(hue, minimum, maximum)
        green[pixel] = _compute_channel(hue - _TWO * chroma, minimum, maximum)
        blue[pixel] = _compute_channel(hue + _TWO * chroma, minimum, maximum)


@_jit
def _compute_channel(hue_distance: np.float32, minimum: np.float32, maximum: np.float32) -> np.float32:
    chroma = maximum - minimum
    return _clip(abs(abs(hue_distance) - _THREE * chroma) + minimum - chroma, minimum, maximum)
