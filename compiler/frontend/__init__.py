"""Reads uploads: TVM scripts, pasted AutoTVM workloads and models. None is ever executed."""

from compiler.frontend.capped import read
from compiler.frontend.reading import Reading

__all__ = ["Reading", "read"]
