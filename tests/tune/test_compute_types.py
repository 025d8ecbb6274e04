"""The type that a kernel is said to compute in is the one in its code, and its ceiling goes by that type."""

import re
from dataclasses import replace

import pytest

import tuneyard
from compiler import codegen, frontend, link, pipeline, runtime, schedule
from compiler.findings import Code
from compiler.ir.compute_type import ComputeType, compute_type
from compiler.measure import ceilings, limits, peaks
from compiler.options import Options
from compiler.pipeline import Progress, TaskState, Trial, Tuner
from compiler.targets.profiles import parse_target
from tests import narrow_models
from tests.schedule.tiles import tile_target
from tuneyard.terminal import print_report

VNNI, ZEN4, DOTPROD = "llvm -mcpu=cascadelake", "llvm -mcpu=znver4", "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a76"
MODELS = {
    "bytes": narrow_models.qdq(1, rows=256, width=256),
    "nibbles": narrow_models.four_bit(),
    "floats": narrow_models.floats(),
}


@pytest.fixture(scope="module")
def product_of(tmp_path_factory):
    """Gives a model's task with the most arithmetic, its default program, and the target."""
    folder, readings = tmp_path_factory.mktemp("narrow"), {}
    for name, content in MODELS.items():
        (folder / f"{name}.onnx").write_bytes(content)
        readings[name] = frontend.read(folder / f"{name}.onnx", Options())

    def of(model, target, precision=None):
        target = replace(parse_target(target)[0] if isinstance(target, str) else target, precision=precision)
        prepared = pipeline.prepare(folder / f"{model}.onnx", Options(), target, reading=readings[model])
        task = max(prepared.tasks, key=lambda task: task.info.flops)
        return task, prepared.defaults[task.info.key].lowered.program, target

    return of


@pytest.mark.parametrize(
    ("model", "target", "precision", "text", "in_source"),
    [
        ("bytes", "avx2", None, "int8, as pairs of int16", "pmadd.wd"),
        ("bytes", VNNI, None, "int8, VNNI", "vpdpbusd"),
        ("bytes", DOTPROD, None, "int8, as dot products", "sdot"),
        ("bytes", "amx", None, "int8, AMX", "tdpbusd"),
        ("bytes", "t4", None, "int8, on tensor cores", r"mma\.sync.*s8"),
        ("bytes", "mali", None, "int32, from int8 weights", "char"),
        ("nibbles", "avx2", None, "float32, from 4-bit weights", "fmul"),
        ("floats", "avx2", None, "float32", "fmul"),
        ("floats", "avx2", "bf16", "float32, from bfloat16", "fmul"),
        ("floats", ZEN4, "bf16", "bfloat16, AVX-512 BF16", "dpbf16ps"),
        ("floats", "amx", "bf16", "bfloat16, AMX", "tdpbf16ps"),
        ("floats", "a100", "bf16", "bfloat16, on tensor cores", r"mma\.sync.*bf16"),
        ("floats", "t4", "bf16", "float32, from bfloat16", "float"),
        ("floats", "a100", "tf32", "tf32, on tensor cores", r"mma\.sync.*tf32"),
    ],
)
def test_the_type_is_that_of_the_generated_code(model, target, precision, text, in_source, product_of):
    task, program, target = product_of(model, target, precision)
    assert task.info.compute_type.text == text
    assert re.search(in_source, codegen.emit(program, target).text)
    plain, ours = (
        ceilings.stated(task.kernel, one, replace(target, bandwidth=1e9)) for one in (None, task.info.compute_type)
    )
    assert (ours.rate >= 2 * plain.rate - 1) == bool(task.info.compute_type.unit)
    assert text.startswith(ours.compute_type) or ours.compute_type == "float32"


def test_it_follows_the_chosen_schedule_and_not_the_kernel(product_of):
    task, _, target = product_of("bytes", VNNI)
    plain = next(one for one in task.info.defaults if one.family == "map")
    found = compute_type(schedule.lower(task.kernel, plain, target), target)
    assert (found.text, found.dtype, found.unit, found.stored) == ("int32, from int8 weights", "int32", "", "int8")
    pinned, trials = TaskState(pinned=plain), [Trial(plain, "ok", "time", 1.0, compute_type=found)]
    types = [Progress(task.info, *rest).compute_type for rest in ([TaskState()], [pinned], [pinned, trials])]
    assert types == [task.info.compute_type, None, found]


def test_four_bit_weights_count_half_bytes_and_their_decoding_no_flops(product_of):
    task, _, _ = product_of("nibbles", "avx2")
    weights = 256 * 256 // 2 + 256 * 8 * 4
    flops, traffic = limits.needs(task.kernel)
    assert task.info.compute_type.weight_bytes == pytest.approx(weights, abs=64)
    assert traffic == pytest.approx(weights + 2 * 4 * 256 * 4, abs=64)
    assert flops == pytest.approx(2 * 4 * 256 * 256, rel=0.01)


@pytest.mark.parametrize(
    ("target", "dtype", "unit", "instruction", "products"),
    [
        ("avx2", "int8", "pairs", "vpmaddwd", 16),
        (VNNI, "int8", "dots", "vpdpbusd", 64),
        (ZEN4, "bfloat16", "dots", "vdpbf16ps", 32),
        (DOTPROD, "int8", "dots", "sdot", 16),
    ],
)
def test_a_peak_s_loop_holds_every_instruction_that_it_counts(target, dtype, unit, instruction, products):
    target = replace(parse_target(target)[0], threads=1)
    flops, program = peaks.spin(target, peaks.of(ComputeType("", dtype, unit), target).probe)
    assembly = link.assemble(codegen.emit(program, target), target, listing=True).assembly
    assert len(re.findall(rf"\b{instruction}\b", assembly)) == peaks.TURNS * peaks.CHAINS
    assert flops % (2 * products * peaks.TURNS * peaks.CHAINS) == 0


@pytest.mark.parametrize("dtype", ["int8", "bfloat16"])
def test_the_tiles_peak_runs(dtype, monkeypatch):
    monkeypatch.setattr(peaks, "SPIN_SECONDS", 0)
    with tile_target(1) as target:
        flops, program = peaks.spin(target, peaks.of(ComputeType("", dtype, "amx"), target).probe)
        assert runtime.run_program(program, target, [list(range(8))])[0].tolist() == list(range(8))
    assert flops == 8 * 4 * 2 * 16 * 16 * {"int8": 64, "bfloat16": 32}[dtype]


def test_a_search_records_each_trial_s_type_and_measures_its_peak(product_of, placement):
    task, _, target = product_of("bytes", placement.target)
    with Tuner(target, placement.device) as tuner:
        search = tuner.search(task, TaskState(), ())
        (trial,) = search.run(1, 600)
    assert trial.compute_type == task.info.compute_type and trial.compute_type.dtype == "int8"
    assert search.state.ceiling.compute_type == trial.compute_type.text or search.state.ceiling.bound == "bandwidth"


def test_each_reason_for_floats_is_one_note_with_its_nodes(tmp_path, capsys):
    (tmp_path / "model.onnx").write_bytes(narrow_models.qdq(4, odd=(1, 3)))
    report = tuneyard.check(tmp_path / "model.onnx", target="avx2")
    (note,) = report.findings
    assert (note.code, note.severity, note.node, note.other_nodes) == (
        Code.FLOAT_FALLBACK,
        "note",
        "dense1",
        ("dense3",),
    )
    assert (
        "(dense1, dense3) run in floats, because an operand's scale varies" in note.message and "one scale" in note.hint
    )
    products = {(task.compute_type.dtype, bool(task.why_floats)) for task in report.tasks if "MatMul" in task.label}
    assert products == {("int8", False), ("float32", True)}
    assert max(task.flops for task in report.tasks if task.why_floats) < 1.2 * 2 * 64**3
    print_report(report)
    assert re.search(
        r"computes in .*\n.*\nMatMul \+ Add, 64x64.* int8, as pairs of int16 (?s:.*)\(fell back\)",
        capsys.readouterr().out,
    )
