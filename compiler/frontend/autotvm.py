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
_TRANSFORMED = re.compile("without_(weight_)?transform|transposed_b")  # the weights are no longer the layer's own
# The layouts of a convolution's data and weights, by the first pattern found in its task's name and arguments.
_LAYOUTS = {
    "hwnc": ("HWNC", "HWOI"),
    "hwcn": ("HWCN", "HWIO"),
    "conv2d_cudnn.*nhwc|nhwc_ohwi": ("NHWC", "OHWI"),
    "conv2d_nhwc_dsp|direct_simd": ("NHWC", "HWOI"),
    "nhwc": ("NHWC", "HWIO"),
    "nchw|conv2d_cudnn": ("NCHW", "OIHW"),
    "conv3d_ndhwc": ("NDHWC", "DHWIO"),
    "ncdhw": ("NCDHW", "OIDHW"),
    "nwc_dsp": ("NWC", "WOI"),
    "nwc": ("NWC", "WIO"),
    "ncw": ("NCW", "OIW"),
}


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
            hint = "Dense, matmul, batch_matmul and convolutions with plain weights are; write others with te.compute."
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
    match value:
        case ["TENSOR", [*_], _]:
            return True
    return False


def _statement(name: str, args: Sequence[Any]) -> str | None:
    """Task names vary with the schedule (dense_nopack.x86, conv2d_nchw_winograd.cuda), but the computation does not."""
    stem = name.partition(".")[0].removeprefix("topi_nn_").removeprefix("topi_x86_").lower()
    if len(args) < 2 or not all(map(_is_tensor, args[:2])) or _TRANSFORMED.search(stem):
        return None
    given = [
        f"te.placeholder({arg[1]!r}, {arg[2]!r}, {_TENSOR_NAMES[min(n, 2)]!r})" if _is_tensor(arg) else repr(arg)
        for n, arg in enumerate(args)
    ]
    call = (_convolution if "conv" in stem else _product)(stem, args, given)
    if call is None:
        return None
    return f"out = topi.nn.{call[0]}({', '.join(call[1])}); tvm.lower(None, [out], name={stem!r})"


def _product(stem: str, args: Sequence[Any], given: list[str]) -> tuple[str, list[str]] | None:
    rank = len(args[1][1])
    if stem.startswith("batch_matmul"):
        return ("batch_matmul", given[:6]) if rank == 3 else None
    if stem.startswith("matmul") or (stem.startswith("dense_gemm") and len(args) == 6):
        return "matmul", given[:6]
    if stem.startswith("dense_pack"):
        return "dense_pack", given[:4]
    return ("dense", given[:4]) if stem.startswith("dense") and rank == 2 else None  # other ranks are packed


def _convolution(stem: str, args: Sequence[Any], given: list[str]) -> tuple[str, list[str]] | None:
    if stem.startswith("conv2d_transpose_nchw"):
        return "conv2d_transpose_nchw", given
    if not re.match(r"(group_|depthwise_)?conv[123]d", stem) or "transpose" in stem or len(args) < 5:
        return None
    words = [arg for arg in args[5:] if isinstance(arg, str)]
    # The x86 tasks name a packed layout even while their tensors are still plain.
    spelt = " ".join([stem, *words]).lower()
    layout, kernel_layout = next((pair for pattern, pair in _LAYOUTS.items() if re.search(pattern, spelt)), ("", ""))
    out_dtype = next((word for word in reversed(words) if word.islower()), None)
    if stem.startswith("depthwise"):
        operator = f"depthwise_conv2d_{layout.lower()}"
        return (operator, [*given[:5], f"out_dtype={out_dtype!r}"]) if layout in ("NCHW", "NHWC") else None
    if not layout:
        return None
    groups = given[5] if len(args) > 5 and isinstance(args[5], int) else None
    if groups is None and stem.startswith("group"):  # Adreno's task leaves it to the shapes
        groups = f"{args[0][1]!r}[{layout.index('C')}] // {args[1][1]!r}[{kernel_layout.index('I')}]"
    out_dtype = "int32" if layout == "HWNC" else out_dtype or "float32"
    return "conv", [*given[:5], groups or "1", repr(layout), repr(kernel_layout), repr(out_dtype)]
