"""Proposing a cut that avoids some of a model's nodes."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from compiler.findings import Code, Fix
from compiler.frontend.onnx import dimensions
from compiler.frontend.onnx.cut import cut, live_tensors
from compiler.frontend.onnx.model import Model, uses
from compiler.options import MAX_TEXT, Options


def propose(whole: Model, model: Model, avoided: Collection[str], options: Options) -> Fix | None:
    """Keep the larger part of `model`, which is the cut of `whole`: before all the `avoided` nodes, or after them."""
    ends, blocked = _before(model, avoided)
    starts, tail = _after(model, avoided, blocked, options.inputs)
    head = sum(blocked.isdisjoint(node.output) for node in model.graph.node)
    can_end = 0 < len(",".join(ends)) <= MAX_TEXT
    can_start = tail > 0 and 0 < len(",".join(starts)) <= MAX_TEXT
    if can_start and (tail > head or not can_end) and _have_types(whole, replace(options, inputs=tuple(starts))):
        return Fix("Start the model after it", {"inputs": ",".join(starts)})
    return Fix("End the model before it", {"outputs": ",".join(ends)}) if can_end else None


def _can_be_listed(name: str) -> bool:
    """ONNX allows any name, but an option's list is split at commas and line ends, and loses its outer spaces."""
    return name == name.strip() and "," not in name and "\n" not in name


def _before(model: Model, avoided: Collection[str]) -> tuple[list[str], set[str]]:
    """Where to end, and the tensors that depend on an avoided node."""
    blocked: set[str] = set()
    head, frontier = [], []
    for node in model.graph.node:
        if node.name in avoided or not blocked.isdisjoint(uses(node)):
            blocked.update(node.output)
            frontier += uses(node)
        else:
            head.append(node)
    ends = dict.fromkeys(frontier + [value.name for value in model.graph.output])
    for node in reversed(head):
        if any(name in ends and not _can_be_listed(name) for name in node.output):
            ends.update(dict.fromkeys(uses(node)))
    computed = {name for node in head for name in node.output} & live_tensors(model)
    return [name for name in ends if name in computed and _can_be_listed(name)], blocked


def _after(model: Model, avoided: Collection[str], blocked: set[str], cut_at: Sequence[str]) -> tuple[list[str], int]:
    """Where to start, and how many of the nodes that an avoided one blocks are then kept."""
    dropped, unlisted = set(avoided), set[str]()
    for node in model.graph.node:
        if node.name in dropped or not unlisted.isdisjoint(uses(node)):
            dropped.add(node.name)
            unlisted.update(name for name in node.output if not _can_be_listed(name))
    wanted, starts, tail = {value.name for value in model.graph.output}, [], 0
    if not unlisted.isdisjoint(wanted):
        return [], 0
    for node in reversed(model.graph.node):
        if node.name in dropped:
            starts += [name for name in node.output if name in wanted]
        elif not wanted.isdisjoint(node.output):
            wanted.update(uses(node))
            tail += not blocked.isdisjoint(node.output)
    return [*(name for name in cut_at if name in wanted), *reversed(starts)], tail


def _have_types(whole: Model, options: Options) -> bool:
    """ONNX infers nothing past an operator that it does not know, and no option can give an input's type."""
    findings = dimensions.interface(whole, cut(whole, options), options).findings
    return all(found.code != Code.UNSUPPORTED for found in findings)
