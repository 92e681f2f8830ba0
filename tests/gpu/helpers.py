import copy

import pytest
import torch
from torch.nn.functional import cross_entropy

from tests.reference.comparison import compute_relative_error, get_gradients
from timm_hdarts import use_backend

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


def disable_tf32():
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)


def create_batch(batch_size, image_size=8):
    images = torch.randn(batch_size, 3, image_size, image_size, device="cuda")
    return images, torch.randint(10, (batch_size,), device="cuda")


def assert_rounding_error_is_comparable(model, images, labels, mixing, precision):
    """Compares the errors of both backends in logits and gradients, against PyTorch in float64."""

    def compute_results(backend, dtype):
        model_copy = copy.deepcopy(model).to(dtype)
        autocast_dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)
        leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in (images, *mixing)]
        with (
            use_backend(backend, strict=True),
            torch.backends.cudnn.flags(enabled=True, allow_tf32=precision == "tf32"),
        ):
            with torch.autocast("cuda", autocast_dtype, enabled=bool(autocast_dtype)):
                logits = model_copy(*leaves)
            (1000 * cross_entropy(logits.to(dtype), labels)).backward()  # fp16 needs a scaled loss
        flat_grads = torch.cat([grad.flatten() for grad in get_gradients(model_copy).values()])
        return [logits.cpu(), flat_grads.cpu(), *(leaf.grad.cpu() for leaf in leaves)]

    expected_fp64 = compute_results("portable", torch.float64)
    fused_errors, portable_errors = (
        [
            compute_relative_error(*pair)
            for pair in zip(compute_results(backend, torch.float32), expected_fp64, strict=True)
        ]
        for backend in ("fused", "portable")
    )
    assert all(
        error < max(3 * portable_error, 1e-5)
        for error, portable_error in zip(fused_errors, portable_errors, strict=True)
    ), (fused_errors, portable_errors)
