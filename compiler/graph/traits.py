"""What kind of work a normalised tensor does."""

from collections.abc import Iterable

from compiler.ir import arith
from compiler.ir.dtype import BOOL, INDEX, INT32
from compiler.ir.expr import Expr, Op, Read, Reduce
from compiler.ir.index import volume
from compiler.ir.rewrite import nodes
from compiler.ir.tensor import Tensor

# What one kernel may hold. OpenCL guarantees 1,024 bytes of arguments, which are 128 pointers, and a kernel's outputs
# and workspaces need some. Code generators and pickle follow an expression by recursion.
MOST_OPERANDS, MOST_DEPTH = 100, 128
FEW_ROWS = 16  # those of one matrix instruction. With no more, a product takes as long as reading its weights.
_MATHS_COST = 8
_LEAST_DECODED, _MOST_DECODING = 1 << 10, 6  # elements; operations for each


def arithmetic(tensor: Tensor) -> int:
    """The operations on values that one element takes, apart from choosing, widening and indexing."""
    total = 0
    for node in [] if tensor.body is None else nodes(tensor.body):
        if isinstance(node, Op) and node.op not in ("select", "size") and not _is_free(node):
            total += _MATHS_COST if node.op in arith.MATHS or node.op == "pow" else 1
    return total


def _is_free(node: Op) -> bool:
    source = node.args[0]
    if node.op == "cast":
        return INDEX in (node.dtype, source.dtype) or arith.holds(node.dtype, source)
    return source.dtype in (INDEX, BOOL)


def operands(tensor: Tensor) -> list[Tensor]:
    """What it reads, but for run-time sizes."""
    return [producer for producer in tensor.producers if not producer.sizes]


def is_view(tensor: Tensor) -> bool:
    """It only moves, pads or widens the elements of one tensor, or is a function of its own indices."""
    reduces = isinstance(tensor.body, Reduce)
    return tensor.body is not None and not reduces and len(operands(tensor)) <= 1 and not arithmetic(tensor)


def is_dequantised(tensor: Tensor) -> bool:
    """It scales and shifts a tensor of narrow integers. Its readers take those, and so move fewer bytes."""
    if tensor.body is None or isinstance(tensor.body, Reduce) or not tensor.dtype.is_float:
        return False
    whole = [one for one in operands(tensor) if one.size >= tensor.size and one.size > 1]
    return len(whole) == 1 and whole[0].dtype.is_narrow_integer and arithmetic(tensor) <= _MOST_DECODING


def is_requantised(tensor: Tensor) -> bool:
    """It narrows sums of integers."""
    sums = (one for one in tensor.producers if isinstance(one.body, Reduce) and one.size == tensor.size)
    return tensor.dtype.is_narrow_integer and any(one.dtype is INT32 for one in sums)


def decoded_tensors(order: Iterable[Tensor]) -> set[Tensor]:
    """What a few operations make of large quantised constants, in a wider type. It is neither folded nor stored."""
    constants, made, found = set[Tensor](), dict[Tensor, tuple[int, int]](), set[Tensor]()  # made: bits, operations
    for tensor in order:
        if tensor.data is None and (tensor.body is None or not constants.issuperset(tensor.producers)):
            continue
        constants.add(tensor)
        if tensor.size < _LEAST_DECODED:
            continue
        sources = [made[producer] for producer in tensor.producers if producer in made]
        cost = arithmetic(tensor) + sum(cost for _, cost in sources)
        if sources and not isinstance(tensor.body, Reduce) and (bits := min(sources)[0]) < tensor.dtype.bits:
            if cost <= _MOST_DECODING:
                made[tensor] = bits, cost
                found.add(tensor)
        elif tensor.dtype.is_narrow_integer:
            made[tensor] = tensor.dtype.bits, 0
    return found


def work(tensor: Tensor) -> int:
    return tensor.size * (volume(tensor.body.axes) if isinstance(tensor.body, Reduce) else 1)


def is_contraction(tensor: Tensor) -> bool:
    """A sum of products that reuses an operand, and so wants a kernel of its own with tiles."""
    if not isinstance(tensor.body, Reduce) or tensor.body.reducer.name != "sum":
        return False
    source = tensor.body.args[0]
    if isinstance(source, Read) and source.tensor.body is not None:  # the products, spelled as a tensor
        return _reused_factors(source.tensor.body, source.tensor) == 2
    return _reused_factors(source, tensor) > 0


def _reused_factors(product: Expr, tensor: Tensor) -> int:
    axes = {axis for axis in tensor.axes if axis.extent > 1}
    match product:
        case Op("select", (_, inner, _)) | Op("cast", (inner,)):
            return _reused_factors(inner, tensor)
        case Op("mul", factors):
            reading = [factor for factor in factors if any(map(_reads_data, nodes(factor)))]
            if len(reading) == 1:
                return _reused_factors(reading[0], tensor)
            return sum(not axes <= factor.vars for factor in reading)
    return 0


def _reads_data(node: Expr) -> bool:
    return isinstance(node, Read) and not node.tensor.sizes
