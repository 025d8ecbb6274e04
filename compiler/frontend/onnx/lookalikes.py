"""Generated inputs that resemble those which a model meets in use."""

from collections.abc import Sequence

import numpy as np

from compiler.frontend.onnx.roles import Cache, Image, Index, Mask, Positions, Role, Segments
from compiler.ir.arrays import kind

POSITIONS = 4096  # how far they count when no table bounds them
_PATCH = 8  # pixels over which an image keeps its colour


def draw(role: Role, shape: Sequence[int], dtype: np.dtype, random: np.random.Generator) -> np.ndarray:
    shape = tuple(shape)
    if 0 in shape:
        return np.zeros(shape, dtype)
    most = np.iinfo(dtype).max if dtype.kind in "iu" else POSITIONS
    length = shape[-1] if shape else 1
    values: np.ndarray
    match role:
        case Index(extent, distinct):
            values = _indices(min(extent, most), distinct, shape, random)
        case Segments(extent):
            values = np.arange(length) * extent // length
        case Positions(extent):
            values = _positions(min(extent or POSITIONS, most), shape)
        case Mask(shown, hidden):
            values = np.where(_visible(shape, random), shown, hidden)
        case Image(is_bytes) if len(shape) >= 3:
            values = _image(shape, random)
            values = (128 + 60 * values).clip(0, 255).round() if is_bytes else values
        case _ if kind(dtype) == "f":
            values = random.standard_normal(shape)
        case _ if dtype.kind == "b":
            values = np.asarray(random.random(shape) < 0.5)
        case _:
            low, high = (np.iinfo(dtype).min, most) if dtype.itemsize == 1 else (1, 8)
            values = random.integers(low, high, shape, endpoint=True)
    return np.broadcast_to(values, shape or (1,)).reshape(shape).astype(dtype, order="C")


def refilled(cache: Cache, past: np.ndarray, present: np.ndarray) -> np.ndarray:
    """A cache like `past`, of the entries that the model itself appended to it, repeated as needed."""
    held, total = past.shape[cache.axis], present.shape[cache.axis]
    if total == held or not np.isfinite(present).all():
        return past
    return present.take(held + np.arange(held) % (total - held), cache.axis)


def _indices(extent: int, distinct: bool, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    count = int(np.prod(shape))
    if distinct:
        return np.resize(random.choice(extent, min(count, extent), replace=False), shape)
    indices = np.asarray(random.integers(0, extent, shape))
    # A vocabulary keeps its markers at its ends, and models give those their largest activations.
    markers = [1, 2, extent - 1]
    if extent > len(markers) and count > 2 * len(markers):
        indices.flat[count // 2 : count // 2 + len(markers)] = markers
    return indices


def _positions(extent: int, shape: tuple[int, ...]) -> np.ndarray:
    """Each sequence counts up by one: the first to the end of the range, and the last of several from its start.

    A gap within a sequence would take the first token out of a decoder's reach, which makes it magnify any rounding.
    """
    axis = max((dim for dim, length in enumerate(shape) if length > 1), default=0)
    length = shape[axis] if shape else 1
    starts = np.linspace(max(extent - length, 0), 0, int(np.prod(shape)) // length).astype(np.int64)
    return (starts[:, None] + np.arange(length)).clip(max=extent - 1).reshape(shape)


def _visible(shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    """Causal where each query has a row; otherwise a padded tail, of another length in each sequence."""
    length = shape[-1] if shape else 1
    if len(shape) > 2 and 1 < shape[-2] <= length:
        return np.tri(shape[-2], length, length - shape[-2], bool)
    padding = random.integers(0, length // 4, (*shape[:-1], 1), endpoint=True)
    padding.flat[0] = length // 4
    return np.arange(length) < length - padding


def _image(shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    """Patches with unit variance, under enough grain that a neighbour's value is a wrong one."""
    patches = random.standard_normal([-(-n // _PATCH) if dim and n > 4 else n for dim, n in enumerate(shape)])
    for dim, extent in enumerate(shape):
        if patches.shape[dim] != extent:
            patches = patches.take(np.arange(extent) // _PATCH, dim)
    return 0.8 * patches + 0.6 * random.standard_normal(shape)
