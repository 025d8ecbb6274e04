"""Padding that is read in vectors wider than a register, as float64 is on its way to float32."""

import numpy as np
import pytest

from compiler import graph, runtime, schedule
from compiler.ir.dtype import FLOAT32, FLOAT64
from compiler.ir.tensor import Workload, placeholder
from compiler.ops.elementwise import cast
from compiler.ops.shape import pad, transpose


@pytest.mark.parametrize(
    ("shape", "order", "before", "after"),
    [
        ((2, 1, 3, 2), (1, 3, 2, 0), (1, 0, 1, 3), (0, 0, 0, 3)),
        ((1, 3, 1, 1), (2, 3, 1, 0), (0, 1, 0, 0), (0, 0, 0, 7)),
    ],
)
def test_padding_is_zero_in_every_lane(shape, order, before, after):
    device, x = runtime.find_device("cpu"), placeholder(shape, FLOAT64, "x")
    y = cast(pad(transpose(x, order), before, after), FLOAT32)
    (call,) = graph.build(Workload("test", (x,), (y,), ("y",)), device.target).calls
    given = np.arange(1.0, x.size + 1)
    want = np.pad(given.reshape(shape).transpose(order), list(zip(before, after))).reshape(-1)
    schedules = [one.schedule for one in schedule.candidates(call.kernel, device.target)]
    for chosen in {one.knobs["vector"]: one for one in schedules if one.knobs["rows"] == 1}.values():
        program = schedule.lower(call.kernel, chosen, device.target)
        np.testing.assert_array_equal(runtime.run_program(program, device.target, [given], device)[0], want)
