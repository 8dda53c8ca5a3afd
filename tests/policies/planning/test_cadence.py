"""When a save is due."""

from tierctl.policies.config.units import Interval
from tierctl.policies.planning.cadence import Cadence


def saves(cadence, steps):
    made = []
    for step in steps:
        if cadence.is_due(step, now=step):
            cadence.reset(step, now=step)
            made.append(step)
    return made


def test_saves_by_step_fall_on_the_multiples():
    assert saves(Cadence(Interval(steps=10), 0), range(35)) == [10, 20, 30]


def test_a_loop_that_skips_the_multiple_saves_just_past_it():
    assert saves(Cadence(Interval(steps=10), 0), range(0, 35, 4)) == [12, 20, 32]


def test_steps_that_come_again_after_going_back_are_saved_again():
    assert saves(Cadence(Interval(steps=10), 0), [*range(31), *range(11, 31)]) == [10, 20, 30, 20, 30]


def test_saves_by_time_count_from_the_last_save():
    assert saves(Cadence(Interval(seconds=10), 0), range(0, 40, 4)) == [12, 24, 36]


def test_a_save_stays_due_until_it_is_made():
    cadence = Cadence(Interval(steps=10), 0)
    assert [cadence.is_due(step, 0) for step in (9, 10, 11)] == [False, True, True]
