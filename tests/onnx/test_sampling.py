"""GridSample and RoiAlign, far outside the image too."""

import numpy as np
import pytest

from compiler import onnx_backend
from tests.onnx.models import assert_close, expected, imported, model, normal


def grid_model(shape, grid, attributes, opset=20):
    text = f"(float{list(shape)} x, float{list(grid)} grid) => (y) {{ y = GridSample<{attributes}>(x, grid) }}"
    return model(text, opset)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("aligned", [0, 1])
def test_grid_sample_gives_onnx_runtimes_answer(mode, padding, aligned):
    shapes = [((2, 3, 5, 7), (2, 6, 9, 2)), ((1, 2, 3, 4, 5), (1, 4, 3, 5, 3))]
    for shape, grid in shapes[: 1 if mode == "cubic" else 2]:
        proto = grid_model(shape, grid, f'mode="{mode}", padding_mode="{padding}", align_corners={aligned}')
        inputs = {"x": normal(*shape), "grid": 2 * normal(*grid)}
        assert_close(imported(proto, **inputs), expected(proto, **inputs))


def test_a_cubic_sample_of_a_volume_is_one_of_each_plane():
    x, grid = normal(1, 1, 4, 5, 6), normal(1, 1, 3, 7, 3)
    grid[..., 2] = 1  # exactly the last plane
    attributes = 'mode="cubic", align_corners=1'
    (got,) = imported(grid_model(x.shape, grid.shape, attributes), x=x, grid=grid)
    plane = grid_model((1, 1, 5, 6), (1, 3, 7, 2), attributes)
    assert_close([got[:, :, 0]], expected(plane, x=x[:, :, 3].copy(), grid=grid[:, 0, ..., :2].copy()))


def test_a_place_far_outside_reads_nothing():
    x = np.full((1, 1, 3, 4), np.nan, np.float32)
    grid = np.float32([[[[np.inf, 0], [0, -np.inf], [3e30, -3e30], [2, 2]]]])
    (got,) = onnx_backend.run_model(grid_model(x.shape, grid.shape, 'mode="bilinear"', 16), [x, grid])
    assert not got.any()


REGIONS = np.float32(
    [
        [1.3, 2.1, 17.9, 11.2],
        [4.2, 4.2, 4.3, 4.9],  # within a pixel
        [-9.1, -7.3, 8.4, 30.2],  # across the border
        [-412.3, -333.7, 307.1, 551.9],  # each bin is larger than the image
        [40.5, 3.1, 52.2, 9.4],  # outside
        [2.6, 2.3, 2.6, 9.1],  # empty
    ]
)


def roi_model(attributes, opset=16, count=6):
    return model(
        f"""(float[2,3,7,10] x, float[{count},4] regions, int64[{count}] images) => (y) {{
        y = RoiAlign<output_height=2, output_width=3, spatial_scale=0.5, {attributes}>(x, regions, images) }}""",
        opset,
    )


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("samples", [0, 2])
@pytest.mark.parametrize("opset", [10, 16])
def test_roi_align_gives_onnx_runtimes_answer(mode, samples, opset):
    proto = roi_model(f'mode="{mode}", sampling_ratio={samples}', opset)
    inputs = {"x": normal(2, 3, 7, 10) - 1, "regions": REGIONS, "images": np.int64([0, 1, 1, 0, 1, 0])}
    assert_close(onnx_backend.run_model(proto, inputs), expected(proto, **inputs))
