"""Drop path for training steps that are captured in a CUDA graph."""

from timm.layers import DropPath
from torch import Tensor


class DeviceDropPath(DropPath):
    """Reads its keep probability from a tensor, because a CUDA graph would capture a Python float as a constant.

    Args:
        keep_prob: A scalar tensor on the model's device, which the caller updates in place.
    """

    keep_prob_on_device = True  # identifies this class to the fused backend, which cannot import it

    def __init__(self, keep_prob: Tensor) -> None:
        super().__init__()
        self.keep_prob = keep_prob

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        return x * x.new_empty(len(x), *[1] * (x.ndim - 1)).bernoulli_(self.keep_prob).div_(self.keep_prob)
