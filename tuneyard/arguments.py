"""A run's options as Python's keyword arguments. They are spelt out as text, so that the one parser checks them."""

import difflib
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from compiler.findings import UsageError
from compiler.options import MAX_VARIANTS, SPECS, OptionError, Options, parse, sample_files

File: TypeAlias = str | os.PathLike[str]
NAMES = (*(spec.name for spec in SPECS), "schedules", "samples", "constant")


def existing(name: File) -> Path:
    path = Path(name)
    if not os.path.exists(path):
        raise UsageError(f"{name} does not exist.")
    if not os.access(path, os.R_OK):
        raise UsageError(f"{name} cannot be read: permission denied.")
    return path


@contextmanager
def options_of(keywords: Mapping[str, Any]) -> Iterator[Options]:
    """Arrays among the keywords are saved to files that last as long as the block. Raises TypeError and UsageError."""
    for name in keywords.keys() - NAMES:
        near = "".join(f" Did you mean {word!r}?" for word in difflib.get_close_matches(name, NAMES, 1))
        raise TypeError(f"There is no option {name!r}.{near} The options are {', '.join(NAMES)}.")
    given = {name: value for name, value in keywords.items() if value is not None}
    if isinstance(given.get("dim"), Mapping):
        given["dim"] = _with_ranges(given["dim"], "state" in given)
    try:
        options = parse({spec.name: _spelt(spec.name, given[spec.name]) for spec in SPECS if spec.name in given})
    except OptionError as error:
        raise OptionError(error.problems, spell=str) from None
    if not isinstance(constants := given.get("constant", {}), Mapping):
        raise TypeError("constant takes a dict of arrays or .npy files, by the input's name.")
    samples = given.get("samples", ())
    samples = samples if isinstance(samples, list | tuple) else [samples]
    with tempfile.TemporaryDirectory(prefix="tuneyard-") as folder:

        def saved(value: Any, name: str, save: Callable[[Path, Any], None]) -> Path:
            if isinstance(value, str | os.PathLike):
                return existing(value)
            save(Path(folder, name), value)
            return Path(folder, name)

        yield replace(
            options,
            schedules=existing(given["schedules"]) if "schedules" in given else None,
            samples=sample_files(saved(one, f"samples{n}.npz", _save_named) for n, one in enumerate(samples)),
            constants={name: saved(one, f"constant{n}.npy", _save) for n, (name, one) in enumerate(constants.items())},
        )


def _save(path: Path, array: Any) -> None:
    np.save(path, array, allow_pickle=False)


def _save_named(path: Path, arrays: Mapping[str, Any]) -> None:
    np.savez(path, allow_pickle=False, **arrays)


def _with_ranges(dims: Mapping[str, Any], has_state: bool) -> Mapping[str, Any]:
    """A `range` of step 1 is spelt as a range, unless each combination of the sizes can have a build of its own."""
    counts = [len(sizes) if isinstance(sizes, range) else len(_items(sizes)) for sizes in dims.values()]
    spelt = any(isinstance(sizes, str) and not sizes.replace(",", "").isdecimal() for sizes in dims.values())
    if math.prod(counts) <= MAX_VARIANTS and not spelt and not has_state:
        return dims
    return {
        name: f"{sizes[0]}..{sizes[-1]}" if isinstance(sizes, range) and sizes.step == 1 and sizes else sizes
        for name, sizes in dims.items()
    }


def _spelt(name: str, value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        between = "x" if name == "shape" else ","
        return "\n".join(f"{key}={between.join(map(str, _items(sizes)))}" for key, sizes in value.items())
    if name == "args":
        return ",".join(repr(_plain(item)) for item in _items(value))
    repeats = any(spec.repeats for spec in SPECS if spec.name == name)
    return "\n".join(map(str, _items(value))) if repeats else str(value)


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _plain(value: Any) -> Any:
    """NumPy's numbers print with their type."""
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return value.item() if isinstance(value, np.generic) else value
