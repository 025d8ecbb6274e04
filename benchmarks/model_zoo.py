"""Make the models that the benchmarks and the acceptance checks use.

    python -m benchmarks.model_zoo FOLDER [NAME ...]

Each becomes FOLDER/NAME.onnx, with static shapes; files that exist are kept. NAME-fp16 is the float16 export of a
PyTorch model, and NAME-2layer or NAME-2layer-fp16 a transformer cut to two layers. Those need torch, transformers and
onnxscript, and no network: their weights are random. The MiniLM models and DETR's weights are downloaded with
huggingface_hub, and DETR needs timm. Detectors hold their post-processing. This script imports nothing from Tuneyard.
"""

import argparse
import math
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

TOKENS, PROMPT, CACHED = 128, 2048, 1024
CONVOLUTIONAL = ("resnet50", "resnet50-b32", "mobilenetv2", "convnext-t", "convnext-t-b8")
TRANSFORMERS = (
    *("bert-base", "bert-base-512", "bert-encoder-1x128", "bert-encoder-16x512", "vit-base", "gpt2"),
    *("whisper-tiny", "whisper-small", "llama-prefill", "llama-decode"),
)
EXPORTED = (*CONVOLUTIONAL, *TRANSFORMERS, "bert-2layer")
DOWNLOADED = {"minilm": "onnx/model.onnx", "minilm-quantized": "onnx/model_quantized.onnx"}
DETECTORS = ("detr", "yolo-nms")
LIGHT_FOLDER = Path(onnx.__file__).parent / "backend/test/data/light"
LIGHT = {path.stem.replace("_", "-"): path for path in sorted(LIGHT_FOLDER.glob("*.onnx"))}
NAMES = [*EXPORTED, *(f"{name}-fp16" for name in EXPORTED), *DOWNLOADED, *DETECTORS, *LIGHT]


@dataclass(frozen=True)
class Name:
    """The parts of an exported model's name."""

    base: str
    layers: int | None
    half: bool

    @staticmethod
    def of(name: str) -> "Name | None":
        parts = re.fullmatch(r"(.*?)(?:-([1-9]\d*)layer)?(-fp16)?", name)
        assert parts
        base = "bert-base" if parts[1] == "bert" and parts[2] else parts[1]
        known = base in TRANSFORMERS or (base in CONVOLUTIONAL and not parts[2])
        return Name(base, int(parts[2]) if parts[2] else None, bool(parts[3])) if known else None


def cut(name: str, layers: int | None) -> str:
    """The name of this model with so many layers, if it is a transformer."""
    parts = Name.of(name)
    if not (layers and parts and parts.base in TRANSFORMERS):
        return name
    return f"{parts.base}-{layers}layer{'-fp16' * parts.half}"


def architecture(name: Name, attention: str = "sdpa") -> tuple[Any, dict[str, Any], str]:
    """A transformers model, its example inputs, and the output to keep."""
    sys.modules["kernels"] = None  # type: ignore[assignment]  # transformers would take kernels.py for its package
    import torch
    import transformers as hf
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    def images(batch: int) -> dict[str, Any]:
        return {"pixel_values": torch.randn(batch, 3, 224, 224)}

    def text(tokens: int) -> dict[str, Any]:
        ids = torch.randint(1000, (1, tokens))
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    def depth(layers: int, field: str = "num_hidden_layers") -> dict[str, Any]:
        return {field: name.layers or layers, "attn_implementation": attention}

    hidden = "last_hidden_state"
    match name.base:
        case "resnet50" | "resnet50-b32":
            model = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000))
            return model, images(1 if name.base == "resnet50" else 32), "logits"
        case "convnext-t" | "convnext-t-b8":
            model = hf.ConvNextForImageClassification(hf.ConvNextConfig(num_labels=1000))
            return model, images(1 if name.base == "convnext-t" else 8), "logits"
        case "mobilenetv2":
            config = hf.MobileNetV2Config(num_labels=1000, tf_padding=False)
            return hf.MobileNetV2ForImageClassification(config), images(1), "logits"
        case "vit-base":
            return hf.ViTForImageClassification(hf.ViTConfig(num_labels=1000, **depth(12))), images(1), "logits"
        case "gpt2":
            return hf.GPT2LMHeadModel(hf.GPT2Config(use_cache=False, **depth(12, "n_layer"))), text(TOKENS), "logits"
        case "whisper-tiny" | "whisper-small":
            width, layers = (384, 4) if name.base == "whisper-tiny" else (768, 12)
            sizes = {"d_model": width, "encoder_attention_heads": width // 64, "encoder_ffn_dim": 4 * width}
            model = WhisperEncoder(hf.WhisperConfig(**sizes, **depth(layers, "encoder_layers")))
            return model, {"input_features": torch.randn(1, 80, 3000)}, hidden
        case "llama-prefill" | "llama-decode":
            sizes = {"hidden_size": 896, "intermediate_size": 4864, "num_attention_heads": 14, "num_key_value_heads": 2}
            decoding = name.base == "llama-decode"
            config = hf.LlamaConfig(vocab_size=8, use_cache=decoding, **sizes, **depth(24))
            inputs = {"inputs_embeds": torch.randn(1, 1 if decoding else PROMPT, 896)}
            for layer in range(config.num_hidden_layers if decoding else 0):
                inputs |= {f"past_{part}_{layer}": torch.randn(1, 2, CACHED, 64) for part in ("key", "value")}
            return hf.LlamaModel(config), inputs, hidden
    model = hf.BertModel(hf.BertConfig(**depth(12)))
    if name.base.startswith("bert-encoder"):
        batch, tokens = map(int, name.base.rpartition("-")[2].split("x"))
        return model.encoder, {"hidden_states": torch.randn(batch, tokens, 768)}, hidden
    inputs = text(512 if name.base == "bert-base-512" else TOKENS)
    return model, inputs | {"token_type_ids": torch.zeros_like(inputs["input_ids"])}, hidden


def exportable(name: Name, attention: str = "sdpa", traced: bool = False) -> tuple[Any, dict[str, Any], list[str]]:
    """A module from tensors to tensors that looks trained, its example inputs, and its outputs' names."""
    import torch
    import transformers as hf

    torch.manual_seed(0)
    model, inputs, output = architecture(name, attention)
    past = [key for key in inputs if key.startswith("past_")]
    if traced and name.base == "llama-prefill":  # With no mask it looks for packed sequences, which cannot be traced.
        inputs["attention_mask"] = torch.ones(1, PROMPT, dtype=torch.int64)

    class Positional(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *tensors: Any) -> Any:
            given = dict(zip(inputs, tensors))
            if not past:
                return self.model(**given)[output]
            cache, cached = hf.DynamicCache(), [given.pop(key) for key in past]
            for layer, (keys, values) in enumerate(zip(cached[::2], cached[1::2])):
                cache.update(keys, values, layer)
            result = self.model(**given, past_key_values=cache)[output]
            return result, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    wrapped = Positional()
    with torch.no_grad():
        # Fresh biases are all 0 and fresh scales all 1, which would hide a compiler that dropped them.
        for parameter in wrapped.parameters():
            if parameter.dim() == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
        # Statistics taken from a real pass keep the activations near 1, as in a trained network.
        norms = [module for module in wrapped.modules() if isinstance(module, torch.nn.BatchNorm2d)]
        for norm in norms:
            norm.momentum = 1.0
            norm.weight.mul_(0.5)
            norm.bias.add_(0.5)
        if norms:
            wrapped.train()(torch.randn(2, 3, 224, 224))
    wrapped.eval()
    if name.half:
        wrapped.half()
        inputs = {key: value.half() if value.is_floating_point() else value for key, value in inputs.items()}
    return wrapped, inputs, [output, *(key.replace("past", "present") for key in past)]


def export(name: Name, path: Path, dynamo: bool, attention: str, opset: int | None) -> None:
    import torch

    module, inputs, outputs = exportable(name, attention, traced=not dynamo)
    torch.onnx.export(
        module,
        tuple(inputs.values()),
        str(path),
        input_names=list(inputs),
        output_names=outputs,
        opset_version=opset,
        dynamo=dynamo,
        external_data=False,
        verbose=False,
    )


def detr() -> tuple[Any, Any, list[str]]:
    """facebook/detr-resnet-50 and its 100 best pairs of query and class: the module, an image and output names."""
    sys.modules["kernels"] = None  # type: ignore[assignment]
    import torch
    import transformers as hf

    class Detr(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = hf.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50", use_kernels=False)

        def forward(self, image: Any) -> Any:
            result = self.model(pixel_values=image)
            chances = result.logits.softmax(-1)[..., :-1]
            scores, best = chances.flatten(1).topk(100)
            centre, size = result.pred_boxes.chunk(2, -1)
            corners = torch.cat([centre - size / 2, centre + size / 2], -1)
            boxes = corners.gather(1, (best // chances.shape[-1])[..., None].expand(-1, -1, 4))
            return result.logits, result.pred_boxes, scores, best % chances.shape[-1], boxes

    return Detr(), torch.randn(1, 3, 480, 640), ["logits", "pred_boxes", "scores", "labels", "boxes"]


def yolo() -> tuple[Any, Any, list[str]]:
    """A network of YOLOv8n's plan and size, whose 8,400 boxes of 80 classes are suppressed class by class."""
    import torch
    from torch import nn

    def conv(before: int, after: int, size: int = 3, step: int = 1) -> Any:
        return nn.Sequential(
            nn.Conv2d(before, after, size, step, size // 2, bias=False), nn.BatchNorm2d(after), nn.SiLU()
        )

    class Stage(nn.Module):
        def __init__(self, before: int, after: int, count: int = 1) -> None:
            super().__init__()
            half = after // 2
            self.enter, self.leave = conv(before, after, 1), conv((2 + count) * half, after, 1)
            self.blocks = nn.ModuleList(nn.Sequential(conv(half, half), conv(half, half)) for _ in range(count))

        def forward(self, x: Any) -> Any:
            parts = list(self.enter(x).chunk(2, 1))
            for block in self.blocks:
                parts.append(parts[-1] + block(parts[-1]))
            return self.leave(torch.cat(parts, 1))

    def head(width: int, inner: int, count: int, bias: float) -> Any:
        last = nn.Conv2d(inner, count, 1)
        nn.init.normal_(last.weight, std=2 / math.sqrt(inner))
        nn.init.normal_(last.bias, bias, 0.3)
        return nn.Sequential(conv(width, inner), conv(inner, inner), last)

    class Yolo(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.stem = nn.Sequential(conv(3, 16, 3, 2), conv(16, 32, 3, 2), Stage(32, 32))
            self.body = nn.ModuleList(
                nn.Sequential(conv(width // 2, width, 3, 2), Stage(width, width, count))
                for width, count in ((64, 2), (128, 2), (256, 1))
            )
            self.narrow, self.pooled = conv(256, 128, 1), conv(512, 256, 1)
            self.up = nn.ModuleList([Stage(384, 128), Stage(192, 64)])
            self.halve = nn.ModuleList([conv(64, 64, 3, 2), conv(128, 128, 3, 2)])
            self.down = nn.ModuleList([Stage(192, 128), Stage(384, 256)])
            self.sides = nn.ModuleList(head(width, 64, 64, 0) for width in (64, 128, 256))
            self.classes = nn.ModuleList(head(width, 80, 80, -6.5) for width in (64, 128, 256))

        def features(self, image: Any) -> list[Any]:
            maps = [self.stem(image)]
            for stage in self.body:
                maps.append(stage(maps[-1]))
            pools = [self.narrow(maps[-1])]
            for _ in range(3):
                pools.append(nn.functional.max_pool2d(pools[-1], 5, 1, 2))
            maps = [*maps[1:3], self.pooled(torch.cat(pools, 1))]
            for level, stage in zip((1, 0), self.up):
                maps[level] = stage(
                    torch.cat([nn.functional.interpolate(maps[level + 1], scale_factor=2), maps[level]], 1)
                )
            for level, halve, stage in zip((1, 2), self.halve, self.down):
                maps[level] = stage(torch.cat([halve(maps[level - 1]), maps[level]], 1))
            return maps

        def predictions(self, image: Any) -> tuple[Any, Any]:
            corners, logits = [], []
            for x, sides, classes, step in zip(self.features(image), self.sides, self.classes, (8, 16, 32)):
                grid = torch.meshgrid(torch.arange(x.shape[2]), torch.arange(x.shape[3]), indexing="ij")
                centres = torch.stack(grid).flatten(1) + 0.5
                reach = (sides(x).flatten(2).unflatten(1, (4, 16)).softmax(2) * torch.arange(16.0)[:, None]).sum(2)
                corners.append(torch.cat([centres - reach[:, :2], centres + reach[:, 2:]], 1) * step)
                logits.append(classes(x).flatten(2))
            return torch.cat(corners, 2).transpose(1, 2), torch.cat(logits, 2).sigmoid()

        def forward(self, image: Any) -> Any:
            boxes, scores = self.predictions(image)
            given = (boxes, scores, torch.tensor([100]), torch.tensor([0.45]), torch.tensor([0.25]))
            batch, label, box = Suppress.apply(*given).unbind(1)
            return boxes[batch, box], scores[batch, label, box], label

    class Suppress(torch.autograd.Function):
        """Only its node is wanted: tracing needs no more than a result of the right rank."""

        @staticmethod
        def forward(_: Any, *given: Any) -> Any:
            return torch.zeros(1, 3, dtype=torch.int64)

        @staticmethod
        def symbolic(graph: Any, *given: Any) -> Any:
            return graph.op("NonMaxSuppression", *given)

    model = Yolo()
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
        norm.momentum = 1.0
        nn.init.normal_(norm.weight, 1, 0.1)
        nn.init.normal_(norm.bias, 0.5, 0.1)
    with torch.no_grad():
        model.train().predictions(torch.randn(2, 3, 640, 640))
    return model, torch.randn(1, 3, 640, 640), ["boxes", "scores", "labels"]


def export_detector(name: str, path: Path, dynamo: bool, opset: int | None) -> None:
    import torch

    torch.manual_seed(0)
    module, image, outputs = detr() if name == "detr" else yolo()
    options: dict[str, Any] = {"opset_version": opset, "external_data": False, "verbose": False}
    if name != "detr":  # Only the older exporter takes a function's own `symbolic`.
        dynamo, options["dynamic_axes"] = False, {output: {0: "detections"} for output in outputs}
    torch.onnx.export(
        module.eval(), (image,), str(path), input_names=["image"], output_names=outputs, dynamo=dynamo, **options
    )


def download(name: str, path: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", DOWNLOADED[name]), path)


def randomise(source: Path, path: Path) -> None:
    """The light models fill each weight with ConstantOfShape; put random initializers in their place."""
    model = onnx.load(source)
    graph = model.graph
    random = np.random.default_rng(0)
    shapes = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    readers = {name: (node.op_type, slot) for node in graph.node for slot, name in enumerate(node.input)}
    reshaped = {node.input[0]: node.output[0] for node in graph.node if node.op_type in ("Unsqueeze", "Reshape")}
    fills = [node for node in graph.node if node.op_type == "ConstantOfShape" and node.input[0] in shapes]
    for node in fills:
        name, shape = node.output[0], tuple(shapes[node.input[0]])
        values = random.standard_normal(shape, np.float32)
        match readers.get(reshaped.get(name, name)):
            case ("Conv" | "Gemm", 1):
                values *= math.sqrt(1.5 / math.prod([extent for extent in shape if extent > 1][1:] or shape[1:]))
            case ("BatchNormalization", 1 | 4) | ("Mul", _):
                values = np.exp(values / 10)
            case _:
                values /= 10
        graph.initializer.append(numpy_helper.from_array(values, name))
        graph.node.remove(node)
    model.ir_version = max(model.ir_version, 4)
    calibrate(model, random)
    onnx.save(model, path)


def calibrate(model: onnx.ModelProto, random: np.random.Generator) -> None:
    """Give the batch norms the statistics of a real pass. With others the final softmax saturates and tests nothing."""
    import onnxruntime

    norms = [node for node in model.graph.node if node.op_type == "BatchNormalization"]
    if not norms:
        return
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    for node in probe.graph.node:
        if node.op_type == "BatchNormalization":  # at batch 1, an instance norm uses the batch's own statistics
            node.CopyFrom(onnx.helper.make_node("InstanceNormalization", node.input[:3], node.output))
    names = list(dict.fromkeys(node.input[0] for node in norms))
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    onnxruntime.set_default_logger_severity(3)
    session = onnxruntime.InferenceSession(probe.SerializeToString())
    image = {given.name: random.standard_normal(given.shape, np.float32) for given in session.get_inputs()}
    seen = dict(zip(names, session.run(names, image)))
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in norms:
        for name, statistic in zip(node.input[3:], (np.mean, np.var)):
            weights[name].CopyFrom(numpy_helper.from_array(statistic(seen[node.input[0]], axis=(0, 2, 3)), name))


def make(name: str, folder: Path, dynamo: bool = True, attention: str = "sdpa", opset: int | None = None) -> Path:
    path, partial = folder / f"{name}.onnx", folder / f"{name}.partial"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        if parts := Name.of(name):
            export(parts, partial, dynamo, attention, opset)
        elif name in DETECTORS:
            export_detector(name, partial, dynamo, opset)
        elif name in DOWNLOADED:
            download(name, partial)
        else:
            randomise(LIGHT[name], partial)
        partial.rename(path)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default all: {', '.join(NAMES)}")
    parser.add_argument("--layers", type=int, metavar="N", help="cut the transformers to N layers, as NAME-Nlayer")
    parser.add_argument("--torchscript", action="store_true", help="use PyTorch's older exporter")
    parser.add_argument("--attention", choices=["sdpa", "eager"], default="sdpa", help="as transformers names them")
    parser.add_argument("--opset", type=int, help="from 23 on, attention is one operator")
    args = parser.parse_intermixed_args()
    if unknown := [name for name in args.names if name not in NAMES and not Name.of(name)]:
        parser.error(f"no such model: {', '.join(unknown)}")
    for name in args.names or NAMES:
        print(make(cut(name, args.layers), args.folder, not args.torchscript, args.attention, args.opset), flush=True)


if __name__ == "__main__":
    main()
