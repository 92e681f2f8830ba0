import pytest
import torch


@pytest.fixture
def nan_filled_allocations(monkeypatch):
    """Fills the working memory of the CUDA kernels with NaNs, and requires that they run."""
    from timm_hdarts.backends.cuda.executable import CudaExecutable

    allocate_spaces, allocations = CudaExecutable._allocate_spaces, []

    def allocate_nan_spaces(*arguments):
        allocations.append(1)
        return {name: space.fill_(torch.nan) for name, space in allocate_spaces(*arguments).items()}

    monkeypatch.setattr(CudaExecutable, "_allocate_spaces", allocate_nan_spaces)
    yield
    assert allocations
