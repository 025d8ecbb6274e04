"""Reads scripts in this process, and evaluates them."""

from textwrap import dedent

import numpy as np

from compiler import reference
from compiler.findings import errors
from compiler.frontend import definition
from compiler.options import Options


def read(text, **options):
    return definition.read(dedent(text).lstrip("\n"), Options(**options))


def workload(text, **options):
    reading = read(text, **options)
    assert reading.ready, reading.findings
    return reading.workloads[0]


def error(text, **options):
    """The first error, which must have a line and a fix."""
    reading = read(text, **options)
    assert not reading.ready and not reading.workloads
    first = errors(reading.findings)[0]
    assert first.line and first.hint
    return first


def random_inputs(work, seed=0):
    rng = np.random.default_rng(seed)
    draws = [rng.standard_normal(x.shape) * (1 if x.dtype.is_float else 30) for x in work.inputs]
    return [np.asarray(draw).astype(x.dtype.numpy) for draw, x in zip(draws, work.inputs)]


def evaluate(work, arrays):
    return reference.evaluate(work.outputs, dict(zip(work.inputs, arrays)))


def assert_computes(work, function, tolerance=1e-4):
    arrays = random_inputs(work)
    expected = function(*[x.astype(np.float64) if x.dtype.kind == "f" else x for x in arrays])
    for got, want in zip(evaluate(work, arrays), expected if isinstance(expected, tuple) else [expected], strict=True):
        assert_close(got, want, tolerance)


def assert_close(got, want, tolerance):
    assert got.shape == np.shape(want)
    np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance * np.abs(want).max(initial=0))
