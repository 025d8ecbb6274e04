"""Every memory access of a launch, with the loops and conditions around it."""

from collections.abc import Iterator
from dataclasses import dataclass

from compiler.ir.buffer import Buffer
from compiler.ir.expr import Expr, Load
from compiler.ir.loop import Body, For, If, Intrinsic, Statement, Store, expressions
from compiler.ir.rewrite import guarded


@dataclass(frozen=True, eq=False)
class Site:
    statement: Statement
    loops: tuple[For, ...]
    facts: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Access:
    site: Site
    buffer: Buffer
    index: Expr
    facts: tuple[Expr, ...]  # the site's, and those of the selects around the access
    writes: bool = False
    count: int = 1  # consecutive elements

    @property
    def verb(self) -> str:
        return "writes" if self.writes else "reads"


def sites(body: Body, loops: tuple[For, ...] = (), facts: tuple[Expr, ...] = ()) -> Iterator[Site]:
    for statement in body:
        yield Site(statement, loops, facts)
        match statement:
            case For(var, inner, _, stop):
                yield from sites(inner, (*loops, statement), facts if stop is None else (*facts, var < stop))
            case If(condition, inner, otherwise):
                yield from sites(inner, loops, (*facts, condition))
                if otherwise:
                    yield from sites(otherwise, loops, (*facts, ~condition))


def accesses(site: Site) -> Iterator[Access]:
    for root in expressions(site.statement):
        for load, facts in guarded(root, site.facts):
            assert isinstance(load, Load)
            yield Access(site, load.buffer, load.index, facts)
    match site.statement:
        case Store(buffer, index):
            yield Access(site, buffer, index, site.facts, writes=True)
        case Intrinsic() as call:
            for operand, region in call.operands:
                facts = (*site.facts, region.when)
                yield Access(site, region.buffer, region.offset, facts, operand.writes, region.count)
