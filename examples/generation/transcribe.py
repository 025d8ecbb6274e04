"""Whisper-tiny on up to 30 seconds of English: the encoder runs once, and the decoder keeps its cache as state.

    python benchmarks/decoders.py models whisper-encoder whisper-decoder
    tuneyard tune models/whisper-encoder.onnx --target cpu --out encoder --dim batch_size=1
    tuneyard tune models/whisper-decoder.onnx --target cpu --out decoder --state 'past_key_values.*=present.*' \\
        --dim batch_size=1 --dim sequence_length=1..4 --dim past_sequence_length=0..444
    python examples/generation/transcribe.py encoder decoder speech.wav

The file holds one channel of 16-bit samples. `transformers` makes the spectrogram and the text.
"""

import sys
import wave
from itertools import islice, takewhile

import numpy as np
from generate import generate, load
from transformers import WhisperProcessor

RATE, MOST_TOKENS = 16000, 440
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


def read(path: str) -> np.ndarray:
    with wave.open(path) as file:
        samples, rate = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768, file.getframerate()
    return np.interp(np.arange(0, len(samples), rate / RATE), np.arange(len(samples)), samples)


def main(encoder: str, decoder: str, path: str) -> None:
    processor = WhisperProcessor.from_pretrained("openai/whisper-tiny")
    tokenizer, features = processor.tokenizer, processor(read(path), sampling_rate=RATE, return_tensors="np")
    audio = load(encoder).run({"input_features": features["input_features"]})
    tokens = generate(load(decoder), tokenizer.convert_tokens_to_ids(PROMPT), **audio)
    print(tokenizer.decode(list(islice(takewhile(lambda token: token != tokenizer.eos_token_id, tokens), MOST_TOKENS))))


if __name__ == "__main__":
    main(*sys.argv[1:])
