"""The index algebra and the prover, against brute force."""

import operator
import pickle
import random

import numpy as np
import pytest

from compiler.ir import arith, index
from compiler.ir.dtype import FLOAT32, INDEX, INT32, DType
from compiler.ir.expr import Var
from compiler.ir.prove import tabulate, within
from compiler.ir.rewrite import substitute
from compiler.ir.tensor import Workload, compute, placeholder

AXES = [Var("i", 12), Var("j", 4), Var("k", 7), Var("u", 1)]
GRID = dict(zip(AXES, np.indices([axis.extent for axis in AXES])))


def draw_index(rng, depth):
    """An expression, and its values computed without the algebra."""
    if depth == 0:
        axis = rng.choice(AXES)
        return axis, GRID[axis]
    (a, x), (b, y) = draw_index(rng, depth - 1), draw_index(rng, rng.randrange(depth))
    c, d = rng.choice([1, 2, 3, 4, 6, 8, 12, 28]), rng.choice([2, 3, 4])
    shift = rng.randint(-9, 9)
    return rng.choice(
        [
            lambda: (a * c + b + shift, x * c + y + shift),
            lambda: (a * c + b, x * c + y),
            lambda: (a - b * d, x - y * d),
            lambda: (a // c, x // c),
            lambda: (a % c, x % c),
            lambda: (a // -d + b % -d, x // -d + y % -d),
            lambda: (a // c * c + a % c, x),
            lambda: (a // c % d * c + a % c + b, x % (c * d) + y),
            lambda: (arith.minimum(a, b + shift), np.minimum(x, y + shift)),
            lambda: (arith.maximum(a, shift), np.maximum(x, shift)),
            lambda: (arith.apply("div", a, d), np.trunc(x / d).astype(int)),
            lambda: (arith.apply("rem", a, d), np.fmod(x, d)),
            lambda: (arith.apply("abs", a - shift), abs(x - shift)),
            lambda: (a * b, x * y),
            lambda: (arith.select(a < b, a, b * 2), np.where(x < y, x, y * 2)),
        ]
    )()


def draw_condition(rng):
    (a, x), limit = draw_index(rng, rng.randint(1, 2)), rng.choice([-4, 0, 1, 3, 8, 12, 16, 24])
    if rng.random() < 0.2:
        return arith.equal(a, limit), x == limit
    compare = rng.choice([operator.lt, operator.le, operator.gt, operator.ge])
    condition, values = compare(a, limit), compare(x, limit)
    return (~condition, ~values) if rng.random() < 0.3 else (condition, values)


def test_simplified_indices_keep_their_values_ranges_strides_and_alignment():
    for seed in range(1500):
        rng = random.Random(seed)
        expr, values = draw_index(rng, rng.randint(1, 4))
        assert (tabulate(expr, GRID) == values).all(), (seed, expr)
        assert expr.lo <= values.min() and values.max() <= expr.hi, (seed, expr)
        assert not (values % index.alignment(expr)).any(), (seed, expr)
        if (step := index.stride(expr, AXES[1])) is not None:
            assert (np.diff(values, axis=1) == step).all(), (seed, expr)


def test_simplified_conditions_keep_their_values():
    for seed in range(1500):
        condition, values = draw_condition(random.Random(seed))
        assert (tabulate(condition, GRID) == values).all(), (seed, condition)


def test_the_prover_decides_small_ranges_and_is_right():
    for seed in range(700):
        rng = random.Random(seed)
        expr, values = draw_index(rng, rng.randint(1, 3))
        facts = [draw_condition(rng) for _ in range(rng.randint(0, 3))]
        allowed = np.logical_and.reduce([np.ones_like(values, bool), *[holds for _, holds in facts]])
        reached = values[allowed] if allowed.any() else np.zeros(1, int)
        low, high = int(reached.min()) + rng.choice([0, 0, 1]), int(reached.max()) - rng.choice([0, 0, 1])
        verdict = within(expr, low, high, [fact for fact, _ in facts])
        holds = ((low <= values) & (values <= high))[allowed].all()
        assert verdict.status == ("proved" if holds else "refuted"), (seed, expr, facts)
        if not holds:
            at = tuple(verdict.example.get(axis, 0) for axis in AXES)
            assert allowed[at] and values[at] == verdict.value and not low <= verdict.value <= high, seed


def test_the_prover_uses_conditions_on_ranges_too_large_to_enumerate():
    y, x, dy, dx = Var("y", 100_000), Var("x", 100_000), Var("dy", 7), Var("dx", 7)
    row, col = 2 * y + dy - 3, 2 * x + dx - 3
    inside = [row >= 0, row < 200_000, col >= 0, col < 200_000]
    assert within(row * 200_000 + col, 0, 200_000**2 - 1, inside).status == "proved"
    assert within(row * 200_000 + col, 0, 200_000**2 - 1, inside[1:]).status == "refuted"


def test_a_fact_about_a_digit_bounds_an_index_that_has_joined_it_up():
    flat = Var("flat", 50 << 20)
    image, row = flat // 50, flat % 50
    above = (image * 50 + row - 1) * 8
    assert within(above, 0, 400 << 20, [row >= 1]).status == "proved"
    assert within(above, 0, 400 << 20, [row < 49]).status == "refuted"
    step, thread = Var("step", 1 << 20), Var("thread", 256)
    inside = step * 16 + thread // 8 % 16 < 700
    assert within(step * 1024 + thread % 128 * 8, 0, 700 * 64 - 8, [inside]).status == "proved"
    assert within(step * 1024 + thread % 128 * 8, 0, 700 * 64 - 9, [inside]).status != "proved"


def test_an_axis_that_is_only_divided_is_enumerated_by_its_quotients():
    block, thread = Var("block", 1 << 20), Var("thread", 256)
    gap = (block // 1000 + thread) % 46 - (block // 1000 + thread) % 23
    assert within(gap, 0, 23).status == "proved"
    assert within(gap, 0, 22).status == "refuted"


def test_an_index_from_data_is_undecided_until_it_is_clamped():
    taken = arith.cast(placeholder([4], INT32, "ids")[0], INDEX)
    assert within(taken, 0, 9).status == "undecided"
    assert within(arith.clamp(taken, 0, 9), 0, 9).status == "proved"
    assert within(taken, 0, 9, [taken >= 0, taken < 10]).status == "proved"


def test_a_reshape_and_its_inverse_cancel():
    flat = Var("flat", 3 * 5 * 7 * 4)
    assert index.flatten(index.unflatten(flat, (3, 5, 7, 4)), (3, 5, 7, 4)) is flat
    tile, lane = Var("tile", 64), Var("lane", 8)
    assert index.stride(substitute(flat % 64, {flat: tile * 8 + lane}), lane) == 1


def test_mixed_types_are_refused():
    with pytest.raises(TypeError, match="different types"):
        arith.const(1, FLOAT32) + arith.const(1, INT32)


def test_integer_constants_wrap():
    assert (arith.const(127, DType.INT8) + 1).value == -128


def test_a_very_deep_workload_survives_pickling():
    first = last = placeholder([2], FLOAT32, "x")
    for _ in range(3000):
        last = compute([2], lambda i, before=last: before[i] + 1, "next")
    copy = pickle.loads(pickle.dumps(Workload("deep", (first,), (last,), ("y",))))
    assert copy.outputs[0].producers[0].shape == (2,)
