"""Prepares very long or tall images for timm's evaluation transform, whose memory grows with their aspect ratio."""

import math

from PIL import Image
from timm.data.transforms import str_to_pil_interp

MAX_RESIZED_PIXELS = 2**22
_KEPT_WINDOWS = 16  # in lengths of the central crop; the rest of them is a margin for the resampling filter


def limit_aspect_ratio(
    image: Image.Image, scaled_size: tuple[int, int], crop_mode: str, interpolation: str
) -> Image.Image:
    """Returns `image` itself, unless the transform would enlarge it past `MAX_RESIZED_PIXELS` or reduce a side to 0.

    Otherwise it returns a smaller image, which the transform maps to the same content.

    Args:
        image: The decoded image.
        scaled_size: The (width, height) that the transform resizes to before it crops.
        crop_mode: timm's "center", "squash" or "border".
        interpolation: timm's name of the resampling filter.
    """
    width, height = image.size
    scaled_width, scaled_height = scaled_size
    scales = (scaled_width / width, scaled_height / height)
    if crop_mode == "border":
        if round(min(width, height) * min(scales)):
            return image
        size = (scaled_width, 1) if width > height else (1, scaled_height)
        return image.resize(size, str_to_pil_interp(interpolation))
    max_pixels = max(MAX_RESIZED_PIXELS, width * height)
    if crop_mode == "squash":  # Pillow resizes the rows first
        if scaled_width * height <= max_pixels or height <= scaled_height:
            return image
        return image.resize((width, scaled_height), str_to_pil_interp(interpolation))
    scale = max(scales)
    if width * height * scale**2 <= max_pixels:
        return image
    left = max(0, width - math.ceil(_KEPT_WINDOWS * scaled_width / scale)) // 2
    top = max(0, height - math.ceil(_KEPT_WINDOWS * scaled_height / scale)) // 2
    return image.crop((left, top, width - left, height - top))
