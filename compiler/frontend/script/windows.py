"""The arguments that convolutions and pools share: strides, padding, dilation and layouts."""

from collections.abc import Sequence
from typing import Any

from compiler.frontend.script.scalars import wholes
from compiler.frontend.script.values import describe, unsupported
from compiler.ir.tensor import Tensor
from compiler.ops import nn, shape

SPATIAL = {1: "W", 2: "HW", 3: "DHW"}


def per_axis(value: Any, rank: int, what: str) -> tuple[int, ...]:
    sizes = wholes(value, what)
    if len(sizes) not in (1, rank):
        raise ValueError(f"{what} has {len(sizes)} values, for {rank} spatial dimensions")
    return sizes * (rank // len(sizes))


def paddings(padding: Any, kernel: Sequence[int]) -> tuple[int, ...]:
    """All the amounts before, then all those after. As in topi, SAME does not look at the stride."""
    if isinstance(padding, str):
        if padding.upper() not in ("SAME", "VALID"):
            raise ValueError(f"padding is a number, a tuple, SAME or VALID, not {describe(padding)}")
        totals = [size - 1 if padding.upper() == "SAME" else 0 for size in kernel]
        return (*[(total + 1) // 2 for total in totals], *[total // 2 for total in totals])
    amounts = wholes(padding, "padding")
    return amounts if len(amounts) == 2 * len(kernel) else per_axis(amounts, len(kernel), "padding") * 2


def windows(kernel: Sequence[int], strides: Any, padding: Any, dilation: Any) -> list[nn.Window]:
    rank = len(kernel)
    steps, gaps = per_axis(strides, rank, "the stride"), per_axis(dilation, rank, "the dilation")
    pads = paddings(padding, [(size - 1) * gap + 1 for size, gap in zip(kernel, gaps)])
    return [nn.Window(*values) for values in zip(kernel, steps, gaps, pads[:rank], pads[rank:])]


def is_channels_last(layout: Any, rank: int) -> bool:
    first, last = f"NC{SPATIAL[rank]}", f"N{SPATIAL[rank]}C"
    if layout not in (first, last):
        raise unsupported(f"the layout {describe(layout)}", f"Use {first} or {last}; the compiler packs data itself.")
    return layout == last


def in_layout(x: Tensor, layout: Any, wanted: str) -> Tensor:
    if not isinstance(layout, str) or sorted(layout) != sorted(wanted):
        raise unsupported(f"the layout {describe(layout)}", f"Use {wanted}, or another order of those letters.")
    if len(x.shape) != len(wanted):
        raise ValueError(f"{x.name} has shape {x.shape}, but its layout is {layout}")
    return x if layout == wanted else shape.transpose(x, [layout.index(letter) for letter in wanted])
