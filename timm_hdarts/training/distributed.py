"""The processes of a run: one, or several under torchrun."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, distributed

from timm_hdarts._compat import flatten_dense_tensors, foreach_copy_, unflatten_dense_tensors
from timm_hdarts.backends.runtime.cuda_graph import release_cuda_graphs
from timm_hdarts.errors import HdartsError, InputError


@dataclass(frozen=True)
class DistributedContext:
    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def is_primary(self) -> bool:
        """Whether this is the one process that writes files."""
        return self.rank == 0

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        if self.world_size > 1:
            tensor = tensor.clone()
            distributed.all_reduce(tensor)
        return tensor

    def all_reduce_mean_(self, tensors: Sequence[Tensor]) -> None:
        """Averages `tensors` in place, with one collective on one flat buffer. A CUDA graph can capture it."""
        if self.world_size > 1 and tensors:
            flat = flatten_dense_tensors(tensors)
            distributed.all_reduce(flat)
            foreach_copy_(list(tensors), unflatten_dense_tensors(flat.div_(self.world_size), tensors))

    def all_reduce_any(self, *flags: bool) -> list[bool]:
        """Returns whether any process set each flag. It reduces on the CPU, so it does not synchronize a GPU."""
        return self.all_reduce_sum(torch.tensor(flags, dtype=torch.int32)).bool().tolist()

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Overwrites `tensors` with those of the primary process."""
        if self.world_size > 1:
            for tensor in tensors:
                distributed.broadcast(tensor.detach(), src=0)

    def run_on_primary(self, function: Callable[[], bytes | None]) -> bytes:
        """Calls `function` in the primary process only. Every process gets its result, or its HdartsError."""
        if self.world_size == 1:
            return function() or b""
        failure, payload = None, b""
        if self.is_primary:
            try:
                payload = function() or b""
            except HdartsError as error:
                failure, payload = error, str(error).encode(errors="replace")
        has_failed, length = self.all_reduce_sum(torch.tensor([failure is not None, len(payload)])).tolist()
        content = bytearray(payload or length)
        if length:
            self.broadcast_tensors([torch.frombuffer(content, dtype=torch.uint8)])
        if has_failed:
            raise failure or HdartsError(content.decode())
        return bytes(content)


@contextmanager
def init_distributed(device_name: str | None) -> Iterator[DistributedContext]:
    """Joins the process group that torchrun or the caller has set up, if any."""
    is_launched = int(os.environ.get("WORLD_SIZE", "1")) > 1
    device = select_device(device_name, int(os.environ.get("LOCAL_RANK", "0")) if is_launched else None)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    owns_group = is_launched and not distributed.is_initialized()
    if owns_group:
        distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        if distributed.is_available() and distributed.is_initialized():
            yield DistributedContext(device, distributed.get_rank(), distributed.get_world_size())
        else:
            yield DistributedContext(device)
    finally:
        if is_launched:  # also before the caller destroys a group of its own
            release_cuda_graphs()
        if owns_group:
            distributed.destroy_process_group()


def select_device(name: str | None, local_rank: int | None = None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", local_rank or 0)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"cannot use the device {name or 'cuda'!r}: {str(error).splitlines()[0][:200]}") from None
    return device
