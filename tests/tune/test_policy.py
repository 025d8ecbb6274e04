"""What the command line and the workers both decide."""

import pytest

from compiler.options import Options
from compiler.pipeline import Progress, TaskInfo, TaskState, Trial
from compiler.schedule import Schedule
from compiler.tune import policy
from compiler.tune.schedules_file import Entry


def schedule(n, family="map"):
    return Schedule("w", "t", family, {"n": n})


def task(times, family="map", key="w", count=1, **state):
    info = TaskInfo(key, key, count, (), "", 1, 1, (family,), schedule(0, family), 1.0, 0.0)
    trials = [
        Trial(schedule(n, family), "ok", "time", ms) if ms else Trial(schedule(n), "wrong", "compare", blame="bug")
        for n, ms in times.items()
    ]
    return Progress(info, TaskState(**state), trials)


@pytest.mark.parametrize(
    ("options", "needs_device", "budget_without"),
    [
        (Options(target="t4"), False, 0),
        (Options(target="t4", trials=0, minutes=1), False, 0),
        (Options(target="t4", trials=5), True, 5),
        (Options(target="t4", minutes=1), True, 100_000),
        (Options(target="cuda"), True, 64),
        (Options(target="cuda", trials=0), False, 0),
    ],
)
def test_only_a_profile_with_no_budget_does_without_a_device(options, needs_device, budget_without):
    assert policy.needs_device(options) == needs_device
    assert policy.trial_budget(options, 1, has_device=False) == budget_without


@pytest.mark.parametrize(
    ("progress", "known_ms", "replaces"),
    [
        (task({1: 2.0}), 3.0, True),
        (task({1: 2.0}), 1.0, False),
        (task({1: 2.0}), None, False),
        (task({1: 2.0, 9: 2.5}), 1.0, True),
        (task({1: 2.0, 9: None}), 1.0, True),
        (task({1: 2.0, 9: 2.5}, excluded=("row",)), 1.0, False),
        (task({1: 2.0}, pinned=schedule(1)), 3.0, False),
        (task({1: 2.0}, family="manual"), 3.0, False),
        (task({1: None}), 3.0, False),
    ],
)
def test_what_is_remembered_gives_way_only_to_what_has_beaten_it(progress, known_ms, replaces):
    assert policy.remembers(progress, Entry(schedule=schedule(9), time_ms=known_ms)) == replaces


def test_contested_tasks_are_timed_again_the_weightiest_first():
    tasks = [task({0: 5, 1: 4}, key="slow"), task({0: 9}, key="single"), task({0: 2, 1: 1}, key="often", count=8)]
    assert policy.to_retime(tasks) == ["often", "slow"]
