"""A run over the rungs of a range: its trials, their judging, and its stored schedules."""

import json
from dataclasses import replace

import numpy as np
import onnx

from compiler import pipeline
from compiler.frontend.onnx import read
from compiler.options import parse
from compiler.tune import judging, policy, schedules_file
from compiler.tune.schedules_file import SchedulesFile
from tests.onnx.models import model, normal

CACHED = """(float[new,48] x, float[past,48] past_k) => (float[new,48] y, float[?,48] present_k) {
    k = MatMul(x, w)  present_k = Concat<axis=0>(past_k, k)  r = ReduceMax(present_k, zero)  y = Mul(k, r) }"""


def test_rungs_are_tuned_judged_and_restored_at_their_typical_sizes(placement, tmp_path, monkeypatch):
    monkeypatch.setattr(judging, "MARGIN", 1e3)
    monkeypatch.setattr(judging, "MOST_RUNS", 40)
    monkeypatch.setattr(policy, "LEAST_JUDGING_SECONDS", 100)
    path, target = tmp_path / "cached.onnx", placement.target
    onnx.save(model(CACHED, w=normal(48, 48), zero=np.array([0])), path)
    options = parse({"dim": "new=17..128\npast=0..500", "state": "past_*=present_*"})
    prepared = pipeline.prepare(path, options, target, reading=read(path, options))
    product = max(prepared.tasks, key=lambda task: task.info.flops)
    assert product.info.calls[0].dims["new"] == 77 and product.info.flops < 0.7 * product.kernel.flops

    run = pipeline.LocalRun(prepared.tasks, pipeline.starting_states(prepared)[0], prepared.graphs)
    run.tune(target, placement.device, len(prepared.tasks) + 3, None)
    trials = [trial for task in run.progress for trial in task.trials]
    assert all(trial.ok for trial in trials) and any(trial.purpose == "in-model" for trial in trials)

    (tmp_path / "schedules.json").write_text(json.dumps(SchedulesFile.of(run.progress, target).to_json()))
    given = replace(prepared, options=replace(options, schedules=tmp_path / "schedules.json"))
    states, findings = pipeline.starting_states(given)
    assert not findings and all(states[task.info.key].start.id == task.schedule.id for task in run.progress)

    file = tmp_path / "trial.json"
    file.write_text(json.dumps(pipeline.reproducer(run.progress[0].info, trials[0], options, target).to_json()))
    assert parse(schedules_file.load(file).options).ranges == options.ranges
    assert pipeline.replay(file, path, {})[0].ok
