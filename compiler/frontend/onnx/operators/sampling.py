"""GridSample and RoiAlign."""

from compiler.frontend.onnx.contrib import contributes
from compiler.frontend.onnx.node import Node, converts
from compiler.ir.tensor import Tensor
from compiler.ops import sampling


@converts("GridSample")
@contributes("GridSample", attributes={"mode": "bilinear", "padding_mode": "zeros", "align_corners": 0})
def grid_sample(node: Node, x: Tensor, grid: Tensor) -> Tensor:
    mode = node["mode"].removeprefix("bi")  # as linear and cubic were called before opset 20
    return sampling.grid_sample(x, grid, mode, node["padding_mode"], bool(node["align_corners"]), node.name)


@converts("RoiAlign")
def roi_align(node: Node, x: Tensor, regions: Tensor, images: Tensor) -> Tensor:
    mode = node["coordinate_transformation_mode"] or "output_half_pixel"  # the only one before opset 16
    if mode not in ("half_pixel", "output_half_pixel"):
        raise ValueError(f"{mode!r} is not a way to map coordinates")
    shape = node["output_height"], node["output_width"]
    bins = sampling.Bins(*shape, node["sampling_ratio"], node["spatial_scale"], mode == "half_pixel")
    return sampling.roi_align(x, regions, images, node["mode"].lower(), bins, node.name)
