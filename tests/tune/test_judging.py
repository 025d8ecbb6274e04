"""The leaders of each task are judged inside the whole workload."""

from dataclasses import replace

import numpy as np
import pytest

from compiler import pipeline
from compiler.options import Options
from compiler.pipeline import Progress, TaskInfo, TaskState, Trial
from compiler.schedule import Schedule
from compiler.tune import effects, judging, policy
from compiler.tune.effects import Effect

CALLS, SIZES = ["a", "b", "fixed", "a", "b", "fixed", "b"], {"a": 3, "b": 4}
OWN = {"a": [2.0, 1.9, 2.0], "b": [1.0, 1.0, 1.1, 0.95], "fixed": [3.0]}
SLOWS_THE_NEXT = {("b", 3): 0.2}
LAYERS = """
x, v, w = te.placeholder((48, 96), name="x"), te.placeholder((80, 96), name="v"), te.placeholder((96, 80), name="w")
y = topi.nn.dense(topi.nn.relu(topi.nn.dense(x, v)), w)
"""


def simulated(mixtures, noise):
    """The machine drifts by a third, and now and then a call is interrupted."""
    rng, rows = np.random.default_rng(0), []
    for number, mixture in enumerate(mixtures):
        picks = [(key, mixture.get(key, 0)) for key in CALLS]
        times = [OWN[key][pick] + SLOWS_THE_NEXT.get(before, 0) for (key, pick), before in zip(picks, [None, *picks])]
        pace = 1 + noise * (15 * np.sin(number / 9) + rng.standard_normal(len(times)))
        rows.append([*(times * pace + 5 * (rng.random(len(times)) < 0.01)), 0])
    return np.array(rows)


@pytest.mark.parametrize("whole", [False, True])
def test_each_contenders_effect_is_found_through_drift_and_interruptions(whole):
    mixtures = effects.mixtures(SIZES, 120)
    times = simulated(mixtures, 0.0003 if whole else 0.01)
    times[:, -1] = times.sum(1) * whole
    found = effects.effects(CALLS, SIZES, mixtures, times)
    for key, truth in {"a": [0, -0.2, 0], "b": [0, 0, 0.3, 0.25]}.items():
        assert all(abs(effect.ms - ms) <= 3 * effect.error < 0.3 for effect, ms in zip(found[key], truth, strict=True))
    assert effects.effects(CALLS, SIZES, mixtures[:9], times[:9]) == {}


def schedule(n):
    return Schedule("w", "t", "map", {"n": n})


def task(*times, **state):
    info = TaskInfo("w", "w", 2, (), "", 1, 1, ("map",), schedule(0), 1.0, 0.0)
    return Progress(info, TaskState(**state), [Trial(schedule(n), "ok", "time", ms) for n, ms in enumerate(times)])


@pytest.mark.parametrize(
    ("challenger", "default", "winner", "default_ms"),
    [(-0.4, 0.2, 2, 1.3), (-0.1, 0.2, 1, 1.1), (-0.1, -0.05, 0, 1.0), (0.4, 0.2, 1, 1.1)],
)
def test_the_incumbent_stays_unless_it_is_clearly_beaten_or_the_default_is_no_worse(
    challenger, default, winner, default_ms
):
    before = task(1.5, 1.0, 1.1, 5.0)
    field = judging.contenders(before)
    assert field == [schedule(1), schedule(2), schedule(0)]
    results = list(zip(field, [Effect(0, 0), Effect(challenger, 0.1), Effect(default, 0.1)]))
    after = replace(before, trials=[*before.trials, *judging.verdict(before, results, calls=2)])
    assert (after.schedule, after.best_ms, after.spent) == (schedule(winner), 1.0, 4)
    assert after.times[schedule(0).id] == pytest.approx(default_ms)
    assert policy.judges([before]) and not policy.judges([after])


@pytest.mark.parametrize(("default_ms", "enters"), [(2.1, True), (4.0, True), (50.0, False)])
def test_a_default_that_may_have_been_timed_in_a_busy_moment_is_judged_too(default_ms, enters):
    assert (schedule(0) in judging.contenders(task(default_ms, 1.0))) == enters


def test_a_pin_has_no_challengers():
    assert judging.contenders(task(1.0, 1.1, pinned=schedule(1))) == [schedule(1)]


def test_a_workload_of_several_calls_is_judged_whole(placement, tmp_path, monkeypatch):
    monkeypatch.setattr(judging, "MARGIN", 1e3)
    monkeypatch.setattr(judging, "MOST_RUNS", 40)
    monkeypatch.setattr(policy, "LEAST_JUDGING_SECONDS", 100)
    (tmp_path / "layers.py").write_text(LAYERS)
    for name, shape in {"v": (80, 96), "w": (96, 80)}.items():
        np.save(tmp_path / f"{name}.npy", np.ones(shape, np.float32))
    options = Options(constants={name: tmp_path / f"{name}.npy" for name in "vw"})
    prepared = pipeline.prepare(tmp_path / "layers.py", options, placement.target)
    run = pipeline.LocalRun(prepared.tasks, pipeline.starting_states(prepared)[0], prepared.graphs)
    run.tune(placement.target, placement.device, 4, None)
    contested = [one for one in run.progress if one.spent > 1]
    assert sum(one.spent for one in run.progress) == 4 and contested
    for one in contested:
        judged = [trial.schedule for trial in one.trials if trial.purpose == "in-model"]
        assert judged[0] == one.schedule and one.info.default in judged
