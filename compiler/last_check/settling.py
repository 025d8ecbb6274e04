"""Decides which side is wrong when an artifact and ONNX Runtime disagree, in the last check's child.

First ONNX Runtime runs again without its optimisations. If it still differs, each node is also given to our importer,
with the same inputs, and where the two differ onnx.reference is asked. Our reading only chooses between those two, or
among the picks of a tie: no value of ours enters the reference, so a fault of ours still shows at the outputs.
"""

import bisect
import contextlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
from onnx import NodeProto, helper

from compiler import reference
from compiler.child import enter
from compiler.frontend.onnx import cut, stepping, ties
from compiler.frontend.onnx.constants import Constants
from compiler.frontend.onnx.importer import import_graph
from compiler.frontend.onnx.model import Model, opsets, with_graph
from compiler.frontend.onnx.peer import Peer, PeerError
from compiler.frontend.onnx.stand_ins import Values
from compiler.ir.arrays import is_float
from compiler.ir.dtype import BFLOAT16, FLOAT16, DType
from compiler.ir.tensor import Tensor, placeholder
from compiler.last_check import exact
from compiler.last_check.cases import Case
from compiler.measure import answers
from compiler.options import Options
from compiler.report import OutputError

SAMPLES = 2048  # of each result of a node
NODE_TOLERANCE, NARROW_NODE_TOLERANCES = 1e-4, {FLOAT16.numpy: 2e-3, BFLOAT16.numpy: 1.6e-2}


@dataclass(frozen=True)
class Departure:
    """A node at which ONNX Runtime leaves the exact answer, or takes another right one."""

    node: str
    operator: str
    cause: Literal["optimised", "inexact", "tie"]


@dataclass(frozen=True)
class Settlement:
    outputs: tuple[OutputError, ...]  # the artifact's, against the exact reference
    departures: tuple[Departure, ...]


def settle(case: Case, path: Path, options: Options, rule: answers.Rule, locates: bool) -> Settlement:
    """Leaves the exact reference in the case. `locates` looks for the node that ONNX Runtime's optimisations change."""
    assert case.model is not None

    def judged(right: exact.Exact) -> tuple[OutputError, ...]:
        errors = [rule.judge(name, case.got[name], right.outputs[name]) for name in case.got]
        misshapen = {
            name for name, ours in case.results.items() if case.is_cut and ours.shape != right.outputs[name].shape
        }
        return tuple(replace(one, error=None, ok=False) if one.name in misshapen else one for one in errors)

    case.exact = exact.compute(case.model, case.fed)
    if all(one.ok for one in judged(case.exact)):
        return Settlement(judged(case.exact), _optimised_away(case, path, options, rule) if locates else ())
    enter("compare")
    arbiter = Arbiter(case.model, rule.tolerance)
    case.exact = exact.compute(case.model, case.fed, review=arbiter.review)
    return Settlement(judged(case.exact), tuple(arbiter.departures))


def _optimised_away(case: Case, path: Path, options: Options, rule: answers.Rule) -> tuple[Departure, ...]:
    """A node that the optimised run gets wrong, by bisection: exposing every tensor would undo the optimisations."""
    assert case.model is not None and case.exact is not None
    live, right = cut.live_tensors(case.model), case.exact.tensors
    tensors = [(node, name) for node in case.model.graph.node for name in node.output if name in live and name in right]

    def differs(entry: tuple[NodeProto, str]) -> bool:
        enter("compare")
        (theirs,) = Peer(path, options, outputs=[entry[1]]).run(case.inputs).values()
        return not rule.judge("", right[entry[1]].sample(theirs), right[entry[1]].values).ok

    try:
        first = bisect.bisect_left(tensors, True, key=differs)
    except PeerError:
        return ()
    return tuple(Departure(node.name, node.op_type, "optimised") for node, _ in tensors[first : first + 1])


class Arbiter:
    def __init__(self, model: Model, tolerance: float) -> None:
        self.model, self.tolerance, self.live = model, tolerance, cut.live_tensors(model)
        self.departures: list[Departure] = []

    def review(self, node: NodeProto, given: Values, theirs: Values) -> Values:
        if not all(map(exact.is_numeric, theirs.values())):
            return theirs
        # Any of the three may be unable to take a node alone. ONNX Runtime's result then stands.
        with contextlib.suppress(Exception):
            is_tie = ties.may_tie(node)
            better = (self._with_our_picks if is_tie else self._second_opinion)(node, given, theirs)
            if better is not None:
                self.departures.append(Departure(node.name, node.op_type, "tie" if is_tie else "inexact"))
                return better
        return theirs

    def _with_our_picks(self, node: NodeProto, given: Values, theirs: Values) -> Values | None:
        ((name, result),) = theirs.items()
        tensors, inputs = self._read(node, given)
        (ours,) = reference.evaluate([tensors[name]], inputs)
        for pick in ties.picks(node, opsets(self.model.proto.opset_import)[""], given, result.shape):
            result = np.where(answers.deviations(ours, pick) == 0, pick, result)
        return None if np.array_equal(result, theirs[name], equal_nan=True) else {name: result}

    def _second_opinion(self, node: NodeProto, given: Values, theirs: Values) -> Values | None:
        tensors, inputs = self._read(node, given)

        def ours(where: dict[str, np.ndarray]) -> Values:
            return {name: reference.sample_tensor(tensors[name], inputs, at) for name, at in where.items() if at.size}

        def misses(found: Values, results: Values) -> int:
            return sum(int(self._differ(found[name], results[name].flat[where[name]]).sum()) for name in found)

        where = {name: exact.positions(value.size, SAMPLES) for name, value in theirs.items()}
        # A product of bytes may saturate in too few elements for a sample to meet.
        has_bytes = sum(value.dtype.kind in "iu" and value.itemsize == 1 and value.ndim > 1 for value in given.values())
        if has_bytes < 2 and not misses(ours(where), theirs):
            return None
        second = stepping.by_reference(self.model, node, given)
        second = {name: value.astype(theirs[name].dtype).reshape(theirs[name].shape) for name, value in second.items()}
        disputed = {name: np.flatnonzero(self._differ(second[name], value)) for name, value in theirs.items()}
        where = {name: at[exact.positions(at.size, SAMPLES)] for name, at in disputed.items()}
        found = ours(where)
        return second if misses(found, second) < misses(found, theirs) else None

    def _differ(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        usual = NARROW_NODE_TOLERANCES.get(b.dtype, min(NODE_TOLERANCE, self.tolerance / 2))
        return answers.deviations(a, b) > (usual if is_float(b) else 0)

    def _read(self, node: NodeProto, given: Values) -> tuple[dict[str, Tensor], dict[Tensor, np.ndarray]]:
        """The node's results as our importer reads them, and the values of the inputs that they need."""
        inputs = {placeholder(x.shape, DType(x.dtype.name), name): x for name, x in given.items() if name in self.live}
        weights = {name: value for name, value in given.items() if name not in self.live}
        alone = Model(node.name, with_graph(self.model.proto, helper.make_graph([node], "node", [], [])), weights)
        return dict(import_graph(alone, inputs, Constants()).values), inputs
