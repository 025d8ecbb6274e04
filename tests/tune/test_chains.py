"""A chain is a task like any other, and what was stored for its links before it was one still applies."""

import json
from dataclasses import replace

import pytest

from compiler import pipeline
from compiler.inspection import inspect
from compiler.options import Options
from compiler.pipeline import Progress, TaskState, Trial
from compiler.schedule import separate
from compiler.targets.profiles import PROFILES
from compiler.tune import reuse
from compiler.tune.remembered import RememberedFolder
from compiler.tune.schedules_file import Entry, SchedulesFile
from tests import later_compiler

ATTENTION = """
q, k, v = (te.placeholder((2, 48, 16), name=name) for name in "qkv")
y = topi.nn.batch_matmul(topi.nn.softmax(topi.nn.batch_matmul(q, k)), topi.transpose(v, (0, 2, 1)))
"""
TARGET, OPTIONS = PROFILES["avx2"], Options(target="avx2")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("chains") / "attention.py"
    path.write_text(ATTENTION)
    return path


@pytest.fixture(scope="module")
def prepared(path):
    return pipeline.prepare(path, OPTIONS, TARGET)


@pytest.fixture(scope="module")
def links(path):
    """As an earlier compiler tuned them: none to its default."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        later_compiler.before_chains(monkeypatch)
        tasks = pipeline.prepare(path, OPTIONS, TARGET).tasks
    return [Progress(task.info, TaskState(), [Trial(task.info.defaults[-1], "ok", "time", 1.0)]) for task in tasks]


def knobs(links):
    return separate.knobs_of([link.schedule for link in links])


def test_a_file_of_links_is_given_with_its_pin_and_no_warning(path, links, tmp_path):
    pinned = [replace(links[0], state=TaskState(pinned=links[0].schedule)), *links[1:]]
    (tmp_path / "links.json").write_text(json.dumps(SchedulesFile.of(pinned, TARGET).to_json()))
    report = pipeline.check(path, replace(OPTIONS, schedules=tmp_path / "links.json"))
    (task,) = report.tasks
    assert (task.origin, task.family, task.knobs, report.findings) == ("pinned", "separate", knobs(links), ())


def test_knobs_that_a_changed_kernel_no_longer_has_give_way_to_the_nearest(prepared, links):
    was = links[0].schedule
    gone = replace(was, workload="another layout", knobs={**was.knobs, "unroll": 7})
    stored = [Progress(replace(links[0].info, key=gone.workload), TaskState(pinned=gone)), *links[1:]]
    (progress,), findings = reuse.continued(prepared.tasks, TARGET, stored)
    assert (progress.state.pinned.knobs, progress.best_ms, findings) == (knobs(links), None, [])


def test_links_are_remembered_only_all_together(prepared, links, tmp_path):
    memory, origins = RememberedFolder(tmp_path, "device"), []
    for link in links:
        memory.remember(link)
        (state,) = pipeline.starting_states(prepared, memory.recall)[0].values()
        origins.append(state.origin)
    assert origins == ["default", "default", "remembered"] and state.start.knobs == knobs(links)


def test_a_stored_run_of_links_keeps_its_schedules_and_times_and_can_go_on(prepared, links):
    (progress,), findings = reuse.continued(prepared.tasks, TARGET, links)
    assert (progress.schedule.knobs, progress.choice[1], progress.best_ms, findings) == (knobs(links), "tuned", 3, [])
    assert [reuse.task_for(Entry.of(link), prepared.tasks, TARGET).info.key for link in links] == [
        link.info.key for link in links
    ]


def test_an_exclusion_reaches_the_links(path):
    report = pipeline.check(path, replace(OPTIONS, exclude=("attention", "contract")))
    (task,) = report.tasks
    assert (task.family, report.findings) == ("separate", ()) and "contract" not in task.knobs.values()
    prepared = pipeline.prepare(path, replace(OPTIONS, exclude=("row",)), TARGET)
    (state,), info = pipeline.starting_states(prepared)[0].values(), prepared.tasks[0].info
    fast = Trial(next(one for one in info.defaults if one.uses(["row"])), "ok", "time", 0.1)
    assert Progress(info, state, [fast]).schedule == info.default


def test_the_explorer_completes_each_link_and_offers_its_whole_space(prepared):
    (task,) = prepared.tasks
    seen = inspect(task, TARGET, replace(task.info.default, family="separate", knobs={"0.family": "map"}))
    assert seen.source and seen.estimate_ms and not seen.findings
    assert seen.schedule.families == {"separate", "map", "row", "contract"} and "0.rows" in seen.choices["separate"]
    assert task.info.signature.startswith("2x48x48 over 16, then 96 over 48, then ")
