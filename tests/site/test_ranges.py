"""A run with ranges and state, as its pages, the API and its promotion have it."""

from dataclasses import replace

from compiler.report import Timing
from tasks import ports, standing
from tests.site.visitor import SCRIPT, Form
from webapp import size_chart

WITH_STATE = f"""{SCRIPT}
seen = te.placeholder((1,), name="seen")
next_seen = te.compute((1,), lambda i: seen[i] + n, name="next_seen")
"""


def test_a_range_given_as_an_answer_shows_its_rungs_and_its_curve(start, fleet, visitor):
    run = start(source=WITH_STATE, dim="", state="seen=next_seen", trials=0)
    form = visitor.open(f"/runs/{run.pk}").form("Continue")
    assert visitor.send(Form(form.address, fields=form.fields | {"answer_0": "1 - 300"})) is None
    fleet.work(run)
    assert run.options.ranges == {"n": (1, 300)}
    run.report = replace(run.report, curve=(Timing({"n": 1}, 2, along=("n",)), Timing({"n": 300}, 50, along=("n",))))
    run.save()

    report, page = visitor.api(f"runs/{run.pk}"), visitor.open(f"/runs/{run.pk}").text
    rungs = report["build"]["sizes"]
    assert [times["ranges"]["n"] for times in rungs] == [[1, 1], [2, 16], [17, 128], [129, 300]]
    assert all(times["latency_ms"] for times in rungs) and report["curve"][1]["latency_ms"] == 50
    assert f"n=17..128 n={rungs[2]['dims']['n']}" in page and "2.00 ms at 1 and 50.0 ms at 300" in page
    assert "x Input float32 n × 40" in page and "seen State float32 1" in page
    assert "next_seen Output" not in page and "run-time sizes" not in page
    assert standing.summary(run)[1].count(" ms at ") == 2


def test_a_chart_holds_the_points_that_differ_in_its_dimension_alone():
    corner = Timing({"b": 1, "n": 1}, 1, 4, ("b", "n"))
    others = [Timing({"b": 8, "n": 1}, 2, 8, ("b",)), Timing({"b": 1, "n": 9}, 3, None, ("n",))]
    by_batch, by_length = size_chart.draw([corner, *others, Timing({"b": 7, "n": 7}, 9)])
    assert (by_batch.held, [size for _, _, size, _ in by_batch.marks]) == ("n=1", [1, 8])
    assert by_batch.reference and not by_length.reference and len(by_length.marks) == 2


def test_a_wider_range_breaks_no_caller_and_a_narrower_one_does():
    def manifest(extent, *variants):
        arrays = {side: [{"name": side, "dtype": "float32", "shape": [extent]}] for side in ("inputs", "outputs")}
        return {"prefix": "model", **arrays, "variants": [variant | arrays for variant in variants]}

    def ranged(*spans):
        rungs = [{"dims": {"n": span[1]}, "ranges": {"n": span}} for span in spans]
        return ports.interface(manifest("n", *rungs) | {"ranges": {}})

    fixed = ports.interface(manifest(8, {"dims": {"n": 8}}))
    narrow, wide = ranged((1, 16), (17, 100)), ranged((1, 16), (17, 512))
    assert ports.between_interfaces(fixed, narrow) == ports.between_interfaces(narrow, wide) == []
    assert ports.between_interfaces(wide, narrow) == ["it is not built for n=512"]
    assert "it is not built for n=1" in ports.between_interfaces(narrow, fixed)
