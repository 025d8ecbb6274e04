"""The options of a run, with the one parser that the command line, the form and the API share."""

import ast
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from compiler.findings import Fix, UsageError, flag
from compiler.records import UNSTORED, Record
from compiler.targets import Precision

Item = TypeVar("Item")
VERSION = 1
MAX_TRIALS = 100_000
MAX_MINUTES = 7 * 24 * 60
MAX_THREADS = 1024
MAX_EXTENT = 2**40
MAX_RANK = 16
MAX_VARIANTS = 16  # combinations of --dim sizes in one artifact
MAX_SAMPLES = 16  # files
FAMILIES = (
    "map",
    "reduce",
    "row",
    "contract",
    "winograd",
    "window",
    "window_rows",
    "patch",
    "attention",
    "gated",
    "stacked",
    "stream",
    "split_attention",
    "separate",
)
MAX_TEXT = 8192  # characters of one option
_TIMES = "[xX×*]"
_PUNCTUATION = str.maketrans("，＝；（）\u00a0", ",=;() ")


class OptionError(UsageError):
    """Some options are wrong. `problems` maps each one's field name to what is wrong with it."""

    def __init__(self, problems: Mapping[str, str], spell: Callable[[str], str] = flag) -> None:
        super().__init__("\n".join(f"{spell(name)}: {problem}" for name, problem in problems.items()))
        self.problems = dict(problems)


@dataclass(frozen=True)
class Options(Record):
    """What a run was asked for. With neither `trials` nor `minutes`, the budget follows the number of tasks."""

    target: str = "cpu"
    target_host: str | None = None
    trials: int | None = None
    minutes: float | None = None
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    dims: dict[str, tuple[int, ...]] = field(default_factory=dict)  # each name's sizes, ascending
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)  # the least and the most, which is larger
    formulas: dict[str, str] = field(default_factory=dict)  # dimensions that follow from others
    state: dict[str, str] = field(default_factory=dict)  # a pattern of inputs: that of the outputs that replace them
    function: str | None = None
    args: tuple[Any, ...] | None = None  # numbers, strings, booleans, None and tuples of them
    inputs: tuple[str, ...] = ()  # where to cut a model
    outputs: tuple[str, ...] = ()
    schedule: str = "auto"
    threads: int | None = None
    precision: Precision | None = None  # None: types stay as written
    keep_fp32: tuple[str, ...] = ()  # patterns of the nodes and tensors that a narrow precision leaves alone
    exclude: tuple[str, ...] = ()  # families
    prefix: str = "model"
    tolerance: float | None = None  # None: by the outputs' type
    # Local files. Neither `parse` nor `from_json` sets them, so no request can name a path on a server.
    schedules: Path | None = field(default=None, metadata=UNSTORED)
    constants: dict[str, Path] = field(default_factory=dict, metadata=UNSTORED)
    samples: tuple[Path, ...] = field(default=(), metadata=UNSTORED)
    version: int = VERSION

    def __post_init__(self) -> None:
        object.__setattr__(self, "args", _with_tuples(self.args))  # JSON brings the nested ones back as lists

    def to_strings(self) -> dict[str, str]:
        """The options that differ from the defaults, as `parse` reads them: for forms and requests."""
        defaults = Options()
        return {
            spec.name: spec.show(value)
            for spec in SPECS
            if (value := getattr(self, spec.attribute)) != getattr(defaults, spec.attribute) or spec.name == "target"
        }


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list | tuple) else value


def _whole(text: str, least: int, most: int) -> int:
    digits = unicodedata.normalize("NFKC", text).strip()
    if re.fullmatch(r"[1-9][0-9]{0,2}(?:[,_ ][0-9]{3})+", digits):
        digits = re.sub("[,_ ]", "", digits)
    if not re.fullmatch(r"[0-9]{1,20}", digits) or not least <= int(digits) <= most:
        raise ValueError(f"{text[:40]!r} is not a whole number from {least} to {most:,}")
    return int(digits)


def _positive(text: str, most: float) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value <= most:
        raise ValueError(f"{text[:40]!r} is not a number above 0 and at most {most:,}")
    return value


def _one_of(*choices: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"{text[:40]!r} is not one of {', '.join(choices)}")
        return text.lower()

    return read


def assignments(text: str, example: str) -> dict[str, str]:
    """Read NAME=VALUE pairs, one a line. A name may itself hold `=`, as ONNX names can."""
    pairs: dict[str, str] = {}
    for line in filter(None, map(str.strip, text.splitlines())):
        name, _, value = (part.strip() for part in line.rpartition("="))
        if not name:
            raise ValueError(f"{line[:40]!r} is not NAME=VALUE; write, for example, {example}")
        if pairs.setdefault(name, value) != value:
            raise ValueError(f"{name[:40]!r} is given twice")
    return pairs


def _pairs(text: str, example: str) -> dict[str, str]:
    """Pairs may share a line, and may be written as in a dictionary or as tvmc takes them: `x:[1,128]`."""
    lines = re.sub(r"(?m)(?:^|\s)--(?:dim|shape)[ =]", "\n", text.translate(_PUNCTUATION)).strip()
    if lines.startswith("{") and lines.endswith("}"):
        lines = re.sub(r"""["']([^"']*)["'] *:""", r"\1=", lines[1:-1])
    lines = re.sub(r": *(?=[\[(][^=]*?[\])])", "=", lines) if "=" not in lines else lines
    value = r"= *+(?:[\[(][^\])=\n]*+[\])]|\d++(?: *+[xX×*,] *+\d++(?![^\s,;xX×*]))*+)"
    return assignments(re.sub(rf"({value})[ \t,;]++(?=[^\s=]++ *=)", r"\1\n", lines), example)


def _sizes(value: str, example: str) -> tuple[int, ...]:
    listed = value.strip(" ,;")
    listed = (listed[1:-1] if listed[:1] + listed[-1:] in ("[]", "()") else listed).strip(" ,")
    sizes = re.split(rf"\s*(?:{_TIMES}|,)\s*", listed) if listed else []
    if "," in listed and (re.search(_TIMES, listed) or any(re.match("0[0-9]", size) for size in sizes[1:])):
        raise ValueError(f"a comma in {value[:40]!r} would separate two sizes; write {example}, with none in a number")
    if (odd := next((size for size in sizes if not size.isdecimal()), None)) is not None:
        raise ValueError(f"{odd[:40]!r} is not a whole number; write, for example, {example}")
    return tuple(_whole(size, 0, MAX_EXTENT) for size in sizes)


def _shapes(text: str) -> dict[str, tuple[int, ...]]:
    shapes = {name: _sizes(value, "input=1x1024") for name, value in _pairs(text, "input=1x128").items()}
    if any(len(shape) > MAX_RANK for shape in shapes.values()):
        raise ValueError(f"a shape has at most {MAX_RANK} dimensions")
    return shapes


def _dims(text: str) -> dict[str, tuple[int, ...]]:
    pairs = _pairs(text, "batch=1,8")
    if any(re.search(rf"\d\s*{_TIMES}\s*\d", value) for value in pairs.values()):
        raise ValueError("a dimension takes sizes, such as batch=1,8; give a whole shape as an input shape")
    dims = {name: tuple(sorted(set(_sizes(value, "batch=1024 or batch=1,8")))) for name, value in pairs.items()}
    if not all(dims.values()):
        raise ValueError("a dimension needs a size; write, for example, batch=1")
    if (variants := math.prod(map(len, dims.values()))) > MAX_VARIANTS:
        raise ValueError(f"these sizes make {variants:,} combinations; one artifact holds at most {MAX_VARIANTS}")
    return dims


def _argument(node: ast.expr) -> Any:
    match node:
        case ast.Tuple(items) | ast.List(items):
            return tuple(map(_argument, items))
        case ast.Name(word):
            return word  # a shell has eaten the quotes of "float32"
        case ast.Constant(None | int() | str() as value):
            return value
        case ast.Constant(float(value)) if math.isfinite(value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float()) as number):
            return -_argument(number)
    raise ValueError


def _args(text: str) -> tuple[Any, ...]:
    try:
        body = ast.parse(f"[{text}]", mode="eval").body
        if not isinstance(body, ast.List):
            raise ValueError
        values = _argument(body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ValueError("write numbers, words and tuples with commas between, such as 32,(3,3),float32") from None
    return tuple(values)


def _names(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, map(str.strip, re.split("[,\n]", text)))))


def _patterns(text: str) -> tuple[str, ...]:
    """One a line, since a name may hold a comma."""
    return tuple(dict.fromkeys(filter(None, map(str.strip, text.splitlines()))))


def _families(text: str) -> tuple[str, ...]:
    return tuple(map(_one_of(*FAMILIES), _names(text)))


def _prefix(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", text):
        raise ValueError("write a C name: a letter, then up to 63 letters, digits or underscores")
    return text


def _show_sizes(between: str) -> Callable[[Mapping[str, Sequence[int]]], str]:
    return lambda pairs: "\n".join(f"{name}={between.join(map(str, sizes))}" for name, sizes in pairs.items())


@dataclass(frozen=True)
class Spec:
    """One option that is given as text. `name` is its form and API field; `flag(name)` is its flag."""

    name: str
    metavar: str
    help: str
    read: Callable[[str], Any] = str
    show: Callable[[Any], str] = str
    repeats: bool = False

    @property
    def attribute(self) -> str:
        return {"shape": "shapes", "dim": "dims"}.get(self.name, self.name)


SPECS = (
    Spec("target", "T", "cpu, cuda or opencl for a real device; a profile's name; or a TVM target string"),
    Spec("target_host", "T", "the host side of a GPU target"),
    Spec("trials", "N", "measurements for the whole run; 0 needs no device", lambda t: _whole(t, 0, MAX_TRIALS)),
    Spec("minutes", "M", "tuning time for the whole run", lambda t: _positive(t, MAX_MINUTES)),
    Spec("shape", "NAME=1x128", "fix an input's shape", _shapes, _show_sizes("x"), repeats=True),
    Spec("dim", "NAME=1,8", "fix a named dimension; a list builds every size", _dims, _show_sizes(","), repeats=True),
    Spec("function", "NAME", "the workload to take from the file, or all"),
    Spec("args", "32,8", "that function's arguments", _args, lambda values: ",".join(map(repr, values))),
    Spec("inputs", "A,B", "cut a model so that it starts at these tensors", _names, ",".join, repeats=True),
    Spec("outputs", "A,B", "cut a model so that it ends at these tensors", _names, ",".join, repeats=True),
    Spec("schedule", "auto|own", "auto: Tuneyard's schedules; own: only the file's", _one_of("auto", "own")),
    Spec("threads", "N", "CPU threads it will run with", lambda t: _whole(t, 1, MAX_THREADS)),
    Spec("precision", "fp32|tf32|fp16", "by default, types stay as written", _one_of("fp32", "tf32", "fp16")),
    Spec(
        "keep_fp32",
        "PATTERN",
        "nodes or tensors that stay in float32; * is any text",
        _patterns,
        "\n".join,
        repeats=True,
    ),
    Spec("exclude", "FAMILY", "leave a family of schedules out of the whole run", _families, ",".join, repeats=True),
    Spec("prefix", "NAME", "the prefix of the artifact's C symbols", _prefix),
    Spec("tolerance", "E", "the largest relative error of the final check", lambda t: _positive(t, 1000)),
)


def parse(given: Mapping[str, str | Sequence[str] | None]) -> Options:
    """Read options from text, by the names in SPECS. Blank values and other names are ignored.

    An option that repeats comes as a list or one a line. Raises OptionError with every problem at once.
    """
    values, problems = {}, {}
    for spec in SPECS:
        value = given.get(spec.name) or ""
        parts = [value] if isinstance(value, str) else list(value)
        text = "\n".join(parts if spec.repeats else parts[-1:]).strip()
        try:
            if len(text) > MAX_TEXT:
                raise ValueError(f"it has {len(text):,} characters; the limit is {MAX_TEXT:,}")
            if re.search("[\0\ud800-\udfff]", text):
                raise ValueError("it holds bytes that are not text")
            if text:
                values[spec.attribute] = spec.read(text)
        except ValueError as error:
            problems[spec.name] = str(error)
    if problems:
        raise OptionError(problems)
    return Options(**values)


def sample_files(files: Iterable[Item]) -> tuple[Item, ...]:
    """Raises OptionError for too many."""
    if len(listed := tuple(files)) > MAX_SAMPLES:
        raise OptionError({"samples": f"{len(listed)} files are given; the limit is {MAX_SAMPLES}"})
    return listed


def with_fix(given: Mapping[str, str], fix: Fix) -> dict[str, str]:
    """Options as text, with a fix's applied. Its patterns, families, sizes and shapes join the earlier ones."""
    merged = {**given, **fix.options}
    for name in {"keep_fp32", "exclude"} & given.keys():
        if fix.options.get(name):
            merged[name] = f"{given[name]}\n{fix.options[name]}"
    for name in {"dim", "shape"} & given.keys():
        if fix.options.get(name):
            pairs = _pairs(given[name], "") | _pairs(fix.options[name], "")
            merged[name] = "\n".join(f"{key}={value}" for key, value in pairs.items())
    return merged
