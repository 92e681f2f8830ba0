import pytest

from timm_hdarts.backends.cpu import executable
from timm_hdarts.backends.cpu.memory_pool import MemoryPool


@pytest.fixture
def kernel_calls(monkeypatch):
    """A list that gains one entry for each pass that the CPU kernels run."""
    calls, execute_stages = [], executable.execute_stages
    monkeypatch.setattr(executable, "execute_stages", lambda *arguments: (calls.append(1), execute_stages(*arguments)))
    return calls


@pytest.fixture
def nan_filled_memory(monkeypatch):
    """Fills the working memory of each call with NaNs, which expose a read of a value that was never written."""
    allocate = MemoryPool.allocate
    monkeypatch.setattr(MemoryPool, "allocate", lambda pool, num_bytes: allocate(pool, num_bytes).fill_(255))
