"""The CPU's `attention` family: proved programs, and the answers of the kernels that it fuses."""

import random
from dataclasses import replace

import numpy as np
import pytest

from compiler import codegen, link, reference, runtime, schedule, verify
from compiler.targets.profiles import PROFILES
from tests.schedule.attentions import CASES, attention, inputs_of


@pytest.mark.parametrize("name", CASES)
def test_schedules_are_proved_and_right(name):
    host, case = replace(runtime.find_device("cpu").target, threads=2), CASES[name]
    chain = attention(host, **case)
    inputs = inputs_of(chain, (case["queries"], case["keys"]))
    (want,) = reference.run_kernel(chain, inputs)
    schedules = [one.schedule for one in schedule.candidates(chain, host) if one.schedule.family == "attention"]
    for pick in (schedules[0], random.Random(0).choice(schedules)):
        program = schedule.lower(chain, pick, host)
        assert not [check for check in verify.verify(program, host).checks if check.status in ("failed", "undecided")]
        (got,) = runtime.run_program(program, host, inputs)
        np.testing.assert_allclose(got, want, 0, 3e-2 if "dtype" in case else 3e-5, err_msg=str(pick.knobs))


@pytest.mark.parametrize("profile", ["avx2", "avx512", "neon"])
def test_long_attention_stores_no_scores(profile):
    target = PROFILES[profile]
    chain = attention(target, 4096, 4096, 64, 64)
    program = schedule.lower(chain, schedule.default(chain, target), target)
    assert not program.workspaces and program.launches[0].shared_bytes < 1 << 20
    assert link.assemble(codegen.emit(program, target), target).code
