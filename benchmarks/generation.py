"""Greedy generation with a decoder and its cache: the tokens, the prompt's time and tokens a second.

    python benchmarks/generation.py all smollm2 --trials 0
    python benchmarks/generation.py all smollm2-random-fp16 --target cuda --torch --minutes 2
    python benchmarks/generation.py all smollm2-q4 --trials 0
    python benchmarks/generation.py all llama-1b-fp16-q4 --against llama-1b-fp16 --target cuda --prompts 5 --minutes 2

A model that --models lacks is made. On a CPU the peer is ONNX Runtime, and the tokens must be its own. On a GPU,
--torch adds the peer, torch.compile with a static cache, and no loop waits for a token. In narrow types two close
logits may swap, so there each token must be within MARGIN of ONNX Runtime's best, after the same earlier tokens.

With 4-bit weights on a CPU, ONNX Runtime runs at accuracy_level 0, in floats, and at 4, which rounds activations to
int8. Every contender is then fed one text, and its logits are compared with those of the same weights multiplied out
to floats.
"""

import argparse
import json
import statistics
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import decoders
import harness
import models
import nbits
import numpy as np
import quantized

OURS, ORT, TORCH = "Tuneyard", "ONNX Runtime", "torch.compile"
ORT_INT8 = f"{ORT}, accuracy_level 4"
PROMPTS, TOKENS, CAPACITY = (5, 700), 64, 1024
OPENING = (6403, 1980, 253, 655, 28)  # "Once upon a time,"
MARGIN = 0.02  # of the logits' largest magnitude
GENAI_SIZES = {"total_sequence_length": f"{decoders.PAST}+{decoders.NEW}", "kv_cache_dim": decoders.HEAD}
# A contender fills `tokens[prompt:]`, and pauses twice: when the first new token is there, and the last.
Contender = Callable[[np.ndarray, int], Iterator[None]]


def flags(path: Path, longest_prompt: int) -> list[str]:
    most, named = 1 << (longest_prompt - 1).bit_length(), models.open_dimensions(path)
    sizes = [f"{decoders.BATCH}=1", f"{decoders.NEW}=1..{most}", f"{decoders.PAST}=0..{CAPACITY}"]
    sizes += [f"{name}={size}" for name, size in GENAI_SIZES.items() if name in named]
    return [*(word for size in sizes for word in ("--dim", size)), "--state", "past_key_values.*=present.*"]


def prompt_of(length: int) -> np.ndarray:
    """A long one repeats itself. The model goes on copying it, which takes the cache from far back."""
    return np.resize(np.concatenate([OPENING, np.random.default_rng(0).integers(1000, 40000, 295)]), length)


def steps(tokens: Any, prompt: int, ones: Any, positions: Any) -> Iterator[tuple[int, dict[str, Any]]]:
    """The place of each new token, and the inputs that predict it."""
    for start, end in zip([0, *range(prompt, len(tokens))], range(prompt, len(tokens))):
        ids, places = tokens[None, start:end], positions[None, start:end]
        yield end, {"input_ids": ids, "attention_mask": ones[None, :end], "position_ids": places}


def only(names: set[str], inputs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name in names}


class OnHost(ABC):
    wanted: set[str]  # the inputs' names: fused attention takes no positions

    @abstractmethod
    def reset(self) -> None: ...

    @abstractmethod
    def run(self, inputs: dict[str, Any]) -> np.ndarray: ...

    def predictions(self, tokens: np.ndarray, prompt: int) -> Iterator[tuple[int, np.ndarray]]:
        """The place of each new token, and its logits given what `tokens` holds by then."""
        self.reset()
        for place, inputs in steps(tokens, prompt, np.ones_like(tokens), np.arange(len(tokens))):
            yield place, self.run(only(self.wanted, inputs))[0, -1]

    def __call__(self, tokens: np.ndarray, prompt: int) -> Iterator[None]:
        for place, logits in self.predictions(tokens, prompt):
            tokens[place] = logits.argmax()
            if place in (prompt, len(tokens) - 1):
                yield


class OursOnHost(OnHost):
    def __init__(self, folder: Path) -> None:
        self.model = harness.load(folder)
        self.wanted = {port["name"] for port in self.model.inputs}

    def reset(self) -> None:
        self.model.reset()

    def run(self, inputs: dict[str, Any]) -> np.ndarray:
        return self.model.run(inputs)["logits"]


class OnnxRuntime(OnHost):
    """With every optimisation and spinning threads. The cache stays in its own values from one run to the next."""

    def __init__(self, model: Path | bytes, threads: int) -> None:
        import onnxruntime

        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = threads, 3
        settings.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")  # as the file is written
        self.session = onnxruntime.InferenceSession(model, settings, ["CPUExecutionProvider"])
        self.value = onnxruntime.OrtValue.ortvalue_from_numpy
        self.past = [port for port in self.session.get_inputs() if port.name.startswith("past_")]
        self.wanted = {port.name for port in self.session.get_inputs()}
        self.outputs = [port.name for port in self.session.get_outputs()]
        self.reset()

    def reset(self) -> None:
        dtype = np.float16 if "16" in self.past[0].type else np.float32
        self.cache = {x.name: self.value(np.zeros((1, x.shape[1], 0, decoders.HEAD), dtype)) for x in self.past}

    def run(self, inputs: dict[str, Any]) -> np.ndarray:
        given = {name: self.value(array) for name, array in inputs.items()} | self.cache
        self.logits, *present = self.session.run_with_ort_values(self.outputs, given)
        self.cache = dict(zip(self.cache, present))
        return self.logits.numpy()

    def at_once(self, tokens: np.ndarray, prompt: int) -> np.ndarray:
        """The logits of every new token, given the tokens before it."""
        self.reset()
        _, inputs = next(steps(tokens, len(tokens) - 1, np.ones_like(tokens), np.arange(len(tokens))))
        return self.run(only(self.wanted, inputs))[0, prompt - 1 :].astype(np.float32)

    def shortfall(self, tokens: np.ndarray, prompt: int) -> float:
        """How far below the best logit a new token's is at most."""
        logits = self.at_once(tokens, prompt)
        chosen = logits[np.arange(len(logits)), tokens[prompt:]]
        return float(((logits.max(1) - chosen) / abs(logits).max(1)).max())


def on_device(stream: Any, fill: Callable[[Any, int], Iterator[int]]) -> Contender:
    """`fill` puts the work on the stream, and gives the places of the first and the last new token."""
    import torch

    def generate(tokens: np.ndarray, prompt: int) -> Iterator[None]:
        with torch.cuda.stream(stream):
            held = torch.from_numpy(tokens).cuda()
            for place in fill(held, prompt):
                tokens[: place + 1] = held[: place + 1].cpu().numpy()
                yield

    return generate


def ours_on_device(folder: Path) -> Contender:
    """Further tokens use the same arrays, since the artifact keeps a CUDA graph for each set of addresses."""
    torch = harness.strict_torch()
    stream = torch.cuda.Stream()
    model = harness.load(folder, stream=stream.cuda_stream)
    (port,), wanted = model.outputs, {port["name"] for port in model.inputs}
    logits = torch.empty(1, CAPACITY, port["shape"][-1], dtype=getattr(torch, port["dtype"]), device="cuda")
    positions, ones = torch.arange(CAPACITY, device="cuda"), torch.ones(CAPACITY, dtype=torch.int64, device="cuda")
    token, position, latest = ones[None, :1].clone(), ones[None, :1].clone(), logits[:, :1]
    torch.cuda.synchronize()

    def fill(tokens: Any, prompt: int) -> Iterator[int]:
        model.reset()
        _, inputs = next(steps(tokens, prompt, ones, positions))
        model.run(only(wanted, inputs), {"logits": logits[:, :prompt]}, wait=False)
        tokens[prompt] = torch.argmax(logits[:, prompt - 1 : prompt], -1, out=token)[0, 0]
        position.fill_(prompt)
        yield prompt
        for place in range(prompt + 1, len(tokens)):
            inputs = {"input_ids": token, "attention_mask": ones[None, :place], "position_ids": position}
            model.run(only(wanted, inputs), {"logits": latest}, wait=False)
            tokens[place : place + 1].copy_(torch.argmax(latest, -1, out=token)[0])
            position.add_(1)
        yield len(tokens) - 1

    return on_device(stream, fill)


def compiled_torch(name: decoders.Name, longest_prompt: int) -> Contender:
    """The prompt runs eagerly. Each further token is one CUDA graph, with its mask, argmax and next position."""
    torch = harness.strict_torch()
    model, room = decoders.llama(name, "sdpa").cuda(), -(-(longest_prompt + TOKENS) // 64) * 64
    config, places = model.config, torch.arange(room, device="cuda")
    shape = (1, config.num_key_value_heads, room, config.hidden_size // config.num_attention_heads)
    cache = [torch.zeros(shape, dtype=model.dtype, device="cuda") for _ in range(2 * config.num_hidden_layers)]
    held, position = torch.zeros_like(places), places[:1].clone()
    for tensor in (*cache, places, held, position):
        torch._dynamo.mark_static_address(tensor)

    class StaticCache:
        def __init__(self, at: Any, tensors: list[Any]) -> None:
            self.at, self.tensors = at, tensors

        def update(self, key: Any, value: Any, layer: int, *_: Any, **__: Any) -> Any:
            keys, values = self.tensors[2 * layer : 2 * layer + 2]
            return keys.index_copy_(2, self.at, key), values.index_copy_(2, self.at, value)

    def advance(at: Any) -> None:
        mask, following = (places <= at[:, None])[None, None], at[-1:] + 1
        logits = model(held[at][None], mask, at[None], StaticCache(at, cache), use_cache=True).logits
        held.index_copy_(0, following, logits[:, -1].argmax(-1))
        position.copy_(following)

    step = torch.compile(lambda: advance(position), mode="reduce-overhead", fullgraph=True)

    def fill(tokens: Any, prompt: int) -> Iterator[int]:
        held[: len(tokens)] = tokens
        advance(places[:prompt])
        yield prompt
        for _ in range(prompt + 1, len(tokens)):
            step()
        tokens.copy_(held[: len(tokens)])
        yield len(tokens) - 1

    return on_device(torch.cuda.current_stream(), fill)


def timed(contender: Contender, prompt: np.ndarray) -> tuple[np.ndarray, float, float]:
    """All the tokens, the prompt's milliseconds, and the tokens a second after it."""
    tokens = np.concatenate([prompt, np.zeros(TOKENS, np.int64)])
    harness.wait_until_idle()
    began = time.perf_counter()
    first, last = (time.perf_counter() for _ in contender(tokens, len(prompt)))
    return tokens, (first - began) * 1e3, (TOKENS - 1) / (last - first)


def folder_of(model: str, args: argparse.Namespace) -> Path:
    return args.work.resolve() / f"generation-{args.target}" / model


def tune(model: str, args: argparse.Namespace) -> str:
    path, folder = (args.models / f"{model}.onnx").resolve(), folder_of(model, args)
    line = harness.tuning_line(model, harness.tuned(path, folder, flags(path, max(args.prompts)), args))
    return f"{line}; weights.bin is {harness.weights_share(folder, path):.2f}x the file"


def entrants(args: argparse.Namespace) -> tuple[dict[str, Contender], dict[str, OnnxRuntime]]:
    """Each contender, and the judge of its tokens."""
    path, (base, recipe) = args.models / f"{args.model}.onnx", quantized.split(args.model)
    on_cpu = args.target == "cpu"
    ours = OursOnHost if on_cpu else ours_on_device
    contenders: dict[str, Contender] = {OURS: ours(folder_of(args.model, args))}
    if on_cpu and recipe and nbits.has_products(path):
        for label, level in ((ORT, 0), (ORT_INT8, 4)):
            contenders[label] = OnnxRuntime(nbits.at_accuracy_level(path, level), args.threads)
        judge = OnnxRuntime(nbits.multiplied_out(path), args.threads)
    else:
        judge = OnnxRuntime(path, args.threads)
        contenders |= {ORT: judge} if on_cpu else {}
    if args.torch and not on_cpu:
        contenders[TORCH] = compiled_torch(decoders.Name.of(base), max(args.prompts))
    judges = dict.fromkeys(contenders, judge)
    if args.against:
        label = f"{OURS}, {args.against}"
        contenders[label] = ours(folder_of(args.against, args))
        judges[label] = OnnxRuntime(args.models / f"{args.against}.onnx", args.threads)
    return contenders, judges


def accuracy(contender: OnHost, judge: OnnxRuntime, tokens: np.ndarray, prompt: int) -> dict[str, float]:
    """Of logits that come a token at a time, as they do when timed."""
    exact = judge.at_once(tokens, prompt)
    got = np.stack([logits.astype(np.float32) for _, logits in contender.predictions(tokens, prompt)])
    return {"error": harness.relative_error(got, exact), "same_best": float(np.mean(got.argmax(1) == exact.argmax(1)))}


def compare(args: argparse.Namespace) -> list[dict[str, Any]]:
    (contenders, judges), (base, recipe) = entrants(args), quantized.split(args.model)
    narrow, rows = bool(recipe or args.against) or decoders.Name.of(base).half, []
    for length in args.prompts:
        prompt = prompt_of(length)
        tokens = {label: timed(contender, prompt)[0] for label, contender in contenders.items()}
        expected = None if narrow else tokens.get(ORT)
        for label, own in tokens.items():
            if expected is not None and not np.array_equal(own, expected):
                raise RuntimeError(f"{label} gives {own[length:]}, and {ORT} {expected[length:]}")
            judged = expected is None and label != ORT_INT8
            if judged and not (gap := judges[label].shortfall(own, length)) <= MARGIN * narrow + 1e-5:
                raise RuntimeError(f"{label} chose a token whose logit is {gap:.3g} below the best of {ORT}")
        print(f"prompt of {length}: the tokens agree with {ORT}: {tokens[OURS][length:].tolist()}", flush=True)
        with nullcontext() if args.target == "cpu" else harness.device_lock():
            turns = [{label: timed(one, prompt)[1:] for label, one in contenders.items()} for _ in range(args.rounds)]
        for label, contender in contenders.items() if turns else ():
            first, rate = (statistics.median(column) for column in zip(*[turn[label] for turn in turns]))
            rows.append({"prompt": length, "contender": label, "prompt_ms": first, "tokens_a_second": rate})
            if recipe and isinstance(contender, OnHost):
                rows[-1] |= accuracy(contender, judges[label], tokens[OURS], length)
    return rows


def table(rows: list[dict[str, Any]]) -> str:
    ours = {row["prompt"]: row["tokens_a_second"] for row in rows if row["contender"] == OURS}
    lines = [["Prompt", "Contender", "Prompt, ms", "Tokens a second", f"{OURS}'s speed"]]
    lines[0] += ["Logits' error", "Same best token"] if "error" in rows[0] else []
    for prompt, label, first, rate, *errors in (row.values() for row in rows):
        lines.append([str(prompt), label, f"{first:.4g}", f"{rate:.4g}", f"{ours[prompt] / rate:.2f}x"])
        lines[-1] += [f"{errors[0]:.1e}", f"{errors[1]:.0%}"] if errors else []
    return harness.markdown(lines)


def main() -> int:
    parser = harness.tuning_arguments(__doc__)
    parser.add_argument("model", nargs="?", default="smollm2", help="as decoders.py or quantized.py names it")
    parser.add_argument("--models", type=Path, default=Path("models"), help="the folder of exports")
    parser.add_argument("--torch", action="store_true", help="on a GPU, also time torch.compile")
    parser.add_argument("--against", metavar="MODEL", help="also time Tuneyard's build of this model")
    parser.add_argument("--prompts", type=int, nargs="+", default=PROMPTS, metavar="N", help="lengths, in tokens")
    args = parser.parse_intermixed_args()
    if not all(0 < length <= CAPACITY - TOKENS for length in args.prompts):
        parser.error(f"a prompt has from 1 to {CAPACITY - TOKENS} tokens")
    if args.torch and quantized.split(args.model)[1]:
        parser.error("torch.compile is a peer only for a float model")
    names = [args.model, *filter(None, [args.against])]
    try:
        for name in names:
            models.provide(args.models / f"{name}.onnx")
        with ThreadPoolExecutor(1 if args.target == "cpu" else len(names)) as threads:
            for line in threads.map(lambda name: tune(name, args), names if args.step != "time" else ()):
                print(line, flush=True)
        rows = [] if args.step == "tune" else compare(args)
    except (RuntimeError, ValueError, OSError) as error:
        print(f"{args.model}: FAILED: {error}")
        return 1
    if rows:
        print(table(rows))
        (folder_of(args.model, args) / "times.json").write_text(json.dumps(rows, indent=1))
    return 0


if __name__ == "__main__":
    sys.exit(main())
