"""The benchmark's kernels, and each as the peers would spell it."""

import json
import math
import runpy
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from harness import ROOT

Spellings = dict[str, Callable[[], Any]]


@dataclass(frozen=True)
class Case:
    name: str
    form: str  # which spellings apply
    inputs: tuple[str, ...]
    weights: tuple[str, ...] = ()
    gpu_only: bool = False
    shapes: tuple[tuple[int, ...], ...] = ()  # of a float16 kernel that is not among the examples
    dims: dict[str, int] = field(default_factory=dict)  # if it shares the definition that is named after its form

    @property
    def path(self) -> Path:
        stem = f"{self.form}_fp16" if self.dims else self.name
        return ROOT / ("benchmarks" if self.shapes else "examples") / "definitions" / f"{stem}.py"

    def arrays(self) -> dict[str, np.ndarray]:
        signatures = json.loads((ROOT / "examples/signatures.json").read_text())
        typed = [("float16", shape) for shape in self.shapes] or signatures[f"{self.name}.py"]["inputs"]
        rng = np.random.default_rng(0)
        values = [rng.standard_normal(shape, np.float32).astype(dtype) for dtype, shape in typed]
        if self.form.startswith("linear"):  # so that the sums lie where a GELU bends
            values[1] /= math.sqrt(self.dims["k"])
        return dict(zip(self.inputs, values, strict=True))

    def saved(self, constants: tuple[str, ...], folder: Path) -> list[str]:
        """Writes these inputs into the folder, and returns the flags that make them constants and give the sizes."""
        folder.mkdir(parents=True, exist_ok=True)
        arrays = self.arrays()
        for name in constants:
            np.save(folder / f"{name}.npy", arrays[name])
        sizes = [word for name, size in self.dims.items() for word in ("--dim", f"{name}={size}")]
        return [*sizes, *(word for name in constants for word in ("--constant", f"{name}={folder / name}.npy"))]

    def expected(self, arrays: dict[str, np.ndarray]) -> np.ndarray:
        known = runpy.run_path(str(ROOT / "examples/expected.py"))["VALUES"]
        function = ANSWERS[self.form] if self.shapes else known[f"definitions/{self.name}.py"]
        return function(*[array.astype(np.float64) for array in arrays.values()])


def attended(q: np.ndarray, k: np.ndarray, v: np.ndarray, causal: bool = False) -> np.ndarray:
    result, tokens = np.empty_like(q), q.shape[2]
    for head, first in product(np.ndindex(q.shape[:2]), range(0, tokens, 128)):
        rows, seen = slice(first, first + 128), slice(first + 128 if causal else tokens)
        weights = np.exp(q[head][rows] @ k[head][seen].T / math.sqrt(q.shape[3]))
        weights = np.tril(weights, first) if causal else weights
        result[head][rows] = weights @ v[head][seen] / weights.sum(1, keepdims=True)
    return result


def gelu(x: np.ndarray) -> np.ndarray:
    return 0.5 * x * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))


ANSWERS: dict[str, Callable[..., np.ndarray]] = {
    "matmul": np.matmul,
    "attention": attended,
    "causal_attention": lambda q, k, v: attended(q, k, v, causal=True),
    "linear": lambda x, w, bias: x @ w.T + bias,
    "linear_gelu": lambda x, w, bias: gelu(x @ w.T + bias),
}


def attention(form: str, *shape: int) -> Case:
    dims = dict(zip(("batch", "heads", "tokens", "width"), shape))
    return Case(f"{form}_{'x'.join(map(str, shape))}", form, ("q", "k", "v"), (), True, (shape,) * 3, dims)


def linear(form: str, m: int, k: int, n: int) -> Case:
    shapes, dims = ((m, k), (n, k), (n,)), {"m": m, "k": k, "n": n}
    return Case(f"{form}_{m}x{k}x{n}", form, ("x", "w", "bias"), ("w", "bias"), True, shapes, dims)


CASES = {
    case.name: case
    for case in (
        Case("matmul_1024", "matmul", ("a", "b"), ("b",)),
        Case("matmul_prime", "matmul", ("a", "b"), ("b",)),
        Case("headed_gemm", "headed", ("context", "weight"), ("weight",)),
        Case("stem_conv", "stem", ("image", "filters"), ("filters",)),
        Case("conv_relu", "conv_relu", ("x", "w", "bias"), ("w", "bias")),
        Case("attention_scores", "scores", ("q", "k")),
        Case("skinny_dense", "outer", ("x", "w"), ("w",)),
        Case("softmax", "softmax", ("x",)),
        Case("dense_fp16", "dense_fp16", ("x", "w"), ("w",), gpu_only=True),
        Case("matmul_4096_fp16", "matmul", ("a", "b"), ("b",), True, ((4096, 4096), (4096, 4096))),
        Case("matmul_prime_fp16", "matmul", ("a", "b"), ("b",), True, ((1021, 1031), (1031, 1019))),
        attention("attention", 16, 12, 512, 64),
        attention("attention", 1, 12, 1500, 64),
        attention("causal_attention", 1, 14, 2048, 64),
        attention("causal_attention", 1, 32, 4096, 128),
        linear("linear", 8192, 768, 2304),
        linear("linear_gelu", 25088, 96, 384),
        linear("linear_gelu", 1568, 384, 1536),
    )
}


def openblas(case: Case, arrays: dict[str, np.ndarray], out: np.ndarray) -> Spellings:
    """Through NumPy, into a buffer that exists. BLAS has no convolution or softmax, and packs no weights ahead."""
    x, *rest = arrays.values()
    match case.form:
        case "matmul":
            return {"OpenBLAS": lambda: np.matmul(x, rest[0], out=out)}
        case "scores" | "outer":
            return {"OpenBLAS": lambda: np.matmul(x, rest[0].swapaxes(-1, -2), out=out)}
        case "headed":
            merged, width = np.empty(x.transpose(0, 2, 1, 3).shape, x.dtype), out.shape[-1]

            def project() -> np.ndarray:
                np.copyto(merged, x.transpose(0, 2, 1, 3))
                np.matmul(merged.reshape(-1, width), rest[0].T, out=out.reshape(-1, width))
                return out

            return {"OpenBLAS": project}
    return {}


def onnx_models(case: Case, arrays: dict[str, np.ndarray], constant: tuple[str, ...]) -> dict[str, bytes]:
    from onnx import TensorProto, helper, numpy_helper

    node, (x, w, bias) = helper.make_node, (*case.inputs, "", "")[:3]
    fixed = {name: arrays[name] for name in constant}
    match case.form:
        case "matmul":
            graphs = {"MatMul": [node("MatMul", [x, w], ["y"])]}
        case "scores":
            graphs = {"MatMul": [node("Transpose", [w], ["t"], perm=[0, 2, 1]), node("MatMul", [x, "t"], ["y"])]}
        case "outer":
            turned = node("Transpose", [w], ["t"])
            graphs = {"Gemm": [node("Gemm", [x, w], ["y"], transB=1)], "Mul": [turned, node("Mul", [x, "t"], ["y"])]}
        case "headed":
            fixed["merged"] = np.array([0, 0, -1])
            heads = [node("Transpose", [x], ["h"], perm=[0, 2, 1, 3]), node("Reshape", ["h", "merged"], ["m"])]
            graphs = {"MatMul": [*heads, node("Transpose", [w], ["t"]), node("MatMul", ["m", "t"], ["y"])]}
        case "stem":
            graphs = {"Conv": [node("Conv", [x, w], ["y"], strides=[2, 2], pads=[3] * 4)]}
        case "conv_relu":
            fixed["flat"] = np.array([-1])
            conv = [node("Reshape", [bias, "flat"], ["b"]), node("Conv", [x, w, "b"], ["c"], pads=[1] * 4)]
            graphs = {"Conv": [*conv, node("Relu", ["c"], ["y"])]}
        case _:
            graphs = {"Softmax": [node("Softmax", [x], ["y"], axis=-1)]}
    ports = [helper.make_tensor_value_info(n, TensorProto.FLOAT, a.shape) for n, a in arrays.items() if n not in fixed]
    result = [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)]
    weights = [numpy_helper.from_array(array, name) for name, array in fixed.items()]
    versions: dict[str, Any] = {"ir_version": 10, "opset_imports": [helper.make_opsetid("", 20)]}
    return {
        f"ONNX Runtime {label}": helper.make_model(
            helper.make_graph(nodes, case.name, ports, result, weights), **versions
        ).SerializeToString()
        for label, nodes in graphs.items()
    }


def pytorch(case: Case, tensors: dict[str, Any], constant: bool) -> Spellings:
    """Each gives the same values in the same row-major layout. Constant weights may be laid out ahead."""
    import torch
    from torch.nn import functional
    from torch.nn.attention import SDPBackend, sdpa_kernel

    x, w, bias = (*tensors.values(), None, None)[:3]

    def ahead(change: Callable[[], Any]) -> Callable[[], Any]:
        done = change()
        return (lambda: done) if constant else change

    def attend(kernel: Any) -> Any:
        with sdpa_kernel(kernel):
            return functional.scaled_dot_product_attention(*tensors.values(), is_causal=case.form != "attention")

    if case.form in ("stem", "conv_relu"):
        last = ahead(lambda: w.contiguous(memory_format=torch.channels_last))
    elif case.weights:
        turned = ahead(lambda: w.T.contiguous())
    match case.form:
        case "matmul":
            return {"cuBLAS matmul": lambda: x @ w, "cuBLAS linear": lambda: functional.linear(x, turned())}
        case "attention" | "causal_attention":
            return {
                "cuDNN attention": lambda: attend(SDPBackend.CUDNN_ATTENTION),
                "FlashAttention": lambda: attend(SDPBackend.FLASH_ATTENTION),
            }
        case "linear":
            return {
                "cuBLAS linear": lambda: functional.linear(x, w, bias),
                "cuBLAS addmm": lambda: torch.addmm(bias, x, turned()),
            }
        case "linear_gelu":  # cuBLAS fuses only the approximation, which lies within the tolerance.
            return {
                "cuBLAS with tanh GELU": lambda: torch._addmm_activation(bias, x, w.T, use_gelu=True),
                "cuBLAS with tanh GELU, transposed": lambda: torch._addmm_activation(bias, x, turned(), use_gelu=True),
                "cuBLAS linear, then GELU": lambda: functional.gelu(functional.linear(x, w, bias)),
            }
        case "dense_fp16":
            return {
                "cuBLAS mm to float32": lambda: torch.mm(x, w.T, out_dtype=torch.float32),
                "cuBLAS mm to float32, transposed": lambda: torch.mm(x, turned(), out_dtype=torch.float32),
                "cuBLAS linear, then cast": lambda: functional.linear(x, w).float(),
            }
        case "scores":
            return {"cuBLAS bmm": lambda: torch.bmm(x, w.mT)}
        case "outer":
            return {"cuBLAS linear": lambda: functional.linear(x, w), "broadcast multiply": lambda: x * w.T}
        case "headed":
            return {
                "cuBLAS linear": lambda: functional.linear(x.transpose(1, 2).flatten(2), w),
                "cuBLAS matmul": lambda: x.transpose(1, 2).flatten(2) @ turned(),
            }
        case "stem":
            return {
                "cuDNN": lambda: functional.conv2d(x, w, stride=2, padding=3),
                "cuDNN channels last": lambda: functional.conv2d(x, last(), stride=2, padding=3).contiguous(),
            }
        case "conv_relu":
            flat, ones = bias.flatten(), (1, 1)
            return {
                "cuDNN": lambda: functional.conv2d(x, w, flat, padding=1).relu_(),
                "cuDNN channels last": lambda: functional.conv2d(x, last(), flat, padding=1).relu_().contiguous(),
                "cuDNN fused": lambda: torch.cudnn_convolution_relu(x, w, flat, ones, ones, ones, 1),
            }
    return {"softmax": lambda: torch.softmax(x, 1)}
