"""The schedule families for CPUs."""

from compiler.schedule.cpu import attention, choose, contract, reduce, row, winograd
from compiler.schedule.cpu import map as mapping
from compiler.schedule.family import Family

FAMILIES: tuple[Family, ...] = (
    mapping.FAMILY,
    reduce.FAMILY,
    row.FAMILY,
    contract.FAMILY,
    winograd.FAMILY,
    attention.FAMILY,
    choose.FAMILY,
)
