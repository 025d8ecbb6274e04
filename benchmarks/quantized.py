"""Quantise the benchmarks' models with ONNX Runtime's own tools, as their users do.

    python benchmarks/quantized.py FOLDER resnet50-qdq mobilenetv2-qdq smollm2-q4 llama-1b-fp16-q4

A name is that of a float model and then a recipe's. The float model is FOLDER/MODEL.onnx, which model_zoo.py or
decoders.py makes if it is missing. Files that exist are kept. This script imports nothing from Tuneyard.

smollm2-genai is SmolLM2 in 4 bits as the model builder of ONNX Runtime GenAI writes it, with fused attention and norms.
It needs onnxruntime-genai.
"""

import argparse
import logging
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import decoders
import harness
import model_zoo
import onnx
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

CALIBRATION_ROWS = 8
PER_CHANNEL_OPSET = 13  # Given an older model, the quantiser writes an invalid file.
GENAI = "genai"


class _Samples(quantization.CalibrationDataReader):
    """Inputs like those that the benchmarks time. An open size is 1 if it is the first, and else a sentence's."""

    def __init__(self, path: Path) -> None:
        graph = onnx.load(path, load_external_data=False).graph
        weights = {tensor.name for tensor in graph.initializer}
        ports = [self._port(value) for value in graph.input if value.name not in weights]
        seeds = range(1, 1 + -(-CALIBRATION_ROWS // ports[0]["shape"][0]))
        self._samples = (harness.sample_inputs(ports, seed) for seed in seeds)

    @staticmethod
    def _port(value: onnx.ValueInfoProto) -> dict[str, Any]:
        tensor = value.type.tensor_type
        shape = [dim.dim_value or (model_zoo.TOKENS if axis else 1) for axis, dim in enumerate(tensor.shape.dim)]
        return {
            "name": value.name,
            "shape": shape,
            "dtype": onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name,
        }

    def get_next(self) -> dict[str, Any] | None:
        return next(self._samples, None)


def static(source: Path, path: Path, **changes: Any) -> None:
    settings = {"per_channel": True, "activation_type": QuantType.QUInt8, "weight_type": QuantType.QInt8} | changes
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        prepared, result = Path(scratch) / "prepared.onnx", Path(scratch) / path.name
        model = onnx.load(source)
        if next(opset.version for opset in model.opset_import if not opset.domain) < PER_CHANNEL_OPSET:
            model = onnx.version_converter.convert_version(model, PER_CHANNEL_OPSET)
        quantization.quant_pre_process(model, prepared, skip_symbolic_shape=True)
        quantization.quantize_static(prepared, result, _Samples(prepared), **settings)
        result.rename(path)


def weight_only(source: Path, path: Path, **changes: Any) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(source), **{"block_size": 32, "is_symmetric": True} | changes)
    quantizer.process()
    decoders.save(quantizer.model.model, path, external=source.with_suffix(".onnx.data").exists())


def built_by_genai(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", decoders.SMOLLM2, "-p", "int4"]
        options = ["-e", "cpu", "-o", scratch, "-c", f"{scratch}/cache", "--extra_options", "hf_token=false"]
        subprocess.run([*builder, *options], check=True)
        decoders.save(onnx.load(f"{scratch}/model.onnx"), path, external=False)


RECIPES: dict[str, tuple[str, Callable[[Path, Path], None]]] = {
    "qdq": ("uint8 activations, and int8 weights with a scale for each channel", static),
    "qdq-s8": (
        "as qdq, with symmetric int8 activations",
        partial(static, activation_type=QuantType.QInt8, extra_options={"ActivationSymmetric": True}),
    ),
    "qdq-u8": (
        "as qdq, with uint8 weights of one scale and zero point",
        partial(static, weight_type=QuantType.QUInt8, per_channel=False),
    ),
    "qdq-tensor": (
        "the quantiser's defaults: int8 throughout, and one scale for each tensor",
        partial(static, activation_type=QuantType.QInt8, per_channel=False),
    ),
    "qlinear": ("as qdq, with QLinear operators", partial(static, quant_format=QuantFormat.QOperator)),
    "q4": ("MatMulNBits, with 4-bit weights in blocks of 32", weight_only),
    "q4-zeros": (
        "as q4, with zero points, blocks of 64 and a 4-bit embedding table",
        partial(weight_only, is_symmetric=False, block_size=64, op_types_to_quantize=("MatMul", "Gather")),
    ),
    "q4-qdq": ("as q4, with a blocked DequantizeLinear", partial(weight_only, quant_format=QuantFormat.QDQ)),
}


def split(name: str) -> tuple[str, str | None]:
    """The float model's name, and the recipe's if there is one."""
    recipe = max((recipe for recipe in (*RECIPES, GENAI) if name.endswith(f"-{recipe}")), key=len, default=None)
    return name.removesuffix(f"-{recipe}"), recipe


def make(name: str, folder: Path) -> Path:
    """Any model of the benchmarks, quantised or not."""
    path, (base, recipe) = folder / f"{name}.onnx", split(name)
    if path.exists():
        return path
    if recipe is None:
        return (model_zoo if name in model_zoo.NAMES or model_zoo.Name.of(name) else decoders).make(name, folder)
    if recipe == GENAI:
        if base != "smollm2":
            raise ValueError(f"no such model: {name}")
        built_by_genai(path)
        return path
    source = make(base, folder)
    logging.disable(logging.WARNING)  # The quantisers write a line for every node.
    try:
        RECIPES[recipe][1](source, path)
    finally:
        logging.disable(logging.NOTSET)
    return path


def main() -> None:
    recipes = "\n".join(f"  {name:12}{text}" for name, (text, _) in RECIPES.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"recipes:\n{recipes}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="+", metavar="NAME")
    args = parser.parse_args()
    for name in args.names:
        try:
            print(make(name, args.folder), flush=True)
        except ValueError as error:
            parser.error(str(error))


if __name__ == "__main__":
    main()
