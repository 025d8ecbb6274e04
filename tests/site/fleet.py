"""Real workers on simulated devices. Nothing is compiled or run: each schedule has a time that follows from its id."""

import json
import uuid
from contextlib import contextmanager
from dataclasses import replace

from compiler import pipeline, runtime
from compiler.findings import Code, Rejected, finding
from compiler.measure import rungs
from compiler.pipeline import building
from compiler.report import Comparison
from compiler.targets.profiles import PROFILES
from compiler.tune import ranking
from compiler.tune.progress import calls_at
from compiler.tune.records import Trial
from compiler.tune.schedules_file import SchedulesFile
from tasks import kept_code, recovery
from tasks.worker import Worker
from tests import work

NODES = {"north": "avx2", "south": "avx2", "gpu": "t4"}
POINTS_A_FAMILY = 3
LINKED = 1.1  # an artifact's time over the sum of its tasks'
_kept = {}


def _once(key, make):
    if key not in _kept:
        _kept[key] = make()
    return _kept[key]


def time_ms(schedule):
    return 1 + int(schedule.id, 16) % 900 / 100


class Fleet:
    def __init__(self):
        self.workers = {}
        self.meanwhile = lambda: None  # Called in the middle of each trial and build.
        self.fails = lambda: False  # Whether the next trial gives a wrong answer.
        self.slowdown = 1  # of the last check

    def join(self, name="north"):
        target = PROFILES[NODES[name]]
        self.workers[name] = Worker(replace(work.hardware(), id=target.kind, target=target), name)

    def leave(self, name="north"):
        self.workers.pop(name).close()

    def work(self, *runs):
        """Do every job that can be done, and bring `runs` up to date."""
        while any(worker.do_next_job() for worker in self.workers.values()):
            pass
        for run in runs:
            run.refresh_from_db()

    def build(self, prepared, progress, out, device, findings=(), automatic=None):
        report = building.compile_chosen(prepared, progress, findings)[1]
        self.meanwhile()
        if not report.ok:
            return report
        checks = []
        for size, dims in enumerate(rungs.typical(prepared.graphs) if device else ()):
            total = sum(calls_at(row, size) * time_ms(task.schedule) for row, task in zip(report.tasks, progress))
            checks.append(Comparison("NumPy", dims, "generated", (), LINKED * self.slowdown * total))
        out.mkdir()
        manifest = {"build": uuid.uuid4().hex, "latencies": [check.latency_ms for check in checks]}
        ports = {"inputs": prepared.graphs[0].inputs, "outputs": prepared.graphs[0].outputs}
        for side, listed in ports.items():
            manifest[side] = [{"name": one.name, "dtype": one.buffer.dtype.value, "shape": one.shape} for one in listed]
        (out / "manifest.json").write_text(json.dumps(manifest))
        (out / "schedules.json").write_text(json.dumps(SchedulesFile.of(progress, prepared.target).to_json()))
        if not device:
            return replace(report, findings=(*report.findings, finding(Code.NEVER_RUN, "", "", severity="note")))
        return replace(report, ran=True, comparisons=tuple(checks), latency_ms=checks[0].latency_ms)


class Search:
    """Tries a few schedules of each family, the default first."""

    def __init__(self, fleet, target, task, state, trials):
        self.fleet, self.state, self.tried = fleet, state, {trial.schedule.id for trial in trials}
        space = _once((task.info.key, target.key), lambda: ranking.points_of(task.kernel, target))
        families = [[p.schedule for p in space if p.schedule.family == name] for name in task.info.families]
        self.default = task.info.default
        self.schedules = [self.default, *(one for alike in families for one in alike[:POINTS_A_FAMILY])]

    def run(self, limit, seconds, stop):
        for _ in range(limit):
            allowed = [self.state.pinned] if self.state.pinned else self.schedules
            left = [one for one in allowed if one.id not in self.tried and one.family not in self.state.excluded]
            if not left:
                self.state = replace(self.state, exhausted=True)
            if not left or stop():
                return
            self.tried.add(left[0].id)
            yield self.measure(left[0], "default" if left[0] == self.default else "search")

    def retime(self):
        return iter(())

    def measure(self, schedule, purpose="requested"):
        self.fleet.meanwhile()
        if self.fleet.fails():
            return Trial(schedule, "wrong", "compare", None, purpose, "Wrong answer", "", "compare:wrong", "bug")
        return Trial(schedule, "ok", "time", time_ms(schedule), purpose, estimate_ms=time_ms(schedule) / 2)


@contextmanager
def simulated_fleet(monkeypatch):
    fleet, read, prepare, handle = Fleet(), pipeline.read, pipeline.prepare, recovery.handle

    class Tuner:
        def __init__(self, target, device):
            self.target = target

        def search(self, task, state, trials, prior):
            return Search(fleet, self.target, task, state, trials)

        def judge(self, graphs, progress, seconds, stop):
            return {}

        def close(self):
            pass

    def read_once(path, options, *more):
        key = (path.read_bytes(), repr(replace(options, target="", trials=None)))
        return _once(key, lambda: read(path, options, *more))

    def prepare_once(path, options, target, **more):
        key = (path.read_bytes(), repr(replace(options, target="", trials=None)), target.key)
        return replace(_once(key, lambda: prepare(path, options, target, **more)), options=options)

    def fail(job, device, error):
        if not isinstance(error, Rejected):
            raise error
        handle(job, device, error)

    for name, fake in {"Tuner": Tuner, "build": fleet.build, "read": read_once, "prepare": prepare_once}.items():
        monkeypatch.setattr(pipeline, name, fake)
    monkeypatch.setattr(runtime, "self_test", lambda device: None)
    monkeypatch.setattr(kept_code, "make", lambda run, task: [])
    monkeypatch.setattr(recovery, "handle", fail)  # Only a workload's own fault is cause for a step to raise.
    try:
        yield fleet
    finally:
        for name in list(fleet.workers):
            fleet.leave(name)
