"""Checks on indices: bounds, alignment and width."""

from collections.abc import Sequence

from compiler.findings import Check, Code, Finding
from compiler.ir.buffer import Buffer, Scope
from compiler.ir.dtype import INT32, INT64
from compiler.ir.expr import ZERO
from compiler.ir.index import alignment, stride
from compiler.ir.loop import Intrinsic, Loop
from compiler.ir.printer import format_expr
from compiler.ir.prove import within
from compiler.ir.rewrite import ordered, substitute
from compiler.targets import Target
from compiler.verify.accesses import Access
from compiler.verify.checks import Reporter, outcome

_WIDEST_ACCESS = 16  # bytes, on a GPU


def bounds(accesses: Sequence[Access], report: Reporter) -> Check:
    faults: dict[Buffer, Finding] = {}
    unsure: dict[str, None] = {}
    for access in accesses:
        buffer = access.buffer
        if buffer in faults:
            continue
        verdict = within(access.index, 0, buffer.size - access.count, access.facts)
        if verdict.status == "undecided":
            unsure[report.name(buffer)] = None
        elif verdict.status == "refuted":
            where = ", ".join(f"{var.name} = {verdict.example[var]}" for var in ordered(verdict.example))
            element = verdict.value if verdict.value < 0 else verdict.value + access.count - 1
            message = (
                f"The kernel {access.verb} element {element} of {report.name(buffer)}, which has {buffer.size}"
                f"{f', at {where}' if where else ''}."
            )
            hint = "Guard the access, or split the axis by a factor that divides its extent."
            faults[buffer] = report.at(access.site.statement, Code.OUT_OF_BOUNDS, message, hint)
    if unsure and not faults:
        return Check("bounds", "undecided", f"No fault was found, but accesses to {', '.join(unsure)} are not proved.")
    return outcome("bounds", faults.values(), f"All {len(accesses)} accesses are proved to be in bounds.")


def aligned(accesses: Sequence[Access], target: Target, report: Reporter) -> Check:
    if not target.is_gpu:
        return Check("alignment", "passed", "Vector accesses on a CPU need only their element's alignment.")
    faults: dict[Buffer, Finding] = {}
    wide = narrowed = 0
    for access in accesses:
        if access.buffer.scope is Scope.LOCAL:
            continue
        element = access.buffer.dtype.bits / 8 if access.buffer.scope is Scope.GLOBAL else access.buffer.dtype.bytes
        lanes = next((loop.var for loop in access.site.loops if loop.kind is Loop.VECTOR), None)
        if isinstance(access.site.statement, Intrinsic) and access.count * element in (4, 8, _WIDEST_ACCESS):
            wide += 1
            if alignment(access.index, access.count) < access.count:
                message = (
                    f"{access.site.statement.name} moves {access.count * element:g} bytes of"
                    f" {report.name(access.buffer)} at element {format_expr(access.index)}, which is not always a"
                    f" multiple of {access.count}."
                )
                hint = "Use a narrower access, or pad the rows to a multiple of its width."
                faults.setdefault(access.buffer, report.at(access.site.statement, Code.MISALIGNED, message, hint))
        elif lanes is not None and stride(access.index, lanes) == 1:
            width = min(lanes.extent & -lanes.extent, int(_WIDEST_ACCESS / element))
            is_aligned = alignment(substitute(access.index, {lanes: ZERO}), width) == width
            wide, narrowed = wide + is_aligned, narrowed + (not is_aligned)
    detail = f"{wide} wide accesses are aligned" + (f"; {narrowed} are not, and are split." if narrowed else ".")
    return outcome("alignment", faults.values(), detail)


def index_width(accesses: Sequence[Access], report: Reporter) -> Check:
    widest = max(accesses, key=lambda access: access.buffer.size, default=None)
    if widest is None:
        return Check("index-width", "passed", "The kernel touches no memory.")
    last, faults = widest.buffer.size - 1, []
    bits = 32 if last <= INT32.limits[1] else 64
    if widest.buffer.bytes > INT64.limits[1]:
        message = f"{report.name(widest.buffer)} takes {widest.buffer.bytes} bytes, which no 64-bit offset can reach."
        faults.append(report.at(widest.buffer, Code.LIMIT, message, "Split the tensor, or reduce its shape."))
    detail = f"{bits}-bit indices: the largest is {last}, in {report.name(widest.buffer)}."
    return outcome("index-width", faults, detail, used=bits, allowed=64, unit="bits")
