"""Greedy generation with SmolLM2-135M-Instruct and its cache: the tokens, the prompt's time and tokens a second.

    python benchmarks/generation.py all smollm2 --trials 0
    python benchmarks/generation.py all smollm2-random-fp16 --target cuda --torch --minutes 2

decoders.py makes the model if --models lacks it. On a CPU the peer is ONNX Runtime, and the tokens must be its own. On
a GPU, --torch adds the peer, torch.compile with a static cache, and no loop waits for a token. In float16 two close
logits may swap, so there each token must be ONNX Runtime's best, or within MARGIN of it, after the same earlier tokens.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import decoders
import harness
import numpy as np

OURS, ORT, TORCH = "Tuneyard", "ONNX Runtime", "torch.compile"
PROMPTS, TOKENS, CAPACITY = (5, 700), 64, 1024
OPENING = (6403, 1980, 253, 655, 28)  # "Once upon a time,"
MARGIN = 0.02  # of the logits' largest magnitude
FLAGS = (
    *("--dim", f"{decoders.BATCH}=1", "--dim", f"{decoders.NEW}=1..{CAPACITY}"),
    *("--dim", f"{decoders.PAST}=0..{CAPACITY}", "--state", "past_key_values.*=present.*"),
)
# A contender fills `tokens[prompt:]`, and pauses twice: when the first new token is there, and the last.
Contender = Callable[[np.ndarray, int], Iterator[None]]


def prompt_of(length: int) -> np.ndarray:
    """A long one repeats itself. The model goes on copying it, which takes the cache from far back."""
    return np.resize(np.concatenate([OPENING, np.random.default_rng(0).integers(1000, 40000, 295)]), length)


def steps(tokens: Any, prompt: int, ones: Any, positions: Any) -> Iterator[tuple[int, dict[str, Any]]]:
    """The place of each new token, and the inputs that predict it."""
    for start, end in zip([0, *range(prompt, len(tokens))], range(prompt, len(tokens))):
        ids, places = tokens[None, start:end], positions[None, start:end]
        yield end, {"input_ids": ids, "attention_mask": ones[None, :end], "position_ids": places}


def on_host(reset: Callable[[], None], run: Callable[[dict[str, Any]], np.ndarray]) -> Contender:
    def generate(tokens: np.ndarray, prompt: int) -> Iterator[None]:
        reset()
        for place, inputs in steps(tokens, prompt, np.ones_like(tokens), np.arange(len(tokens))):
            tokens[place] = run(inputs)[0, -1].argmax()
            if place in (prompt, len(tokens) - 1):
                yield

    return generate


def ours_on_host(folder: Path) -> Contender:
    model = harness.load(folder)
    return on_host(model.reset, lambda inputs: model.run(inputs)["logits"])


class OnnxRuntime:
    """With every optimisation and spinning threads. The cache stays in its own values from one run to the next."""

    def __init__(self, path: Path, threads: int) -> None:
        import onnxruntime

        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = threads, 3
        self.session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
        self.value = onnxruntime.OrtValue.ortvalue_from_numpy
        self.past = [port for port in self.session.get_inputs() if port.name.startswith("past_")]
        self.outputs = [port.name for port in self.session.get_outputs()]
        self.reset()

    def reset(self) -> None:
        dtype = np.float16 if "16" in self.past[0].type else np.float32
        self.cache = {x.name: self.value(np.zeros((1, x.shape[1], 0, x.shape[3]), dtype)) for x in self.past}

    def run(self, inputs: dict[str, Any]) -> np.ndarray:
        given = {name: self.value(array) for name, array in inputs.items()} | self.cache
        self.logits, *present = self.session.run_with_ort_values(self.outputs, given)
        self.cache = dict(zip(self.cache, present))
        return self.logits.numpy()

    def shortfall(self, tokens: np.ndarray, prompt: int) -> float:
        """How far below the best logit a new token's is at most, given the tokens before it."""
        self.reset()
        _, inputs = next(steps(tokens, len(tokens) - 1, np.ones_like(tokens), np.arange(len(tokens))))
        logits = self.run(inputs)[0, prompt - 1 :].astype(np.float32)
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
    (port,) = model.outputs
    logits = torch.empty(1, CAPACITY, port["shape"][-1], dtype=getattr(torch, port["dtype"]), device="cuda")
    positions, ones = torch.arange(CAPACITY, device="cuda"), torch.ones(CAPACITY, dtype=torch.int64, device="cuda")
    token, position, latest = ones[None, :1].clone(), ones[None, :1].clone(), logits[:, :1]
    torch.cuda.synchronize()

    def fill(tokens: Any, prompt: int) -> Iterator[int]:
        model.reset()
        model.run(next(steps(tokens, prompt, ones, positions))[1], {"logits": logits[:, :prompt]}, wait=False)
        tokens[prompt] = torch.argmax(logits[:, prompt - 1 : prompt], -1, out=token)[0, 0]
        position.fill_(prompt)
        yield prompt
        for place in range(prompt + 1, len(tokens)):
            inputs = {"input_ids": token, "attention_mask": ones[None, :place], "position_ids": position}
            model.run(inputs, {"logits": latest}, wait=False)
            tokens[place : place + 1].copy_(torch.argmax(latest, -1, out=token)[0])
            position.add_(1)
        yield len(tokens) - 1

    return on_device(stream, fill)


def compiled_torch(name: decoders.Name) -> Contender:
    """The prompt runs eagerly. Each further token is one CUDA graph, with its mask, argmax and next position."""
    torch = harness.strict_torch()
    model, room = decoders.llama(name, "sdpa").cuda(), -(-(max(PROMPTS) + TOKENS) // 64) * 64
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


def compare(path: Path, folder: Path, args: argparse.Namespace) -> list[dict[str, Any]]:
    name, judge = decoders.Name.of(args.model), OnnxRuntime(path, args.threads)
    if args.target == "cpu":
        contenders = {OURS: ours_on_host(folder), ORT: on_host(judge.reset, judge.run)}
    else:
        contenders = {OURS: ours_on_device(folder)} | ({TORCH: compiled_torch(name)} if args.torch else {})
    rows = []
    for length in PROMPTS:
        prompt = prompt_of(length)
        tokens = {label: timed(contender, prompt)[0] for label, contender in contenders.items()}
        expected = tokens.get(ORT) if not name.half else None
        for label, own in tokens.items():
            if expected is not None and not np.array_equal(own, expected):
                raise RuntimeError(f"{label} gives {own[length:]}, and {ORT} {expected[length:]}")
            if expected is None and not (gap := judge.shortfall(own, length)) <= MARGIN * name.half + 1e-5:
                raise RuntimeError(f"{label} chose a token whose logit is {gap:.3g} below the best of {ORT}")
        print(f"prompt of {length}: the tokens agree with {ORT}: {tokens[OURS][length:].tolist()}", flush=True)
        turns = [{label: timed(each, prompt)[1:] for label, each in contenders.items()} for _ in range(args.rounds)]
        for label in contenders if turns else ():
            first, rate = (statistics.median(column) for column in zip(*[turn[label] for turn in turns]))
            rows.append({"prompt": length, "contender": label, "prompt_ms": first, "tokens_a_second": rate})
    return rows


def main() -> int:
    parser = harness.tuning_arguments(__doc__)
    parser.add_argument("model", nargs="?", default="smollm2", help="as decoders.py names it")
    parser.add_argument("--models", type=Path, default=Path("models"), help="the folder of exports")
    parser.add_argument("--torch", action="store_true", help="on a GPU, also time torch.compile")
    args = parser.parse_intermixed_args()
    try:
        path, folder = decoders.make(args.model, args.models), args.work / f"generation-{args.target}" / args.model
        if args.step != "time":
            print(harness.tuning_line(args.model, harness.tuned(path.resolve(), folder.resolve(), FLAGS, args)))
        rows = [] if args.step == "tune" else compare(path, folder, args)
    except (RuntimeError, ValueError, OSError) as error:
        print(f"{args.model}: FAILED: {error}")
        return 1
    if rows:
        ours = {row["prompt"]: row["tokens_a_second"] for row in rows if row["contender"] == OURS}
        table = [("Prompt", "Contender", "Prompt, ms", "Tokens a second", f"{OURS}'s speed")]
        for prompt, label, first, rate in (row.values() for row in rows):
            table.append((str(prompt), label, f"{first:.4g}", f"{rate:.4g}", f"{ours[prompt] / rate:.2f}x"))
        print(harness.markdown(table))
        (folder / "times.json").write_text(json.dumps(rows, indent=1))
    return 0


if __name__ == "__main__":
    sys.exit(main())
