"""Artifacts for CPUs that are not this one."""

import json
import os
import platform
import re
import runpy
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from compiler import frontend
from compiler.link.shipped.model import ModelError, load
from compiler.options import Options
from compiler.targets.profiles import PROFILES, parse_target
from tests.link import models
from tests.link.models import assert_close, build, compile_example, expected, perceptron, run, run_example, sample
from tests.support import EXAMPLES, require

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="cross-builds from x86-64")
ARM_CC, ARM = "aarch64-linux-gnu-gcc", ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]


@pytest.fixture
def arm_tools():
    require(shutil.which(ARM_CC) and shutil.which(ARM[0]), "needs gcc-aarch64-linux-gnu and qemu-user")


@pytest.fixture(scope="module")
def stem_conv():
    (workload,) = frontend.read(EXAMPLES / "definitions/stem_conv.py", Options()).workloads
    return workload


def refusal(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    return done.stderr


def test_stem_conv_is_right_on_aarch64(arm_tools, stem_conv, tmp_path):
    build(tmp_path, parse_target("llvm -mtriple=aarch64-linux-gnu")[0], stem_conv)
    inputs = [np.random.default_rng(0).standard_normal(x.shape, np.float32) for x in stem_conv.inputs]
    reference = runpy.run_path(str(EXAMPLES / "expected.py"))["VALUES"]["definitions/stem_conv.py"]
    got = run_example([*ARM, compile_example(tmp_path, ARM_CC)], tmp_path, inputs)
    assert_close(got, reference(*[x.astype(np.float64) for x in inputs]).reshape(-1))
    with pytest.raises(ModelError, match="is for Linux on aarch64"):
        load(tmp_path)


def test_without_a_cross_compiler_one_command_links_it(arm_tools, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEYARD_CROSS_CC", "absent-gcc")
    build(tmp_path, parse_target("llvm -mcpu=neoverse-n1")[0], perceptron(3))
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert not manifest["linked"] and {"link.sh", "src/kernel0.o", "src/pool.c"} <= manifest["checksums"].keys()
    run("sh", tmp_path / "link.sh", env={**os.environ, "CC": ARM_CC})
    example = compile_example(tmp_path, ARM_CC)
    assert_close(run_example([*ARM, example], tmp_path, [sample(3)]), expected(sample(3)).reshape(-1))
    assert "this CPU lacks dotprod, fullfp16" in refusal(*ARM, "-cpu", "cortex-a53", example)


def test_a_cuda_artifact_for_an_arm_host_loads_there(arm_tools, tmp_path):
    build(tmp_path, PROFILES["jetson-orin"], perceptron(3, layers=1))
    assert "no NVIDIA driver was found" in refusal(*ARM, compile_example(tmp_path, ARM_CC))


@pytest.mark.parametrize(
    ("text", "wide"), [("avx2", False), ("llvm -mcpu=znver4 -mattr=-avx512f", False), ("avx512", True)]
)
def test_only_an_avx512_artifact_has_avx512_instructions(stem_conv, tmp_path, text, wide):
    build(tmp_path, parse_target(text)[0], stem_conv)
    listing = run("objdump", "-d", "--insn-width=15", tmp_path / "libmodel.so")
    assert "vfmadd" in listing
    assert bool(re.search(r":\t62 |%zmm|%k[0-7]", listing)) == wide  # 0x62 starts every EVEX instruction


def test_an_older_cpu_gets_an_error_and_no_crash(tmp_path):
    require(shutil.which("qemu-x86_64"), "needs qemu-user")
    build(tmp_path, PROFILES["avx2"], perceptron(3))
    assert "this CPU lacks avx, avx2" in refusal("qemu-x86_64", "-cpu", "Nehalem", models.compile_example(tmp_path))


def test_only_a_library_that_uses_the_tiles_needs_amx(tmp_path):
    require(shutil.which("qemu-x86_64"), "needs qemu-user")
    target, haswell = parse_target("llvm -mcpu=haswell -mattr=+amx-bf16")[0], ("qemu-x86_64", "-cpu", "Haswell")
    build(tmp_path / "wide", target, perceptron(32, layers=1))
    run(*haswell, compile_example(tmp_path / "wide"), cwd=tmp_path / "wide")
    build(tmp_path / "narrow", replace(target, precision="bf16"), perceptron(32, layers=1))
    assert "this CPU lacks amx-bf16, amx-tile:" in refusal(*haswell, compile_example(tmp_path / "narrow"))
