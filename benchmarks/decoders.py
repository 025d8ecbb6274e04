"""Export decoders with their key-value caches, under the usual names and with open sizes.

    python -m benchmarks.decoders FOLDER smollm2 smollm2-2layer-fp16 llama-1b-fp16 whisper-encoder whisper-decoder

Each becomes FOLDER/NAME.onnx; files that exist are kept. The weights of HuggingFaceTB/SmolLM2-135M-Instruct and
openai/whisper-tiny are downloaded. With -random in its name, as in smollm2-random-fp16, SmolLM2 has seeded weights and
needs no network. So has llama-1b, of Llama-3.2-1B's sizes. Weights past 2 GB go to NAME.onnx.data. Needs torch and
transformers. This script imports nothing from Tuneyard.
"""

import argparse
import re
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

SMOLLM2, WHISPER = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny"
BATCH, NEW, PAST = "batch_size", "sequence_length", "past_sequence_length"
TOTAL = f"{PAST} + {NEW}"
HEAD = 64  # the size of every model's heads
Ports = dict[str, tuple[Any, dict[int, str]]]  # by name: an example, and the names of its open axes
SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
# With smaller weights the layers add so little that the last token is repeated for ever.
CONFIGS = {
    "smollm2": {**dict(zip(SIZES, (30, 576, 1536, 9, 3))), "vocab_size": 49152, "initializer_range": 0.04},
    "llama-1b": {**dict(zip(SIZES, (16, 2048, 8192, 32, 8))), "vocab_size": 128256, "initializer_range": 0.02},
}


@dataclass(frozen=True)
class Name:
    base: str
    random: bool
    layers: int | None
    half: bool

    @staticmethod
    def of(name: str) -> "Name":
        if not (parts := re.fullmatch(r"(smollm2|llama-1b)(-random)?(?:-([1-9]\d*)layer)?(-fp16)?", name)):
            raise ValueError(f"no such model: {name}")
        return Name(
            parts[1], bool(parts[2]) or parts[1] != "smollm2", int(parts[3]) if parts[3] else None, bool(parts[4])
        )


def _transformers() -> Any:
    here = Path(__file__).resolve().parent  # transformers would take kernels.py for its package
    sys.path[:] = [folder for folder in sys.path if Path(folder).resolve() != here]
    import transformers

    return transformers


def llama(name: Name, attention: str = "eager") -> Any:
    import torch

    hf = _transformers()
    config = CONFIGS[name.base]
    settings = {"num_hidden_layers": name.layers or config["num_hidden_layers"], "attn_implementation": attention}
    if name.random:
        torch.manual_seed(0)
        model = hf.LlamaForCausalLM(hf.LlamaConfig(tie_word_embeddings=True, **config | settings))
    else:
        model = hf.LlamaForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32, **settings)
    for parameter in model.parameters():  # and not the buffers: rotary frequencies stay in float32
        parameter.data = parameter.data.half() if name.half else parameter.data
    return model.eval().requires_grad_(False)


class _Cache:
    """What transformers' attention asks of a cache."""

    def __init__(self, tensors: tuple[Any, ...]) -> None:
        self.tensors = list(tensors)

    def update(self, key: Any, value: Any, layer: int, *_: Any, **__: Any) -> list[Any]:
        import torch

        for slot, new in enumerate((key, value), 2 * layer):
            self.tensors[slot] = torch.cat([self.tensors[slot], new], 2)
        return self.tensors[2 * layer : 2 * layer + 2]


def _cache_ports(layers: int, heads: int, dtype: Any) -> tuple[Ports, Ports]:
    import torch

    parts = [f"{layer}.{part}" for layer in range(layers) for part in ("key", "value")]
    past = {
        f"past_key_values.{part}": (torch.zeros(2, heads, 5, HEAD, dtype=dtype), {0: BATCH, 2: PAST}) for part in parts
    }
    return past, {f"present.{part}": (None, {0: BATCH, 2: TOTAL}) for part in parts}


def _causal(new: Any, past: Any) -> Any:
    import torch

    return torch.arange(past + new) <= torch.arange(past, past + new)[:, None]


def _additive(seen: Any, dtype: Any) -> Any:
    import torch

    return torch.where(seen, torch.zeros((), dtype=dtype), torch.full((), torch.finfo(dtype).min, dtype=dtype))


def _llama(name: Name, attention: str) -> tuple[Any, Callable[..., Any], Ports, Ports]:
    import torch

    model = llama(name, attention)

    def forward(ids: Any, mask: Any, positions: Any, *past: Any) -> Any:
        seen = _causal(ids.shape[1], past[0].shape[2]) & mask[:, None, None, :].bool()
        cache = _Cache(past)
        result = model(ids, _additive(seen, model.dtype), positions, cache, use_cache=True)
        return result.logits, *cache.tensors

    ids, axes = torch.ones(2, 3, dtype=torch.int64), {0: BATCH, 1: NEW}
    mask = torch.ones(2, 8, dtype=torch.int64), {0: BATCH, 1: TOTAL}
    past, present = _cache_ports(model.config.num_hidden_layers, model.config.num_key_value_heads, model.dtype)
    inputs = {"input_ids": (ids, axes), "attention_mask": mask, "position_ids": (ids.clone(), axes), **past}
    return model, forward, inputs, {"logits": (None, axes), **present}


def _whisper(part: str) -> tuple[Any, Callable[..., Any], Ports, Ports]:
    """The encoder also projects its result to each decoder layer's keys and values, which no token changes."""
    import torch

    model = _transformers().WhisperForConditionalGeneration.from_pretrained(WHISPER, attn_implementation="eager")
    decoder, heads = model.model.decoder, model.config.decoder_attention_heads

    def split(x: Any) -> Any:
        return x.reshape(x.shape[0], x.shape[1], heads, HEAD).transpose(1, 2)

    def attend(layer: Any, x: Any, keys: Any, values: Any, mask: Any = None) -> Any:
        scores = split(layer.q_proj(x) * layer.scaling) @ keys.transpose(2, 3)
        chances = (scores if mask is None else scores + mask).softmax(-1)
        return layer.out_proj((chances @ values).transpose(1, 2).flatten(2))

    def encode(features: Any) -> Any:
        heard = model.model.encoder(features).last_hidden_state
        cross = [layer.encoder_attn for layer in decoder.layers]
        return tuple(split(project(heard)) for layer in cross for project in (layer.k_proj, layer.v_proj))

    def decode(ids: Any, *given: Any) -> Any:
        audio, cache = given[: len(given) // 2], _Cache(given[len(given) // 2 :])
        new, past = ids.shape[1], given[-1].shape[2]
        x = decoder.embed_tokens(ids) + decoder.embed_positions.weight[past : past + new]
        mask = _additive(_causal(new, past), x.dtype)
        for number, layer in enumerate(decoder.layers):
            own, normal = layer.self_attn, layer.self_attn_layer_norm(x)
            x = x + attend(
                own, normal, *cache.update(split(own.k_proj(normal)), split(own.v_proj(normal)), number), mask
            )
            x = x + attend(layer.encoder_attn, layer.encoder_attn_layer_norm(x), *audio[2 * number : 2 * number + 2])
            x = x + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))
        return model.proj_out(decoder.layer_norm(x)), *cache.tensors

    past, present = _cache_ports(len(decoder.layers), heads, torch.float32)
    audio = {name.replace("past_key_values", "audio"): (torch.zeros(2, heads, 1500, HEAD), {0: BATCH}) for name in past}
    if part == "encoder":
        return model, encode, {"input_features": (torch.zeros(1, 80, 3000), {0: BATCH})}, audio
    axes = {0: BATCH, 1: NEW}
    inputs = {"input_ids": (torch.ones(2, 3, dtype=torch.int64), axes), **audio, **past}
    return model, decode, inputs, {"logits": (None, axes), **present}


def make(name: str, folder: Path, attention: str = "eager") -> Path:
    path = folder / f"{name}.onnx"
    if path.exists():
        return path
    import torch

    is_whisper = name in ("whisper-encoder", "whisper-decoder")
    model, function, inputs, outputs = _whisper(name[8:]) if is_whisper else _llama(Name.of(name), attention)

    class Wrapped(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *tensors: Any) -> Any:
            return function(*tensors)

    folder.mkdir(parents=True, exist_ok=True)
    with torch.no_grad(), tempfile.TemporaryDirectory(dir=folder) as scratch:
        partial = Path(scratch) / path.name
        torch.onnx.export(
            Wrapped().eval(),
            tuple(example for example, _ in inputs.values()),
            str(partial),
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes={port: axes for port, (_, axes) in (inputs | outputs).items()},
            opset_version=18,
            dynamo=False,
        )
        if len(list(Path(scratch).iterdir())) == 1:
            return partial.rename(path)
        return save(onnx.load(partial), path, external=True)  # Past 2 GB the exporter writes a file for each weight.


def save(model: onnx.ModelProto, path: Path, external: bool) -> Path:
    partial, data = path.with_suffix(".partial"), path.with_suffix(".onnx.data")
    data.unlink(missing_ok=True)  # onnx would append to it
    onnx.save(model, partial, save_as_external_data=external, location=data.name)
    return partial.rename(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="+", metavar="NAME")
    parser.add_argument("--attention", choices=["eager", "sdpa"], default="eager", help="not Whisper's")
    args = parser.parse_intermixed_args()
    for name in args.names:
        try:
            print(make(name, args.folder, args.attention), flush=True)
        except ValueError as error:
            parser.error(str(error))


if __name__ == "__main__":
    main()
