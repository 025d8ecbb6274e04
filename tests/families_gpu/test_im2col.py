"""The copy engine's im2col mode, followed in Python as PTX describes it, fetches the tiles that a matrix holds."""

import numpy as np
import pytest

from compiler import codegen, link, schedule
from compiler.ir.dtype import FLOAT16
from compiler.ir.expr import ZERO, Var
from compiler.ir.index import as_index
from compiler.ir.prove import tabulate
from compiler.schedule.gpu.contract.im2col import addressed
from compiler.schedule.gpu.contract.matrix import analyse
from compiler.targets.profiles import PROFILES
from compiler.verify import verify
from tests.families_gpu.kernels import WALKED, conv, kernel_of

H100, ROWS, DEPTH = PROFILES["h100"], 64, 64


def walked(tensor_map, coordinates):
    """Where each element of the tile comes from, or -1 for a zero."""
    rank, walks = len(tensor_map.dims), tensor_map.walks
    (channel, *pixel), taps, lines = coordinates[:rank], [*coordinates[rank:], 0], []
    assert all(walk.first <= at <= walk.last for walk, at in zip(walks, pixel))
    for _ in range(ROWS):
        place, channels = np.add(pixel, taps), channel + np.arange(DEPTH)
        inside = ((place >= 0) & (place < tensor_map.dims[1:])).all() & (channels < tensor_map.dims[0])
        lines.append(np.where(inside, (place @ tensor_map.strides + tensor_map.offset) // 2 + channels, -1))
        for dim in range(rank - 1):
            pixel[dim] += walks[dim].step if dim < len(walks) else 1
            if dim == len(walks) or pixel[dim] <= walks[dim].last:
                break
            pixel[dim] = walks[dim].first
    return np.array(lines)


@pytest.mark.parametrize("name", WALKED)
def test_the_engine_fetches_what_the_matrix_holds(name):
    problem = analyse(kernel_of(WALKED[name](), H100))
    a, (_, m, _, k), source = problem.a, problem.sizes, addressed(problem.a, ROWS, DEPTH)
    row, deep = Var("row", m + ROWS), Var("deep", k + 2 * DEPTH)
    index, mask = (a.at(part, ZERO, row, deep) for part in (a.main.index, a.mask))
    for first_row in (0, m // 2 // ROWS * ROWS, (m - 1) // ROWS * ROWS):
        for first_k in range(0, k + DEPTH, DEPTH):
            at = {row: first_row + np.arange(ROWS)[:, None], deep: first_k + np.arange(DEPTH)}
            expected = np.where(tabulate(mask & (row < m) & (deep < k), at), tabulate(index, at), -1)
            coordinates = [c.lo for c in source.coordinates(ZERO, as_index(first_row), as_index(first_k))]
            np.testing.assert_array_equal(walked(source.tensor_map, coordinates), expected)


def test_a_convolution_needs_no_gathering_but_keeps_that_choice():
    kernel = kernel_of(WALKED["padded"](), H100)
    wide = [c.schedule for c in schedule.candidates(kernel, H100) if c.schedule.knobs.get("instruction") == "wgmma"]
    routes = {(record.knobs["repacked"], record.knobs["gathered"]): record for record in wide}
    assert set(routes) == {("", ""), ("a", ""), ("", "a")}
    program = schedule.lower(kernel, routes["", ""], H100)
    source = codegen.emit(program, H100)
    assert "im2col" in source.text and verify(program, H100, link.assemble(source, H100).usage, quick=True).ok


def test_channels_that_do_not_fill_a_tile_are_not_walked():
    a = analyse(kernel_of(conv(40, 96, 64, 3, 1, FLOAT16, last=True, constant=True), H100)).a
    assert addressed(a, ROWS, DEPTH) is None
