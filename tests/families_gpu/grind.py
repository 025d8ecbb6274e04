"""Run under Oclgrind: `python -m tests.families_gpu.grind [--drop-barriers] CASE...`."""

import sys

from compiler import runtime, schedule
from compiler.ir.builder import Builder
from compiler.targets.profiles import PROFILES
from tests.families_gpu.kernels import CASES, check, conv, kernel_of, matmul, random_inputs, varied, with_bias

# The simulator is slow, so these contractions are smaller than the usual ones.
SAMPLES = CASES | {
    "prime": ("contract", lambda: with_bias(matmul(35, 19, 67))),
    "nchw": ("contract", lambda: conv(6, 8, 12, 3)),
}


def run_unchecked(kernel, records, target, device):
    for record in records:
        program = schedule.lower(kernel, record, target)
        runtime.run_program(program, target, random_inputs(kernel), device)


def main(*names):
    device, target, run, count = runtime.find_device("opencl"), PROFILES["mali"], check, 3
    if names[0] == "--drop-barriers":
        Builder.barrier, names, run, count = lambda self: None, names[1:], run_unchecked, 1
    print(device.target.name)
    for name in names:
        family, make = SAMPLES[name]
        kernel = kernel_of(make(), target)
        run(kernel, varied(kernel, target, family, count), target, device)


if __name__ == "__main__":
    main(*sys.argv[1:])
