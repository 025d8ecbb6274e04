"""Any two runs side by side: times for each task, and the findings that went or came."""

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect, render

from compiler.findings import Finding
from compiler.tune.sizes import size_text
from tasks import figures, standing
from tasks.models import Run, Task
from webapp import access, units
from webapp.access import Request
from webapp.views.common import wholes


def _paired(old: list[Task], new: list[Task]) -> list[tuple[Task | None, Task | None]]:
    """The same kernel first, whatever it is called; then, of what is left, the same name."""
    partners: dict[int, Task] = {}
    for key in ("kernel_hash", "name"):
        taken = {task.pk for task in partners.values()}
        free = {getattr(task, key): task for task in old if task.pk not in taken}
        for task in new:
            if task.pk not in partners and getattr(task, key) in free:
                partners[task.pk] = free.pop(getattr(task, key))
    taken = {task.pk for task in partners.values()}
    return [*((partners.get(task.pk), task) for task in new), *((task, None) for task in old if task.pk not in taken)]


def _only_in(run: Run, other: Run) -> list[Finding]:
    """A finding that has only moved to another line is the same finding."""
    known = {(finding.code, finding.message) for finding in other.findings}
    return [finding for finding in run.findings if (finding.code, finding.message) not in known]


def _conditions(run: Run) -> dict[str, str]:
    """What two runs must share for one's time to be a gain on the other's."""
    target, inputs = run.target, run.reading.inputs if run.reading else ()
    return {
        "Size": "; ".join([size_text(run.options.dimensions)] if run.options.ranges else [t.size for t in run.sizes]),
        "State": size_text(run.options.state),
        "Inputs": ", ".join(sorted(f"{one.dtype} {units.shape(one.shape)}" for one in inputs)),
        "Device": run.device_name,
        "Target": run.target_name,
        "Threads": str(target.threads) if target and not target.is_gpu else "",
        "Precision": (target.precision if target else None) or "as written",
    }


def _differences(old: Run, new: Run) -> list[tuple[str, str, str]]:
    ours, theirs = _conditions(old), _conditions(new)
    differing = [(name, ours[name], theirs[name]) for name in ours if ours[name] != theirs[name]]
    if not differing and (old.target_key, old.pool) != (new.target_key, new.pool):
        return [("Hardware", f"{old.target_key} on {old.pool}", f"{new.target_key} on {new.pool}")]
    return differing


def runs(request: Request) -> HttpResponse:
    chosen = [access.run(request, pk) for pk in sorted(set(wholes(request.GET, "run")))[:3]]
    if len(chosen) != 2:
        messages.error(request, "Tick two runs to compare them.")
        return redirect("runs")
    old, new = chosen
    standing.attach(chosen)
    sums = [figures.of(run).first for run in chosen]
    timed = all(times.latency_ms or times.tasks_ms or run.trial_count for run, times in zip(chosen, sums))
    context = {
        "old": old,
        "new": new,
        "pair": chosen,
        "sums": sums,
        "tasks": _paired(*(list(run.tasks.defer("state", "progress", "report", "built")) for run in chosen)),
        "gone": _only_in(old, new),
        "added": _only_in(new, old),
        "differences": _differences(old, new) if timed else [],
    }
    return render(request, "runs/compare.html", context)
