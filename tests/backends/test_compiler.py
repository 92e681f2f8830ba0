"""The memory planner and the channel layout that both targets share."""

import random
from itertools import combinations

import pytest

from timm_hdarts.backends.compiler.ir import TensorNode
from timm_hdarts.backends.compiler.layout import ChannelLayout
from timm_hdarts.backends.compiler.memory_planner import Buffer, plan_memory


def test_plan_memory_reuses_a_range_only_after_its_last_use():
    first, second, third, other_space = Buffer("a", 10), Buffer("a", 10), Buffer("a", 10), Buffer("b", 10, offset=7)
    lifetimes = {first: (0, 1), second: (1, 2), third: (2, 3), other_space: (0, 3)}
    assert plan_memory(lifetimes, "a", alignment=16) == 32
    assert [buffer.offset for buffer in lifetimes] == [0, 16, 0, 7]


@pytest.mark.parametrize("seed", range(5))
def test_larger_ranges_are_reused_without_overlap(seed):
    rng = random.Random(seed)
    lifetimes = {Buffer("a", rng.randint(1, 200 - step)): (step, step + rng.randrange(9)) for step in range(150)}
    exact_size, size = plan_memory(lifetimes, "a"), plan_memory(lifetimes, "a", reuse_larger=True)
    assert max(buffer.offset + buffer.size for buffer in lifetimes) <= size < exact_size / 2
    for (first, (_, last_use)), (second, (first_use, _)) in combinations(lifetimes.items(), 2):
        is_disjoint = first.offset + first.size <= second.offset or second.offset + second.size <= first.offset
        assert is_disjoint or last_use < first_use


@pytest.mark.parametrize(("lanes", "block_count", "second_segment_start"), [(8, 6, 24), (16, 4, 32)])
def test_layout_pads_each_segment_to_whole_blocks(lanes, block_count, second_segment_start):
    layout, inputs = ChannelLayout(lanes), [TensorNode((18,), 4, 4), TensorNode((18,), 4, 4)]
    concat = TensorNode((18, 18), 4, 4, concat_inputs=inputs)
    assert layout.count_channel_blocks(concat) == block_count
    assert layout.compute_concat_offsets(concat) == {inputs[0]: 0, inputs[1]: block_count // 2}
    expected = [*range(18), *range(second_segment_start, second_segment_start + 18)]
    assert layout.compute_channel_indices(concat).tolist() == expected
