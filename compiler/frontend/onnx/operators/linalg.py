"""Matrix products."""

from compiler.frontend.onnx.node import Node, converts
from compiler.ir import arith
from compiler.ir.dtype import FLOAT64
from compiler.ir.expr import Expr
from compiler.ir.sizes import all_agree
from compiler.ir.tensor import Tensor
from compiler.ops.einsum import einsum
from compiler.ops.elementwise import broadcast_shapes, elementwise
from compiler.ops.linalg import matmul


@converts("MatMul")
def matrix_product(node: Node, a: Tensor, b: Tensor) -> Tensor:
    return matmul(a, b, name=node.name)


@converts("Gemm")
def gemm(node: Node, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    if len(b.shape) != 2:
        raise ValueError("B must be a matrix")
    product = matmul(a, b, bool(node["transA"]), bool(node["transB"]), name=node.name)
    terms = [(product, node["alpha"])] + ([(c, node["beta"])] if c is not None and node["beta"] else [])
    if terms == [(product, 1)]:
        return product
    if not all_agree(broadcast_shapes(*[x.shape for x, _ in terms]), product.shape):
        raise ValueError(f"C does not broadcast to the product's shape, {list(product.shape)}")
    is_exact = all(factor == 1 for _, factor in terms)
    wide = a.dtype if is_exact else a.dtype.working if a.dtype.is_float else FLOAT64

    def element(*values: Expr) -> Expr:
        scaled = [v if is_exact else arith.cast(v, wide) * factor for v, (_, factor) in zip(values, terms)]
        return arith.cast(sum(scaled), a.dtype)

    return elementwise(element, *[x for x, _ in terms], name=node.name)


@converts("Einsum")
def einstein_sum(node: Node, *operands: Tensor) -> Tensor:
    return einsum(node["equation"], operands, node.name)
