"""Checks a model layer by layer, in the last check's child.

A value that is quantised at a tie may round either way, and within a few layers such steps spread until two right
answers differ as much as a wrong one does. So ONNX Runtime runs node by node, and each tensor that the artifact stores
is compared as it comes. Where it agrees, the run goes on from ours, and nothing spreads.

Between stored tensors two twins run as well, one rounding every near tie down and the other up. Ours lies between them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
from onnx import NodeProto

from compiler import runtime
from compiler.child import enter
from compiler.frontend.onnx import cut, stepping, ties
from compiler.frontend.onnx.model import uses
from compiler.frontend.onnx.stand_ins import BYTE_PRODUCTS, Values
from compiler.ir.arrays import is_float
from compiler.ir.dtype import BFLOAT16, FLOAT16
from compiler.last_check import exact, running
from compiler.last_check.cases import Arrays, Case
from compiler.last_check.layout import Layout, Slot, is_alike, is_byte, results_of, signed_as
from compiler.last_check.settling import Arbiter
from compiler.measure import answers
from compiler.report import OutputError

# By the float that the artifact rounds to: the error of one layer, and how many steps from a tie count as near it.
TOLERANCES = {None: 1e-3, FLOAT16: 1e-2, BFLOAT16: 3e-2}
NEAR = {None: 0.01, FLOAT16: 0.1, BFLOAT16: 0.6}
MOST_BYTES = 4 << 30  # of the stored tensors
MIXED = 0.1  # where the twins differ in more of a tensor, steps have met in sums, and ours may lie outside them
MARGIN, FEW, RARE = 2, 2, 1e-4  # times the twins' distance; a count and a share of elements that may lie outside them
_TYPICAL_STEPS = 20  # from a zero point
_STEP_FUNCTIONS = ("Floor", "Ceil", "Round", "Sign", "Mod")


@dataclass(frozen=True)
class Difference:
    """A tensor that rounding does not explain."""

    node: str
    error: OutputError  # the share of its elements that are off, and the share that may be
    most: float  # in steps for integers, and otherwise relative to the largest value
    is_integer: bool


@dataclass(frozen=True)
class Layers:
    difference: Difference | None  # the first
    outputs: dict[str, OutputError]  # if all agree: each one's error beyond what ties explain


@dataclass(frozen=True)
class _Doubt:
    """What a tensor is in the twins."""

    down: np.ndarray
    up: np.ndarray
    is_mixed: bool


def examine(case: Case, folder: Path, device: runtime.Device, layout: Layout, rule: answers.Rule) -> Layers | None:
    """None if the artifact's tensors would take too much memory, or its traced run is not like the one judged."""
    assert case.model is not None
    if sum(slot.bytes for slot in layout.slots) > MOST_BYTES:
        return None
    stored: dict[str, list[tuple[Slot, np.ndarray]]] = defaultdict(list)

    def visit(number: int, read: Callable[[int, int], np.ndarray]) -> None:
        for slot in (slot for slot in layout.slots if slot.call == number):
            stored[slot.tensor.node or ""].append((slot, slot.values(read)))

    with running.opened(case, folder, device) as artifact:
        state = artifact.read_state()
        outputs: Arrays = artifact.trace(case.given, visit)
        if state:
            artifact.run(case.given)
            after = artifact.read_state()
            outputs |= {output: after[name] for output, name in case.becomes.items()}
    if not all(
        np.array_equal(outputs[name].flat, got) or rule.judge(name, outputs[name], got).ok
        for name, got in case.got.items()
    ):
        return None
    # Its state comes from its own earlier runs, with the ties that those took.
    inputs = case.fed | {name: array for name, array in state.items() if array.shape == case.fed[name].shape}
    for is_thorough in (False, True):
        enter("compare")
        found = _Walk(case, layout, rule, stored, outputs, is_thorough).run(inputs)
        if found.difference is None:
            break
    return found


class _Walk:
    """`is_thorough` asks for a second opinion on each of ONNX Runtime's results, and not only where it picks."""

    def __init__(
        self,
        case: Case,
        layout: Layout,
        rule: answers.Rule,
        stored: dict[str, list[tuple[Slot, np.ndarray]]],
        outputs: Arrays,
        is_thorough: bool,
    ) -> None:
        assert case.model is not None
        self.model, self.case, self.outputs, self.is_thorough = case.model, case, outputs, is_thorough
        self.tolerance, self.near = TOLERANCES[rule.narrow], NEAR[rule.narrow]
        self.live, self.arbiter = cut.live_tensors(self.model), Arbiter(self.model, self.tolerance)
        self.last_reader = {name: node.name for node in self.model.graph.node for name in uses(node)}
        self.ours: dict[str, list[tuple[Slot, np.ndarray]]] = defaultdict(list)  # what may be each tensor
        for node, names in results_of(self.model, stored, layout.computed).items():
            for name in names:
                self.ours[name] += stored[node]
        self.doubts: dict[str, _Doubt] = {}
        self.picked: set[str] = set()  # behind a comparison or a floor, where any rounding may change anything
        self.agreeing: dict[str, OutputError] = {}
        self.difference: Difference | None = None

    @np.errstate(all="ignore")
    def run(self, inputs: Arrays) -> Layers:
        for _ in stepping.steps(self.model, inputs, self._review):
            if self.difference:
                return Layers(self.difference, {})
        computed = [name for name in self.outputs if name not in inputs and name not in self.model.weights]
        return Layers(None, self.agreeing if self.agreeing.keys() >= set(computed) else {})

    def _review(self, node: NodeProto, given: Values, results: Values) -> Values:
        is_live = not self.live.isdisjoint(results)
        if is_live and node.op_type not in BYTE_PRODUCTS and (self.is_thorough or ties.may_tie(node)):
            results = self.arbiter.review(node, given, results)
        rounds = is_live and _quantises(node, given, results)
        if not self.picked.isdisjoint(given) or (is_live and not rounds and _picks(node, given, results)):
            self.picked.update(results)
        if is_live and (rounds or not self.doubts.keys().isdisjoint(given)):
            self._run_twins(node, given, results, rounds)
        results = {name: self._settled(node, name, value) for name, value in results.items()}
        for name in (*given, *results):
            if self.last_reader.get(name, node.name) == node.name:
                self.doubts.pop(name, None)
        return results

    def _run_twins(self, node: NodeProto, given: Values, results: Values, rounds: bool) -> None:
        doubts, twins = {name: self.doubts[name] for name in given if name in self.doubts}, []
        for sign in (-1, 1):
            fed = given | {name: doubt.up if sign > 0 else doubt.down for name, doubt in doubts.items()}
            twins.append(stepping.run(self.model, *(_nudged(node, fed, sign * self.near) if rounds else (node, fed))))
        for name, value in results.items():
            down, up = (twin[name] for twin in twins)
            if not (exact.is_numeric(value) and down.shape == up.shape == value.shape):
                self.picked.add(name)
            elif differing := np.count_nonzero((down != value) | (up != value)):
                is_mixed = any(one.is_mixed for one in doubts.values())
                # Exact ties are common in an average, and spread nothing by themselves.
                self.doubts[name] = _Doubt(down, up, is_mixed or (bool(doubts) and differing > MIXED * value.size))

    def _settled(self, node: NodeProto, name: str, value: np.ndarray) -> np.ndarray:
        """Ours, if the artifact has this tensor and it agrees."""
        if not exact.is_numeric(value):
            return value
        differences = []
        for ours, is_certain in self._candidates(node, name, value):
            difference = self._compared(node, name, ours, value)
            if difference.error.ok:
                if name in self.outputs:
                    error = 0.0 if difference.is_integer else min(difference.most, self.tolerance)
                    self.agreeing[name] = OutputError(name, error, self.tolerance, True)
                self.doubts.pop(name, None)
                self.picked.discard(name)
                return np.array(ours, value.dtype, order="C")
            differences += [difference] * is_certain
        if differences and name not in self.picked:
            self.difference = min(differences, key=lambda one: one.error.error or 0)
        return value

    def _candidates(self, node: NodeProto, name: str, value: np.ndarray) -> Iterator[tuple[np.ndarray, bool]]:
        """Each with whether it surely is this tensor. A stored float may be one that a rewrite has scaled."""
        if name in self.outputs:
            if self.outputs[name].shape == value.shape:
                yield self.outputs[name], True
            return
        for slot, ours in self.ours[name]:
            ours = ours[tuple(map(slice, value.shape))] if self.case.is_cut and ours.ndim == value.ndim > 0 else ours
            if ours.shape == value.shape and is_alike(ours.dtype, value.dtype):
                is_own = slot.tensor.node == node.name and (not slot.is_inner or "QuantizeLinear" in node.op_type)
                yield signed_as(ours, value.dtype), is_own and is_byte(value.dtype)

    def _compared(self, node: NodeProto, name: str, ours: np.ndarray, value: np.ndarray) -> Difference:
        doubt, is_integer = self.doubts.get(name), not is_float(value)
        wide = np.float64 if value.itemsize > 2 + 2 * (not is_integer) else np.float32
        got, *twins = (x.astype(wide) for x in (ours, value, *((doubt.down, doubt.up) if doubt else ())))
        low, high = np.minimum.reduce(twins), np.maximum.reduce(twins)
        is_same = (got == twins[0]) | (np.isnan(got) & np.isnan(twins[0]))
        beyond = np.where(is_same, 0, np.nan_to_num(np.maximum(low - got, got - high).clip(0), nan=np.inf))
        spread = np.nan_to_num(high - low, posinf=0)
        scale = 1.0 if is_integer else float(np.abs(twins[0]).max(initial=0, where=np.isfinite(twins[0]))) or 1.0
        unit = 0 if is_integer else self.tolerance * scale
        count, most = int(np.count_nonzero(beyond > unit)), float(beyond.max(initial=0))
        allowed = int(FEW + RARE * value.size) * (bool(doubt) or is_byte(value.dtype))
        allowed += int(np.count_nonzero(spread)) if doubt and doubt.is_mixed else 0
        is_near = most <= max(unit, is_byte(value.dtype), MARGIN * float(spread.max(initial=0)))
        size = max(value.size, 1)
        error = OutputError(name, count / size, allowed / size if is_near else 0.0, count <= allowed and is_near)
        return Difference(node.name, error, most / scale, is_integer)


def _quantises(node: NodeProto, given: Values, results: Values) -> bool:
    if node.op_type.startswith("DynamicQuantize"):
        return True
    return node.op_type.startswith("Q") and not any(map(is_float, results.values()))


def _picks(node: NodeProto, given: Values, results: Values) -> bool:
    """Whether it turns floats into whole numbers."""
    floats = [is_float(one) for one in given.values() if isinstance(one, np.ndarray)]
    wholes = [not is_float(one) for one in results.values() if isinstance(one, np.ndarray)]
    return any(floats) and (node.op_type in _STEP_FUNCTIONS or any(wholes))


def _nudged(node: NodeProto, given: Values, steps: float) -> tuple[NodeProto, Values]:
    """The node with what it rounds moved by a part of a step, or where that is hidden, with another step."""
    inputs: Sequence[str] = node.input
    if node.op_type == "QuantizeLinear" or node.op_type.startswith("DynamicQuantize"):
        position, x = 0, given[inputs[0]].astype(np.float32)
        low, high = x.min(initial=0), x.max(initial=0)
        is_dynamic = node.op_type != "QuantizeLinear"
        step = (high - low) / 255 if is_dynamic else np.abs(given[inputs[1]].astype(np.float32)).mean()
        least = float(ml_dtypes.finfo(given[inputs[0]].dtype).eps) if is_float(given[inputs[0]]) else 0
        moved = x + np.sign(steps) * (abs(steps) * step + least * np.nan_to_num(np.abs(x)))
        value = np.where((x == low) | (x == high), x, moved.clip(low, high)) if is_dynamic else moved
    else:
        scales = [n for n, name in enumerate(inputs) if name and is_float(given[name])]
        position = scales[0 if node.op_type == "QLinearConcat" else -1]
        value = given[inputs[position]].astype(np.float32) * (1 - steps / _TYPICAL_STEPS)
    twin = NodeProto()
    twin.CopyFrom(node)
    twin.input[position] = f"{inputs[position]} nudged"
    fed = given | {twin.input[position]: np.asarray(value, given[inputs[position]].dtype)}
    return twin, {name: fed[name] for name in uses(twin)}
