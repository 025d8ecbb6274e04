"""One artifact for ranges of sizes, beside ONNX Runtime and beside artifacts built for one size each.

    python benchmarks/ranges.py all MODELS/minilm.onnx --dim batch_size=1..64 --dim sequence_length=1..512 --trials 0

The mix is drawn with a fixed seed, evenly in the logarithm of each range. Builds for one size alone are made at the
ranges' ends, at the start of each rung, where it fits worst, and for the first sizes of the mix. With --target cuda,
ONNX Runtime only checks the answers.
"""

import argparse
import itertools
import json
import math
import statistics
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import harness
import numpy as np
from models import gpu_timer

Sizes = Mapping[str, int]
MOST_ERROR = {None: 1e-4, "fp16": 2e-2}
HEAD = ["Size", "Tuneyard, ms", "ONNX Runtime, ms", "Speed", "Built alone, ms", "Time over that", "Error"]


def label(sizes: Sizes) -> str:
    return "x".join(map(str, sizes.values()))


def mix(ranges: Mapping[str, tuple[int, int]], count: int) -> list[Sizes]:
    rng = np.random.default_rng(0)

    def draw(low: int, high: int) -> int:
        return int(math.exp(rng.uniform(math.log(max(low, 1)), math.log(high + 1))))

    return [{name: draw(*span) for name, span in ranges.items()} for _ in range(count)]


def awkward(manifest: Mapping[str, Any], ranges: Mapping[str, tuple[int, int]]) -> list[Sizes]:
    starts = [{name: variant["ranges"][name][0] for name in ranges} for variant in manifest["variants"]]
    return [*starts, *(dict(zip(ranges, ends)) for ends in itertools.product(*ranges.values()))]


def build(args: argparse.Namespace, name: str, dims: list[str]) -> tuple[Path, dict[str, Any]]:
    folder = args.work.resolve() / f"ranges-{args.model.stem}-{args.target}-{args.precision or 'plain'}" / name
    flags = [word for dim in dims for word in ("--dim", dim)] + ["--precision", args.precision] * bool(args.precision)
    return folder, harness.tuned(args.model.resolve(), folder, flags, args)


def measured(args: argparse.Namespace, folders: Mapping[str, Path], sizes: Sizes) -> dict[str, float]:
    """`folders` has "ours", and perhaps "alone"."""
    models = {name: harness.load(folder) for name, folder in folders.items()}
    ports = [
        {"name": port["name"], "dtype": port["dtype"], "shape": [sizes.get(n, n) for n in port["extents"]]}
        for port in models["ours"].inputs
    ]
    inputs = harness.sample_inputs(ports)
    peer, outputs = harness.onnx_runtime(args.model, inputs, args.threads), models["ours"].run(inputs)
    error = max(harness.relative_error(got, want) for got, want in zip(outputs.values(), peer()))
    if not error <= MOST_ERROR[args.precision]:
        raise RuntimeError(f"at {label(sizes)} the artifact differs from ONNX Runtime by {error:.4g}")
    if args.target == "cuda":
        timers = {name: gpu_timer(folder, inputs)[0] for name, folder in folders.items()}
    else:
        runs = {name: partial(model.run, inputs, outputs) for name, model in models.items()} | {"peer": peer}
        timers = {name: harness.host_timer(run, 0.05) for name, run in runs.items()}
    return {**harness.interleaved(timers, args.rounds if math.prod(sizes.values()) < 4096 else 3), "error": error}


def row(name: str, times: Mapping[str, float]) -> list[str]:
    ours, peer, alone = (times.get(side) for side in ("ours", "peer", "alone"))
    beside_peer = [f"{peer:.4g}", f"{peer / ours:.2f}x"] if peer else ["", ""]
    beside_alone = [f"{alone:.4g}", f"{ours / alone:.2f}x"] if alone else ["", ""]
    return [name, f"{ours:.4g}", *beside_peer, *beside_alone, f"{times['error']:.1e}"]


def main() -> int:
    parser = harness.tuning_arguments(__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--dim", action="append", required=True, metavar="NAME=1..512")
    parser.add_argument("--precision", choices=["fp16"])
    parser.add_argument("--mix", type=int, default=24, help="sizes in the mix")
    parser.add_argument("--alone", type=int, default=4, help="how many of those are also built alone")
    args = parser.parse_args()
    spans = (dim.rpartition("=") for dim in args.dim)
    ranges = {name: (int(span.split("..")[0]), int(span.split("..")[1])) for name, _, span in spans}
    folder, result = build(args, "ranges", args.dim)
    manifest = json.loads((folder / "artifact/manifest.json").read_text())
    share = manifest["memory"]["weights_bytes"] / args.model.stat().st_size
    print(f"Built in {result['seconds']:.0f} s and {result['peak_mb']} MB; its weights are {share:.3f}x the file.")
    drawn = mix(ranges, args.mix)
    alone = {label(sizes): sizes for sizes in [*awkward(manifest, ranges), *drawn[: args.alone]]}
    built = {name: build(args, name, [f"{k}={v}" for k, v in sizes.items()])[0] for name, sizes in alone.items()}
    if args.step == "tune":
        return 0
    wanted, times = alone | {label(sizes): sizes for sizes in drawn}, {}
    print(harness.markdown([HEAD]))
    for name, sizes in sorted(wanted.items(), key=lambda item: [*item[1].values()]):
        times[name] = measured(args, {"ours": folder} | ({"alone": built[name]} if name in built else {}), sizes)
        print(harness.markdown_row(row(name, times[name])), flush=True)
    if args.target == "cpu":
        ours, peer = (np.array([times[label(sizes)][side] for sizes in drawn]) for side in ("ours", "peer"))
        mean, least = statistics.geometric_mean(peer / ours), min(peer / ours)
        print(f"The mix: {peer.sum() / ours.sum():.2f}x in all, geometric mean {mean:.2f}x, least {least:.2f}x.")
    costs = [times[name]["ours"] / times[name]["alone"] for name in built]
    print(f"Over a build for one size: geometric mean {statistics.geometric_mean(costs):.2f}x, most {max(costs):.2f}x.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
