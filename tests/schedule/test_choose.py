"""The `choose` family: its knobs give proved programs and the reference's answer, on the CPU and on OpenCL."""

import pytest

from compiler import runtime
from tests.families_gpu.kernels import check, kernel_of, varied
from tests.schedule.choices import CHOICES
from tests.support import require


@pytest.mark.parametrize(("kind", "count"), [("cpu", 3), ("opencl", 2)])
@pytest.mark.parametrize("name", CHOICES)
def test_schedules_match_the_reference(name, kind, count):
    devices = runtime.probe([kind]).devices
    require(devices, f"no {kind} device")
    kernel = kernel_of(CHOICES[name](), devices[0].target)
    check(kernel, varied(kernel, devices[0].target, "choose", count), devices[0].target, devices[0])
