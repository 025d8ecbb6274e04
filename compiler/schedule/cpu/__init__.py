"""The schedule families for CPUs."""

from compiler.schedule.cpu import amx, attention, choose, contract, reduce, row, winograd
from compiler.schedule.cpu import map as mapping
from compiler.schedule.family import Family

FAMILIES: tuple[Family, ...] = (
    mapping.FAMILY,
    reduce.FAMILY,
    row.FAMILY,
    amx.yielding(contract.FAMILY),
    amx.yielding(winograd.FAMILY),
    amx.FAMILY,
    attention.FAMILY,
    choose.FAMILY,
)
