"""Groups the tasks of a pass into waves that depend only on earlier waves, and tracks buffer lifetimes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from timm_hdarts.backends.compiler.layout import round_up
from timm_hdarts.backends.compiler.memory_planner import Buffer, Lifetime, plan_memory

AddressSpace = Literal[
    "activation",  # in the storage dtype; saved for the backward pass
    "grad",  # gradients of activations, in the storage dtype
    "param",  # packed weights and BatchNorm coefficients, in float32
    "weight",  # a copy of "param" in the storage dtype, for matrix products
    "workspace",  # float32 partial sums and parameter gradients
    "coefficient",  # the sum coefficients, as [coefficient][image]
    "state",  # the model's flattened tensors, followed by scalar constants
]
Options = Mapping[str, Any]  # a kernel's compile-time arguments and launch options

_DESCRIPTOR_ALIGNMENT = 4  # int32 fields, so that every table starts at a multiple of 16 bytes


class BufferView(NamedTuple):
    """An offset into a buffer. All sizes and offsets are in vectors of `LANES` values."""

    buffer: Buffer[AddressSpace]
    offset: int = 0

    def add_offset(self, offset: int) -> "BufferView":
        """Returns the view that starts `offset` vectors later."""
        return BufferView(self.buffer, self.offset + offset)

    @property
    def absolute_offset(self) -> int:
        """The offset in the address space. It is valid only after memory planning."""
        return self.buffer.offset + self.offset


Field = BufferView | int


class Launch(NamedTuple):
    """One launch of `kernel`. `descriptors` has one row for each task."""

    kernel: Any
    options: Options
    grid: tuple[int, int, int]
    descriptors: np.ndarray


def allocate_buffer(space: AddressSpace, size: int) -> BufferView:
    """Returns a new buffer of `size` vectors in `space`, which the memory planner locates later."""
    return BufferView(Buffer(space, size))


class Scheduler:
    """Assigns each task to the earliest possible wave. Equal tasks in a wave share one launch.

    Args:
        phases: Groups of kernels. Waves cycle through them, so that the tasks of a kernel merge into few launches.
    """

    def __init__(self, *phases: Sequence[Any]) -> None:
        self._kernel_phases = {kernel: phase for phase, kernels in enumerate(phases) for kernel in kernels}
        self._phase_count = len(phases)
        self._waves: dict[int, dict[Any, list[Sequence[Field]]]] = defaultdict(lambda: defaultdict(list))
        self._last_writes: dict[Buffer[AddressSpace], int] = {}
        self.lifetimes: dict[Buffer[AddressSpace], Lifetime] = {}  # in waves; -1 for a buffer written before the pass

    @property
    def wave_count(self) -> int:
        return max(self._waves, default=-1) + 1

    def add_task(
        self,
        kernel: Any,
        options: Options,
        grid: tuple[int, int],
        descriptor: Sequence[Field],
        outputs: Sequence[Field],
        min_wave: int = 0,
    ) -> None:
        """Schedules a task after all earlier tasks that write a buffer that it reads.

        Args:
            kernel: The Triton kernel.
            options: Its compile-time arguments and launch options.
            grid: The first two grid dimensions. The third indexes the tasks of a launch.
            descriptor: The fields of the task.
            outputs: The fields that the task writes. It reads all other buffers in `descriptor`.
            min_wave: The earliest wave for the task.
        """
        views = [field for field in descriptor if isinstance(field, BufferView)]
        wave = max([min_wave, *(self._last_writes.get(view.buffer, -1) + 1 for view in views if view not in outputs)])
        wave += (self._kernel_phases[kernel] - wave) % self._phase_count
        self._waves[wave][kernel, tuple(options.items()), grid].append(descriptor)
        for view in views:
            first_use, last_use = self.lifetimes.get(view.buffer, (wave if view in outputs else -1, wave))
            self.lifetimes[view.buffer] = min(first_use, wave), max(last_use, wave)
            if view in outputs:
                self._last_writes[view.buffer] = max(wave, self._last_writes.get(view.buffer, -1))

    def plan_space(self, space: AddressSpace, live_out: Iterable[Buffer[AddressSpace]] = ()) -> int:
        """Sets the offsets of the buffers in an address space, and returns its size.

        Args:
            space: The address space.
            live_out: The buffers that are read after the pass, whose memory must not be reused.
        """
        end = self.wave_count
        extended = {buffer: (self.lifetimes.get(buffer, (-1,))[0], end) for buffer in live_out}
        return plan_memory(self.lifetimes | extended, space)

    def build_launches(self) -> list[list[Launch]]:
        """Returns the launches of each wave. All address spaces must have been planned."""
        return [
            [
                Launch(kernel, dict(options), (grid[0], grid[1], len(tasks)), _pack_descriptors(tasks))
                for (kernel, options, grid), tasks in self._waves[wave].items()
            ]
            for wave in sorted(self._waves)
        ]


def _pack_descriptors(descriptors: Sequence[Sequence[Field]]) -> np.ndarray:
    table = np.zeros((len(descriptors), round_up(max(map(len, descriptors)), _DESCRIPTOR_ALIGNMENT)), np.int32)
    for row, fields in zip(table, descriptors, strict=True):
        row[: len(fields)] = [field.absolute_offset if isinstance(field, BufferView) else field for field in fields]
    return table
