import itertools
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

from timm_hdarts import HdartsNet
from timm_hdarts.backends.cpu.memory_pool import MemoryPool
from timm_hdarts.utils import memory


def test_pool_never_allocates_one_block_twice():
    """Another thread can allocate between any two instructions of a release. This tries each of those points."""
    for switch_index in itertools.count():
        pool, allocations, instruction_indices = MemoryPool(), [], itertools.count()
        large, small = pool.allocate(4096), pool.allocate(1024)
        del large

        def trace_opcode(frame, event, _, state=(pool, allocations, instruction_indices, switch_index)):
            pool, allocations, instruction_indices, switch_index = state
            frame.f_trace_opcodes = True
            if event == "opcode" and next(instruction_indices) == switch_index:
                allocations.append(pool.allocate(1024))
            return trace_opcode

        previous_trace = sys.gettrace()
        sys.settrace(trace_opcode)
        del small
        sys.settrace(previous_trace)
        if not allocations:
            break
        assert not np.shares_memory(allocations[0].numpy(), pool.allocate(1024).numpy())
    assert switch_index > 10


@pytest.mark.parametrize(
    ("membership", "directory", "file_names", "prefix"),
    [
        ("0::/pod/job\n", "pod", ("memory.max", "memory.current"), ""),
        (
            "3:cpu,cpuacct:/x\n2:memory:/docker/x\n",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes"),
            "total_",
        ),
    ],
    ids=["v2", "v1"],
)
def test_available_memory_respects_the_cgroup_limit(membership, directory, file_names, prefix, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=0))
    (tmp_path / "membership").write_text(membership)
    (tmp_path / directory).mkdir()
    contents = ("9000\n", "5000\n", f"anon 1\n{prefix}active_file 200\n{prefix}inactive_file 30\n")
    for name, content in zip((*file_names, "memory.stat"), contents, strict=True):
        (tmp_path / directory / name).write_text(content)
    assert memory.get_available_memory() == 9000 - 5000 + 230
    (tmp_path / directory / file_names[0]).write_text("max\n")
    assert memory.get_available_memory() > 10**8


def test_oversized_batch_raises_memory_error():
    with pytest.raises(MemoryError, match="GB is available"):
        HdartsNet("darts_v2")(torch.zeros(1, 3, 4096, 4096).expand(64, -1, -1, -1))
