"""Single kernels: the artifact beside OpenBLAS and ONNX Runtime on a CPU, or beside PyTorch on a GPU.

    python benchmarks/kernels.py tune [NAME ...] --target cpu --trials 128
    python benchmarks/kernels.py time [NAME ...] --target cpu

`tune` skips what it has already done, so it can be interrupted. `time` checks every contender's answer, times them in
turns, prints a table and writes results.json. Weights are constant on both sides unless --runtime-weights is given.
"""

import os

# Some machines pin OpenBLAS to the kernels of an older CPU. It reads these when NumPy is imported.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import harness
import kernel_cases
import numpy as np
import side_by_side
from kernel_cases import CASES, Case

OURS = "Tuneyard"
TOLERANCES = {"float16": 4e-3, "float32": 1e-4}
UNITS = {"compute": "GFLOP/s", "bandwidth": "GB/s"}
Contenders = dict[str, tuple[np.ndarray, harness.Timer]]  # each one's answer and timer


def results_folder(args: argparse.Namespace) -> Path:
    return args.work.resolve() / f"kernels-{args.target}{'-runtime-weights' * args.runtime_weights}"


def constants(case: Case, args: argparse.Namespace) -> tuple[str, ...]:
    return () if args.runtime_weights else case.weights


def tune(name: str, args: argparse.Namespace, cores: Sequence[int]) -> None:
    case, folder = CASES[name], results_folder(args) / name
    flags = case.saved(constants(case, args), folder)
    print(harness.tuning_line(name, harness.tuned(case.path, folder, flags, args, cores=cores)), flush=True)


def on_cpu(case: Case, arrays: dict[str, np.ndarray], args: argparse.Namespace) -> Contenders:
    from threadpoolctl import threadpool_limits

    threadpool_limits(args.threads)
    model = harness.load(results_folder(args) / case.name, threads=args.threads)
    inputs = {name: array for name, array in arrays.items() if name not in constants(case, args)}
    ours = model.bind(inputs)
    (out,) = ours().values()
    runs = {OURS: lambda: ours() and out, **kernel_cases.openblas(case, arrays, np.empty_like(out))}
    for label, proto in kernel_cases.onnx_models(case, arrays, constants(case, args)).items():
        runs[label] = partial(lambda run: run()[0], harness.onnx_runtime(proto, inputs, args.threads))
    return {label: (run().copy(), harness.host_timer(run)) for label, run in runs.items()}


def on_gpu(case: Case, arrays: dict[str, np.ndarray], args: argparse.Namespace) -> Contenders:
    torch = harness.strict_torch()
    tensors, stream = {name: torch.from_numpy(array).cuda() for name, array in arrays.items()}, torch.cuda.Stream()
    model = harness.load(results_folder(args) / case.name, stream=stream.cuda_stream)
    inputs = {name: tensor for name, tensor in tensors.items() if name not in constants(case, args)}
    (port,) = model.outputs
    out = torch.full(port["shape"], torch.nan, dtype=getattr(torch, port["dtype"]), device="cuda")
    ours = {OURS: lambda: model.run(inputs, {port["name"]: out}, wait=False)[port["name"]]}
    contenders = {}
    for label, run in {**ours, **kernel_cases.pytorch(case, tensors, not args.runtime_weights)}.items():
        try:
            timer = harness.graph_timer(run, stream)
            answer = run()
            torch.cuda.synchronize()
        except (RuntimeError, TypeError) as error:
            if label == OURS:
                raise
            print(f"{case.name}: this PyTorch cannot run {label!r}: {error}")
            continue
        contenders[label] = (answer.cpu().numpy(), timer)
    return contenders


def ready(name: str, cores: list[int], args: argparse.Namespace) -> Callable[[], dict[str, Any] | None]:
    """Tunes a kernel and checks every contender's answer. Returns what times them."""
    case, on_host = CASES[name], args.target == "cpu"
    if args.step != "time":
        tune(name, args, () if on_host else cores)
    if args.step == "tune":
        return lambda: None
    arrays = case.arrays()
    expected, dtype = case.expected(arrays), next(iter(arrays.values())).dtype.name
    with nullcontext() if on_host else harness.device_lock():
        contenders = (on_cpu if on_host else on_gpu)(case, arrays, args)
    errors = {label: harness.relative_error(answer, expected) for label, (answer, _) in contenders.items()}
    if wrong := {label: error for label, error in errors.items() if not error <= TOLERANCES[dtype]}:
        raise RuntimeError(f"wrong answers, by relative error: {wrong}")
    return partial(measure, name, contenders, errors, args)


def measure(name: str, contenders: Contenders, errors: dict[str, float], args: argparse.Namespace) -> dict[str, Any]:
    tuning = json.loads((results_folder(args) / name / "tuning.json").read_text())
    times = harness.interleaved({label: timer for label, (_, timer) in contenders.items()}, args.rounds)
    peer, tasks = min(times.keys() - {OURS}, key=times.__getitem__), tuning["report"]["tasks"]
    print(f"{name}: " + ", ".join(f"{label} {ms:.4g} ms" for label, ms in times.items()), flush=True)
    return {
        "name": name,
        "times_ms": times,
        "errors": errors,
        "peer": peer,
        "speed": times[peer] / times[OURS],
        "ceiling": max(tasks, key=lambda task: task["share"])["ceiling"],
        "ceiling_share": sum(task["count"] * task["ceiling"]["ms"] for task in tasks if task["ceiling"]) / times[OURS],
        "default_share": sum(t["best_ms"] or 0 for t in tasks) / (sum(t["default_ms"] or 0 for t in tasks) or 1),
        "trials": sum(task["trials"] for task in tasks),
        "tuning_seconds": tuning["seconds"],
        "device": json.loads((results_folder(args) / name / "schedules.json").read_text())["target"]["name"],
    }


def _ceiling(one: dict[str, Any]) -> str:
    return f"{one['ceiling_share']:.0%} of {one['ceiling']['rate']:,.0f} {UNITS[one['ceiling']['bound']]}"


def report(results: list[dict[str, Any]], args: argparse.Namespace) -> None:
    rows = [["Kernel", "Tuneyard, ms", "Fastest peer", "Peer, ms", "Speed", "Ceiling", "Untuned", "Tuning"]]
    rows += [
        [
            *(one["name"], f"{one['times_ms'][OURS]:.4g}", one["peer"], f"{one['times_ms'][one['peer']]:.4g}"),
            f"{one['speed']:.2f}x",
            _ceiling(one) if one["ceiling"] else "-",
            f"{one['default_share']:.2f}x",
            f"{one['trials']} trials, {one['tuning_seconds']:.0f} s",
        ]
        for one in results
    ]
    print(f"\n{harness.markdown(rows)}\n\n{harness.summary(results)}")
    document = {"target": args.target, "threads": args.threads, "kernels": results}
    (results_folder(args) / "results.json").write_text(json.dumps(document, indent=1))


def main() -> int:
    parser = harness.tuning_arguments(__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default all of: {', '.join(CASES)}")
    parser.add_argument("--runtime-weights", action="store_true", help="weights are inputs, on both sides")
    side_by_side.add_arguments(parser)
    args = parser.parse_intermixed_args()
    if unknown := [name for name in args.names if name not in CASES]:
        parser.error(f"no such kernel: {', '.join(unknown)}")
    names = args.names or [name for name, case in CASES.items() if args.target != "cpu" or not case.gpu_only]
    if args.trials is None and args.minutes is None:
        args.trials = 128
    results, failed = side_by_side.each(names, partial(ready, args=args), args)
    if results:
        report(results, args)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
