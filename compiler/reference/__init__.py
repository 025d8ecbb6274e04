"""NumPy evaluation of tensors and kernels: the answers that generated code is compared with.

It reads the IR but shares no code with lowering. Sums run in float64; other operations round as their type does.
"""

from compiler.reference.kernels import at_sizes, extents, run_kernel, sample_kernel
from compiler.reference.simulation import keeps_contents, simulate, simulated
from compiler.reference.tensors import evaluate, sample_tensor

__all__ = [
    "at_sizes",
    "evaluate",
    "extents",
    "keeps_contents",
    "run_kernel",
    "sample_kernel",
    "sample_tensor",
    "simulate",
    "simulated",
]
