"""This checkout's code beside an earlier one's, with the same schedules, so that the search's luck plays no part.

    git worktree add ../before COMMIT
    python benchmarks/regressions.py all ../before --trials 32
    python benchmarks/regressions.py all ../before MODELS/resnet50.onnx --target cuda --precision fp16 --minutes 1

A workload is a kernel's name or a model's file; by default, every kernel. The earlier checkout tunes it, and this one
builds from those schedules. `time` compares their answers and times them in turns.
"""

import argparse
import sys
from functools import partial
from pathlib import Path
from typing import Any

import harness
import models
import numpy as np
from kernel_cases import CASES

SIDES = ("before", "now")


def results_folder(name: str, args: argparse.Namespace) -> Path:
    return args.work.resolve() / f"regressions-{args.target}-{args.precision or 'as-written'}" / Path(name).stem


def tune(name: str, args: argparse.Namespace) -> None:
    folder = results_folder(name, args)
    flags = [word for size in args.dim for word in ("--dim", size)]
    flags += ["--precision", args.precision] if args.precision else []
    upload = CASES[name].path if name in CASES else Path(name).resolve()
    flags += CASES[name].saved(CASES[name].weights, folder) if name in CASES else []
    print(harness.tuning_line(name, harness.tuned(upload, folder / "before", flags, args, args.before)), flush=True)
    rebuild = argparse.Namespace(**{**vars(args), "trials": 0, "minutes": None, "again": True, "resume": False})
    harness.tuned(upload, folder / "now", [*flags, "--schedules", str(folder / "before/schedules.json")], rebuild)


def measure(name: str, args: argparse.Namespace) -> dict[str, Any]:
    timers, answers = {}, []
    for side in SIDES:
        folder = results_folder(name, args) / side
        model = harness.load(folder, threads=args.threads)
        inputs = harness.sample_inputs(model.inputs)
        answers.append(list(model.run(inputs).values()))
        on_gpu = args.target == "cuda"
        timers[side] = models.gpu_timer(folder, inputs)[0] if on_gpu else harness.host_timer(model.bind(inputs), 0.05)
    difference = max(harness.relative_error(now, before.astype(np.float64)) for before, now in zip(*answers))
    times = harness.interleaved(timers, args.rounds)
    return {"name": Path(name).stem, **times, "speed": times["before"] / times["now"], "difference": difference}


def main() -> int:
    parser = harness.tuning_arguments(__doc__)
    parser.add_argument("before", type=Path, help="the earlier checkout")
    parser.add_argument("names", nargs="*", metavar="KERNEL|MODEL.onnx")
    parser.add_argument("--dim", action="append", default=[], metavar="NAME=SIZE")
    parser.add_argument("--precision", choices=models.PRECISIONS)
    parser.set_defaults(rounds=21)
    args = parser.parse_intermixed_args()
    names = args.names or [name for name, case in CASES.items() if args.target == "cuda" or not case.gpu_only]
    failed = harness.each(names, partial(tune, args=args))[1] if args.step != "time" else 0
    if args.step != "tune":
        results, missing = harness.each(names, partial(measure, args=args))
        rows = [["Workload", "Before, ms", "Now, ms", "Speed", "Difference"]]
        rows += [
            [one["name"], *(f"{one[side]:.4g}" for side in SIDES), f"{one['speed']:.3f}x", f"{one['difference']:.1e}"]
            for one in results
        ]
        print(f"\n{harness.markdown(rows)}\n\n{harness.summary(results)}")
        failed += missing
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
