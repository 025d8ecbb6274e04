"""Runs the block IR of a function whose tensors are not known, statement by statement.

The threads and blocks of a kernel, and the iterations of parallel and vector loops, run in step as arrays. That is what
the function means if it has no race, which the verifier decides.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod

import numpy as np

from compiler.findings import USE_OUR_SCHEDULES, Code, Origin, Rejected, finding
from compiler.ir import arith, blocks, tensor
from compiler.ir.blocks import Allocate, AllReduce, Block, Body, For, If, Let, Opaque, Store
from compiler.ir.expr import ZERO, Expr, Read, Reducer, Var
from compiler.ir.rewrite import nodes
from compiler.ir.tensor import Tensor
from compiler.reference.evaluator import Evaluator

MAX_SECONDS = 60  # of processor time
MAX_ELEMENTS = 1 << 27  # of a buffer, with a copy for each thread or block that has its own
_PROBE_SECONDS = 1


@dataclass(frozen=True, eq=False, repr=False)
class Simulated(Tensor):
    """What `result` holds after `function`. Its body only stands in: it names the inputs, and its value is not used."""

    function: blocks.Function | None = None
    sources: tuple[tuple[Tensor, Tensor], ...] = ()  # each buffer, with the tensor that it starts as
    result: Tensor | None = None


def simulated(function: blocks.Function, sources: Mapping[Tensor, Tensor], result: Tensor) -> Simulated:
    reads = [arith.cast(x[(ZERO,) * len(x.shape)], result.dtype) for x in sources.values() if x.size]
    body = reduce(arith.maximum, reads, arith.lift(0, result.dtype))
    axes = tuple(tensor.axis(f"i{dim}", size) for dim, size in enumerate(result.shape))
    pairs = tuple(sources.items())
    own = (result.name, result.shape, result.dtype, axes, body)
    return Simulated(*own, origin=result.origin, function=function, sources=pairs, result=result)


def simulate(function: blocks.Function, given: Mapping[Tensor, np.ndarray]) -> dict[Tensor, np.ndarray]:
    """Every parameter at the end. Raises Rejected if that takes too long."""
    machine = _Machine(function, given, MAX_SECONDS)
    machine.run()
    return {buffer: machine.memory[buffer].reshape(buffer.shape) for buffer in function.parameters}


def keeps_contents(function: blocks.Function, buffer: Tensor) -> bool:
    """Whether a parameter's earlier values may matter: unless a run on ones sets each element before reading it."""
    machine = _Machine(function, {}, _PROBE_SECONDS, buffer)
    if any(isinstance(statement, Opaque) for statement in blocks.walk(function.body)):
        return False
    try:
        machine.run()
    except Rejected:
        return machine.read_unset
    return machine.read_unset or not machine.set.all()


@dataclass(frozen=True)
class _Lanes:
    """What runs in step. Each loop among `parallel` adds a leading dimension to the arrays."""

    values: Mapping[Var, np.ndarray]
    active: np.ndarray
    parallel: tuple[tuple[str, np.ndarray], ...] = ()


class _Machine:
    def __init__(
        self, function: blocks.Function, given: Mapping[Tensor, np.ndarray], seconds: int, watched: Tensor | None = None
    ) -> None:
        self.function, self.given, self.seconds, self.watched = function, given, seconds, watched
        self.memory: dict[Tensor, np.ndarray] = {}
        self.scopes: dict[Tensor, str] = {}
        self.owners: dict[Tensor, int] = {}  # how many of the loops in step were open when it was allocated
        self.set, self.read_unset = np.zeros(0, bool), False
        self.deadline = time.thread_time() + seconds
        self.top: dict[Var, np.ndarray] = {}  # what is named outside every loop

    def run(self) -> None:
        for buffer in self.function.parameters:
            self._check_size(buffer.size)
            start = self.given[buffer] if buffer in self.given else np.ones(buffer.size)
            self.memory[buffer] = np.array(start, buffer.dtype.numpy).reshape(1, -1)
        self.set = np.zeros(self.watched.size if self.watched else 0, bool)
        with np.errstate(all="ignore"):
            for statement in self.function.body:
                self._launch(statement)

    def _refuse(self, why: str, line: int | None = None) -> Rejected:
        message = f"{self.function.name} cannot be checked against NumPy: {why}"
        hint = "Give it smaller sizes, or write it as blocks that assign each element once."
        return Rejected(finding(Code.LIMIT, message, hint, Origin(line or self.function.line), fix=USE_OUR_SCHEDULES))

    def _check_size(self, size: int) -> None:
        if size > MAX_ELEMENTS:
            raise self._refuse(f"running it takes an array of more than {MAX_ELEMENTS:,} elements")

    def _launch(self, statement: blocks.Statement) -> None:
        extents: dict[str, int] = {}
        for loop in blocks.walk((statement,)):
            if isinstance(loop, For) and "Idx" in loop.kind:
                extents[loop.kind] = max(extents.get(loop.kind, 1), loop.var.extent)
        lanes = _Lanes(self.top, np.asarray(True))
        for tag, extent in sorted(extents.items()):
            lanes = self._widened(lanes, tag, extent)
        for buffer in [buffer for buffer, scope in self.scopes.items() if extents and scope != "global"]:
            self.memory.pop(buffer, None)
        self._body((statement,), lanes)

    def _widened(self, lanes: _Lanes, kind: str, extent: int) -> _Lanes:
        self._check_size(extent * prod(each.size for _, each in lanes.parallel))
        index = np.arange(extent).reshape(-1, *[1] * len(lanes.parallel))
        return _Lanes(lanes.values, lanes.active, (*lanes.parallel, (kind, index)))

    def _copy(self, buffer: Tensor, lanes: _Lanes) -> np.ndarray:
        """Which copy of the buffer each lane uses."""
        scope, copy, count = self.scopes.get(buffer, "parameter"), np.asarray(0), 1
        for depth, (kind, index) in enumerate(lanes.parallel):
            inside = depth < self.owners.get(buffer, 0)
            if kind.startswith("threadIdx"):
                own = scope.startswith("local")
            else:
                own = inside or (kind.startswith("blockIdx") and scope.startswith(("local", "shared")))
            if own:
                copy, count = copy + index * count, count * index.size
        if buffer not in self.memory or len(self.memory[buffer]) < count:
            self._check_size(count * buffer.size)
            self.memory[buffer] = np.zeros((count, max(buffer.size, 1)), buffer.dtype.numpy)
        return copy

    def _values(self, roots: Sequence[Expr], lanes: _Lanes) -> list[np.ndarray]:
        def fetch(read: Read, indices: list[np.ndarray]) -> np.ndarray:
            flat, copy = _flat(read.tensor, indices), self._copy(read.tensor, lanes)
            if read.tensor is self.watched:
                self.read_unset |= bool((lanes.active & ~self.set[flat]).any() and not _may_skip(roots, read))
            return self.memory[read.tensor][copy, flat]

        return Evaluator(fetch).values(roots, lanes.values)

    def _store(self, buffer: Tensor, indices: Sequence[Expr], value: np.ndarray, lanes: _Lanes) -> None:
        flat = _flat(buffer, self._values(indices, lanes))
        copy, flat, value, active = np.broadcast_arrays(self._copy(buffer, lanes), flat, value, lanes.active)
        self.memory[buffer][copy[active], flat[active]] = value[active]
        if buffer is self.watched:
            self.set[flat[active]] = True

    def _body(self, body: Body, lanes: _Lanes) -> None:
        if time.thread_time() > self.deadline:
            raise self._refuse(f"running it takes more than {self.seconds} seconds")
        for statement in body if lanes.active.any() else ():
            match statement:
                case For():
                    self._loop(statement, lanes)
                case Block():
                    self._block(statement, lanes)
                case If(condition, then, otherwise):
                    (test,) = self._values([condition], lanes)
                    self._body(then, _where(lanes, test))
                    self._body(otherwise, _where(lanes, ~test))
                case Let(var, value):
                    (held,) = self._values([value], lanes)
                    self.top.update({var: held} if lanes.values is self.top else {})
                    lanes = _with(lanes, var, held)
                case Store(buffer, indices, value):
                    self._store(buffer, indices, self._values([value], lanes)[0], lanes)
                case Allocate(buffer, scope):
                    self.scopes[buffer], self.owners[buffer] = scope, len(lanes.parallel)
                    self.memory.pop(buffer, None)
                case AllReduce(how, sources, targets, threads):
                    totals = _across(how, self._values(sources, lanes), [lanes.values[var] for var in threads], lanes)
                    for target, total in zip(targets, totals):
                        self._store(target.tensor, target.args, total, lanes)
                case Opaque(name):
                    raise self._refuse(f"what {name} does is not known", statement.line)

    def _loop(self, loop: For, lanes: _Lanes) -> None:
        stop = np.asarray(loop.var.extent) if loop.stop is None else self._values([loop.stop], lanes)[0]
        if "Idx" not in loop.kind and loop.kind not in ("parallel", "vectorize"):
            for step in range(min(loop.var.extent, int(np.where(lanes.active, stop, 0).max()))):
                self._body(loop.body, _where(_with(lanes, loop.var, np.asarray(step)), step < stop))
            return
        if "Idx" not in loop.kind:
            lanes = self._widened(lanes, loop.kind, loop.var.extent)
        index = dict(lanes.parallel)[loop.kind]
        self._body(loop.body, _where(_with(lanes, loop.var, index), index < stop))

    def _block(self, block: Block, lanes: _Lanes) -> None:
        lanes = _where(lanes, self._values([block.predicate], lanes)[0])
        first = np.asarray(True)
        for axis in block.axes:
            lanes = _with(lanes, axis.var, self._values([axis.value], lanes)[0])
            if axis.reduces and block.init and lanes.values[axis.var].size > 1:
                raise self._refuse(f"the block {block.name} reduces across threads", block.line)
            first = first & (lanes.values[axis.var] == 0) if axis.reduces else first
        self._body(block.init, _where(lanes, first))
        self._body(block.body, lanes)


def _with(lanes: _Lanes, var: Var, value: np.ndarray) -> _Lanes:
    return _Lanes({**lanes.values, var: value}, lanes.active, lanes.parallel)


def _where(lanes: _Lanes, test: np.ndarray) -> _Lanes:
    return _Lanes(lanes.values, np.asarray(lanes.active & test), lanes.parallel)


def _flat(buffer: Tensor, indices: Sequence[np.ndarray]) -> np.ndarray:
    """Lanes that are switched off may be out of range."""
    flat = sum((index * prod(buffer.shape[dim + 1 :]) for dim, index in enumerate(indices)), np.asarray(0))
    return np.asarray(np.clip(flat, 0, max(buffer.size - 1, 0)))


def _may_skip(roots: Sequence[Expr], read: Read) -> bool:
    """Whether it is in an arm of a select, which NumPy evaluates whether or not it is chosen."""
    return any(read in nodes(*node.args[1:]) for node in nodes(*roots) if getattr(node, "op", "") == "select")


def _across(how: Reducer, sources: list[np.ndarray], threads: list[np.ndarray], lanes: _Lanes) -> list[np.ndarray]:
    evaluator = Evaluator(lambda *_: sources[0])
    shape = np.broadcast_shapes(*[index.shape for _, index in lanes.parallel])
    start = evaluator.values(how.identity, {})
    totals = [np.broadcast_to(np.where(lanes.active, value, one), shape) for value, one in zip(sources, start)]
    for dim in (-thread.ndim for thread in threads):
        rows, totals = totals, start
        for n in range(shape[dim]):
            row = [np.take(values, [n], dim) for values in rows]
            totals = evaluator.values(how.combine, dict(zip(how.left + how.right, [*totals, *row])))
    return totals
