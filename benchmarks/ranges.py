"""One artifact for ranges of sizes, beside ONNX Runtime and beside artifacts built for one size each.

    python benchmarks/ranges.py all MODELS/minilm.onnx --dim batch_size=1..64 --dim sequence_length=1..512 --trials 0

The mix is drawn with a fixed seed, evenly in the logarithm of each range. Builds for one size alone are made at the
ranges' ends, just past the start of each rung, where it fits worst, and for the first sizes of the mix.
"""

import argparse
import itertools
import json
import math
import statistics
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import harness
import numpy as np
from models import sample_inputs

Sizes = Mapping[str, int]
MOST_ERROR = 1e-4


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
    folder = args.work.resolve() / f"ranges-{args.model.stem}" / name
    return folder, harness.tuned(args.model.resolve(), folder, [word for dim in dims for word in ("--dim", dim)], args)


def measured(args: argparse.Namespace, model: Any, sizes: Sizes, alone: Path | None) -> dict[str, float]:
    session_inputs = [
        {"name": port["name"], "dtype": port["dtype"], "shape": [sizes.get(n, n) for n in port["extents"]]}
        for port in model.inputs
    ]
    inputs = sample_inputs(session_inputs)
    peer, outputs = harness.onnx_runtime(args.model, inputs, args.threads), model.run(inputs)
    error = max(harness.relative_error(got, want) for got, want in zip(outputs.values(), peer()))
    if not error <= MOST_ERROR:
        raise RuntimeError(f"at {label(sizes)} the artifact differs from ONNX Runtime by {error:.3g}")
    runs = {"ours": lambda: model.run(inputs, outputs), "peer": peer}
    if alone:
        fixed = harness.load(alone)
        runs["alone"] = lambda: fixed.run(inputs, outputs)
    timers = {name: harness.host_timer(run, 0.05) for name, run in runs.items()}
    return {**harness.interleaved(timers, args.rounds if math.prod(sizes.values()) < 4096 else 3), "error": error}


def main() -> int:
    parser = harness.tuning_arguments(__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--dim", action="append", required=True, metavar="NAME=1..512")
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
    model, times = harness.load(folder), {}
    rows = [["Size", "Tuneyard, ms", "ONNX Runtime, ms", "Speed", "Built alone, ms", "Time over that", "Error"]]
    for name, sizes in sorted(
        (alone | {label(sizes): sizes for sizes in drawn}).items(), key=lambda x: [*x[1].values()]
    ):
        one = times[name] = measured(args, model, sizes, built.get(name))
        own = [f"{one['alone']:.3g}", f"{one['ours'] / one['alone']:.2f}x"] if name in built else ["", ""]
        speed = f"{one['peer'] / one['ours']:.2f}x"
        rows.append([name, f"{one['ours']:.3g}", f"{one['peer']:.3g}", speed, *own, f"{one['error']:.1e}"])
    print(harness.markdown(rows))
    mixed = [times[label(sizes)] for sizes in drawn]
    speeds, total = [one["peer"] / one["ours"] for one in mixed], lambda side: sum(one[side] for one in mixed)
    mean, worst = statistics.geometric_mean(speeds), max(times[name]["ours"] / times[name]["alone"] for name in built)
    print(
        f"The mix: {total('peer') / total('ours'):.2f}x in all, geometric mean {mean:.2f}x, least {min(speeds):.2f}x. "
        f"At most {worst:.2f}x the time of a build for one size."
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
