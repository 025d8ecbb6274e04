"""Greedy generation with a decoder whose cache is the artifact's state.

    python benchmarks/decoders.py models smollm2
    tuneyard tune models/smollm2.onnx --target cpu --out build --state 'past_key_values.*=present.*' \\
        --dim batch_size=1 --dim sequence_length=1..1024 --dim past_sequence_length=0..1024
    python examples/generation/generate.py build HuggingFaceTB/SmolLM2-135M-Instruct "Once upon a time,"

The loop needs only NumPy. The command also needs the `tokenizers` package.
"""

import runpy
import sys
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np


def generate(model: Any, prompt: Sequence[int], **others: np.ndarray) -> Iterator[int]:
    """The tokens that follow a prompt; a full state raises ValueError. Every step also takes `others`."""
    model.reset()
    names, new, seen = {port["name"] for port in model.inputs}, list(prompt), 0
    while True:
        inputs = {
            "input_ids": np.array([new], np.int64),
            "attention_mask": np.ones((1, seen + len(new)), np.int64),
            "position_ids": np.arange(seen, seen + len(new))[None],
            "cache_position": np.arange(seen, seen + len(new)),
            "use_cache_branch": np.array([seen > 0]),
            **others,
        }
        logits = model.run({name: inputs[name] for name in names})["logits"]
        seen, new = seen + len(new), [int(logits[0, -1].argmax())]
        yield new[0]


def load(folder: str) -> Any:
    return runpy.run_path(f"{folder}/model.py")["load"](folder)


def main(folder: str, tokenizer_name: str, text: str) -> None:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained(tokenizer_name)
    print(text + tokenizer.decode(list(islice(generate(load(folder), tokenizer.encode(text).ids), 64))))


if __name__ == "__main__":
    main(*sys.argv[1:])
