"""Which reduction or write of the fused kernel each statement of the loop IR works on.

The families do not record it, so it is read back from the buffers and operations that a statement uses. It only
guides the explorer's highlighting.
"""

from collections.abc import Iterable, Mapping

from compiler.ir.arith import LOOSE_EXTREMES, ROUGH
from compiler.ir.buffer import Buffer
from compiler.ir.dtype import BOOL, INDEX
from compiler.ir.expr import Expr, Load, Op, Var
from compiler.ir.kernel import Reduction, Write
from compiler.ir.loop import For, If, Intrinsic, Let, Program, Statement, Store, expressions, walk
from compiler.ir.rewrite import nodes
from compiler.ir.unfused import parts_of

Stage = Reduction | Write


def _traits(roots: Iterable[Expr], known: Mapping[object, set[object]]) -> set[object]:
    """The buffers, variables and arithmetic that values are made from, with all that went into the `known` ones."""
    found: set[object] = set()
    for node in (node for root in roots for node in nodes(root)):
        if isinstance(node, Load):
            found.add(node.buffer)
        elif node.dtype not in (INDEX, BOOL) and isinstance(node, Op | Var):
            found.add(node if isinstance(node, Var) else (LOOSE_EXTREMES | ROUGH).get(node.op, node.op))
    return found.union(*[known.get(one, ()) for one in found]) - {"cast", "select"}


def _made(statement: Statement) -> list[Buffer | Var]:
    match statement:
        case Store(target) | Let(target):
            return [target]
    return [*statement.written] if isinstance(statement, Intrinsic) else []


def stages(program: Program) -> dict[Statement, Stage]:
    """A loop or a condition has a stage if all that it holds has the same one."""
    parts = parts_of(program.kernel)
    wanted: dict[Stage, set[object]] = {}
    in_kernel: dict[object, set[object]] = {}
    for part in parts:
        for one in part.reductions:
            wanted[one] = _traits([*one.sources, *one.reducer.combine], in_kernel)
            in_kernel |= dict.fromkeys(one.results, wanted[one])
        for write in part.writes:
            wanted[write] = in_kernel[write.buffer] = _traits([write.value], in_kernel)
    writes = {write.buffer: write for part in parts for write in part.writes}
    statements = [statement for launch in program.launches for statement in walk(launch.body)]
    sources: dict[object, set[object]] = {b: {*one.inputs} for one in program.packings for b in one.outputs}
    for statement in statements:
        used = _traits(expressions(statement), sources)
        if isinstance(statement, Intrinsic):
            used |= _traits([r.buffer[r.offset] for operand, r in statement.operands if operand.reads], sources)
            used |= {"mul", "add"} if statement.signature.matrix else set()
        for target in _made(statement):
            sources.setdefault(target, set()).update(used)
    shared = set[object]().union(*wanted.values()) & set[object]().union(*sources.values())

    def likeness(stage: Stage, target: Buffer | Var) -> float:
        return len(sources[target] & wanted[stage]) / (len((sources[target] | wanted[stage]) & shared) or 1)

    found: dict[Statement, Stage] = {}
    for statement in reversed(statements):  # so a body comes before its loop
        if isinstance(statement, For | If):
            inner = {found[one] for one in walk((statement,)) if one in found}
            found |= {statement: inner.pop()} if len(inner) == 1 else {}
        elif (made := _made(statement)) and wanted:
            target = made[0]
            best = max(wanted, key=lambda stage: likeness(stage, target))
            if isinstance(target, Buffer) and target in writes:
                found[statement] = writes[target]
            elif likeness(best, target):
                found[statement] = best
    return found
