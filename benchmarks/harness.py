"""What the benchmarks share: running `tuneyard tune`, loading its artifact, and timing contenders in turns."""

import argparse
import contextlib
import json
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
Timer = Callable[[], float]  # one sample, in milliseconds


def arguments(description: str | None, steps: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=steps)
    parser.add_argument("--target", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), help="on both sides")
    parser.add_argument("--work", type=Path, default=ROOT / "build/benchmarks", help="artifacts and results")
    return parser


def tuning_arguments(description: str | None) -> argparse.ArgumentParser:
    parser = arguments(description, ("tune", "time", "all"))
    parser.add_argument("--trials", type=int, help="for each workload")
    parser.add_argument("--minutes", type=float, help="for each workload")
    parser.add_argument("--again", action="store_true", help="tune even what is already tuned")
    parser.add_argument("--resume", action="store_true", help="tune again, starting from the saved schedules")
    parser.add_argument("--rounds", type=int, default=7, help="turns that each contender gets")
    return parser


def tuned(
    upload: Path,
    folder: Path,
    flags: Sequence[str],
    args: argparse.Namespace,
    checkout: Path = ROOT,
    cores: Sequence[int] = (),
) -> dict[str, Any]:
    """Tune into `folder` unless that was done with these flags. Returns the report, with time and memory."""
    flags = [*flags, "--target", args.target, *(["--threads", str(args.threads)] if args.target == "cpu" else [])]
    for name in ("trials", "minutes"):
        flags += [] if getattr(args, name) is None else [f"--{name}", str(getattr(args, name))]
    record, saved = folder / "tuning.json", folder / "schedules.json"
    if record.exists() and not (args.again or args.resume) and json.loads(record.read_text())["flags"] == flags:
        return json.loads(record.read_text())
    start = ["--schedules", str(saved)] if args.resume and saved.exists() else []
    command = [sys.executable, "-m", "compiler", "tune", str(upload), *flags, *start, "--json"]
    command = ["taskset", "--cpu-list", ",".join(map(str, cores)), *command] if cores else command
    folder.mkdir(parents=True, exist_ok=True)
    began, total, largest = time.monotonic(), 0, 0
    with tempfile.TemporaryFile("w+") as output:
        environment = {**os.environ, "TUNEYARD_CACHE": "off"}
        process = subprocess.Popen(
            [*command, "--out", folder / "artifact"], stdout=output, env=environment, cwd=checkout
        )
        while process.poll() is None:
            sizes = _resident(process.pid)
            total, largest = max(total, sum(sizes)), max(largest, *sizes)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.25)
        output.seek(0)
        report = json.loads(output.read() or '{"findings": []}')
    if process.returncode:
        errors = [found["message"] for found in report["findings"] if found["severity"] == "error"]
        raise RuntimeError(f"tuneyard exited with {process.returncode}: {'; '.join(errors)}")
    saved.write_bytes((folder / "artifact/schedules.json").read_bytes())
    memory = {"peak_mb": total >> 20, "largest_process_mb": largest >> 20}
    result = {"flags": flags, "resumed": bool(start), "seconds": time.monotonic() - began, **memory, "report": report}
    record.write_text(json.dumps(result, indent=1))
    return result


def _resident(pid: int) -> list[int]:
    """The resident bytes of a process and of each of its descendants."""
    try:
        own = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        children = [int(n) for file in Path(f"/proc/{pid}/task").glob("*/children") for n in file.read_text().split()]
    except OSError:
        return [0]
    return [own, *(size for child in children for size in _resident(child))]


def tuning_line(name: str, result: Mapping[str, Any]) -> str:
    tasks, seconds = result["report"]["tasks"], result["seconds"]
    trials, failed = (sum(task[count] for task in tasks) for count in ("trials", "failed"))
    default = sum(task["calls"][0]["count"] * (task["default_ms"] or 0) for task in tasks)
    best = f"default {default:.4g} ms, best {result['report']['tasks_ms'] or 0:.4g} ms; " if trials else ""
    knobs = f"; {tasks[0]['family']} {json.dumps(tasks[0]['knobs'])}" if len(tasks) == 1 else ""
    return (
        f"{name}: {trials} trials ({failed} failed) in {seconds:.1f} s, {result['peak_mb']} MB in all processes; "
        f"{best}artifact {result['report']['latency_ms']:.4g} ms{knobs}"
    )


def load(folder: Path, **options: Any) -> Any:
    """The artifact, through its own model.py."""
    return runpy.run_path(str(folder / "artifact/model.py"))["load"](folder / "artifact", **options)


def sample_inputs(ports: list[dict[str, Any]], seed: int = 0) -> dict[str, np.ndarray]:
    """Noise for floats, token ids for ids, ones for masks and zeros for any other integers."""
    rng = np.random.default_rng(seed)

    def values(name: str, shape: list[int], dtype: str) -> np.ndarray:
        if "mask" in name or "float" not in dtype:
            return rng.integers(1000, size=shape) if name == "input_ids" else np.full(shape, "mask" in name)
        return rng.standard_normal(shape)

    return {port["name"]: values(**port).astype(port["dtype"]) for port in ports}


def file_bytes(model: Path) -> int:
    return sum(path.stat().st_size for path in (model, model.with_suffix(".onnx.data")) if path.exists())


def weights_share(folder: Path, model: Path) -> float:
    """The artifact's weights.bin over the model's file."""
    return (folder / "artifact/weights.bin").stat().st_size / file_bytes(model)


def host_timer(run: Callable[[], object], seconds: float = 0.15) -> Timer:
    def sample() -> float:
        wait_until_idle()
        run()  # wakes this contender's threads
        times: list[float] = []
        while len(times) < 3 or sum(times) < seconds:
            began = time.perf_counter()
            run()
            times.append(time.perf_counter() - began)
        return statistics.median(times) * 1e3

    return sample


def wait_until_idle() -> None:
    """Every contender's threads spin for a while after a run, on the cores that the next one needs."""
    for _ in range(200):
        before = time.process_time()
        time.sleep(0.02)
        if time.process_time() - before < 0.002:
            return
    raise RuntimeError("a contender's threads never stop spinning, so no time would be fair")


def graph_timer(run: Callable[[], object], stream: Any, repeats: int = 20) -> Timer:
    """Times `repeats` runs inside one CUDA graph, on a torch stream."""
    import torch

    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):  # libraries choose their algorithms and allocate on the first runs
            run()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="relaxed"):
        for _ in range(repeats):
            run()

    def sample() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()
        start.record()
        for _ in range(3):
            graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / (3 * repeats)

    # The graph holds only addresses; `run` keeps the model and the tensors alive.
    return partial(lambda _: sample(), run)


def strict_torch() -> Any:
    """PyTorch with TF32 off and cuDNN free to choose its fastest algorithm."""
    import torch

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cudnn.benchmark = True
    torch.set_grad_enabled(False)
    return torch


def interleaved(timers: Mapping[str, Timer], rounds: int) -> dict[str, float]:
    """Each contender's median over rounds in which all take a turn, so that drift hits all alike."""
    samples = [{name: timer() for name, timer in timers.items()} for _ in range(rounds)]
    return {name: statistics.median(turn[name] for turn in samples) for name in timers}


def onnx_runtime(model: bytes | Path, inputs: Mapping[str, Any], threads: int) -> Callable[[], list[Any]]:
    """A run at ONNX Runtime's best: every optimisation, spinning threads, inputs and outputs bound in place."""
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(model, settings, ["CPUExecutionProvider"])
    outputs, binding = session.run(None, dict(inputs)), session.io_binding()
    for name, array in inputs.items():
        binding.bind_cpu_input(name, array)
    for port, array in zip(session.get_outputs(), outputs):
        binding.bind_output(port.name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)

    def run() -> list[Any]:
        session.run_with_iobinding(binding)
        return outputs

    return run


def _openvino() -> Any:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    return openvino


def openvino_default() -> str:
    """The precision that OpenVINO takes on this CPU when left to itself."""
    return _openvino().Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()


def openvino(
    model: Path, inputs: Mapping[str, Any], threads: int, hyper_threading: bool = False, precision: str = "f32"
) -> Callable[[], list[Any]]:
    """A run at OpenVINO's lowest latency, in place."""
    ov = _openvino()
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": threads}
    core = ov.Core()
    graph = core.read_model(model)
    graph.reshape({name: list(array.shape) for name, array in inputs.items()})
    request = core.compile_model(
        graph, "CPU", {**settings, "ENABLE_HYPER_THREADING": hyper_threading}
    ).create_infer_request()
    for name, array in inputs.items():
        request.set_tensor(name, ov.Tensor(array, shared_memory=True))
    return lambda: list(request.infer(share_outputs=True).values())


def device_lock() -> contextlib.AbstractContextManager[None]:
    """Keeps every `tuneyard tune` on this machine from timing on the first GPU meanwhile."""
    import torch

    sys.path.insert(0, str(ROOT))
    from compiler.measure import locks

    return locks.timing(bytes(torch.cuda.get_device_properties(0).uuid.bytes).hex())


def relative_error(got: Any, expected: Any) -> float:
    return float(abs(got.astype("float64") - expected).max() / abs(expected).max())


def each(names: Sequence[str], step: Callable[[str], Any]) -> tuple[list[Any], int]:
    """The results of the workloads that got through a step, and how many did not."""
    results = []
    for name in names:
        try:
            results.append(step(name))
        except (RuntimeError, OSError) as error:
            print(f"{name}: FAILED: {error}", flush=True)
    return results, len(names) - len(results)


def markdown_row(row: Sequence[str]) -> str:
    return f"| {' | '.join(row)} |"


def markdown(rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(map(markdown_row, [rows[0], ["---"] * len(rows[0]), *rows[1:]]))


def summary(results: Sequence[Mapping[str, Any]]) -> str:
    ratios = [result["speed"] for result in results if result["speed"]]
    return f"Geometric mean {statistics.geometric_mean(ratios):.2f}x, least {min(ratios):.2f}x." if ratios else ""
