"""Compute types on the pages and in the API, and the Model tab of a quantised model."""

import re
from dataclasses import replace

from compiler.frontend.reading import ModelNode
from compiler.report import CallTime, Report, TensorReport
from tasks import trials
from tasks.models import Anatomy
from tests import narrow_models, work
from tests.webapp.conftest import start_model
from tests.webapp.test_model import boxes
from webapp import units
from webapp.diagram import conversions
from webapp.diagram.measures import Measures

REASON = "scale varies along the summed axis"


def details(page):
    return re.findall(r'class="detail"[^>]*>(.*?)</text>', page)


def test_a_quantised_run_shows_its_types_and_its_fallback(world, ada):
    run = start_model(world.project, world.ada, narrow_models.qdq(3, odd=(1,)), target="t4")
    work.drive(run)
    report = Report.from_json(ada.get(f"/api/v1/runs/{run.pk}").json())
    by_node = {node: task for task in report.tasks for node in task.nodes}
    assert by_node["add0"].compute_type.text == "int8, on tensor cores" and not by_node["add0"].why_floats
    assert by_node["dense1"].compute_type.dtype == "float32" and REASON in by_node["dense1"].why_floats
    overview = ada.get(f"/runs/{run.pk}").text
    assert all(text in overview for text in ("on tensor cores", "Fell back to floats", "float-fallback"))
    task = ada.get(f"/tasks/{run.tasks.get(kernel_hash=by_node['dense1'].key).pk}").text
    assert REASON in task and "<dt>Computes in</dt><dd>float32" in task

    def model(**query):
        return ada.get(f"/runs/{run.pk}/model", query).text

    page = model(node="dense1.q")
    titles = ["x", "QuantizeLinear", *["MatMul", "Add"] * 3, "add2.dq.out"]
    assert [title for title, _ in boxes(page)] == titles and "Show 13 conversions" in page
    assert boxes(page)[4] == ("MatMul", "fell back") and details(page)[2] == "int8, on tensor cores"
    assert page.count('class="ring"') == 1 and "<div>int8</div><span>12 KiB</span>" in page
    assert "int8[64×64]" in (chosen := model(node="dense1")) and REASON in chosen
    assert "DequantizeLinear" in dict(boxes(model(conversions="shown", node="dense1")))


def test_a_trial_keeps_its_type(world, ada):
    [progress] = trials.progress([world.task])
    assert {trial.compute_type.text for trial in progress.trials if trial.purpose == "search"} == {"float32"}
    assert trials.history(world.task)[0].compute_type == progress.trials[0].compute_type
    assert "<dt>Computes in</dt><dd>float32" in ada.get(f"/tasks/{world.task.pk}/trials/1").text


def test_a_run_that_recorded_no_types_shows_none(world, ada):
    run = world.model
    run.report = replace(run.report, tasks=tuple(replace(task, compute_type=None) for task in run.report.tasks))
    run.save()
    for task in run.tasks.all():
        run.tasks.filter(pk=task.pk).update(report=replace(task.report, compute_type=None))
    anatomy = Anatomy.objects.filter(run=run)
    anatomy.update(nodes=tuple(replace(node, dtype="", weights=()) for node in anatomy.get().nodes))
    for address in (f"/runs/{run.pk}", f"/runs/{run.pk}/model?shade=type&node=add1", f"/tasks/{task.pk}"):
        page = ada.get(address)
        assert page.status_code == 200 and "omputes in" not in page.text and 'id="types"' not in page.text


def test_a_merged_conversion_s_time_and_error_are_its_host_s():
    def node(name, source, dtype, converts=False):
        return ModelNode(name, name, name, (source,), (name,), dtype=dtype, converts=converts)

    nodes = [node("q0", "x", "uint8", True), node("dq0", "q0", "float32", True), node("pool", "dq0", "float32")]
    nodes += [node("q1", "pool", "uint8", True), node("dq1", "q1", "float32", True)]
    kept, hosts = conversions.merged(nodes, ["dq1"])
    assert [(one.name, one.dtype, one.outputs[-1]) for one in kept] == [
        ("q0", "uint8", "dq0"),
        ("pool", "uint8", "dq1"),
    ]
    assert conversions.merged(nodes, ["pool", "dq1"])[0][1].dtype == "float32"
    stored = TensorReport("q1", "q1", (3,), "uint8", stored=True, error=0.01)
    measures = Measures(kept, [CallTime("", ("q0",), 1), CallTime("", ("q1",), 3)], [stored], hosts)
    assert [measures.shade(kind, ["pool"]).text for kind in ("time", "error")] == ["75%", "1.0e-2"]


def test_tensors_have_their_true_bytes():
    assert [units.tensor_bytes(name, (3, 5)) for name in ("int4", "uint8", "bfloat16", "object")] == [8, 15, 30, None]
    assert units.held_bytes(TensorReport("fused", "node", (3, 5), "float32")) is None
