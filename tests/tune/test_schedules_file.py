"""schedules.json, inspection and the task's cache."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from compiler import pipeline
from compiler.findings import Rejected
from compiler.inspection import inspect
from compiler.pipeline import Progress, Task, TaskState
from compiler.targets.profiles import PROFILES
from compiler.tune.schedules_file import SchedulesFile
from tests.support import ROOT


@pytest.fixture(scope="module")
def pinned(dense):
    (task,) = dense.tasks
    state = TaskState(pinned=task.info.defaults[-1], excluded=(task.info.default.family,))
    return json.dumps(SchedulesFile.of([Progress(task.info, state)], dense.target).to_json())


def replayed(prepared, document, folder):
    (folder / "given.json").write_text(document if isinstance(document, str) else json.dumps(document))
    options = replace(prepared.options, schedules=folder / "given.json")
    states, findings = pipeline.starting_states(replace(prepared, options=options))
    return next(iter(states.values())), findings


def test_pins_and_exclusions_survive_the_file(dense, pinned, tmp_path):
    state, findings = replayed(dense, pinned, tmp_path)
    info = dense.tasks[0].info
    assert (state.pinned, state.excluded, findings) == (info.defaults[-1], (info.default.family,), [])


@pytest.mark.parametrize(
    ("change", "says"),
    [
        (lambda task: task["schedule"].update(version=99), "version 99"),
        (lambda task: task["schedule"]["knobs"].update(unroll=999), "no such combination"),
        (lambda task: task["schedule"].update(family="gone"), "'gone' does not take"),
        (lambda task: task["schedule"].update(workload="0") or task.update(signature="int8[3]"), "is for int8[3]"),
        (lambda task: task["schedule"].update(workload="0") or task.update(name="z"), "no schedule for it"),
    ],
)
def test_a_mismatch_says_what_differs_and_falls_back(dense, pinned, tmp_path, change, says):
    document = json.loads(pinned)
    change(document["tasks"][0])
    state, (found,) = replayed(dense, document, tmp_path)
    assert (found.code, found.severity, found.task) == ("schedule-mismatch", "warning", "y")
    assert says in found.message
    assert pipeline.summarise([Progress(dense.tasks[0].info, state)]).tasks[0].origin == "fallback"


def test_another_target_is_named(dense, pinned, tmp_path):
    _, findings = replayed(replace(dense, target=replace(dense.target, threads=3)), pinned, tmp_path)
    assert "threads 1 there and 3 here" in findings[0].message


@pytest.mark.parametrize("text", ["", "[]", "[" * 100_000, '{"format": "tuneyard-schedules", "version": 2}'])
def test_a_file_that_is_not_ours_is_refused(dense, tmp_path, text):
    with pytest.raises(Rejected, match="cannot be read"):
        replayed(dense, text, tmp_path)


JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_any_damage_gives_a_state_or_a_finding(dense, pinned, tmp_path_factory, data):
    document = json.loads(pinned)
    task = document["tasks"][0]
    part = data.draw(st.sampled_from([document, document["target"], task, task["schedule"], task["schedule"]["knobs"]]))
    part[data.draw(st.sampled_from(sorted(part)))] = data.draw(JUNK)
    try:
        state, _ = replayed(dense, document, tmp_path_factory.getbasetemp())
    except Rejected as rejected:
        assert rejected.findings[0].code == "schedule-mismatch"
    else:
        assert inspect(dense.tasks[0], dense.target, state.start).source


def test_a_stored_schedule_gives_the_same_source_in_a_new_process(dense, dense_file, pinned, tmp_path):
    (tmp_path / "schedules.json").write_text(pinned)
    program = """
import sys
from pathlib import Path
from compiler import inspection, options, pipeline
asked = options.Options(threads=1, schedules=Path(sys.argv[2]))
target = pipeline.place(asked, must_measure=False).target
prepared = pipeline.prepare(Path(sys.argv[1]), asked, target)
(state,) = pipeline.starting_states(prepared)[0].values()
print(*[line.text for line in inspection.inspect(prepared.tasks[0], target, state.start).source], sep="\\n")
assert not {"django", "celery", "xgboost", "onnx"} & set(sys.modules)
"""
    command = [sys.executable, "-c", program, dense_file, tmp_path / "schedules.json"]
    theirs = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=True).stdout.splitlines()
    (task,) = dense.tasks
    assert theirs == [line.text for line in inspect(task, dense.target, task.info.defaults[-1]).source]


@pytest.mark.parametrize(("profile", "language"), [("neon", "llvm"), ("t4", "cuda"), ("mali", "opencl")])
def test_a_cached_task_is_inspected_for_any_target(dense, profile, language):
    seen = inspect(Task.from_blob(dense.tasks[0].to_blob()), PROFILES[profile], assemble=True)
    assert (seen.language, bool(seen.assembly), seen.findings) == (language, language != "opencl", ())
    assert 6 in {line.line for line in seen.ir}
    assert all(1 <= line.ir_line <= len(seen.ir) for line in seen.source if line.ir_line)
    assert seen.schedule.family in seen.choices
    json.dumps(seen.to_json(), allow_nan=False)


def test_bad_knobs_come_back_with_the_nearest_that_fit(dense):
    (task,) = dense.tasks
    default = task.info.default
    as_text = {name: str(value) for name, value in default.knobs.items()}
    assert inspect(task, dense.target, replace(default, knobs=as_text)).schedule == default
    knob = next(name for name, value in default.knobs.items() if type(value) is int)
    seen = inspect(task, dense.target, replace(default, knobs={knob: 10**6}))
    assert [found.code for found in seen.findings] == ["schedule-mismatch"]
    assert seen.kernel and not seen.ir
    assert not inspect(task, dense.target, seen.nearest).findings


def test_a_stale_or_damaged_cache_is_discarded(dense):
    blob = dense.tasks[0].to_blob()
    assert Task.from_blob(blob).kernel.hash == dense.tasks[0].info.key
    assert Task.from_blob(b"x" + blob) is Task.from_blob(blob[:-9]) is None
