"""Ranking, budget and the choice of the best, on made-up times."""

import itertools
import math
import random
import statistics

from compiler.options import Options
from compiler.pipeline import Progress, TaskInfo, TaskState, Trial, allot
from compiler.schedule import Schedule
from compiler.tune import failures
from compiler.tune.policy import trial_budget
from compiler.tune.ranking import Ranker, make_point


def schedule(family="map", workload="w", **knobs):
    return Schedule(workload, "t", family, knobs)


def chosen(progress):
    return progress.schedule, progress.best_ms


def info(key, estimate=1.0, floor=0.0, count=1):
    return TaskInfo(key, key, count, (), "", 1, 1, ("map",), schedule(n=0), estimate, floor)


def timed(n, time, purpose="search"):
    return Trial(schedule(n=n), "ok", "time", time, purpose)


def trials_to_reach_the_best(seed, prior=()):
    """The estimate knows knob `a`, and is blind to the other three."""
    chance = random.Random(seed)
    grid = list(itertools.product(range(5), repeat=4))
    chance.shuffle(grid)
    ranker = Ranker([make_point(schedule(**dict(zip("abcd", k))), 1 + 0.2 * k[0], {}) for k in grid], str(seed))
    trials, seen = [], set()
    while True:
        for point in ranker.propose(6, trials, seen, prior):
            assert point.id not in seen
            seen.add(point.id)
            trials.append(measured(point))
            if trials[-1].time_ms == 1:
                return len(trials)


def measured(point):
    a, b, c, d = point.schedule.knobs.values()
    time = (1 + 0.2 * a) * (1 + 0.3 * abs(b - 3)) * (1 + 0.2 * abs(c - 1)) * (1 + 0.1 * d)
    return Trial(point.schedule, "ok", "time", time, estimate_ms=point.estimate_ms, features=point.features)


def test_the_model_finds_what_the_estimate_is_blind_to_and_other_tasks_help():
    alone = statistics.mean(trials_to_reach_the_best(seed) for seed in range(5))
    assert alone < 32  # the estimate alone needs 63 on average, and chance 313
    grid = random.Random(0).sample(list(itertools.product(range(5), repeat=4)), 300)
    prior = [measured(make_point(schedule(workload="v", **dict(zip("abcd", k))), 1 + 0.2 * k[0], {})) for k in grid]
    assert statistics.mean(trials_to_reach_the_best(seed, prior) for seed in range(5)) < alone


def test_every_task_is_measured_first_and_then_the_budget_follows_the_time_left_to_win():
    fresh = [Progress(info(key, estimate), TaskState()) for key, estimate in [("small", 0.001), ("large", 10)]]
    assert allot(fresh, 100) == {"large": 8, "small": 1}
    assert allot(fresh, 100, busy=["large"]) == {"small": 1}
    tasks = [
        Progress(info("at its ceiling", floor=9.9), TaskState(), [timed(0, 10)]),
        Progress(info("slow once"), TaskState(), [timed(0, 4)]),
        Progress(info("called often", count=12), TaskState(), [timed(0, 1)]),
    ]
    assert list(allot(tasks, 1000)) == ["called often", "slow once", "at its ceiling"]
    assert all(sum(allot(tasks + fresh, left).values()) == left for left in range(12))


def test_the_budget_is_as_given_or_follows_the_tasks():
    assert [trial_budget(Options(trials=n), 30) for n in (0, 5)] == [0, 5]
    assert (trial_budget(Options(), 1), trial_budget(Options(), 3)) == (64, 96)


def test_a_lucky_time_does_not_beat_the_retimed_leaders():
    trials = [timed(1, 1.0), timed(2, 1.01), timed(3, 1.05), timed(1, 1.2, "retime"), timed(2, 1.1, "retime")]
    assert chosen(Progress(info("t"), TaskState(), trials)) == (schedule(n=2), 1.1)
    assert chosen(Progress(info("t"), TaskState(), [*trials, timed(4, 0.9, "requested")]))[1] == 0.9
    assert chosen(Progress(info("t"), TaskState(pinned=schedule(n=3)), trials)) == (schedule(n=3), 1.05)


def test_a_schedule_that_was_wrong_once_is_never_chosen():
    flaky = Trial(schedule(n=1), "wrong", "compare", purpose="retime", blame="bug")
    assert chosen(Progress(info("t"), TaskState(), [timed(1, 1.0), timed(2, math.pi), flaky]))[1] == math.pi


def test_causes_ignore_numbers_and_blame_tells_node_user_and_bug_apart():
    one, other = (failures.cause("error", "load", f"'k{n}' needs {n} bytes at 0x{n}f in /tmp/{n}") for n in (1, 22))
    assert one == other != failures.cause("error", "load", "something else")
    assert failures.blame("map", "run", "failed with CUDA_ERROR_ILLEGAL_ADDRESS", False)[0] == "bug"
    assert failures.blame("manual", "run", "failed with CUDA_ERROR_ILLEGAL_ADDRESS", False)[0] == "user"
    who, repair = failures.blame("manual", "load", "failed with CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", False)
    assert who == "node" and "driver" in repair
