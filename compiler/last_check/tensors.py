"""The table of a workload's tensors: each one's range, and the error of those that the artifact stores."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from compiler import runtime
from compiler.ir.arrays import is_float
from compiler.ir.dtype import FLOAT16
from compiler.last_check import exact, running
from compiler.last_check.cases import Case
from compiler.last_check.layout import Layout, Slot, is_alike, results_of, signed_as
from compiler.measure import answers
from compiler.report import TensorReport

LARGEST_HALF = FLOAT16.largest


def differs(row: TensorReport, rule: answers.Rule) -> bool:
    return row.stored and (row.error is None or row.error > rule.tolerance)


def of_definition(case: Case, rule: answers.Rule, shapes: dict[str, tuple[int, ...]]) -> tuple[TensorReport, ...]:
    """Its inputs, and its outputs at the elements that were compared. `shapes` has the outputs'."""
    rows = [_row(name, "", exact.summarise(array, 0)) for name, array in case.given.items()]
    for name, (_, values) in case.expected.outputs.items():
        summary = exact.summarise(values, values.size)
        rows.append(
            _with_ours(
                replace(_row(name, "", summary), shape=(shapes | case.shapes)[name]), summary, case.got[name], rule
            )
        )
    return tuple(rows)


def of_model(
    case: Case, folder: Path, device: runtime.Device, layout: Layout, rule: answers.Rule
) -> tuple[TensorReport, ...]:
    """The inputs come first, with no node."""
    if case.exact is None:
        assert case.model is not None
        case.exact = exact.compute(case.model, case.fed, exact.QUICK)
    table, slots = _Table(case, layout, rule), defaultdict(list)
    for slot in (slot for slot in layout.slots if not slot.is_inner):
        slots[slot.call].append(slot)

    def visit(number: int, read: Callable[[int, int], np.ndarray]) -> None:
        for slot in slots[number]:
            table.add_stored(slot, slot.values(read))

    with running.opened(case, folder, device) as artifact:
        artifact.trace(case.given, visit)
    for name, values in case.got.items():
        if name in table.rows and values.size == math.prod(table.rows[name].shape):
            table.rows[name] = table.compared(name, values)
    return tuple(table.rows.values())


class _Table:
    def __init__(self, case: Case, layout: Layout, rule: answers.Rule) -> None:
        from compiler.frontend.onnx.roles import Usage

        assert case.model is not None and case.exact is not None
        self.right, self.layout, self.rule, self.writers = case.exact.tensors, layout, rule, case.writers
        self.writers.update(layout.writers)
        self.is_cut = case.is_cut
        self.nodes = {node.name: node for node in case.model.graph.node}
        self.scores = Usage(case.model).masked_scores()
        self.results = results_of(case.model, self.nodes, layout.computed)
        producers = {name: node.name for node in self.nodes.values() for name in node.output}
        self.rows = {name: _row(name, producers.get(name, ""), summary) for name, summary in self.right.items()}
        for name in {name for node in layout.rounding & self.nodes.keys() for name in self.nodes[node].input[:2]}:
            if name in self.rows and self._exceeds_half(name):
                self.rows[name] = replace(self.rows[name], overflows=True)

    def add_stored(self, slot: Slot, ours: np.ndarray) -> None:
        fitting = [
            self.compared(name, signed_as(used, self.right[name].values.dtype))
            for name in self.results.get(slot.tensor.node or "", ())
            if name in self.right
            and self.right[name].shape == (used := self._in_use(ours, self.right[name].shape)).shape
            and is_alike(self.right[name].values.dtype, ours.dtype)
        ]
        if fitting:
            row = min(fitting, key=lambda one: math.inf if one.error is None else one.error)
            self.rows[row.name], self.writers[row.name] = row, slot.main_node

    def _in_use(self, ours: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        return ours[tuple(map(slice, shape))] if self.is_cut and shape and ours.ndim == len(shape) else ours

    def compared(self, name: str, ours: np.ndarray) -> TensorReport:
        row, right = self.rows[name], self.right[name]
        row = _with_ours(row, right, ours, self.rule, is_score=name in self.scores)
        return replace(row, overflows=True) if ours.dtype == np.float16 and self._exceeds_half(name) else row

    def _exceeds_half(self, name: str) -> bool:
        right = self.right[name]
        low = 0 if name in self.scores else right.low or 0
        return is_float(right.values) and max(-low, right.high or 0) > LARGEST_HALF


def _row(name: str, node: str, right: exact.Summary) -> TensorReport:
    return TensorReport(name, node, right.shape, right.values.dtype.name, right.low, right.high)


def _with_ours(
    row: TensorReport, right: exact.Summary, ours: np.ndarray, rule: answers.Rule, is_score: bool = False
) -> TensorReport:
    """Before a softmax, as with `is_score`, all numbers near or below float16's lowest are one: a mask."""
    got, wanted = right.sample(ours), right.values
    overflows = False
    if is_float(ours):
        fine = ours < np.inf if is_score else np.isfinite(ours)
        overflows = ours.size - int(np.count_nonzero(fine)) > right.not_finite
        if is_score:
            shown = ~((got <= -LARGEST_HALF / 2) & (wanted <= -LARGEST_HALF / 2))
            got, wanted = got[shown], wanted[shown]
        elif right.high is not None and got.size < ours.size and not rule.in_norm:
            ends = np.array([right.low, right.high], wanted.dtype)  # the error is relative to the whole tensor's range
            got, wanted = np.concatenate([got, ends]), np.concatenate([wanted, ends])
    error = None if overflows else rule.judge(row.name, got, wanted).error
    return replace(row, dtype=ours.dtype.name, stored=True, error=error, overflows=row.overflows or overflows)
