"""Proposing a cut that avoids a model's unsupported nodes. Each candidate is read, so that the proposal works."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from onnx import NodeProto

from compiler.findings import Code, Fix, errors
from compiler.frontend.onnx import dimensions
from compiler.frontend.onnx.cut import cut, live_tensors
from compiler.frontend.onnx.model import Model, uses
from compiler.frontend.reading import Reading
from compiler.options import MAX_TEXT, Options

# Where a cut has more ends than this, a branch that only joins the model after it must be this share of the nodes.
FEW_ENDS, LEAST_BRANCH = 8, 0.02
MOST_READINGS = 4  # of one candidate: a cut can bring nodes to light that an unsupported one hid

Read = Callable[[Options], Reading]


@dataclass(frozen=True)
class Proposal:
    fix: Fix
    nodes: int  # how many it keeps
    asks: bool  # its new inputs have sizes that the user must give


def propose(whole: Model, options: Options, failed: Reading, read: Read) -> Proposal | None:
    """The largest part that imports, and if possible needs no more sizes. `failed` is the reading of `options`."""
    model, avoided = cut(whole, options), _refused(failed)
    first = [node for node in model.graph.node if node.name in avoided]
    candidates = [_ending(model, options, avoided), _starting(model, options, avoided)]
    if len(first) > 1:  # start after those whose results have known shapes, and end before the others
        sized = _sized(whole, options, [name for node in first for name in node.output if name])
        candidates.append(
            _starting(model, options, {n.name for n in first if sized.issuperset(filter(None, n.output))})
        )
    distinct = {(one.inputs, one.outputs): one for one in candidates if one is not None}
    found = [_settled(whole, options, one, failed, read) for one in distinct.values()]
    return max(filter(None, found), key=lambda one: (not one.asks, one.nodes), default=None)


def _refused(reading: Reading) -> set[str]:
    return {found.node for found in reading.findings if found.code == Code.UNSUPPORTED and found.node}


def _settled(whole: Model, options: Options, trial: Options | None, failed: Reading, read: Read) -> Proposal | None:
    """End a candidate earlier and earlier, until no error is left but those that a cut cannot help."""
    known = {found.message for found in failed.findings if found.code != Code.UNSUPPORTED}
    for _ in range(MOST_READINGS):
        if trial is None:
            break
        reading = read(trial)
        new = [found for found in errors(reading.findings) if found.message not in known]
        faults = [found for found in new if found.code != Code.UNBOUND_DIMENSION]
        if not faults:
            asked = {question.name for question in reading.questions} - {question.name for question in failed.questions}
            return Proposal(_fix(options, trial), sum(reading.operators.values()), bool(asked))
        if avoided := {found.node for found in faults if found.node}:
            trial = _ending(cut(whole, trial), trial, avoided)
        else:  # the cut may have taken the state's inputs or outputs away
            trial = replace(trial, state={}) if trial.state else None
    return None


def _fix(options: Options, trial: Options) -> Fix:
    changed = {key: getattr(trial, key) for key in ("inputs", "outputs", "state")}
    given = {key: ",".join(value) for key, value in changed.items() if value != getattr(options, key)}
    if "inputs" in given and "outputs" in given:
        return Fix("Keep the part between them", given)
    return Fix("Start the model after it" if "inputs" in given else "End the model before it", given)


def _can_be_listed(name: str) -> bool:
    """ONNX allows any name, but an option's list is split at commas and line ends, and loses its outer spaces."""
    return name == name.strip() and "," not in name and "\n" not in name


def _fits(names: Sequence[str]) -> bool:
    return 0 < len(",".join(names)) <= MAX_TEXT


def _ending(model: Model, options: Options, avoided: Collection[str]) -> Options | None:
    """End before everything that depends on an avoided node."""
    blocked: set[str] = set()
    head, wanted = [], [value.name for value in model.graph.output]
    for node in model.graph.node:
        is_free = blocked.isdisjoint(uses(node))
        if is_free and node.name not in avoided:
            head.append(node)
        else:
            blocked.update(filter(None, node.output))
            wanted += uses(node) if is_free else []
    ends = _ends(model, head)
    if len(ends) > FEW_ENDS:
        kept = _ancestors(head, wanted)
        branches = sorted((_ancestors(head, [name]) for name in ends[: 8 * FEW_ENDS]), key=len, reverse=True)
        for branch in branches:
            more = [node for node in head if node.name in kept or node.name in branch]
            if len(branch - kept) >= LEAST_BRANCH * len(head) and len(_ends(model, more)) <= FEW_ENDS:
                kept |= branch
        ends = _ends(model, [node for node in head if node.name in kept]) or ends
    return replace(options, outputs=tuple(ends)) if _fits(ends) else None


def _ancestors(nodes: Sequence[NodeProto], tensors: Iterable[str]) -> set[str]:
    """The names of those of the sorted `nodes` that the tensors depend on."""
    wanted, found = set(tensors), set()
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.output):
            wanted.update(uses(node))
            found.add(node.name)
    return found


def _ends(model: Model, head: Sequence[NodeProto]) -> list[str]:
    """What the rest of the model, and its user, need of `head`."""
    kept = {node.name for node in head}
    frontier = [name for node in model.graph.node if node.name not in kept for name in uses(node)]
    ends = dict.fromkeys(frontier + [value.name for value in model.graph.output])
    for node in reversed(head):
        if any(name in ends and not _can_be_listed(name) for name in node.output):
            ends.update(dict.fromkeys(uses(node)))
    computed = {name for node in head for name in node.output} & live_tensors(model)
    return [name for name in ends if name in computed and _can_be_listed(name)]


def _starting(model: Model, options: Options, avoided: Collection[str]) -> Options | None:
    """Start at the results of the avoided nodes, unless no node that depends on them is left."""
    dropped, unlisted = set(avoided), set[str]()
    for node in model.graph.node:
        if node.name in dropped or not unlisted.isdisjoint(uses(node)):
            dropped.add(node.name)
            unlisted.update(name for name in node.output if not _can_be_listed(name))
    wanted, read, starts = {value.name for value in model.graph.output}, set[str](), list[str]()
    if not unlisted.isdisjoint(wanted):
        return None
    for node in reversed(model.graph.node):
        if node.name in dropped:
            starts += [name for name in node.output if name in wanted]
        elif not wanted.isdisjoint(node.output):
            wanted.update(uses(node))
            read.update(uses(node))
    inputs = (*(name for name in options.inputs if name in wanted), *reversed(starts))
    return replace(options, inputs=inputs) if _fits(inputs) and not read.isdisjoint(starts) else None


def _sized(whole: Model, options: Options, tensors: Sequence[str]) -> set[str]:
    """Those that could be inputs as they are. ONNX infers no shape past an operator that it does not know."""
    trial = replace(options, inputs=(*options.inputs, *tensors))
    given = {extent for value in whole.graph.input for extent in dimensions.declared(value).shape or () if extent}
    inputs = map(dimensions.declared, cut(whole, trial).graph.input)
    return {x.name for x in inputs if x.shape is not None and all(isinstance(e, int) or e in given for e in x.shape)}
