"""Tasks' labels, profiled times, and the Model tab."""

import re
from dataclasses import replace

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils.html import escape

from compiler.report import CallTime, Report, TensorReport
from tasks import queries
from tasks.models import Anatomy
from tests import work
from tests.webapp.conftest import start_model
from tests.webapp.scripts import MARKUP, model
from tuneyard.terminal import print_report


@pytest.fixture
def run(world):
    """The model's run, with known times, and with an overflow from its third block on."""
    run = world.model
    times = dict(zip(run.tasks.values_list("kernel_hash", flat=True), (1.0, 7.0), strict=True))
    run.report = replace(run.report, tasks=tuple(replace(t, profiled_ms=times[t.key]) for t in run.report.tasks))
    run.save()
    profile = [CallTime("key", (f"dense{n}{MARKUP}", f"relu{n}", f"add{n}"), n + 1.0) for n in range(4)]
    tensors = [TensorReport(f"spare{n}", "reshape", (2, 8), "float32", 0, 1) for n in range(60)]
    tensors += [
        TensorReport(f"h{n + 1}{MARKUP}", f"add{n}", (2, 8), "float16", -1, 500.0**n, True, error, error is None)
        for n, error in enumerate([2e-4, 3e-3, None, None])
    ]
    Anatomy.objects.filter(run=run).update(profile=tuple(profile), tensors=tuple(tensors))
    return run


def boxes(page):
    return re.findall(r'class="title"[^>]*>(.*?)</text>\s*<text[^>]*>(.*?)</text>', page)


def tensors(page):
    return [name.removesuffix(escape(MARKUP)) for name in re.findall('<td class="name mono">(.*?)</td>', page)]


def test_tasks_are_labelled_by_operators_or_by_the_script_s_tensors(world):
    labels = [task.label for task in queries.report(world.model).tasks]
    assert labels == ["MatMul + Relu + Add, 2x8", "MatMul + Relu + Add + Tanh, 2x8"]
    assert (world.task.name, world.task.label) == (f"={MARKUP}", f"={MARKUP}, 24x32")


def test_with_no_trials_profiled_times_replace_estimates(run, ada, capsys):
    report = Report.from_json(ada.get(f"/api/v1/runs/{run.pk}").json())
    assert [(task.profiled_ms, task.share) for task in report.tasks] == [(1, 0.3), (7, 0.7)]
    assert (len(report.profile), len(report.tensors)) == (4, 64)
    print_report(report)
    assert re.search(r"profiled +share\nMatMul \+ Relu \+ Add, 2x8 .* 3 +1 ms +30.0%", capsys.readouterr().out)
    page = ada.get(f"/runs/{run.pk}").text
    assert all(text in page for text in ("Profiled total", "10.0 ms", "70%", "MatMul + Relu + Add, 2x8"))
    assert "Estimated" not in page
    assert "Profiled time" in ada.get(f"/tasks/{run.tasks.first().pk}").text


def test_polled_pages_load_nothing_of_each_node(world, ada):
    run = world.model
    assert (run.reading.nodes, run.report.profile, run.report.tensors) == ((), (), ())
    with CaptureQueriesContext(connection) as asked:
        for page in ("/", "/api/v1/runs", f"/runs/{run.pk}", f"/tasks/{run.tasks.first().pk}"):
            ada.get(page)
    assert not any("anatomy" in query["sql"] for query in asked)


def test_the_graph_is_folded_and_shaded(run, ada):
    address = f"/runs/{run.pk}/model"
    assert boxes(ada.get(address).text)[:4] == [("x", ""), ("Reshape", ""), ("4 × block", "overflows"), ("Tanh", "")]
    page = ada.get(address, {"node": "add1", "shade": "time"}).text
    shares = [("Block 1 of 4", "10%"), ("MatMul", "20%"), ("Relu", "fused"), ("Add", "fused"), ("Blocks 3–4", "70%")]
    assert boxes(page)[2:7] == shares
    assert f'href="/tasks/{run.tasks.first().pk}/code"' in page and "<img src=x" not in page
    assert ("Add", "3.0e-3") in boxes(ada.get(address, {"open": "4-7"}).text)
    assert "It is not drawn" in ada.get(address, {"node": "shape"}).text
    assert '<dd class="mono">relu2' in ada.get(address, {"node": "positive2"}).text


def test_the_table_is_paged_sorted_and_searched(run, ada):
    def table(**query):
        return ada.get(f"/runs/{run.pk}/model", query).text

    assert (len(tensors(table())), tensors(table(page=2))[-4:]) == (50, ["h1", "h2", "h3", "h4"])
    assert tensors(table(order="error"))[:4] == ["h3", "h4", "h2", "h1"]
    assert tensors(table(order="high", q="ADD")) == ["h4", "h3", "h2", "h1"]
    marked = [row for row in table(page=2).split("<tr") if "First to overflow" in row]
    assert [tensors(row) for row in marked] == [["h3"]]


@pytest.mark.parametrize("value", ["", "9-2", "0-999999999", "3-3", "-1", "²", MARKUP])
def test_any_address_gives_the_page(run, ada, value):
    for names in (["open"], ["node", "shade", "order", "page", "q"]):
        page = ada.get(f"/runs/{run.pk}/model", dict.fromkeys(names, value))
        assert page.status_code == 200 and "<img src=x" not in page.text


def test_a_refused_model_is_drawn_with_its_finding(world, ada):
    run = start_model(world.project, world.ada, model(last="Bernoulli", batch="n"))
    work.drive(run)
    address = f"/runs/{run.pk}/model?node=last"
    assert f'href="{address}#graph"' in ada.get(f"/runs/{run.pk}").text
    page = ada.get(address).text
    assert boxes(page)[1:4] == [("Reshape", ""), ("4 × block", ""), ("Bernoulli", "")]
    assert "flagged is-error" in page and "End the model before it" in page and "No times or errors" in page


def test_runs_with_no_nodes_say_so(world, ada):
    assert "Only a model has a graph" in ada.get(f"/runs/{world.tuned.pk}/model").text
    Anatomy.objects.all().delete()
    task = world.model.tasks.first()
    task.info = replace(task.info, label="")
    task.save()
    assert "This run kept no nodes" in ada.get(f"/runs/{world.model.pk}/model").text
    assert f"<h1>{escape(task.name)}</h1>" in ada.get(f"/tasks/{task.pk}").text
    assert ada.get(f"/api/v1/runs/{world.model.pk}").json()["tensors"] == []
