"""Recognises sums of products by their structure: matrix products, convolutions, and any spelling of them."""

from dataclasses import dataclass, replace
from functools import lru_cache

from compiler.ir import arith
from compiler.ir.dtype import DType
from compiler.ir.expr import TRUE, Const, Expr, Load, Op, Var
from compiler.ir.index import bind, volume
from compiler.ir.kernel import Kernel
from compiler.ir.rewrite import is_constant, largest_load, loads


@dataclass(frozen=True)
class Operand:
    """One factor, in the kernel's axes. `value` has the sum's type, and is `select(mask, cast(stored), 0)`."""

    value: Expr
    stored: Expr  # in the narrowest type that holds it exactly: float16 here allows tensor cores
    mask: Expr

    @property
    def narrow(self) -> Expr:
        """`value` in the stored type."""
        return arith.select(self.mask, self.stored, 0)

    @property
    def load(self) -> Load | None:
        """The access, if there is no prologue, so that the operand can be copied or read in place."""
        return self.stored if isinstance(self.stored, Load) else None

    @property
    def constant(self) -> bool:
        return is_constant(self.value)

    @property
    def decoded(self) -> bool:
        """Whether it is a constant that is made from narrower ones, so that packing `stored` would enlarge it."""
        return self.constant and is_enlarged(self.stored)


@dataclass(frozen=True)
class Contraction:
    """`result = sum over k of a[batch, m, k] * b[batch, k, n]`, followed by the kernel's writes.

    Each group lists its axes outermost first, and may be empty. `n` holds the innermost axis that is not a batch axis.
    """

    kernel: Kernel
    batch: tuple[Var, ...]
    m: tuple[Var, ...]
    n: tuple[Var, ...]
    k: tuple[Var, ...]
    a: Operand
    b: Operand

    @property
    def dtype(self) -> DType:
        return self.a.value.dtype

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """Of batch, m, n and k."""
        return volume(self.batch), volume(self.m), volume(self.n), volume(self.k)

    def swapped(self) -> "Contraction":
        """The same sum with the operands' roles exchanged."""
        return replace(self, m=self.n, n=self.m, a=self.b, b=self.a)

    def at(self, **flat: Expr | int) -> dict[Var, Expr]:
        """The axes' values at flat positions of some groups: `at(batch=i, m=row, k=step)`."""
        return {var: value for group, where in flat.items() for var, value in bind(getattr(self, group), where).items()}


def is_enlarged(value: Expr) -> bool:
    """Whether the largest buffer that it reads has narrower elements than it has itself."""
    return bool(loads(value)) and largest_load(value).dtype.bits < value.dtype.bits


@lru_cache(maxsize=256)
def recognise(kernel: Kernel) -> Contraction | None:
    if len(kernel.reductions) != 1 or any(write.axes for write in kernel.writes):
        return None
    (reduction,) = kernel.reductions
    factors = arith.factors(reduction.sources[0]) if reduction.reducer.name == "sum" else []
    for order in (factors, factors[1:] + factors[:1], factors[2:] + factors[:2]):
        if len(order) >= 2 and (found := _classify(kernel, order)) is not None:
            return found
    return None


def _classify(kernel: Kernel, factors: list[Expr]) -> Contraction | None:
    """Put the first factor on one side, with every factor that adds no axis to it, and the rest on the other."""
    axes = frozenset(kernel.axes)
    near = [n for n, factor in enumerate(factors) if factor.vars & axes <= factors[0].vars]
    if len(near) == len(factors):
        near.pop()
    a = operand([factor for n, factor in enumerate(factors) if n in near])
    b = operand([factor for n, factor in enumerate(factors) if n not in near])
    if not loads(a.value) or not loads(b.value):
        return None
    batch = tuple(axis for axis in kernel.axes if axis in a.value.vars and axis in b.value.vars)
    n = tuple(axis for axis in kernel.axes if axis in b.value.vars and axis not in batch)
    m = tuple(axis for axis in kernel.axes if axis not in batch + n)
    found = Contraction(kernel, batch, m, n, kernel.reductions[0].axes, a, b)
    free = [axis for axis in kernel.axes if axis not in batch]
    return found.swapped() if free and free[-1] in m else found


def operand(factors: list[Expr]) -> Operand:
    value = factors[0]
    for factor in factors[1:]:
        value = value * factor
    stored: Expr = value
    mask: Expr = TRUE
    while True:
        match stored:
            case Op("select", (condition, inner, Const(0))):
                stored, mask = inner, mask & condition
            case Op("select", (condition, Const(0), inner)):
                stored, mask = inner, mask & ~condition
            case Op("cast", (inner,)) if arith.holds(stored.dtype, inner):
                stored = inner
            case _:
                return Operand(value, stored, mask)
