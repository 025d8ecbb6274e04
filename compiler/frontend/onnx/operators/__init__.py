"""The converters, by family. Importing them fills OPERATORS."""

from compiler.frontend.onnx.node import OPERATORS
from compiler.frontend.onnx.operators import (  # noqa: F401
    contrib_attention,
    contrib_blocks,
    contrib_fused,
    contrib_norms,
    contrib_quantized,
    control,
    elementwise,
    indexing,
    linalg,
    normalization,
    quantization,
    recurrent,
    reduction,
    resize,
    sampling,
    selection,
    shape,
    windows,
)

__all__ = ["OPERATORS"]
