"""Runs a table of kernel calls on all threads, without returning to Python between calls."""

import functools
from typing import Any

import numba
import numpy as np
import torch
from numba import types

from timm_hdarts.backends.cpu.atomics import compare_and_swap, load_acquire, pause, store_release
from timm_hdarts.backends.cpu.call_table import compile_kernels, compile_with_cache, compute_source_hash, run_calls
from timm_hdarts.backends.cpu.calls import ParallelMode
from timm_hdarts.backends.cpu.kernels.registry import JIT_OPTIONS
from timm_hdarts.utils.fork_safety import fork_lock, request_thread_pool

_PENDING, _RUNNING, _FINISHED = range(3)
_TASK_LOOKAHEAD = 16


@numba.njit(**JIT_OPTIONS)
def _run_worker(
    kernels_ptr: int,
    calls_ptr: int,
    call_count: int,
    per_image: bool,
    spaces_ptr: int,
    image_count: int,
    worker: int,
    worker_count: int,
) -> None:
    """Runs one worker's part of a stage: all calls for a range of images, or every `worker_count`-th call once."""
    start, end = (
        (image_count * worker // worker_count, image_count * (worker + 1) // worker_count) if per_image else (0, 1)
    )
    first_call, call_step, memory_owner = (0, 1, worker) if per_image else (worker, worker_count, 0)
    for image in range(start, end):
        run_calls(kernels_ptr, (calls_ptr, first_call, call_count, call_step, spaces_ptr, image, memory_owner))


@numba.njit(**JIT_OPTIONS)
def _run_tasks(kernels_ptr: int, calls_ptr: int, tasks: Any, state_ptr: int, spaces_ptr: int, worker: int) -> None:
    """Runs tasks together with the other workers. `state_ptr` holds the state of each task.

    A worker prefers the tasks that were planned for it, whose inputs are in its cache. It takes a task only once that
    is ready, so a worker that the system suspends while it waits delays no other.
    """
    first_task = 0
    while first_task < len(tasks):
        if load_acquire(state_ptr, first_task) != _PENDING:
            first_task += 1
            continue
        selected = -1
        for task in range(first_task, min(first_task + _TASK_LOOKAHEAD, len(tasks))):
            is_preferred, column = tasks[task, 2] == worker, 3
            if (is_preferred or selected < 0) and load_acquire(state_ptr, task) == _PENDING:
                while tasks[task, column] >= 0 and load_acquire(state_ptr, tasks[task, column]) == _FINISHED:
                    column += 1
                if tasks[task, column] < 0:
                    selected = task
                    if is_preferred:
                        break
        if selected >= 0 and compare_and_swap(state_ptr, selected, _PENDING, _RUNNING):
            start, stop = tasks[selected, 0], tasks[selected, 0] + tasks[selected, 1]
            run_calls(kernels_ptr, (calls_ptr, start, stop, 1, spaces_ptr, 0, worker))
            store_release(state_ptr, selected, _FINISHED)
        else:
            pause()


@functools.cache
def compile_interpreter() -> Any:
    """Returns the compiled loop of `execute_stages`.

    Numba also turns each array operation in it into a parallel region, so it contains none: without `use_thread_pool`
    it must not enter the pool.
    """
    source_hash = compute_source_hash()

    def run_stages(
        kernels_ptr: int,
        calls: Any,
        stages: Any,
        spaces: Any,
        batch_size: int,
        thread_count: int,
        tasks: Any,
        task_states: Any,
        task_workers: int,
        use_thread_pool: bool,
    ) -> int:
        spaces_ptr = numba.int64(spaces.ctypes.data)
        for stage in range(len(stages)):
            first_call, call_count, mode = stages[stage, 0], stages[stage, 1], stages[stage, 2]
            per_image = mode != ParallelMode.PER_CALL.value
            calls_ptr = numba.int64(calls.ctypes.data) + first_call * calls.strides[0]
            worker_count = min(thread_count, batch_size if per_image else call_count)
            image_count = worker_count if mode == ParallelMode.PER_WORKER.value else batch_size
            if worker_count == 1 or not use_thread_pool:
                for worker in range(worker_count):
                    _run_worker(
                        kernels_ptr, calls_ptr, call_count, per_image, spaces_ptr, image_count, worker, worker_count
                    )
            else:
                for index in numba.prange(worker_count):
                    _run_worker(
                        kernels_ptr,
                        calls_ptr,
                        call_count,
                        per_image,
                        spaces_ptr,
                        image_count,
                        numba.int64(index),
                        worker_count,
                    )
        calls_ptr = numba.int64(calls.ctypes.data)
        state_ptr = numba.int64(task_states.ctypes.data)
        if task_workers <= 1 or not use_thread_pool:
            _run_tasks(kernels_ptr, calls_ptr, tasks, state_ptr, spaces_ptr, numba.int64(0))
        else:
            for index in numba.prange(task_workers):
                _run_tasks(kernels_ptr, calls_ptr, tasks, state_ptr, spaces_ptr, numba.int64(index))
        return source_hash

    torch_thread_count = torch.get_num_threads()
    table, integer = types.int64[:, ::1], types.int64
    signature = (integer, table, table, table, integer, integer, table, types.int64[::1], integer, types.boolean)
    dispatcher = compile_with_cache(numba.njit, signature, run_stages, parallel=True, nogil=True)
    numba.get_num_threads()  # starts the pool, which resets the OpenMP thread count that PyTorch shares
    torch.set_num_threads(torch_thread_count)
    return dispatcher


def execute_stages(
    calls: np.ndarray,
    stages: np.ndarray,
    spaces: np.ndarray,
    batch_size: int,
    thread_count: int,
    tasks: np.ndarray,
    task_workers: int,
) -> None:
    """Runs stages in order, with a barrier after each, and then any tasks.

    Args:
        calls: For each call, its opcode and then an (address space, offset) pair for each argument.
        stages: For each stage, (first call, call count, `ParallelMode`).
        spaces: For each address space, (base address, image stride, worker stride).
        batch_size: The number of images.
        thread_count: The maximum number of workers.
        tasks: For each task, its first call, its call count, its preferred worker, the earlier tasks that it
            waits for, and then -1.
        task_workers: The number of workers that run the tasks, or 0 if there are none.
    """
    task_arguments = (tasks, np.full(len(tasks), _PENDING, np.int64), task_workers)
    with fork_lock:  # Numba's fallback thread pool also aborts when two threads enter it at once
        run_stages = compile_interpreter()
        kernels_ptr = compile_kernels().address
        use_thread_pool = thread_count > 1 and request_thread_pool()
        if use_thread_pool:
            numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
        run_stages(kernels_ptr, calls, stages, spaces, batch_size, thread_count, *task_arguments, use_thread_pool)
