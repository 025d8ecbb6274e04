"""Whole ONNX models: build time, peak memory, and error and speed beside the fastest peer.

    python benchmarks/models.py all h100 --minutes 2 --jobs 11
    python benchmarks/models.py all cpu --trials 0
    python benchmarks/models.py all quantized --trials 0
    python benchmarks/models.py all bf16 --trials 0
    python benchmarks/models.py tune MODELS/minilm.onnx --dim batch_size=1 --dim sequence_length=128 --minutes 5
    python benchmarks/models.py time MODELS/resnet50.onnx MODELS/minilm.onnx

A suite's name stands for its models, its target and its peers; those that --models lacks are made. `tune` skips what
it has already done. On a CPU the peers are ONNX Runtime and, if it is installed, OpenVINO, which in narrow types also
runs at its default precision. On a GPU, ONNX Runtime on the CPU only checks the answers; --torch adds the peer,
torch.compile with frozen weights in a CUDA graph, for the models that model_zoo.py exports from PyTorch.

Errors are from ONNX Runtime with exact byte products. A quantised model has no one right answer, since a rounding that
falls the other way spreads through the later layers, so the peer's error is given beside ours.
"""

import argparse
import importlib.util
import json
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import harness
import model_zoo
import numpy as np
import onnx
import quantized
import side_by_side

OURS, ORT, OPENVINO, TORCH = "Tuneyard", "ONNX Runtime", "OpenVINO", "torch.compile"
SUITES = {
    "h100": (
        *("llama-prefill-fp16", "llama-decode-fp16", "whisper-small-fp16", "bert-encoder-16x512-fp16"),
        *("convnext-t-b8-fp16", "resnet50-b32-fp16", "bert-encoder-1x128-fp16"),
        *("resnet50", "resnet50-fp16", "bert-base", "bert-base-fp16"),
    ),
    "cpu": ("resnet50", "convnext-t", "vit-base", "bert-base", "bert-base-512", "whisper-tiny"),
    "quantized": ("resnet50-qdq", "mobilenetv2-qdq", "minilm-quantized"),
    "bf16": ("resnet50", "bert-base"),
}
PRECISIONS = ("fp16", "bf16")
SIZES = {"batch_size": 1, "sequence_length": model_zoo.TOKENS}  # unless --dim gives others
QUANTIZERS = {"QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul"}
LEAST_COSINE, LEAST_NARROW_PEER_COSINE = 0.99, 0.9  # On AVX2 the peers' byte products saturate.
HEADINGS = (
    *("Model", "Tuneyard, ms", "Fastest peer", "Peer, ms", "Speed", "Error", "Peer's error", "Weights over file"),
    *("Trials", "Tune and build", "Memory"),
)
PROFILED = 16  # kernels of each contender
SMT = Path("/sys/devices/system/cpu/smt/active")
Arrays = dict[str, np.ndarray]


def results_folder(args: argparse.Namespace) -> Path:
    return args.work.resolve() / f"models-{args.target}{f'-{args.precision}' if args.precision else ''}"


def open_dimensions(path: Path) -> set[str]:
    ports = onnx.load(path, load_external_data=False).graph.input
    return {dim.dim_param for port in ports for dim in port.type.tensor_type.shape.dim}


def open_sizes(path: Path, args: argparse.Namespace) -> dict[str, str]:
    names = open_dimensions(path)
    return {name: str(size) for name, size in SIZES.items() if name in names} | dict(x.split("=", 1) for x in args.dim)


def rounds_activations(path: Path) -> bool:
    return any(node.op_type in QUANTIZERS for node in onnx.load(path, load_external_data=False).graph.node)


def provide(path: Path) -> None:
    """Makes a missing model, in a process that takes PyTorch's threads and memory away with it."""
    if not path.exists() and subprocess.call([sys.executable, quantized.__file__, path.parent, path.stem]):
        raise RuntimeError(f"{path} is missing, and could not be made")


def tolerance_of(path: Path, report: dict[str, Any]) -> float:
    return np.inf if rounds_activations(path) else report["comparisons"][0]["outputs"][0]["tolerance"]


def tune(path: Path, args: argparse.Namespace, cores: Sequence[int]) -> None:
    flags = [word for name, size in open_sizes(path, args).items() for word in ("--dim", f"{name}={size}")]
    flags += ["--precision", args.precision] if args.precision else []
    result = harness.tuned(path, results_folder(args) / path.stem, flags, args, cores=cores)
    weights = f"{harness.file_bytes(path) >> 20} MB file, {result['largest_process_mb']} MB in the largest process"
    print(f"{harness.tuning_line(path.stem, result)}; {weights}", flush=True)


def reference(path: Path, args: argparse.Namespace, threads: int) -> tuple[Arrays, Arrays]:
    """Inputs and ONNX Runtime's outputs, from a single run: in float16 one can take a minute."""
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 3
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    settings.add_session_config_entry("session.x64quantprecision", "1")  # Else pairs of products saturate on AVX2.
    settings.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
    sizes = {name: int(size) for name, size in open_sizes(path, args).items()}
    types = {"float": "float32", "double": "float64"}
    ports = [(port.name, port.shape, port.type[len("tensor(") : -1]) for port in session.get_inputs()]
    inputs = harness.sample_inputs(
        [
            {"name": name, "shape": [sizes.get(n, n) for n in shape], "dtype": types.get(t, t)}
            for name, shape, t in ports
        ]
    )
    return inputs, dict(zip((port.name for port in session.get_outputs()), session.run(None, inputs)))


def checked(
    label: str, got: Sequence[np.ndarray], expected: Arrays, tolerance: float, least_cosine: float = LEAST_COSINE
) -> dict[str, float]:
    pairs = [(x.astype(np.float64), want.astype(np.float64)) for x, want in zip(got, expected.values(), strict=True)]
    error = float(np.max([harness.relative_error(x, want) for x, want in pairs]))
    cosine = float(np.min([np.vdot(x, want) / np.linalg.norm(x) / np.linalg.norm(want) for x, want in pairs]))
    if not (cosine > least_cosine and error <= tolerance):
        raise RuntimeError(f"{label} differs from {ORT}: relative error {error:.3g}, cosine similarity {cosine:.5f}")
    return {"error": error, "cosine": cosine}


def gpu_timer(folder: Path, inputs: Arrays) -> tuple[harness.Timer, Callable[[], list[np.ndarray]]]:
    """The artifact's timer, and what reads the outputs that its last run left."""
    torch = harness.strict_torch()
    stream = torch.cuda.Stream()
    model = harness.load(folder, stream=stream.cuda_stream)
    tensors = {name: torch.from_numpy(array).cuda() for name, array in inputs.items()}
    outputs = {name: torch.from_numpy(array).cuda() for name, array in model.run(inputs).items()}
    timer = harness.graph_timer(lambda: model.run(tensors, outputs, wait=False), stream, 4)
    for tensor in outputs.values():
        tensor.zero_()
    return timer, lambda: [tensor.cpu().numpy() for tensor in outputs.values()]


def torch_peers(name: str, args: argparse.Namespace) -> tuple[dict[str, harness.Timer], dict[str, list[str]]]:
    """The timer of each form, and with --profile its kernels."""
    import torch_peer

    parts, timers, profiles = model_zoo.Name.of(name), {}, {}
    if parts is None:
        raise RuntimeError("model_zoo.py does not export this model from PyTorch, so it has no such peer")
    for form, run in torch_peer.forms(replace(parts, half=parts.half or bool(args.precision)), harness.device_lock):
        label = f"{TORCH}, {form}"
        with harness.device_lock():
            timers[label] = harness.graph_timer(run, harness.strict_torch().cuda.Stream(), 4)
            if args.profile:
                profiles[label] = [_kernel_line(*kernel) for kernel in torch_peer.kernel_times(run)[:PROFILED]]
    return timers, profiles


def _kernel_line(name: str, calls: int, microseconds: float) -> str:
    return f"{microseconds:9.1f} us = {calls:3} x {microseconds / calls:7.1f}  {name[:110]}"


def own_profile(tasks: Sequence[dict[str, Any]]) -> list[str]:
    times = [(f"{task['label']} ({task['family']})", task["count"], task["profiled_ms"] or 0) for task in tasks]
    longest = sorted(times, key=lambda one: -one[1] * one[2])[:PROFILED]
    return [_kernel_line(name, calls, calls * ms * 1e3) for name, calls, ms in longest]


def ready(file: str, cores: list[int], args: argparse.Namespace) -> Callable[[], dict[str, Any] | None]:
    """Tunes a model while its reference runs and its peers compile. Returns what times them all."""
    path, on_gpu = Path(file).resolve(), args.target != "cpu"
    provide(path)
    threads = ThreadPoolExecutor()
    tuning = threads.submit(tune, path, args, cores if on_gpu else ()) if args.step != "time" else None
    if tuning and not (on_gpu and args.step == "all"):
        tuning.result()  # Nothing else may run while the cores are timed.
    if args.step == "tune":
        return lambda: None
    answers = threads.submit(reference, path, args, len(cores))
    timers, profiles = torch_peers(path.stem, args) if on_gpu and args.torch else ({}, {})
    if timers:
        print(f"{path.stem}: {', '.join(timers)} is ready", flush=True)
    inputs, expected = answers.result()
    if tuning:
        tuning.result()
    folder = results_folder(args) / path.stem
    record = json.loads((folder / "tuning.json").read_text())
    tolerance, peer_errors = tolerance_of(path, record["report"]), {}
    if on_gpu:
        with harness.device_lock():
            timers[OURS], outputs = gpu_timer(folder, inputs)
    else:
        narrow = bool(args.precision) or rounds_activations(path)
        run, peers = harness.load(folder, threads=args.threads).bind(inputs), cpu_peers(path, inputs, narrow, args)
        limits = (np.inf, LEAST_NARROW_PEER_COSINE) if narrow else (tolerance,)
        peer_errors = {label: checked(label, peer(), expected, *limits) for label, peer in peers.items()}
        timers = {label: harness.host_timer(one, args.seconds) for label, one in {OURS: run, **peers}.items()}
        outputs = lambda: list(run().values())  # noqa: E731

    def measure() -> dict[str, Any]:
        times = harness.interleaved(timers, args.rounds)
        peer = min(times.keys() - {OURS}, key=times.__getitem__, default=None)
        errors = checked(OURS, outputs(), expected, tolerance)
        speed = f"{times[peer] / times[OURS]:.2f}x; " if peer else ""
        print(f"{path.stem}: {speed}" + "; ".join(f"{label} {ms:.4g} ms" for label, ms in times.items()), flush=True)
        return {
            "name": path.stem,
            "times_ms": times,
            "peer": peer,
            "peer_ms": peer and times[peer],
            "speed": peer and times[peer] / times[OURS],
            **errors,
            "peer_errors": peer_errors,
            "weights_share": harness.weights_share(folder, path),
            "trials": sum(task["trials"] for task in record["report"]["tasks"]),
            "file_mb": harness.file_bytes(path) >> 20,
            **{name: record[name] for name in ("seconds", "peak_mb", "largest_process_mb")},
            "profiles": {OURS: own_profile(record["report"]["tasks"]), **profiles} if args.profile else {},
        }

    return measure


def cpu_peers(
    path: Path, inputs: Arrays, narrow: bool, args: argparse.Namespace
) -> dict[str, Callable[[], list[np.ndarray]]]:
    peers = {ORT: harness.onnx_runtime(path, inputs, args.threads)}
    if not importlib.util.find_spec("openvino"):
        return peers
    # Between a quantised model's integer layers, either of its float types may be the faster.
    precisions = ([] if args.precision else ["f32"]) + ([harness.openvino_default()] if narrow else [])
    for precision in dict.fromkeys(precisions):
        label = OPENVINO if precision == "f32" else f"{OPENVINO}, {precision}"
        peers[label] = harness.openvino(path, inputs, args.threads, precision=precision)
        if SMT.exists() and SMT.read_text().strip() == "1":  # For latency it leaves each core's second thread idle.
            peers[f"{label}, hyper-threading"] = harness.openvino(path, inputs, args.threads, True, precision)
    return peers


def row(one: dict[str, Any]) -> list[str]:
    theirs = one["peer_errors"].get(one["peer"])
    return [
        *(one["name"], f"{one['times_ms'][OURS]:.4g}"),
        *((one["peer"], f"{one['peer_ms']:.4g}", f"{one['speed']:.2f}x") if one["speed"] else ("-", "-", "-")),
        *(f"{one['error']:.1e}", f"{theirs['error']:.1e}" if theirs else "-", f"{one['weights_share']:.2f}x"),
        *(str(one["trials"]), f"{one['seconds']:.0f} s", f"{one['peak_mb']} MB"),
    ]


def report(results: list[dict[str, Any]], args: argparse.Namespace) -> None:
    for one in results:
        for label, lines in one["profiles"].items():
            print(f"\n{one['name']}, {label}:", *lines, sep="\n")
    print(f"\n{harness.markdown([HEADINGS, *map(row, results)])}\n\n{harness.summary(results)}")
    document = {"target": args.target, "threads": args.threads, "models": results}
    (results_folder(args) / "results.json").write_text(json.dumps(document, indent=1))


def arguments() -> argparse.Namespace:
    parser = harness.tuning_arguments(__doc__)
    parser.add_argument("files", nargs="+", metavar="MODEL.onnx|SUITE", help=f"the suites are {', '.join(SUITES)}")
    parser.add_argument("--models", type=Path, default=Path("models"), help="the folder of a suite's files")
    parser.add_argument("--layers", type=int, metavar="N", help="cut a suite's transformers to N layers")
    parser.add_argument("--dim", action="append", default=[], metavar="NAME=SIZE")
    parser.add_argument("--precision", choices=PRECISIONS)
    parser.add_argument("--torch", action="store_true", help="on a GPU, time torch.compile too")
    side_by_side.add_arguments(parser)
    parser.add_argument("--seconds", type=float, default=0.4, help="of each turn on a CPU")
    parser.add_argument("--profile", action="store_true", help="list the longest kernels, ours and torch.compile's")
    args = parser.parse_intermixed_args()
    if "h100" in args.files:
        args.target, args.torch = "cuda", True
    if "bf16" in args.files:
        args.precision = "bf16"
    if args.target == "cpu" and SUITES.keys() & args.files and not importlib.util.find_spec("openvino"):
        parser.error("on a CPU a suite needs its peer: pip install openvino")
    files = {
        suite: [str(args.models / f"{model_zoo.cut(name, args.layers)}.onnx") for name in names]
        for suite, names in SUITES.items()
    }
    args.files = [file for word in args.files for file in files.get(word, [word])]
    return args


def main() -> int:
    args = arguments()
    results, failed = side_by_side.each(args.files, partial(ready, args=args), args)
    if results:
        report(results, args)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
