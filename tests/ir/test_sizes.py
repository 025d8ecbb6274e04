"""Whatever is asked of a size is right over its whole range, or raises Undecided."""

import itertools

import pytest

from compiler.frontend.ladder import Rung
from compiler.ir import formula, sizes
from compiler.ir.sizes import Undecided

RANGES = {"n": (2, 9), "m": (0, 5)}
N, M = Rung({}, RANGES).sizes.values()
FORMULAS = ["n + m - 3", "(n + 1) // 2 * 2 - n", "n * m - 2 * n", "n % 4 - m // 2", "min(n, m + 3)", "m * n // n"]


@pytest.mark.parametrize("text", FORMULAS)
def test_the_least_and_the_most_are_exact(text):
    how = formula.parse(text)
    size = Rung({}, RANGES, {"size": how}).sizes["size"]
    values = [formula.evaluate(how, {"n": n, "m": m}) for n, m in itertools.product(range(2, 10), range(6))]
    assert (sizes.least(size), sizes.most(size)) == (min(values), max(values))
    assert formula.parse(formula.text(how)) == how


def test_equal_polynomials_are_equal_sizes():
    assert (N + 1) * M == M * N + M != N * M
    assert len({N * M, M * N}) == 1
    assert N + M - N - M == 0


def test_common_factors_cancel():
    assert (N * 32) * (M + 1) // 32 // ((M + 1) * N) == 1
    assert (N * 6) * (M + 1) % (2 * N) == 0


def test_a_comparison_is_settled_or_says_where_it_changes():
    assert N > 1 and not N > 9 and N + M >= N
    with pytest.raises(Undecided) as raised:
        _ = N < 5
    assert raised.value.runs == [(2, 4), (5, 9)]


@pytest.mark.parametrize("use", [int, range, float, lambda n: n / 2, lambda n: n * 0.5, lambda n: [0] * n])
def test_no_capacity_is_taken_for_the_size(use):
    with pytest.raises(Undecided):
        use(N)


def test_agreement_is_recorded_only_where_a_run_can_check_it():
    assert not sizes.agree(N, M)
    with sizes.assuming() as pairs:
        assert sizes.agree(N, M) and sizes.agree(M, N) and sizes.agree(N // 2 * 2 + N % 2, N)
        assert not sizes.agree(N, 10) and not sizes.agree(2 * N, 2 * M + 1)
        assert not sizes.falls_short(N + M, 4) and sizes.falls_short(N + M, 15)
    assert pairs == [(N, M), (N + M, sizes.maximum(N + M, 4))]


def test_formulas_as_exporters_write_them():
    assert formula.parse("floor(h/2) + Max(1, w)") == ("add", ("floordiv", "h", 2), ("max", 1, "w"))
    assert formula.names(formula.parse("a * b + a")) == ["a", "b"]
    assert formula.text(formula.parse("a - (b - 1) * (c // 2)")) == "a - (b - 1) * (c // 2)"
    assert formula.evaluate(formula.parse("a // b + a % b"), {"a": 7, "b": 0}) == 0


@pytest.mark.parametrize("text", ["h / 2", "2 ** n", "f(n)", "n.real", "1.5", "", "n +", "(" * 300, "n+" * 300 + "n"])
def test_other_text_is_no_formula(text):
    with pytest.raises(ValueError, match="not a formula"):
        formula.parse(text)
