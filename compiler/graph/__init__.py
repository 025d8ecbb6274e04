"""From tensor expressions to a sequence of fused kernels: bounds, passes, fusion and layout."""

from compiler.graph.assemble import build, rounded_tensors
from compiler.graph.bounds import check_reads
from compiler.graph.model import Call, Graph, Port

__all__ = ["Call", "Graph", "Port", "build", "check_reads", "rounded_tensors"]
