"""The steps of a run, in order. Whatever passes between them is a stored record, or a cache.

    reading = read(path, options, devices)                    # any process; also verifies the file's own schedule
    target, notes = resolve_target(options, device)
    prepared = prepare(path, options, target)                 # raises Rejected; go on if prepared.ok
    states, findings = starting_states(prepared, recall)
    with Tuner(target, device) as tuner:                      # any node, any number of slices
        for key, limit in allot(progress, left).items():
            search = tuner.search(task, state, trials)
            for trial in search.run(limit, seconds): ...      # store each, and search.state
        verdicts = tuner.judge(graphs, progress, seconds)     # if policy.judges says so; store each trial
        for trial in search.retime(): ...                     # with no verdicts, for each task of policy.to_retime
    automatic = search_automatic(prepared, trials, device)    # if policy.automatic_trials says so
    report = build(prepared, progress, out, device, findings, automatic)

`check` and `tune` take these steps on one machine, and a server's workers take them one job at a time. What both
have to decide on the way is in `compiler.tune.policy`.
"""

from compiler.frontend import Reading
from compiler.pipeline.automatic import Automatic, search_automatic
from compiler.pipeline.building import build, check_destination
from compiler.pipeline.diagnosis import read
from compiler.pipeline.local import Observer, check, tune
from compiler.pipeline.preparing import prepare, starting_states, unmeasured
from compiler.pipeline.replaying import replay, reproducer
from compiler.tune.budget import allot
from compiler.tune.failures import BrokenNode
from compiler.tune.local_run import LocalRun
from compiler.tune.placement import Placement, place, resolve_target
from compiler.tune.prepared import Prepared
from compiler.tune.progress import Progress, summarise
from compiler.tune.records import TaskState, Trial
from compiler.tune.search import Search, Tuner
from compiler.tune.task import Task, TaskInfo

__all__ = [
    "Automatic",
    "BrokenNode",
    "LocalRun",
    "Observer",
    "Placement",
    "Prepared",
    "Progress",
    "Reading",
    "Search",
    "Task",
    "TaskInfo",
    "TaskState",
    "Trial",
    "Tuner",
    "allot",
    "build",
    "check",
    "check_destination",
    "place",
    "prepare",
    "read",
    "replay",
    "reproducer",
    "resolve_target",
    "search_automatic",
    "starting_states",
    "summarise",
    "tune",
    "unmeasured",
]
