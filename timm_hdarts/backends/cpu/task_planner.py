"""Plans inference on a single image as tasks that several workers run at once.

A task is one pooling or gate, or one sum or convolution on a band of rows. Independent edges of a cell and the bands
of a large feature map run in parallel, and the arithmetic is that of the batch plan.
"""

import heapq
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

from timm_hdarts.backends.compiler.ir import (
    ConvGroup,
    GlobalPool,
    Graph,
    Operation,
    ParameterSlice,
    TensorNode,
    WeightedSum,
    get_inputs,
)
from timm_hdarts.backends.cpu.calls import Address, Arguments
from timm_hdarts.backends.cpu.emitter import allocate_buffer, count_matrix_inputs
from timm_hdarts.backends.cpu.inference_planner import InferencePlanner, is_sparse, list_bands
from timm_hdarts.backends.cpu.kernels import data_movement
from timm_hdarts.backends.cpu.simd import FLOAT_BYTES
from timm_hdarts.backends.cpu.windows import create_input_windows

MAX_WORKERS = 8  # a cell has few independent edges, and an idle worker spins
_ALL_ROWS = range(sys.maxsize)
_LOCALITY_WEIGHT = 4  # cycles of priority for each input value that the same worker wrote


@dataclass
class _Task:
    emit_calls: Callable[[], object]
    input_sizes: dict[int, int]  # by task, the number of its output values that this task reads
    cost: float  # an estimate in cycles, which affects only the order


class TaskPlanner(InferencePlanner):
    """Emits the forward pass of a graph without batch statistics, for one image.

    Args:
        graph: The graph to plan.
        channels_last: Whether the input and output tensors are in channels-last format.
        worker_count: The number of workers to order the tasks for. Any number can run them.
    """

    def __init__(self, graph: Graph, channels_last: bool, worker_count: int) -> None:
        self._worker_count = worker_count
        self._tasks: list[_Task] = []
        self._producers: dict[TensorNode, dict[int, range]] = {}  # the rows that each task writes
        super().__init__(graph, channels_last)

    def _emit_stage(self, stage: list[Operation]) -> None:
        self._add_task(self._emit_input, 0, [], self.graph.input)
        for operation in stage:
            if isinstance(operation, ConvGroup):
                for conv in operation.convs:
                    self._add_conv_tasks(replace(operation, convs=[conv]))
                continue
            node, inputs = operation.output, get_inputs(operation)
            if not isinstance(operation, WeightedSum):
                emit_calls: Callable[[], object] = partial(list, self._emit_operation(operation))
                pixel_count = (operation.source if isinstance(operation, GlobalPool) else node).pixel_count
                self._add_task(emit_calls, 0.7 * pixel_count * node.channels, inputs, node)
                continue
            for rows in list_bands(node):
                cost = 0.6 * len(rows) * node.width * node.channels
                self._add_task(partial(self._emit_sum, operation, rows), cost, inputs, node, rows, rows)
        self._add_task(self._emit_outputs, 0, self.graph.outputs, None)
        positions: dict[int, int] = {}
        for index, worker in order_tasks(self._tasks, self._worker_count):
            task = self._tasks[index]
            positions[index] = self.assembler.begin_task({positions[other] for other in task.input_sizes}, worker)
            task.emit_calls()

    def _add_task(
        self,
        emit_calls: Callable[[], object],
        cost: float,
        inputs: list[TensorNode],
        output: TensorNode | None,
        input_rows: range = _ALL_ROWS,
        output_rows: range = _ALL_ROWS,
    ) -> None:
        input_sizes = {}
        for source in (source for node in inputs for source in node.concat_inputs or [node]):
            for index, rows in self._producers[source].items():
                row_count = min(rows.stop, input_rows.stop, source.height) - max(rows.start, input_rows.start)
                if row_count > 0:
                    input_sizes[index] = row_count * source.width * source.channels
        if output is not None:
            self._producers.setdefault(output, {})[len(self._tasks)] = output_rows
        self._tasks.append(_Task(emit_calls, input_sizes, cost))

    def _add_conv_tasks(self, group: ConvGroup) -> None:
        (conv,), windows = group.convs, create_input_windows(group)
        node, input_count = conv.output, count_matrix_inputs(group.source, conv) / len(conv.dense_filters)
        tap_count = len(conv.depthwise.taps) if conv.depthwise else 0
        pixel_cost = input_count * (node.channels / (19 if is_sparse(group, node) else 14) + tap_count / 12 + 0.25)
        tap_rows = [row for row, _ in (conv.depthwise.taps if conv.depthwise else group.dense_taps or ())]
        for rows in list_bands(node, windows.padding):
            cost = len(rows) * node.width * pixel_cost + 0.5 * input_count * node.channels
            input_rows = range(
                rows[0] * group.stride[0] + min(tap_rows), rows[-1] * group.stride[0] + max(tap_rows) + 1
            )
            self._add_task(partial(self._emit_band, group, rows), cost, [group.source], node, input_rows, rows)

    def _emit_transposition(self, weight: ParameterSlice, vector_count: int, arguments: Arguments) -> Address:
        """Transposes weights directly before their use, so that they cross the memory bus once.

        A copy that was kept between calls would be no smaller to read, and would miss updates through `Tensor.data`.
        """
        source, packed = self.get_parameter_address(weight), allocate_buffer(vector_count)
        source = source._replace(num_bytes=weight.numel * FLOAT_BYTES, is_weight=True)
        self.emit_call(data_movement.transpose_weights, source, packed, *arguments)
        return packed


def order_tasks(tasks: list[_Task], worker_count: int) -> list[tuple[int, int]]:
    """Returns (task, worker) pairs in starting order.

    An idle worker takes the task with the longest remaining path, with a preference for inputs that it wrote itself.
    """
    path_costs = [task.cost for task in tasks]
    successors: list[list[int]] = [[] for _ in tasks]
    for index, task in reversed(list(enumerate(tasks))):
        for predecessor in task.input_sizes:
            path_costs[predecessor] = max(path_costs[predecessor], tasks[predecessor].cost + path_costs[index])
            successors[predecessor].append(index)
    priorities = [list(path_costs) for _ in range(worker_count)]
    pending_counts = [len(task.input_sizes) for task in tasks]
    ready = [index for index, count in enumerate(pending_counts) if not count]
    running: list[tuple[float, int, int]] = []
    order, time, idle_workers = [], 0.0, list(range(worker_count))
    while ready or running:
        while ready and idle_workers:
            worker, index = max(product(idle_workers, ready), key=lambda pair: priorities[pair[0]][pair[1]])
            ready.remove(index)
            idle_workers.remove(worker)
            order.append((index, worker))
            heapq.heappush(running, (time + tasks[index].cost, index, worker))
        time, finished, worker = heapq.heappop(running)
        idle_workers.append(worker)
        for index in successors[finished]:
            priorities[worker][index] += _LOCALITY_WEIGHT * tasks[index].input_sizes[finished]
            pending_counts[index] -= 1
            if not pending_counts[index]:
                ready.append(index)
    return order
