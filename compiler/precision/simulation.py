"""A workload in float32 on this machine's CPU, with a switch wherever the narrow build would round.

It is compiled once. Any choice of what is rounded then costs only a run.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from compiler import graph, runtime
from compiler.compilation import compile
from compiler.graph.passes.editing import with_replacements
from compiler.ir import arith
from compiler.ir.dtype import BOOL, DType
from compiler.ir.expr import Expr
from compiler.ir.tensor import Tensor, Workload, axis, compute, located, placeholder, reduce

Arrays = Mapping[str, np.ndarray]


class Simulation:
    """`rounded` are tensors of `workload`, and are known by their positions from here on. Close it when done."""

    def __init__(self, workload: Workload, rounded: Sequence[Tensor], dtype: DType) -> None:
        self._names, self._outputs = [tensor.name for tensor in workload.inputs], len(workload.outputs)
        self._switches = [placeholder((), BOOL, "switch") for _ in rounded]
        # A replacement may not depend on what it replaces, so it reads a copy.
        exact = [replace(tensor) for tensor in rounded]
        switched = {old: _switched(new, switch, dtype) for old, new, switch in zip(rounded, exact, self._switches)}
        outputs = [exact[rounded.index(one)] if one in switched else one for one in workload.outputs]
        outputs += [_largest(tensor) for tensor in exact]
        renewed = dict(zip(rounded, exact))
        inputs = (*(renewed.get(tensor, tensor) for tensor in workload.inputs), *self._switches)
        names = tuple(map(str, range(len(outputs))))
        device = runtime.find_device("cpu")
        built = graph.build(
            with_replacements(Workload("simulation", inputs, tuple(outputs), names), switched), device.target
        )
        self.flops = sum(call.kernel.flops for call in built.calls)
        self._executable = runtime.Executable(built, compile([built], device.target).programs, device.target, device)

    def run(self, inputs: Arrays, narrow: Collection[int] = ()) -> tuple[list[np.ndarray], np.ndarray]:
        """The workload's outputs with these tensors rounded, and each tensor's largest finite magnitude before that."""
        switches = [np.array(number in narrow) for number in range(len(self._switches))]
        results = self._executable.run([*(inputs[name] for name in self._names), *switches])
        return results[: self._outputs], np.array(results[self._outputs :], np.float64)

    def close(self) -> None:
        self._executable.close()


def _switched(tensor: Tensor, switch: Tensor, dtype: DType) -> Tensor:
    def element(*at: Expr) -> Expr:
        return arith.select(switch[()], arith.cast(arith.cast(tensor[at], dtype), tensor.dtype), tensor[at])

    with located(tensor.origin):
        return compute(tensor.shape, element, tensor.name)


def _largest(tensor: Tensor) -> Tensor:
    axes = [axis(f"r{dim}", extent) for dim, extent in enumerate(tensor.shape)]
    size = arith.apply("abs", tensor[axes])
    return compute((), lambda: reduce("max", arith.select(size < np.inf, size, 0.0), axes), "largest")
