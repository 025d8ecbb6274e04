"""Turns a vector loop into wide copies between memory and registers, around an unrolled loop over the registers."""

from dataclasses import replace
from math import gcd

from compiler.codegen.gpu.writer import is_paired
from compiler.ir import arith, intrinsics, rewrite, words
from compiler.ir.buffer import Buffer, Scope
from compiler.ir.dtype import DType
from compiler.ir.expr import ZERO, Expr, Load, Var
from compiler.ir.index import alignment, as_index, stride
from compiler.ir.loop import Body, For, If, Intrinsic, Let, Loop, Region, Statement, Store, expressions, walk
from compiler.ir.saturation import saturated_source
from compiler.targets import Target

WIDEST = 16  # bytes in one access
_MOST_LANES = 64
_NIBBLES = 8  # in a word


def split_vector(loop: For, serial: int, numbers: dict[object, int], target: Target) -> tuple[tuple[Buffer, ...], Body]:
    """The registers to declare, and statements to run in place of `loop`. `serial` keeps the registers' names apart.

    A statement that is rewritten keeps its line in `numbers`.
    """
    lane = loop.var
    match loop.body:
        case _ if lane.extent > _MOST_LANES:
            return (), (replace(loop, kind=Loop.SERIAL),)
        case (If(condition, body, otherwise),) if _uniform(condition, loop):
            sides = [(replace(loop, body=side),) if side else () for side in (body, otherwise)]
            return (), (If(condition, *sides),)
        case (For(stop=None, kind=Loop.SERIAL | Loop.UNROLL) as inner,):
            return (), (replace(inner, body=(replace(loop, body=inner.body),)),)
        case (Store(buffer, index, Load(source, start)),) if source != buffer and not is_paired(source):
            if (width := min(_width(buffer, index, lane), _width(source, start, lane))) > 1:
                return (), _copies(buffer, index, source, start, lane, width)
    return _through_registers(loop, serial, numbers, target)


def _uniform(value: Expr, loop: For) -> bool:
    """Whether `value` is the same in every lane, and can be computed before the loop."""
    inner = list(walk(loop.body))
    named = {statement.var for statement in inner if isinstance(statement, Let)}
    written = {statement.buffer for statement in inner if isinstance(statement, Store)}
    return value.vars.isdisjoint({loop.var, *named}) and written.isdisjoint(n.buffer for n in rewrite.loads(value))


def _width(buffer: Buffer, index: Expr, lane: Var) -> int:
    """How many lanes one access can serve."""
    if stride(index, lane) != 1:
        return 1
    boundary = min(WIDEST, buffer.align) if buffer.scope is Scope.SHARED else WIDEST
    most = 2 * boundary if is_paired(buffer) else max(boundary // buffer.dtype.bytes, 1)
    return gcd(lane.extent, alignment(rewrite.substitute(index, {lane: ZERO}), most))


def _copies(buffer: Buffer, index: Expr, source: Buffer, start: Expr, lane: Var, width: int) -> Body:
    def region(of: Buffer, at: Expr, first: int) -> Region:
        return Region(of, rewrite.substitute(at, {lane: as_index(first)}), width)

    firsts = range(0, lane.extent, width)
    return tuple(Intrinsic(intrinsics.COPY, (region(buffer, index, n), region(source, start, n))) for n in firsts)


def _word_copies(held: Buffer, source: Buffer, start: Expr, width: int) -> Body:
    """Fills `held` with 4-bit elements, `width` at a time."""
    count = width // _NIBBLES
    return tuple(
        Intrinsic(words.LOAD_WORDS, (Region(held, as_index(n), count), Region(source, start + n * _NIBBLES, width)))
        for n in range(0, held.size, count)
    )


def _roundings(to: Buffer, source: Buffer) -> Body:
    firsts = map(as_index, range(0, to.size, 4))
    return tuple(Intrinsic(intrinsics.ROUND_TO_BYTES, (Region(to, n, 4), Region(source, n, 4))) for n in firsts)


def _through_registers(
    loop: For, serial: int, numbers: dict[object, int], target: Target
) -> tuple[tuple[Buffer, ...], Body]:
    lane, registers = loop.var, list[Buffer]()
    inner = list(walk(loop.body))
    if any(isinstance(statement, Intrinsic) for statement in inner):
        return (), (replace(loop, kind=Loop.UNROLL),)
    stores = [statement.buffer for statement in inner if isinstance(statement, Store)]
    read = {load.buffer for statement in inner for load in rewrite.loads(*expressions(statement))}

    def stage(buffer: Buffer, index: Expr) -> tuple[Buffer, int] | None:
        width = 1 if buffer.scope is Scope.LOCAL else _width(buffer, index, lane)
        is_wide = width >= (_NIBBLES if is_paired(buffer) else 2)
        if not is_wide or buffer.size < lane.extent or not _uniform(rewrite.substitute(index, {lane: ZERO}), loop):
            return None
        dtype, size = (DType.UINT32, lane.extent // _NIBBLES) if is_paired(buffer) else (buffer.dtype, lane.extent)
        registers.append(Buffer(f"{buffer.name}_lanes{serial}_{len(registers)}", dtype, size, Scope.LOCAL))
        return registers[-1], width

    guards: dict[Load, list[Expr]] = {}
    for statement in loop.body:
        for load, facts in rewrite.guarded(statement.value) if isinstance(statement, Let | Store) else ():
            if isinstance(load, Load) and load.buffer not in stores:
                guards.setdefault(load, []).append(arith.all_of(*facts))

    before: list[Statement] = []
    fetched: dict[Expr, Expr] = {}
    for load, conditions in guards.items():
        guard = arith.any_of(*conditions)
        # A condition with a load in it may itself be safe only under an earlier one.
        if _uniform(guard, loop) and not rewrite.loads(guard) and (staged := stage(load.buffer, load.index)):
            # Where the guard fails, the buffer's start is read instead: with no branch, all the loads set out together.
            width = staged[1]
            start = arith.select(guard, rewrite.substitute(load.index, {lane: ZERO}) // width, 0) * width
            if is_paired(load.buffer):
                before += _word_copies(staged[0], load.buffer, start, width)
                shift = arith.cast(lane % _NIBBLES * 4, DType.UINT32)
                fetched[load] = arith.cast(arith.apply("shr", staged[0][lane // _NIBBLES], shift), load.dtype)
            else:
                before += _copies(staged[0], lane, load.buffer, start + lane, lane, width)
                fetched[load] = staged[0][lane]

    body: list[Statement] = []
    after: list[Statement] = []
    for statement in loop.body:
        number = numbers[statement]
        if isinstance(statement, Let | Store):
            statement = replace(statement, value=rewrite.replace(statement.value, fetched))
        if isinstance(statement, Store):
            buffer, index = statement.buffer, statement.index
            if buffer not in read and stores.count(buffer) == 1 and (staged := stage(buffer, index)):
                held, value = staged[0], statement.value
                unrounded = saturated_source(value) if intrinsics.ROUND_TO_BYTES.runs_on(target) else None
                if unrounded is not None and lane.extent % 4 == 0:
                    held, value = replace(held, name=f"{held.name}_floats", dtype=unrounded.dtype), unrounded
                    registers.append(held)
                    after += _roundings(staged[0], held)
                after += _copies(buffer, index, staged[0], lane, lane, staged[1])
                statement = replace(statement, buffer=held, index=lane, value=value)
        body.append(statement)
        numbers[statement] = number
    return tuple(registers), (*before, For(lane, tuple(body), Loop.UNROLL), *after)
