"""The schedule families for CUDA and OpenCL."""

from compiler.schedule.family import Family
from compiler.schedule.gpu import attention, contract, map, reduce, row

FAMILIES: tuple[Family, ...] = (
    map.FAMILY,
    reduce.FAMILY,
    row.FAMILY,
    contract.FAMILY,
    contract.GATED,
    attention.FAMILY,
)
