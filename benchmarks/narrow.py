"""What a narrower type gains on a GPU: each of Tuneyard's builds beside its own float16 build of the same network.

    python benchmarks/narrow.py all --minutes 2
    python benchmarks/narrow.py all int8 --trials 0

All the builds are tuned at once, with the same budget, and then timed in turns. Each one's answer is checked against
ONNX Runtime on the CPU. `generation.py --against` does the same for 4-bit weights.
"""

import argparse
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import harness
import models


class Build(NamedTuple):
    model: str
    precision: str | None = None

    def __str__(self) -> str:
        return f"{self.model} --precision {self.precision}" if self.precision else self.model

    def path(self, args: argparse.Namespace) -> Path:
        return (args.models / f"{self.model}.onnx").resolve()

    def settings(self, args: argparse.Namespace) -> argparse.Namespace:
        return argparse.Namespace(**vars(args), precision=self.precision, dim=[])

    def folder(self, args: argparse.Namespace) -> Path:
        return models.results_folder(self.settings(args)) / self.model


PAIRS = {
    "int8": [(Build("resnet50-b32-qdq"), Build("resnet50-b32", "fp16"))],
    "bf16": [(Build(model, "bf16"), Build(model, "fp16")) for model in ("resnet50-b32", "bert-base")],
}
HEADINGS = ("Build", "Time, ms", "In float16, ms", "Speed", "Error", "In float16", "Weights over file", "Trials")


def ready(build: Build, args: argparse.Namespace) -> tuple[Build, harness.Timer, dict[str, Any]]:
    path, folder = build.path(args), build.folder(args)
    report = json.loads((folder / "tuning.json").read_text())["report"]
    inputs, expected = models.reference(path, build.settings(args), args.threads)
    with harness.device_lock():
        timer, outputs = models.gpu_timer(folder, inputs)
        timer()
    facts = models.checked(str(build), outputs(), expected, models.tolerance_of(path, report))
    trials = sum(task["trials"] for task in report["tasks"])
    return build, timer, {**facts, "trials": trials, "weights_share": harness.weights_share(folder, path)}


def row(build: Build, narrow: dict[str, Any], half: dict[str, Any]) -> list[str]:
    return [
        *(str(build), f"{narrow['ms']:.4g}", f"{half['ms']:.4g}", f"{half['ms'] / narrow['ms']:.2f}x"),
        *(f"{narrow['error']:.1e}", f"{half['error']:.1e}", f"{narrow['weights_share']:.2f}x"),
        f"{narrow['trials']} and {half['trials']}",
    ]


def main() -> int:
    parser = harness.tuning_arguments(__doc__)
    parser.add_argument("types", nargs="*", metavar="TYPE", help=f"by default {' and '.join(PAIRS)}")
    parser.add_argument("--models", type=Path, default=Path("models"), help="the folder of the models' files")
    parser.set_defaults(target="cuda")
    args = parser.parse_intermixed_args()
    if args.target != "cuda" or set(args.types) - PAIRS.keys():
        parser.error(f"the target is cuda, and the types are {' and '.join(PAIRS)}")
    pairs = [pair for name in args.types or PAIRS for pair in PAIRS[name]]
    builds = list(dict.fromkeys(build for pair in pairs for build in pair))
    failed = harness.each(builds, lambda build: models.provide(build.path(args)))[1]
    if args.step != "time" and not failed:
        with ThreadPoolExecutor(len(builds)) as threads:
            tunings = {one: threads.submit(models.tune, one.path(args), one.settings(args), ()) for one in builds}
            failed = harness.each(builds, lambda build: tunings[build].result())[1]
    if args.step != "tune":
        readied, missing = harness.each(builds, lambda build: ready(build, args))
        with harness.device_lock():
            times = harness.interleaved({build: timer for build, timer, _ in readied}, args.rounds)
        results = {build: {**facts, "ms": times[build]} for build, _, facts in readied}
        rows = [row(one, results[one], results[half]) for one, half in pairs if {one, half} <= results.keys()]
        print(f"\n{harness.markdown([HEADINGS, *rows])}")
        failed += missing
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
