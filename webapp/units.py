"""Times, sizes and rates as people read them. Missing values show as a dash."""

from collections.abc import Sequence
from math import prod

from compiler.ir.dtype import DType
from compiler.report import TensorReport

MISSING = "–"


def figure(value: float) -> str:
    """Three significant digits, never in exponent form."""
    if abs(value) >= 99.95:
        return f"{value:,.0f}"
    return f"{value:.1f}" if abs(value) >= 9.995 else f"{value:.2f}"


def number(value: float | None) -> str:
    """A tensor's value or its error, of any magnitude."""
    if not isinstance(value, int | float):
        return MISSING
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e6 else f"{value:.3g}"


def shape(extents: Sequence[int | str | None] | None) -> str:
    return "" if extents is None else "×".join(map(str, extents)) or "scalar"


def duration(ms: float | None) -> str:
    if not isinstance(ms, int | float):
        return MISSING
    if ms < 0.9995:
        return f"{figure(ms * 1000)} µs"
    return f"{figure(ms)} ms" if ms < 999.5 else f"{figure(ms / 1000)} s"


def size(count: float | None) -> str:
    if not isinstance(count, int | float):
        return MISSING
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 1 << power:
            return f"{count / (1 << power):,.1f}".removesuffix(".0") + f" {unit}"
    return f"{count:.0f} B"


def tensor_bytes(dtype: str, extents: Sequence[int] | None) -> int | None:
    """Two 4-bit elements share a byte. None for a type that Tuneyard does not have, or an unknown shape."""
    if extents is None or dtype not in DType.__members__.values():
        return None
    return -(-prod(extents) * DType(dtype).bits // 8)


def held_bytes(tensor: TensorReport) -> int | None:
    """None for one that is fused into a kernel, and so takes no memory."""
    return tensor_bytes(tensor.dtype, tensor.shape) if tensor.stored or not tensor.node else None


def speedup(before_ms: float | None, after_ms: float | None) -> str:
    return f"{before_ms / after_ms:.2f}×" if before_ms and after_ms else MISSING


def gflops(flops: float | None, ms: float | None) -> str:
    return figure(flops / ms / 1e6) if flops and ms else MISSING


def percent(share: float | None) -> str:
    if not isinstance(share, int | float):
        return MISSING
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def share_text(share: float) -> str:
    """Finer than `percent`, since a model has many nodes."""
    return "<0.1%" if share < 0.0005 else f"{share:.1%}" if share < 0.0995 else f"{share:.0%}"


def error_text(error: float) -> str:
    return f"{error:.1e}".replace("e-0", "e-").replace("e+0", "e") if error else "exact"


def amount(value: float | None, unit: str = "") -> str:
    """A check's used or allowed quantity."""
    if not isinstance(value, int | float):
        return MISSING
    return size(value) if unit == "bytes" else f"{value:,}"
