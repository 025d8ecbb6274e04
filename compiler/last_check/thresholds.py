"""Tells rounding at a threshold from a fault, for a model that picks rows by their values. In the last check's child.

The reference runs again in twins whose every rounding is exaggerated, in pairs of opposite signs. Where the twins all
pick what it picked, so must the artifact. Otherwise it may differ about as much as they do, and no more.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

import ml_dtypes
import numpy as np

from compiler.child import enter
from compiler.ir.arrays import is_float
from compiler.ir.dtype import BFLOAT16, FLOAT16
from compiler.last_check.cases import Arrays, Case
from compiler.measure import answers
from compiler.report import OutputError

if TYPE_CHECKING:
    from onnx import NodeProto

    from compiler.frontend.onnx.stand_ins import Values

PAIRS = 3
SHAKE, NARROW_SHAKES = (
    2.0**-17,
    {FLOAT16: 2.0**-11, BFLOAT16: 2.0**-8},
)  # of each result: a few times what a kernel rounds
MARGIN = 2
_MOST_COMPARED = 1 << 25
_EXACT = "Abs Ceil Clip Compress Concat Floor Max MaxPool Min Neg ReduceMax ReduceMin Relu Round Sign TopK Where"


def explain(case: Case, rule: answers.Rule) -> tuple[OutputError, ...] | None:
    """None unless the artifact's outputs are as close to the reference's as rounding lets anyone's be.

    The error of an output of picked rows is then the share of them that is missing or extra.
    """
    if case.model is None or not (case.counted or any(node.op_type == "TopK" for node in case.model.graph.node)):
        return None
    right = {name: values.reshape(case.shapes[name]) for name, (_, values) in case.expected.outputs.items()}
    shake = NARROW_SHAKES[rule.narrow] if rule.narrow else SHAKE
    if rule.tolerance >= answers.NARROW_TOLERANCES[FLOAT16]:
        shake = max(shake, NARROW_SHAKES[FLOAT16])
    twins = [_twin(case, number // 2, shake * (-1) ** number) for number in range(2 * PAIRS)]
    axes, errors = _ranked(case, twins[0]) | case.counted, []
    allowed = {
        name: MARGIN * np.max([_distances(twin[name], wanted, axes.get(name), rule) for twin in twins], axis=0)
        for name, wanted in right.items()
    }
    if not any(allowed[name].any() for name in axes):
        return None
    for name, wanted in right.items():
        got = case.results[name]
        distances = np.array(_distances(got, wanted, axes.get(name), rule))
        if (distances > allowed[name]).any() or (name not in case.counted and got.shape != wanted.shape):
            return None
        if name in axes:
            rows = max(got.shape[axes[name]], wanted.shape[axes[name]], 1)
            errors.append(OutputError(name, float(distances[0] / rows), float(allowed[name][0] / rows), True))
        else:
            errors.append(replace(rule.judge(name, got, wanted), ok=True))
    return tuple(errors)


def _ranked(case: Case, values: Arrays) -> dict[str, int]:
    """For each output that follows from a TopK, the axis that has as many elements as it picks."""
    from compiler.frontend.onnx.model import uses

    assert case.model is not None
    picked: dict[str, int] = {}
    for node in case.model.graph.node:
        counts = [picked[name] for name in uses(node) if name in picked]
        if node.op_type == "TopK":
            axis = next((one.i for one in node.attribute if one.name == "axis"), -1)
            counts = [values[next(filter(None, node.output))].shape[axis]]
        picked |= dict.fromkeys(node.output if counts else (), max(counts, default=0))
    return {name: shape.index(picked[name]) for name, shape in case.shapes.items() if picked.get(name) in shape}


def _twin(case: Case, seed: int, shake: float) -> Arrays:
    from compiler.frontend.onnx import cut, roles
    from compiler.frontend.onnx.stepping import steps

    assert case.model is not None
    live, random = cut.live_tensors(case.model), np.random.default_rng(seed)

    def shaken(node: "NodeProto", given: "Values", results: "Values") -> "Values":
        if node.op_type in roles.MOVES or node.op_type in _EXACT.split():
            return results
        floats = {k: v for k, v in results.items() if k in live and isinstance(v, np.ndarray) and is_float(v)}
        for name, value in floats.items():
            size = np.abs(value)
            if node.op_type in roles.PRODUCTS | {"Conv"}:  # a sum is rounded by the size of its terms
                size = size + size.mean(dtype=np.float64, where=np.isfinite(size)) if size.size else size
            signs = random.integers(0, 2, value.shape, np.int8) * np.int8(2) - np.int8(1)
            step = (
                signs
                * size
                * value.dtype.type(max(abs(shake), float(ml_dtypes.finfo(value.dtype).eps)) * np.sign(shake))
            )
            results[name] = np.where(np.isfinite(value), (value + step).astype(value.dtype), value)
        return results

    enter("compare")
    kept = {name for node in case.model.graph.node if node.op_type == "TopK" for name in node.output} | set(case.shapes)
    with np.errstate(all="ignore"):
        return {k: v for results in steps(case.model, case.fed, shaken) for k, v in results.items() if k in kept}


def _distances(got: np.ndarray, wanted: np.ndarray, axis: int | None, rule: answers.Rule) -> tuple[float, float]:
    """How many rows along `axis` are missing or extra, and how many of the others are out of place.

    An output of fixed size has its error instead, if that is beyond the tolerance.
    """
    if axis is None:
        judged = rule.judge("", got, wanted)
        return 0 if judged.ok else np.inf if judged.error is None else judged.error, 0
    if got.shape[:axis] + got.shape[axis + 1 :] != wanted.shape[:axis] + wanted.shape[axis + 1 :]:
        return np.inf, 0
    if not (got.size and wanted.size):
        return abs(got.shape[axis] - wanted.shape[axis]), 0
    ours, theirs = (np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1).astype(np.float64) for x in (got, wanted))
    ours, theirs = np.nan_to_num(ours, nan=1e300), np.nan_to_num(theirs, nan=1e300)
    scale = np.abs(theirs).max(initial=0, where=np.abs(theirs) < 1e300)
    places = _matches(ours, theirs, rule.tolerance * scale if is_float(wanted) else 0)
    found = places[places >= 0]
    return len(ours) + len(theirs) - 2 * len(found), int(np.count_nonzero(np.diff(found) < 0))


def _matches(ours: np.ndarray, theirs: np.ndarray, tolerance: float) -> np.ndarray:
    """For each of our rows, one of theirs that is equal within the tolerance and that no other has taken, or -1."""
    places, free, shift = np.full(len(ours), -1), np.ones(len(theirs), bool), 0
    reach = max(_MOST_COMPARED // ours.size, 64)
    for number, row in enumerate(ours):
        at = number + shift
        if not (0 <= at < len(theirs) and free[at] and np.abs(theirs[at] - row).max() <= tolerance):
            start = max(at - reach, 0)
            near = slice(start, max(at + reach, 0))
            equal = start + np.flatnonzero(free[near] & (np.abs(theirs[near] - row).max(axis=1) <= tolerance))
            if not equal.size:
                continue
            at = int(equal[np.abs(equal - at).argmin()])
        places[number], free[at], shift = at, False, at - number
    return places
