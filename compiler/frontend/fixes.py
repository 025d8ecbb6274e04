"""The fixes that several readers offer."""

from compiler.findings import Action, Fix

CLEAR_DIMS = Fix("Clear the dimensions", {"dim": ""})
CLEAR_SHAPES = Fix("Clear the shapes", {"shape": ""})


def set_dim(name: str) -> Fix:
    return Fix("Set the size", {"dim": f"{name}=1"}, Action.ASK)


def set_shape(name: str, example: str) -> Fix:
    return Fix("Set the shape", {"shape": f"{name}={example}"}, Action.ASK)
