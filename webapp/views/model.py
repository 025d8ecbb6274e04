"""A run's Model tab: the drawing of its graph, the chosen node, and the table of its tensors."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from django.core.paginator import Paginator
from django.http import HttpResponse
from django.shortcuts import render

from compiler.frontend.reading import ModelNode
from compiler.report import TaskReport, TensorReport
from tasks import queries
from tasks.models import Anatomy, Run, Task
from webapp import access, findings, units
from webapp.access import Request
from webapp.diagram import conversions, drawing, layout, types
from webapp.diagram.folding import Folded, Structure
from webapp.diagram.measures import Measures, Shade, legend
from webapp.units import share_text
from webapp.views.common import PAGE_SIZE
from webapp.views.runs import frame

MOST_LISTED = 8  # findings, tasks, and nodes in a ranking
MOST_COPIES = 48  # of an opened block, offered at once
KEPT = ("node", "open", "shade", "order", "conversions")  # by a search of the table
# The table's orders. Each puts the most extreme value first.
ORDERS: dict[str, Callable[[TensorReport], Any]] = {
    "position": lambda tensor: 0,
    "name": lambda tensor: tensor.name,
    "bytes": lambda tensor: -(units.held_bytes(tensor) or 0),
    "low": lambda tensor: math.inf if tensor.low is None else tensor.low,
    "high": lambda tensor: math.inf if tensor.high is None else -tensor.high,
    "error": lambda tensor: -_badness(tensor),
}
COLUMNS = {
    "bytes": ("Size", "descending"),
    "low": ("Least", "ascending"),
    "high": ("Greatest", "descending"),
    "error": ("Relative error", "descending"),
}


def tab(request: Request, pk: int) -> HttpResponse:
    run = access.run(request, pk)
    anatomy = Anatomy.objects.filter(run=run).first()
    context = frame(run)
    if anatomy and anatomy.nodes:
        assert run.reading is not None
        kept, hosts = conversions.merged(anatomy.nodes, [port.name for port in run.reading.outputs])
        context |= {"conversions": len(hosts), "merged": not request.GET.get("conversions")}
        if not context["merged"]:
            kept, hosts = list(anatomy.nodes), {}
        context |= _graph(request, run, anatomy, Structure.of(kept), hosts) | _table(request, run, anatomy, hosts)
    return render(request, "runs/model.html", context)


def _graph(
    request: Request, run: Run, anatomy: Anatomy, structure: Structure, hosts: Mapping[str, str]
) -> dict[str, Any]:
    assert run.reading is not None
    measures = Measures(structure.nodes, anatomy.profile, anatomy.tensors, hosts)
    wanted_node = request.GET.get("node", "")
    by_name = {node.name: node for node in anatomy.nodes}
    node = by_name.get(wanted_node) or _matching([one for one in anatomy.nodes if not one.constant], wanted_node)
    drawn_as = node and hosts.get(node.name, node.name)
    position = next((at for at, other in enumerate(structure.nodes) if other.name == drawn_as), None)
    view = structure.view(_span(request.GET.get("open", "")) if position is None else range(position, position + 1))

    tasks = list(run.tasks.defer("state", "schedule", "progress", "built"))
    reports = queries.task_reports(run, tasks)
    computed = types.Types(reports)
    kinds = [*measures.kinds, *["type"] * computed.any_narrow]

    # Someone who comes to a run with wrong answers is looking for the error.
    wrong = measures.first_overflow or (run.report and not all(one.ok for one in run.report.comparisons))
    wanted = (request.GET.get("shade", ""), "error" if wrong else "time", *kinds)
    kind = next((kind for kind in wanted if kind in kinds), "")
    shade = computed.shade if kind == "type" else partial(measures.shade, kind)

    placed = findings.of_run(run, [one for one in run.findings if one.node], {task.name: task.pk for task in tasks})
    flags: dict[str, str] = {}
    for finding, _ in placed:
        named = (hosts.get(name, name) for name in (finding.node or "", *finding.other_nodes))
        flags = dict.fromkeys(named, finding.severity) | flags
    placed.sort(key=lambda pair: (node is None or pair[0].node != node.name, pair[0].fix is None))
    return {
        "drawing": drawing.draw(structure, view, run.reading, shade, flags, position),
        "box_width": layout.WIDTH,
        "box_height": layout.HEIGHT,
        "drawn": len(structure.nodes),
        "drawn_as": drawn_as,
        "hidden": len(anatomy.nodes) - len(structure.nodes) - len(hosts),
        "compute_types": computed.uses,
        "weight_types": types.weight_bytes(structure.nodes),
        "shading": kind,
        "shadings": kinds,
        "legend": types.LEGEND if kind == "type" else legend(kind),
        "first_overflow": measures.first_overflow,
        "worst": [(by_name[name], shade([name])) for name in measures.worst(kind, MOST_LISTED) if name in by_name],
        "opened": [_copies(part, structure.nodes, shade) for part in view.opened if part.group.repeated],
        "chosen": node and _chosen(node, list(zip(tasks, reports)), measures, anatomy.tensors, hosts),
        "unknown_node": "" if node else wanted_node,
        "findings": placed[:MOST_LISTED],
        "more_findings": len(placed[MOST_LISTED:]),
    }


def _matching(nodes: Sequence[ModelNode], text: str) -> ModelNode | None:
    """The node that writes this tensor, or else the first with the text in its name, its results' or its label."""
    writer = (node for node in nodes if text in node.outputs)
    words = text.strip().casefold()
    similar = (node for node in nodes if words in " ".join([node.name, node.label, *node.outputs]).casefold())
    return next(writer, None) or next(similar, None) if words else None


def _span(text: str) -> range | None:
    found = re.fullmatch("([0-9]{1,9})-([0-9]{1,9})", text)
    return range(int(found[1]), int(found[2])) if found else None


def _copies(part: Folded, nodes: Sequence[ModelNode], shade: Callable[[Sequence[str]], Shade]) -> dict[str, Any]:
    """An opened block, with links to the copies around it."""
    parts, number = part.group.parts, part.numbers[0]
    first = max(0, min(number - MOST_COPIES // 2, len(parts) - MOST_COPIES))
    return {
        "title": drawing.part_title(part),
        "number": number + 1,
        "copies": [
            (n, drawing.span_text(span), shade([nodes[position].name for position in span]))
            for n, span in enumerate(parts[first : first + MOST_COPIES], first + 1)
        ],
    }


def _chosen(
    node: ModelNode,
    tasks: Sequence[tuple[Task, TaskReport]],
    measures: Measures,
    tensors: Sequence[TensorReport],
    hosts: Mapping[str, str],
) -> dict[str, Any]:
    calls = measures.calls.get(node.name, [])
    ms = sum(call.ms for call in calls)
    own = [tensor for tensor in tensors if tensor.node == node.name]
    stored = [tensor for tensor in tensors if tensor.stored and hosts.get(tensor.node) == node.name]
    return {
        "node": node,
        "ms": ms,
        "share": share_text(ms / measures.total_ms) if ms else "",
        "fused": len({name for call in calls for name in call.nodes if name in measures.calls} - {node.name, *hosts}),
        "tensors": (own + stored)[:MOST_LISTED],
        "weights": node.weights[:MOST_LISTED],
        "tasks": [(task, report) for task, report in tasks if node.name in task.info.nodes][:MOST_LISTED],
    }


def _badness(tensor: TensorReport) -> float:
    if tensor.overflows or (tensor.stored and tensor.error is None):
        return math.inf
    return -1 if tensor.error is None else tensor.error


def _searched(tensor: TensorReport, label: str) -> str:
    return f"{tensor.name} {tensor.node} {label} {tensor.dtype}".casefold()


def _table(request: Request, run: Run, anatomy: Anatomy, hosts: Mapping[str, str]) -> dict[str, Any]:
    labels = {node.name: node.label for node in anatomy.nodes}
    labels |= {name: f"{labels[host]}, converted" for name, host in hosts.items()}
    # Where conversions are merged, so are the floats that quantised tensors and weights stand for.
    dequantising = {node.name for node in anatomy.nodes if hosts and node.constant}
    dequantising |= {node.name for node in anatomy.nodes if node.name in hosts and not node.quantises}
    tensors = [one for one in anatomy.tensors if one.stored or one.overflows or one.node not in dequantising]
    words = request.GET.get("q", "").casefold().split()[:20]
    order = request.GET["order"] if request.GET.get("order") in ORDERS else "position"
    rows = [
        (number, tensor, labels.get(tensor.node))
        for number, tensor in enumerate(tensors, 1)
        if all(word in _searched(tensor, labels.get(tensor.node, "")) for word in words)
    ]
    rows.sort(key=lambda row: ORDERS[order](row[1]))
    return {
        "state_names": {x.name for x in run.reading.inputs if x.state} if run.reading else (),
        "tensor_count": len(tensors),
        "left_out": len(anatomy.tensors) - len(tensors),
        "page": Paginator(rows, PAGE_SIZE).get_page(request.GET.get("page")),
        "order": order,
        "columns": COLUMNS,
        "kept": {name: request.GET[name] for name in KEPT if name in request.GET},
    }
