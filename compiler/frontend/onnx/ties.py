"""The answers that are all right for a node whose specification leaves a tie to rounding.

A nearest Resize from 26 to 64 elements puts element 32 at exactly 13, or just below it if the scale is rounded first.
The coordinates are written out from the specification here, apart from the importer, since they judge it.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from onnx import NodeProto, helper

_ROUNDING = 4 * float(np.finfo(np.float32).eps)  # relative: a scale, a quotient and a sum, each in float32


def may_tie(node: NodeProto) -> bool:
    return node.op_type in ("Resize", "Upsample") and _attributes(node).get("mode", "nearest") == "nearest"


def picks(node: NodeProto, opset: int, given: Mapping[str, np.ndarray], shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """The result, of this `shape`, with the ties of each axis going down or up. Any mix of their elements is right."""
    attributes, (x, *rest) = _attributes(node), [given.get(name, np.empty(0)) for name in node.input]
    if opset < 11:
        roi, scales = np.empty(0), rest[0] if rest else np.array(attributes["scales"])
        attributes["coordinate_transformation_mode"] = "asymmetric"
    else:
        roi, scales = [*rest, np.empty(0), np.empty(0)][:2]
    axes = [axis % x.ndim for axis in attributes.get("axes", range(x.ndim))]
    ratios = scales.tolist() or [shape[axis] / x.shape[axis] for axis in axes]
    if not scales.size and (policy := attributes.get("keep_aspect_ratio_policy", "stretch")) != "stretch":
        wanted = [size / x.shape[axis] for size, axis in zip(rest[2].tolist(), axes)]
        ratios = [min(wanted) if policy == "not_larger" else max(wanted)] * len(axes)
    mode, choices = attributes.get("coordinate_transformation_mode", "half_pixel"), []
    regions: list[Any] = (
        roi.reshape(2, -1).T.tolist() if mode == "tf_crop_and_resize" and roi.size else [[0, 1]] * len(axes)
    )
    for axis, scale, (start, end) in zip(axes, ratios, regions):
        before = x.shape[axis]
        place = _coordinates(mode, before, shape[axis], scale, start, end)
        rounding = attributes.get(
            "nearest_mode", "round_prefer_floor" if opset > 10 else "ceil" if scale < 1 else "floor"
        )
        exact = scale == 1 and np.array_equal(place, np.arange(before))
        sides = []
        for nudge in (0,) if exact else (-_ROUNDING, _ROUNDING):
            moved = place + nudge * (np.abs(place) + 1)
            source = {"floor": np.floor, "ceil": np.ceil}.get(rounding, np.rint)(moved).clip(0, before - 1)
            is_outside = (mode == "tf_crop_and_resize") & ((moved < 0) | (moved > before - 1))
            sides.append(np.where(is_outside, -1, source).astype(np.intp))
        choices.append(sides[:1] if np.array_equal(sides[0], sides[-1]) else sides)
    for sources in itertools.product(*choices):
        result = x
        for axis, source in zip(axes, sources):
            result = result.take(source, axis)
            np.moveaxis(result, axis, 0)[source < 0] = attributes.get("extrapolation_value", 0)
        yield result


def _attributes(node: NodeProto) -> dict[str, Any]:
    values = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}


def _coordinates(mode: str, before: int, after: int, scale: float, start: float, end: float) -> np.ndarray:
    index = np.arange(after, dtype=np.float64)
    centred = (index + 0.5) / scale - 0.5
    along = index / (after - 1) if after > 1 else index
    return {
        "asymmetric": index / scale,
        "half_pixel": centred,
        "pytorch_half_pixel": centred if after > 1 else index,
        "half_pixel_symmetric": before / 2 * (1 - after / (scale * before)) + centred,
        "tf_half_pixel_for_nn": centred + 0.5,
        "align_corners": along * (before - 1),
        "tf_crop_and_resize": (start + (along if after > 1 else index + 0.5) * (end - start)) * (before - 1),
    }[mode]
