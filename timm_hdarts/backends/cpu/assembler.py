"""Collects kernel calls in stages, plans the memory of their buffers, and encodes them as a program."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from timm_hdarts.backends.compiler.layout import round_up
from timm_hdarts.backends.compiler.memory_planner import Buffer, Lifetime, plan_memory
from timm_hdarts.backends.cpu.call_table import ARITIES, MAX_ARGUMENTS
from timm_hdarts.backends.cpu.calls import Address, AddressSpace, Argument, Arguments, Call, ParallelMode
from timm_hdarts.backends.cpu.kernels.data_movement import fill_zeros
from timm_hdarts.backends.cpu.kernels.registry import KERNELS
from timm_hdarts.backends.cpu.memory_pool import ALIGNMENT
from timm_hdarts.backends.cpu.prefetch import assign_prefetches
from timm_hdarts.backends.cpu.simd import VECTOR_BYTES

_TASK_REUSE_DISTANCE = 64  # calls; reusing a buffer sooner would often make a task wait for its last reader


@dataclass(frozen=True)
class Program:
    """The tables that `interpreter.execute_stages` runs."""

    calls: np.ndarray
    forward_stages: np.ndarray
    backward_stages: np.ndarray
    tasks: np.ndarray  # see `execute_stages`
    sizes: dict[int, int]  # in bytes, of each address space that the executable allocates
    constants: list[np.ndarray]  # kept alive because `calls` holds their addresses


class Assembler:
    """Builds a `Program`. A stage is a list of calls, and the workers synchronize only between stages."""

    def __init__(self) -> None:
        self._stages: list[tuple[ParallelMode, list[Call]]] = []
        self._sizes: dict[int, int] = defaultdict(int)
        self._constants: dict[object, np.ndarray] = {}
        self._forward_stage_count: int | None = None
        self._task_predecessors: list[set[int]] = []
        self._task_workers: dict[int, int] = {}  # by stage index

    def begin_stage(self, mode: ParallelMode) -> list[Call]:
        """Starts a stage that runs in `mode`, and returns its list of calls."""
        self._stages.append((mode, []))
        return self._stages[-1][1]

    def begin_task(self, predecessors: set[int], worker: int) -> int:
        """Starts a task, and returns its index. Only tasks follow.

        Args:
            predecessors: The tasks that write what it reads.
            worker: The preferred worker, whose previous task prefetches its weights.
        """
        self._task_workers[len(self._stages)] = worker
        self.begin_stage(ParallelMode.TASK)
        self._task_predecessors.append(predecessors)
        return len(self._task_predecessors) - 1

    def begin_backward(self) -> None:
        """Assigns all later stages to the backward pass."""
        self._forward_stage_count = len(self._stages)

    @contextmanager
    def zero_accumulators(self) -> Iterator[None]:
        """Starts with a stage that zeroes all accumulators that are reserved inside the `with` block."""
        first_stage, start = self.begin_stage(ParallelMode.PER_WORKER), self._sizes[AddressSpace.ACCUMULATORS]
        yield
        if num_bytes := self._sizes[AddressSpace.ACCUMULATORS] - start:
            first_stage.append((fill_zeros, (Address(AddressSpace.ACCUMULATORS, start), num_bytes // VECTOR_BYTES)))

    def emit_call(self, kernel: Any, *arguments: Argument) -> None:
        """Appends `kernel(*arguments)` to the current stage. Prefetch arguments are added later."""
        self._stages[-1][1].append((kernel, arguments))

    def reserve_memory(self, space: AddressSpace, num_bytes: int) -> Address:
        """Returns the address of `num_bytes` in `space` that are never reused."""
        address = Address(space, self._sizes[space])
        self._sizes[space] += round_up(num_bytes, ALIGNMENT)
        return address

    def add_constant(self, values: np.ndarray) -> int:
        """Returns the absolute address of an array equal to `values`, which the program keeps alive."""
        key = (values.dtype, values.tobytes())
        return int(self._constants.setdefault(key, np.ascontiguousarray(values)).ctypes.data)

    def build_program(self) -> Program:
        """Plans the memory and the prefetches, and encodes the calls."""
        forward_stage_count = len(self._stages) if self._forward_stage_count is None else self._forward_stage_count
        self._plan_buffers(forward_stage_count)
        opcodes = {kernel: opcode for opcode, kernel in enumerate(KERNELS)}
        rows: list[list[int]] = []
        passes: tuple[list[Any], list[Any]] = ([], [])
        task_headers = []
        prefetches = {
            index: iter(assign_prefetches(calls))
            for index, (mode, calls) in enumerate(self._stages)
            if mode != ParallelMode.TASK
        }
        for worker in set(self._task_workers.values()):
            indices = [index for index, task_worker in self._task_workers.items() if task_worker == worker]
            worker_calls = [call for index in indices for call in self._stages[index][1]]
            prefetches |= dict.fromkeys(indices, iter(assign_prefetches(worker_calls, prefetch_activations=False)))
        for stage_index, (mode, calls) in enumerate(self._stages):
            if mode == ParallelMode.TASK:
                task_headers.append((len(rows), len(calls), self._task_workers[stage_index]))
            elif calls:
                passes[stage_index >= forward_stage_count].append((len(rows), len(calls), mode))
            for kernel, arguments in calls:
                rows.append(_encode_call(opcodes[kernel], arguments + next(prefetches[stage_index])))
        forward, backward = (np.array(stages, dtype=np.int64).reshape(-1, 3) for stages in passes)
        tasks, constants = self._encode_tasks(task_headers), list(self._constants.values())
        return Program(np.array(rows, dtype=np.int64), forward, backward, tasks, self._sizes, constants)

    def _encode_tasks(self, task_headers: list[tuple[int, int, int]]) -> np.ndarray:
        """A task also waits for those that used the previous buffer at each of its offsets in SAVED."""
        all_predecessors = []
        users: dict[int, dict[Buffer[AddressSpace], set[int]]] = defaultdict(dict)  # by offset, in order of first use
        task_stages = (calls for mode, calls in self._stages if mode == ParallelMode.TASK)
        for index, (calls, predecessors) in enumerate(zip(task_stages, self._task_predecessors, strict=True)):
            for buffer in {x for x in _iterate_buffers(calls) if x.space == AddressSpace.SAVED}:
                users[buffer.offset].setdefault(buffer, set()).add(index)
                predecessors = predecessors.union(*list(users[buffer.offset].values())[-2:-1])
            all_predecessors.append(sorted(predecessors, reverse=True))
        tasks = np.full((len(task_headers), 4 + max(map(len, all_predecessors), default=0)), -1, np.int64)
        for row, header, sorted_predecessors in zip(tasks, task_headers, all_predecessors, strict=True):
            row[: 3 + len(sorted_predecessors)] = [*header, *sorted_predecessors]
        return tasks

    def _plan_buffers(self, forward_stage_count: int) -> None:
        """Assigns each buffer to SCRATCH or SAVED and sets its offset. A time step is one call."""
        call_stages: list[int] = []
        first_uses: dict[Buffer[AddressSpace], int] = {}
        last_uses: dict[Buffer[AddressSpace], int] = {}
        for stage_index, (_, calls) in enumerate(self._stages):
            for call_index, call in enumerate(calls, start=len(call_stages)):
                for buffer in _iterate_buffers([call]):
                    first_uses.setdefault(buffer, call_index)
                    last_uses[buffer] = call_index
            call_stages += [stage_index] * len(calls)
        lifetimes: dict[Buffer[AddressSpace], Lifetime] = {}
        for buffer, first_use in first_uses.items():
            first_stage, last_stage = call_stages[first_use], call_stages[last_uses[buffer]]
            buffer.space = AddressSpace.SCRATCH if first_stage == last_stage else AddressSpace.SAVED
            # With retain_graph=True the backward pass runs again, so it must not overwrite what the forward pass saved.
            is_saved_for_backward = first_stage < forward_stage_count <= last_stage
            delay = _TASK_REUSE_DISTANCE if self._task_predecessors and buffer.space == AddressSpace.SAVED else 0
            lifetimes[buffer] = first_use, len(call_stages) if is_saved_for_backward else last_uses[buffer] + delay
        for space in (AddressSpace.SCRATCH, AddressSpace.SAVED):
            self._sizes[space] = plan_memory(
                lifetimes, space, ALIGNMENT, reuse_larger=self._forward_stage_count is None
            )


def _iterate_buffers(calls: list[Call]) -> Iterator[Buffer[AddressSpace]]:
    for _, arguments in calls:
        for argument in arguments:
            if isinstance(argument, Address) and isinstance(argument.base, Buffer):
                yield argument.base


def _encode_call(opcode: int, arguments: Arguments) -> list[int]:
    if len(arguments) != ARITIES[opcode]:
        raise TypeError(f"{KERNELS[opcode].__name__} takes {ARITIES[opcode]} arguments, not {len(arguments)}")
    row = [opcode]
    for argument in arguments:
        if not isinstance(argument, Address):
            row += (0, argument)  # AddressSpace.IMMEDIATE
        elif isinstance(argument.base, Buffer):
            row += (argument.base.space, argument.base.offset + argument.offset)
        else:
            row += (argument.base, argument.offset)
    return row + [0, 0] * (MAX_ARGUMENTS - len(arguments))
