"""Whole-number formulas in named dimensions, as plain data: what options, manifests and the C runtime say of sizes."""

import ast
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

# A number, a dimension's name, or one of OPERATIONS with two operands.
Formula: TypeAlias = "int | str | tuple[str, Formula, Formula]"

OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": lambda a, b: a // b if b else 0,
    "floormod": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
}
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "floormod": "%"}
_SYNTAX = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.FloorDiv: "floordiv", ast.Mod: "floormod"}
_LONGEST = 400  # characters


def evaluate(
    formula: Formula, sizes: Mapping[str, Any], operations: Mapping[str, Callable[[Any, Any], Any]] = OPERATIONS
) -> Any:
    if isinstance(formula, tuple):
        op, a, b = formula
        return operations[op](evaluate(a, sizes, operations), evaluate(b, sizes, operations))
    return sizes[formula] if isinstance(formula, str) else formula


def names(formula: Formula) -> list[str]:
    if isinstance(formula, tuple):
        return list(dict.fromkeys(names(formula[1]) + names(formula[2])))
    return [formula] if isinstance(formula, str) else []


def text(formula: Formula) -> str:
    if not isinstance(formula, tuple):
        return str(formula)
    op, a, b = formula
    if op not in _SIGNS:
        return f"{op}({text(a)}, {text(b)})"
    left = f"({text(a)})" if _binding(a) < _binding(formula) else text(a)
    right = f"({text(b)})" if _binding(b) <= _binding(formula) else text(b)
    return f"{left} {_SIGNS[op]} {right}"


def _binding(formula: Formula) -> int:
    if not isinstance(formula, tuple) or formula[0] not in _SIGNS:
        return 2
    return int(formula[0] not in ("add", "sub"))


def parse(source: str) -> Formula:
    """Reads arithmetic as Python and SymPy write it, such as `past + 1` or `floor(h/2)`. Raises ValueError."""
    try:
        if len(source) > _LONGEST:
            raise SyntaxError
        return _read(ast.parse(source.strip(), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError):
        raise ValueError(
            f"{source[:40]!r} is not a formula of names and whole numbers with + - * // % min max"
        ) from None


def _read(node: ast.expr) -> Formula:
    match node:
        case ast.Constant(value) if type(value) is int and value < 2**62:
            return value
        case ast.Name(name):
            return name
        case ast.UnaryOp(ast.USub(), operand):
            return "sub", 0, _read(operand)
        case ast.BinOp(a, op, b) if type(op) in _SYNTAX:
            return _SYNTAX[type(op)], _read(a), _read(b)
        case ast.Call(ast.Name("min" | "max" | "Min" | "Max" as name), [a, b], []):
            return name.lower(), _read(a), _read(b)
        case ast.Call(ast.Name("floor"), [ast.BinOp(a, ast.Div(), b)], []):
            return "floordiv", _read(a), _read(b)
    raise SyntaxError
