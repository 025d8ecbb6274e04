"""Loop shapes that the CPU families share. A ragged end gets its own copy of the code, so that nothing is masked."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from math import gcd, prod
from types import MappingProxyType

from compiler.ir import arith, intrinsics
from compiler.ir.buffer import Buffer
from compiler.ir.builder import Builder
from compiler.ir.dtype import FLOAT32, INDEX
from compiler.ir.expr import FALSE, TRUE, Expr, Load, Op, Var
from compiler.ir.index import as_index, linear, parts, stride
from compiler.ir.loop import Loop, Region
from compiler.ir.rewrite import loads, nodes, substitute
from compiler.schedule.cpu.costs import CACHE_LINE
from compiler.schedule.in_use import Count, count_of, digits, most
from compiler.schedule.stages import ceil_div

Point = dict[Var, Expr]
_NONE: Mapping[Var, Expr] = MappingProxyType({})
_AHEAD = 8
_LINE = CACHE_LINE // FLOAT32.bytes


@contextmanager
def block(b: Builder, name: str, which: Expr, size: Count, total: Count) -> Iterator[Expr]:
    """A loop over block `which` of `range(total)` in blocks of `size`. Yields the position in the whole range."""
    stop = total - which * size
    with b.loop(name, most(size), stop=stop if isinstance(size, int) else arith.minimum(stop, size)) as step:
        yield which * size + step


@contextmanager
def shared_out(b: Builder, extents: Sequence[Count], tasks: int) -> Iterator[tuple[Expr, ...]]:
    """Every position in a grid, shared among at most that many tasks in runs of neighbours."""
    total = count_of(prod(extents, start=as_index(1)))
    if isinstance(total, int):
        grain = ceil_div(total, tasks)
        with b.loop("task", ceil_div(total, grain), Loop.PARALLEL) as task, block(b, "step", task, grain, total) as at:
            yield digits(at, extents)
        return
    # Each thread starts on a run of the tasks, so those with nothing to do are spread among the others.
    tasks = min(tasks, total.hi)
    with b.loop("task", tasks, Loop.PARALLEL) as task:
        first, stop = ((total * end + tasks - 1) // tasks for end in (task, task + 1))
        with b.loop("step", ceil_div(total.hi, tasks), stop=stop - first) as step:
            yield digits(first + step, extents)


def tiles(b: Builder, which: Expr, size: int, total: int) -> Iterator[tuple[Expr, int]]:
    """The start and length of tile `which`: once for the whole tiles, and once for a short last one."""
    whole, rest = divmod(total, size)
    with b.either(which < whole if rest else TRUE) as sides:
        for is_whole in sides:
            yield (which * size, size) if is_whole else (as_index(whole * size), rest)


def spans(length: int, lanes: int) -> list[tuple[int, int, int]]:
    """`length` elements as whole vectors and then a short one: the start, vector count and lanes of each run."""
    whole, rest = divmod(length, lanes)
    return [run for run in ((0, whole, lanes), (whole * lanes, 1, rest)) if run[1] and run[2]]


@contextmanager
def vectors(b: Builder, count: int, lanes: int, abreast: bool = False) -> Iterator[Expr]:
    """Yields the position within `count` unrolled vectors.

    Up to four go `abreast`, as one wide vector: their instructions then alternate, which hides long latencies.
    """
    if abreast:
        count, lanes = count // gcd(count, 4), lanes * gcd(count, 4)
    with b.loop("vec", count, Loop.UNROLL) as vector, b.loop("lane", lanes, Loop.VECTOR) as lane:
        yield vector * lanes + lane


@contextmanager
def nest(b: Builder, axes: Sequence[Var], unrolled: int = 1, limits: Mapping[Var, Expr] = _NONE) -> Iterator[Point]:
    """A loop for each axis. The innermost ones are unrolled, up to that many iterations in all."""
    kinds = []
    for axis in reversed(axes):
        unrolled //= max(axis.extent, 1)
        kinds.append(Loop.UNROLL if unrolled else Loop.SERIAL)
    with ExitStack() as stack:
        yield {
            axis: stack.enter_context(b.loop("k", axis.extent, kind, limits.get(axis) if kind is Loop.SERIAL else None))
            for axis, kind in zip(axes, reversed(kinds))
        }


def odd_lines(elements: int) -> int:
    """A pitch for rows of that many float32: an odd number of cache lines, so that they fall in different sets."""
    return (ceil_div(elements, _LINE) | 1) * _LINE


def bounds_tests(values: Sequence[Expr]) -> list[Expr]:
    """The comparisons of indices that selects depend on, such as those of padding."""
    conditions = [node.args[0] for node in nodes(*values) if isinstance(node, Op) and node.op == "select"]
    tests = dict.fromkeys(test for condition in conditions for test in arith.conjuncts(condition))
    comparisons = [test for test in tests if isinstance(test, Op) and test.op in ("lt", "le")]
    # One that depends on data may only be evaluated where it stands.
    return [test for test in comparisons if test.args[0].dtype is INDEX and _of_axes_alone(test)]


def _of_axes_alone(value: Expr) -> bool:
    return not loads(value) and all(var.dtype is INDEX for var in value.vars)


def throughout(test: Expr, point: Point, inner: Collection[Var]) -> Expr:
    """A condition under which a bounds test holds at `point` for all values of the `inner` variables, or FALSE."""
    assert isinstance(test, Op)
    terms, offset = parts(substitute(test.args[0] - test.args[1], point))
    outer = []
    for atom, weight in terms:
        if atom.vars.isdisjoint(inner):
            outer.append((atom, weight))
        elif atom.vars.issubset(inner):
            offset += weight * (atom.hi if weight > 0 else atom.lo)
        else:
            return FALSE
    return arith.apply(test.op, linear(outer, offset), 0)


def prefetch(b: Builder, buffer: Buffer, index: Expr, level: int = 2) -> None:
    b.intrinsic(
        intrinsics.PREFETCH_TO_LEVEL, [Region(buffer, index, 1, when=(index >= 0) & (index < buffer.size))], [level]
    )


@lru_cache(maxsize=256)
def far_loads(values: tuple[Expr, ...], axes: tuple[Var, ...]) -> list[Load]:
    """The loads that the innermost axis moves further than the hardware's prefetchers follow, a few steps ahead."""
    if not axes or axes[-1].extent < 8 * _AHEAD:
        return []
    large = [load for load in loads(*values) if load.buffer.bytes >= 1 << 20 and _of_axes_alone(load.index)]
    steps = [(load, stride(load.index, axes[-1]) or 0) for load in large]
    return [load.buffer[load.index + _AHEAD * step] for load, step in steps if step * load.dtype.bytes >= 1024]
