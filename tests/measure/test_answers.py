import numpy as np
import pytest

from compiler.measure.answers import Rule, Tolerance, mismatch
from compiler.measure.rig import _unwritten

INF, NAN = np.inf, np.nan


@pytest.mark.parametrize(
    ("got", "expected", "right"),
    [
        ([100.005, 0.005], [100, 0], True),
        ([100, 0.02], [100, 0], False),
        ([NAN, INF, 1], [NAN, INF, 1], True),
        ([NAN, 1], [0, 1], False),
        ([0, 1], [NAN, 1], False),
        ([-INF, 1], [INF, 1], False),
        ([INF, 2], [INF, 1], False),
        ([], [], True),
    ],
)
def test_floats_are_judged_against_the_largest_finite_value(got, expected, right):
    got, expected = np.float32(got), np.float32(expected)
    assert (mismatch(np.arange(len(got)), got, expected, Tolerance(1e-4)) is None) == right
    assert Rule(1e-4).judge("y", got, expected).ok == right


def test_large_integers_must_be_equal():
    assert mismatch(np.arange(1), np.int64([2**62 + 1]), np.int64([2**62]), Tolerance(0))


def test_a_few_flipped_steps_pass_only_where_they_are_allowed():
    expected = np.arange(1000, dtype=np.float32)
    got = np.where(expected < 3, 500, expected)
    assert Rule(1e-3, outliers=0.005).judge("y", got, expected).ok
    assert not Rule(1e-3).judge("y", got, expected).ok
    error = Rule(0.14, in_norm=True).judge("y", got, expected).error
    assert error == pytest.approx(np.linalg.norm(got - expected) / np.linalg.norm(expected))


def test_poison_is_told_from_a_computed_nan():
    with np.errstate(invalid="ignore"):
        output = np.log(np.float32([1, -1, 2])) * np.float32([1, 1, -1])
    assert _unwritten(output) is None
    output.view(np.uint32)[2] = 2**32 - 1
    assert "element 2 was never written" in _unwritten(output)
