"""Workloads as AutoTVM prints them: ('dense_small_batch.cuda', ('TENSOR', (4096, 1), 'float32'), ...).

Each is rewritten as one line of a script, on its own line number, and read as a definition.
"""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from compiler.findings import Code, Origin, Rejected, finding
from compiler.frontend import definition, source
from compiler.frontend.reading import Reading
from compiler.options import Options

MAX_WORKLOADS = 1000
_START = re.compile(r"""[(\[]\s*['"][\w./-]{1,100}['"]\s*,\s*[(\[]\s*['"]TENSOR['"]""")
_TENSOR_NAMES = ("data", "weight", "bias")


def recognises(text: str) -> bool:
    return bool(_START.search(text)) and not re.search(r"placeholder\s*\(|relay\.var\s*\(", text)


def read(text: str, options: Options) -> Reading:
    lines, findings = dict[int, str](), []
    try:
        workloads = {json.dumps(workload): (line, workload) for line, workload in reversed(list(_pasted(text)))}
    except Rejected as rejected:
        return Reading("autotvm", findings=rejected.findings)
    for line, (name, *args) in reversed(workloads.values()):
        if (statement := _statement(name, args)) is None:
            hint = "Dense, matmul, batch_matmul and the convolutions are; write others with te.compute."
            findings.append(finding(Code.UNSUPPORTED, f"the task {name} is not supported", hint, Origin(line)))
        else:
            lines[line] = f"{lines.get(line, '')}{statement}; "
    if not lines:
        return Reading("autotvm", findings=tuple(findings))
    reading = definition.read("\n".join(lines.get(n, "") for n in range(1, max(lines) + 1)), options)
    warnings = [replace(found, severity="warning") for found in findings]
    target = re.search(r"target=(.{1,300}?), workload=", text)
    suggested = {"target": target[1]} if target and target[1].isprintable() else {}
    return replace(reading, format="autotvm", findings=(*reading.findings, *warnings), suggested=suggested)


def _pasted(text: str) -> Iterator[tuple[int, Sequence[Any]]]:
    """Each workload in the text, whatever log lines or list surround it."""
    text = source.unfenced(text)
    for count, start in enumerate(_START.finditer(text)):
        origin = Origin(text.count("\n", 0, start.start()) + 1)
        if count >= MAX_WORKLOADS:
            message = f"the file lists too many workloads; the limit is {MAX_WORKLOADS:,}"
            raise Rejected(finding(Code.LIMIT, message, "Split it.", origin))
        rest, depth = text[start.start() : start.start() + 2000], 0
        for bracket in re.finditer(r"[][()]", rest):
            if not (depth := depth + (1 if bracket[0] in "([" else -1)):
                rest = rest[: bracket.end()]
                break
        try:
            workload = json.loads(rest) if rest.startswith('["') and "None" not in rest else ast.literal_eval(rest)
            json.dumps(workload, allow_nan=False)
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            hint = "Paste the whole tuple, from its opening bracket to its closing one."
            raise Rejected(finding(Code.SYNTAX, "the workload is cut off or damaged", hint, origin)) from None
        yield origin.line or 1, workload


def _is_tensor(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 3 and value[0] == "TENSOR"


def _statement(name: str, args: Sequence[Any]) -> str | None:
    """Task names vary with the schedule (dense_nopack.x86, conv2d_nchw_winograd.cuda), but the computation does not."""
    stem = name.partition(".")[0].removeprefix("topi_nn_").removeprefix("topi_x86_").lower()
    if len(args) < 2 or not all(map(_is_tensor, args[:2])) or "without_weight_transform" in stem:
        return None
    given = [
        f"te.placeholder({arg[1]!r}, {arg[2]!r}, {_TENSOR_NAMES[min(n, 2)]!r})" if _is_tensor(arg) else repr(arg)
        for n, arg in enumerate(args)
    ]
    words = [arg for arg in args if isinstance(arg, str)]
    # The x86 tasks name a packed layout even while their tensors are still plain.
    layout = "nhwc" if "nhwc" in stem or "NHWC" in words else "nchw"
    out_dtype = f"out_dtype={next((word for word in reversed(words) if word.islower()), None)!r}"
    if stem.startswith("dense"):
        operator, given = "dense", given[:4]
    elif stem.startswith(("batch_matmul", "matmul")):
        operator, given = "batch_matmul" if stem.startswith("batch") else "matmul", given[:6]
    elif stem.startswith("conv2d_transpose"):
        operator = "conv2d_transpose_nchw"
    elif stem.startswith("group_conv2d"):
        operator, given = f"group_conv2d_{layout}", [*given[:6], out_dtype]
    elif stem.startswith("conv2d_hwcn"):
        operator, given = "conv2d_hwcn", [*given[:5], out_dtype]
    elif stem.startswith(("conv2d", "depthwise_conv2d")):
        operator, given = f"{stem.partition('conv2d')[0]}conv2d_{layout}", [*given[:5], out_dtype]
    elif stem.startswith("conv1d") and "transpose" not in stem:
        operator, given = "conv1d_nwc" if "nwc" in stem else "conv1d_ncw", [*given[:5], out_dtype]
    elif stem.startswith("conv3d") and "transpose" not in stem:
        groups = given[5] if len(args) > 5 and isinstance(args[5], int) else "1"
        operator, given = "conv3d_ndhwc" if "ndhwc" in stem else "conv3d_ncdhw", [*given[:5], groups, out_dtype]
    else:
        return None
    return f"out = topi.nn.{operator}({', '.join(given)}); tvm.lower(None, [out], name={stem!r})"
