import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from timm_hdarts.training.timed_classification import DeadlineSchedule


def simulate_run(schedule, get_step_seconds):
    """Returns the progress of each step, and the time at which the last one ends."""
    now, progress = 0.0, []
    while len(progress) < schedule.total_steps:
        progress.append(schedule.advance(len(progress), now))
        now += get_step_seconds(now)
    return progress, now


def test_without_deadline_progress_is_uniform():
    progress, _ = simulate_run(DeadlineSchedule(10, math.inf, 0), lambda now: 1)
    assert progress == pytest.approx([step / 10 for step in range(10)])


def test_reserved_steps_end_the_run_early():
    assert simulate_run(DeadlineSchedule(1000, 100, 20), lambda now: 1)[1] == 80


@settings(max_examples=20)
@given(slowdown=st.floats(0.25, 4), change_time=st.floats(0, 500))
def test_schedule_ends_at_the_deadline_when_the_speed_changes(slowdown, change_time):
    schedule = DeadlineSchedule(10**6, 600, 0)
    progress, end_time = simulate_run(schedule, lambda now: 0.5 * (slowdown if now > change_time else 1))
    assert end_time == pytest.approx(600, abs=2.1)
    assert progress == sorted(progress) and progress[-1] > 0.95 and schedule.progress == pytest.approx(1)
