"""Gives a function of ours the parameters that TVM's has, under each of its names and in each version's order."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from compiler.frontend.script import versions
from compiler.frontend.script.values import Builtin

Callee = Callable[..., Any]


def named(function: Callee, *spellings: str) -> Callee:
    """Each spelling names the function's first parameters. Messages use the first spelling.

    Any of them may end in `span`, a place in the source, which has no effect on a result.
    """
    own = inspect.signature(function)
    spanned = any(spelling.endswith(" span") for spelling in spellings)
    lists = [spelling.removesuffix(" span").split() for spelling in spellings]
    ours = {theirs: name for names in lists for theirs, name in zip(names, own.parameters)}

    def renamed(*args: Any, **keywords: Any) -> Any:
        if spanned:
            keywords.pop("span", None)
            args = args[:-1] if len(args) == len(own.parameters) + 1 and args[-1] is None else args
        given = {ours.get(name, name): value for name, value in keywords.items()}
        if len(given) < len(keywords):
            raise TypeError("an argument is given under two names")
        return function(*args, **given)

    parameters = list(own.parameters.values())
    parameters[: len(lists[0])] = [p.replace(name=name) for p, name in zip(parameters, lists[0])]
    renamed.__signature__ = own.replace(parameters=parameters)  # type: ignore[attr-defined]
    return renamed


def defaulting(function: Callee, **defaults: Any) -> Callee:
    """Unlike with `partial`, those parameters can still be passed by position."""
    own = inspect.signature(function)

    def completed(*args: Any, **keywords: Any) -> Any:
        return function(**{**defaults, **own.bind(*args, **keywords).arguments})

    parameters = [p.replace(default=defaults.get(p.name, p.default)) for p in own.parameters.values()]
    completed.__signature__ = own.replace(parameters=parameters)  # type: ignore[attr-defined]
    return completed


def reordered(function: Callee, version: int, before: str, **implied: Any) -> Callee:
    """Before `version` the parameters were those in `before`, and those that came later had the values `implied`."""
    own, earlier = inspect.signature(function), before.split()

    def fits(names: list[str], args: tuple[Any, ...], keywords: Mapping[str, Any], more: Mapping[str, Any]) -> bool:
        try:
            own.bind(**dict(zip(names, args)), **keywords, **more)
        except TypeError:
            return False
        return len(args) <= len(names) and set(keywords) <= set(names) and all(map(_suits, names, args))

    def either(*args: Any, **keywords: Any) -> Any:
        later = list(own.parameters)
        old, new = fits(earlier, args, keywords, implied), fits(later, args, keywords, {})
        moved = [(n, was, now) for n, (was, now, _) in enumerate(zip(earlier, later, args), 1) if was != now]
        if moved and (old or new):
            place, was, now = moved[0]
            advice = "Pass it and the later arguments by keyword."
            change = versions.Change(version, f"argument {place}", f"is {was}", f"is {now}", advice)
            new = versions.follows(change, None if old and new else new)
        if new or not old:
            return function(*args, **keywords)
        return function(**dict(zip(earlier, args)), **keywords, **implied)

    either.__signature__ = own  # type: ignore[attr-defined]
    return either


def _suits(parameter: str, value: Any) -> bool:
    """Whether the value is of the parameter's kind, as far as is needed to tell two orders apart."""
    if parameter.endswith("layout"):
        return isinstance(value, str) and not value.islower()
    if parameter == "out_dtype":
        return value is None or isinstance(value, Builtin) or (isinstance(value, str) and value.islower())
    if parameter in ("mode", "slice_mode", "pool_type", "name"):
        return isinstance(value, str)
    if parameter == "padding":
        return value.upper() in ("SAME", "VALID") if isinstance(value, str) else True
    if parameter == "groups":
        return not isinstance(value, str | Builtin | None)
    if parameter == "dilation" and not isinstance(value, str):
        gaps = value if isinstance(value, list | tuple) else [value]
        return len(gaps) <= 3 and not any(isinstance(gap, int) and gap < 1 for gap in gaps)
    return not isinstance(value, str)
