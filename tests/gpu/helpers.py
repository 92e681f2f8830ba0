import pytest
import torch

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


def disable_tf32():
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)


def create_batch(batch_size, image_size=8):
    images = torch.randn(batch_size, 3, image_size, image_size, device="cuda")
    return images, torch.randint(10, (batch_size,), device="cuda")
