import pytest

from compiler.findings import Action, Code, Finding, Fix, finding
from compiler.options import parse, with_fix


@pytest.mark.parametrize(
    ("fix", "flags"),
    [
        (Fix("", {"outputs": "it's,b"}), """ Run it with --outputs 'it'"'"'s,b'"""),
        (Fix("", {"outputs": "-x"}), " Run it with --outputs=-x"),
        (Fix("", {"dim": "n=1"}, Action.ASK), " Run it with, for example, --dim n=1"),
        (Fix("", {"args": "", "target_host": "neon"}), " Run it without --args and with --target-host neon"),
        (Fix("", action=Action.OPEN_LOGS), ""),
    ],
)
def test_a_fix_is_flags_in_the_hint_and_absent_from_the_advice(fix, flags):
    found = finding(Code.INVALID, "It is wrong.", "Do this.", fix=fix)
    assert (found.hint, found.advice) == ("Do this." + flags, "Do this.")
    assert Finding.from_json(found.to_json()) == found


def test_a_fix_joins_earlier_sizes_and_an_empty_value_unsets():
    given = {"dim": "a=1\nb=2", "shape": "x=3", "trials": "4"}
    options = parse(with_fix(given, Fix("", {"dim": "b=8", "shape": ""})))
    assert (options.dims, options.shapes, options.trials) == ({"a": (1,), "b": (8,)}, {}, 4)


def test_a_later_release_s_finding_is_read():
    found = Finding.from_json({"code": "new-kind", "severity": "note", "message": "", "colour": "red"})
    assert found.code == found.to_json()["code"] == "new-kind"
