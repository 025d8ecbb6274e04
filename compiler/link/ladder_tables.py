"""Writes the tables by which the C runtime works with run-time sizes: `ty_sizing` of native/plan.h."""

from collections.abc import Sequence

from compiler.ir import formula
from compiler.ir.formula import Formula
from compiler.ir.ports import Form, Role
from compiler.link.ladder import Ladder, Rung
from compiler.link.tables import Tables, words

_OPERATIONS = ("given", "number", "add", "sub", "mul", "floordiv", "floormod", "min", "max")
_ABSENT = 2**64 - 1


def add_ladder(tables: Tables, ladder: Ladder, arena_bytes: Sequence[int]) -> int:
    """`arena_bytes` has each rung's. Returns the offset."""
    terms, arrays = _Terms(tables, ladder), ladder.inputs(Role.ARRAY)
    rungs = tables.table(_rung(tables, ladder, terms, *pair) for pair in zip(ladder.rungs, arena_bytes, strict=True))
    dimensions = tables.table(
        [tables.text(name), _ABSENT if port is None else port, axis, least, most, name in ladder.growing]
        for name, least, most, port, axis in ladder.dimensions
    )
    header = [
        *(len(arrays), len(ladder.outputs(Role.ARRAY)), next(iter(ladder.inputs(Role.SIZES)), _ABSENT)),
        max((len(form.capacity) for rung in ladder.rungs for form in rung.forms), default=0),
        *dimensions,
        *tables.table(terms.rows),
        *tables.table((state.input, state.output, state.bytes) for state in ladder.states),
        *tables.column(ladder.outputs(Role.COUNT)),
        *tables.column(ladder.flags),
        *rungs,
        *tables.table(tables.column(ladder.first_shape(port)) for port in arrays),
    ]
    return tables.add(words(header))


def rung_text(rung: Rung) -> str:
    """What it serves, for a message."""
    said = [f"{name} {a}" + f"..{b}" * (a < b) for name, (a, b) in rung.sizing.ranges.items()]
    said += [f"{name} {str(value).lower()}" for name, value in rung.sizing.flags.items()]
    arrays = [(port, form) for port, form in zip(rung.ports, rung.sizing.inputs) if form.role is Role.ARRAY]
    return ", ".join(
        said + [f"{port.name} [{', '.join(map(formula.text, form.extents))}]" for port, form in arrays[:1]]
    )


class _Terms:
    def __init__(self, tables: Tables, ladder: Ladder) -> None:
        self._tables, self._ladder = tables, ladder
        self._numbers: dict[Formula, int] = {}
        self.rows: list[list[int]] = []
        for name in [each.name for each in ladder.dimensions] + ladder.counts:
            self._add(name, "given", 0, 0)

    def number(self, term: Formula) -> int:
        if term not in self._numbers:
            if isinstance(term, str):
                raise ValueError(f"{term} is neither a dimension nor a count.")
            if isinstance(term, tuple):
                self._add(term, term[0], self.number(term[1]), self.number(term[2]))
            else:
                self._add(term, "number", int(term) % 2**64, 0)
        return self._numbers[term]

    def _add(self, term: Formula, operation: str, a: int, b: int) -> None:
        self._numbers[term] = len(self.rows)
        text = self._tables.text(formula.text(term))
        self.rows.append([_OPERATIONS.index(operation), a, b, self._ladder.is_counted(term), text])


def _extents(form: Form) -> Sequence[Formula]:
    if form.role in (Role.SIZES, Role.COUNT):
        return form.capacity
    if len(form.extents) != len(form.capacity):
        raise ValueError(f"The extents {form.extents} and the capacity {form.capacity} differ in rank.")
    return form.extents


def _rung(tables: Tables, ladder: Ladder, terms: _Terms, rung: Rung, arena_bytes: int) -> list[int]:
    sizing = rung.sizing
    flags = {bit: sizing.flags[name] for bit, name in enumerate(map(ladder.name, ladder.flags)) if name in sizing.flags}
    if any(ladder.is_counted(side) for pair in sizing.equal for side in pair):
        raise ValueError("A count is not known before a run, so no equation may have one.")
    return [
        *tables.table(sizing.ranges.values()),
        *tables.table(tables.column(map(terms.number, _extents(form))) for form in rung.forms),
        *tables.table([terms.number(a), terms.number(b)] for a, b in sizing.equal),
        *tables.column(rung.forms[state.output].in_place for state in ladder.states),
        sum(1 << bit for bit in flags),
        sum(int(value) << bit for bit, value in flags.items()),
        arena_bytes,
    ]
