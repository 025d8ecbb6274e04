"""The data that every stage shares: expressions, tensors, kernels and the loop IR."""

# expr, arith and index import one another, and load cleanly only when expr comes first.
from compiler.ir import expr  # noqa: F401
