"""Compute DAGs as AutoScheduler prints them. Each is rewritten as a script, on its own lines.

A = PLACEHOLDER [64, 32]
total(i) += (A[i, k]*2f)
"""

import ast
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from compiler.findings import Code, Finding, Origin, Rejected, finding
from compiler.frontend import definition, source
from compiler.frontend.pasted.extents import Extents, Stage, reads
from compiler.frontend.pasted.keys import Key
from compiler.frontend.pasted.post import Post
from compiler.frontend.reading import Choice, Reading
from compiler.frontend.several import MAX_CHOICES, Candidate
from compiler.options import Options

MAX_STAGES = 100
MAX_LINE = 4000  # characters
MAX_OPEN_SIZES = 4
_INPUT = re.compile(r"([\w.]{1,200}) = PLACEHOLDER ?(?:\[(.{0,300})\])?$")
_COMPUTE = re.compile(r"([\w.]{1,200})\(([\w., ]{0,400})\)(\.v\d)? (\+=|max=|min=|=|select\(|reduce) ?(.*)")
_REDUCERS = {"+=": "sum", "max=": "max", "min=": "min"}
_SPELLINGS = (
    (r"\((?:u?int\d\d?|bool)\)(?=-?\d)|\btir\.|(?<=\d)i64\b", ""),
    (r"(?<![\w.])(\d++(?:\.\d*+)?(?:e[-+]?\d++)?)f\b", r"float(\1)"),
    (r"(?<![\w.])(\d++(?:\.\d*+)?(?:e[-+]?\d++)?)h\b", r"float16(\1)"),
    (r"(?<![\w.])[A-Za-z_][\w.]*+", lambda name: _identifier(name[0])),
    ("&&", " and "),
    (r"\|\|", " or "),
    ("!(?!=)", " not "),
)
_HINT = "Paste the function that defines it, or upload the model as ONNX."


def candidates(post: Post, keys: Sequence[Key]) -> tuple[list[Candidate], list[Finding]]:
    """The distinct DAGs in a post, and warnings about those that cannot be read."""
    found, remarks, seen, size = [], list[Finding](), set(), 0
    key_lines = [key.line for key in keys]
    for lines in _printed(post):
        first = min(lines)
        before = bisect_right(key_lines, first)
        key = keys[before - 1] if before and first - key_lines[before - 1] <= 4 else None
        if (identity := (*lines.values(), key and repr(key.args))) in seen:
            continue
        seen.add(identity)
        if len(seen) > MAX_CHOICES or (size := size + sum(map(len, lines.values()))) > source.MAX_BYTES:
            message = f"the compute DAGs from this line on are left out; the limit is {MAX_CHOICES}, or 256 KB of them"
            remarks.insert(0, finding(Code.LIMIT, message, "Split the file.", Origin(first), "warning"))
            break
        try:
            found.append(_candidate(_stages(lines), key))
        except Rejected as rejected:
            remarks += rejected.findings
        except RecursionError:
            remarks += _unreadable("it is nested too deeply", first).findings
    return found, remarks[:20]


def _printed(post: Post) -> Iterator[dict[int, str]]:
    """Each DAG's lines, by number. One that a mailer has wrapped is joined again."""
    lines: dict[int, str] = {}
    last = 0
    for n, line in enumerate([*post.lines, ""] if "= PLACEHOLDER" in post.flat else [], 1):
        line = line.strip()[: MAX_LINE + 1]
        if _INPUT.match(line) or (lines and _COMPUTE.match(line)):
            lines[last := n] = line
        elif lines and line and len(lines[last]) <= MAX_LINE and _is_unfinished(lines[last]):
            lines[last] += f" {line}"
        elif lines:
            yield lines
            lines = {}


def _is_unfinished(line: str) -> bool:
    return line.endswith("=") or line.count("(") + line.count("[") > line.count(")") + line.count("]")


def _unreadable(why: str, line: int) -> Rejected:
    return Rejected(finding(Code.UNSUPPORTED, f"the compute DAG is not read: {why}", _HINT, Origin(line), "warning"))


def _identifier(name: str) -> str:
    """Users' names may hold dots, or be Python's keywords."""
    return "_" + name.replace(".", "_")


def _stages(lines: dict[int, str]) -> list[Stage]:
    stages: list[Stage] = []
    for line, text in lines.items():
        if len(stages) == MAX_STAGES or len(text) > MAX_LINE:
            raise _unreadable(f"the limit is {MAX_STAGES} stages of {MAX_LINE:,} characters", line)
        if found := _INPUT.match(text):
            sizes = re.sub(r"\(int64\)|T\.int64|i64|[() ]", "", found[2] or "").split(",")
            if not all(re.fullmatch("[0-9]{1,12}", size) for size in sizes):
                raise _unreadable(f"it gives {found[1]} no fixed shape", line)
            stages.append(Stage(found[1], line, shape=[int(size) for size in sizes]))
        elif (found := _COMPUTE.match(text)) and not found[3] and found[4] in ("=", *_REDUCERS):
            axes = [_identifier(axis) for axis in found[2].replace(",", " ").split()]
            stage = Stage(found[1], line, axes, _REDUCERS.get(found[4]), _expression(found[5], line))
            _link(stage, stages)
            stages.append(stage)
        else:
            raise _unreadable("it leaves out how this reduction starts and combines", line)
    if stages[-1].body is None:
        raise _unreadable("it is cut off", stages[-1].line)
    return stages


def _expression(text: str, line: int) -> ast.expr:
    if "OMITTED" in text:
        raise _unreadable("TVM has left out the middle of this line", line)
    for pattern, spelling in _SPELLINGS:
        text = re.sub(pattern, spelling, text)
    statement = source.statement(text)
    if not isinstance(statement, ast.Expr):
        raise _unreadable("this line is cut off or damaged", line)
    return statement.value


def _link(stage: Stage, earlier: list[Stage]) -> None:
    """Relay repeats names, such as `placeholder` for every input. TVM lists tensors in the order of their reads."""
    used = {id(producer) for other in earlier for producer in other.sources.values()}
    by_name: dict[str, list[ast.Subscript]] = {}
    for read in reads(stage.body):
        by_name.setdefault(ast.unparse(read.value), []).append(read)
    for name, found in by_name.items():
        named = [other for other in earlier if _identifier(other.name) == name]
        unread = [other for other in named if id(other) not in used]
        if not named:
            raise _unreadable(f"{name[1:80]} is read, but not defined", stage.line)
        if len(named) > 1 and (len(unread) < len(found) or (len(unread) > len(found) > 1)):
            raise _unreadable(f"several tensors are called {name[1:80]}, and this line may mean any", stage.line)
        producers = unread[-len(found) :] if len(named) > 1 else named * len(found)
        stage.sources.update(zip(found, producers))


def _candidate(stages: list[Stage], key: Key | None) -> Candidate:
    first, last = stages[0].line, stages[-1]
    extents = Extents(stages, key.output_shape(len(last.axes)) if key else None)
    if len(extents.open) > MAX_OPEN_SIZES:
        raise _unreadable(f"the extents of {', '.join(extents.open[:6])} are not printed, and do not follow", first)
    dtype = _input_type(stages, key)
    script = [""] * last.line
    for stage in stages:
        script[stage.line - 1] = _statement(stage, extents, dtype)
    name = next((stage.name for stage in stages if stage.reducer), last.name)
    name = key.name if key and not key.is_hash else name
    consumed = {id(producer) for stage in stages for producer in stage.sources.values()}
    ports = [f"t{stage.line}" for stage in stages if stage.body is None or id(stage) not in consumed]
    script[first - 1] = "".join(f"_{size} = te.var({size!r}); " for size in extents.open) + script[first - 1]
    script[-1] += f"; tvm.lower(None, [{', '.join(ports)}], name={name!r})"
    message = (
        f"a printed DAG has no types or extents: its inputs are taken as {dtype}, and its loops as long as they fit"
    )
    if extents.assumes_even_padding:
        message += ", with as much padding after an axis as before it"
    hint = "Check the shapes of the result. If they differ from yours, paste the function that defines it."
    remark = finding(Code.AMBIGUOUS, message, hint, Origin(first), "warning")
    detail = ", ".join(f"{dtype}{stage.shape}" for stage in stages if stage.body is None)[:300]
    return Candidate(
        Choice(name, first, f"{name}: {detail}"), partial(_read, "\n".join(script).lstrip("\n"), first, remark)
    )


def _read(script: str, line: int, remark: Finding, options: Options) -> Reading:
    reading = definition.read("\n" * (line - 1) + script, options)
    return replace(reading, format="compute-dag", findings=(*reading.findings, remark))


def _input_type(stages: list[Stage], key: Key | None) -> str:
    named = {
        arg for arg in (key.args if key else ()) if isinstance(arg, str) and re.fullmatch(r"(b?float|u?int)\d\d?", arg)
    }
    if len(named) == 1:
        return named.pop()
    calls = [
        (s, node) for s in stages if s.body for node in ast.walk(s.body) if isinstance(node, ast.Call) and node.args
    ]
    for stage, call in calls:
        if re.fullmatch(r"_(b?float|u?int)\d\d?", ast.unparse(call.func)) and isinstance(call.args[0], ast.Subscript):
            raise _unreadable("it converts a tensor, and does not say from which type", stage.line)
    return "float16" if any(ast.unparse(call.func) == "_float16" for _, call in calls) else "float32"


def _statement(stage: Stage, extents: Extents, dtype: str) -> str:
    def sized(size: int | str) -> str:
        return f"_{size}" if isinstance(size, str) else str(size)

    shape = "".join(f"{sized(size)}, " for size in stage.shape)
    if stage.body is None:
        return f"t{stage.line} = te.placeholder(({shape}), {dtype!r}, {stage.name!r})"
    summed = extents.summed[stage.line]
    axes = "".join(f"v{axis} = te.reduce_axis((0, {sized(size)}), {axis[1:]!r}); " for axis, size in summed.items())
    body = _python(stage.body, stage)
    if stage.reducer:
        body = f"te.{stage.reducer}({body}, axis=[{', '.join(f'v{axis}' for axis in summed)}])"
    parameters = ", ".join(f"v{axis}" for axis in stage.axes)
    return f"{axes}t{stage.line} = te.compute(({shape}), lambda {parameters}: {body}, name={stage.name!r})"


_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}
_OPERATORS |= {ast.Eq: "==", ast.NotEq: "!="}
_FUNCTIONS = {ast.Div: "div", ast.Mod: "truncmod", ast.And: "all", ast.Or: "any", ast.Not: "Not"}


def _python(node: ast.expr, stage: Stage) -> str:
    def call(function: str, *operands: ast.expr) -> str:
        return f"te.{function}({', '.join(_python(operand, stage) for operand in operands)})"

    match node:
        case ast.Constant(int() | float() as value):
            return repr(value)
        case ast.Name(name):
            return f"v{name}"
        case ast.Subscript(_, index):
            indices = index.elts if isinstance(index, ast.Tuple) else [index]
            return f"t{stage.sources[node].line}[{', '.join(_python(i, stage) for i in indices)}]"
        case ast.UnaryOp(ast.USub(), operand):
            return f"(-{_python(operand, stage)})"
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in _OPERATORS:
            return f"({_python(left, stage)} {_OPERATORS[type(op)]} {_python(right, stage)})"
        case ast.BinOp(left, op, right) if type(op) in _FUNCTIONS:
            return call(_FUNCTIONS[type(op)], left, right)
        case ast.BoolOp(op, operands):
            return call(_FUNCTIONS[type(op)], *operands)
        case ast.UnaryOp(ast.Not(), operand):
            return call("Not", operand)
        case ast.Call(ast.Name("_float" | "_float16" as kind), [ast.Constant(int() | float() as value)]):
            return f"te.const({float(min(value, 1e300))!r}, {'float32' if kind == '_float' else 'float16'!r})"
        case ast.Call(ast.Name(name), [operand]) if re.fullmatch(r"_(b?float|u?int)\d\d?", name):
            return f"te.Cast({name[1:]!r}, {_python(operand, stage)})"
        case ast.Call(ast.Name(name), operands, []):
            return call({"_select": "Select", "_pow": "power", "_fabs": "abs"}.get(name, name[1:]), *operands)
    raise _unreadable("this line is cut off or damaged", stage.line)
