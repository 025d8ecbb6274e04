"""What `devices` asks a child process to do. The answer is JSON on standard output."""

import json
import os
import sys
from importlib import import_module
from typing import Any

import numpy as np

from compiler.findings import UsageError
from compiler.runtime.devices import Device


def _probe(kind: str) -> dict[str, Any]:
    devices, problems = import_module(f"compiler.runtime.{kind}").probe_devices()
    text = " ".join(problems)
    return {"devices": [device.to_json() for device in devices], "problems": {kind: text} if text else {}}


def _test(device: Device) -> None:
    from compiler import graph, schedule
    from compiler.ir import tensor
    from compiler.ir.dtype import FLOAT32
    from compiler.runtime.executable import Executable

    x = tensor.placeholder([4099], FLOAT32, "x")
    y = tensor.compute(x.shape, lambda i: x[i] * 2.0 + 1.0, "y")
    model = graph.build(tensor.Workload("test", (x,), (y,), ("y",)), device.target)
    kernel = model.calls[0].kernel
    program = schedule.lower(kernel, schedule.default(kernel, device.target), device.target)
    values = np.arange(x.size, dtype=np.float32)
    with Executable(model, {kernel.hash: program}, device.target, device) as executable:
        (result,) = executable.run([values])
    if not np.array_equal(result, values * 2 + 1):
        raise UsageError(f"{device.target.name} gives a wrong answer for 2x + 1. Check the device and its driver.")


def serve() -> None:
    request, argument = sys.argv[1], json.loads(sys.argv[2])
    with os.fdopen(os.dup(1), "w") as channel:
        os.dup2(2, 1)  # drivers print
        answer: dict[str, Any] = {"result": None}
        try:
            if request == "probe":
                answer["result"] = _probe(argument)
            else:
                _test(Device.from_json(argument))
        except Exception as error:
            answer["error"] = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
        json.dump(answer, channel)
