import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from compiler.findings import Fix
from compiler.options import SPECS, OptionError, Options, parse, with_fix

EVERYTHING = {
    "target": "llvm -mcpu=haswell",
    "target_host": "neon",
    "trials": "0",
    "minutes": "1.5",
    "shape": ["ids=1x128", "a=b=3"],
    "dim": ["batch=8,1,8 length=128", "past=0..100", "past + 1=1..101", "total=past + length"],
    "state": ["past_*=present_*", "h=h_next"],
    "function": "conv",
    "args": "32, (3, -1), float32, 'a b', None, 0.5",
    "inputs": "/a/b,c",
    "outputs": ["y", "z"],
    "schedule": "own",
    "threads": "2",
    "precision": "fp16",
    "keep_fp32": ["*/norm,1", "y"],
    "exclude": "winograd, Row",
    "prefix": "net",
    "tolerance": "1e-2",
}


def test_every_option_is_read():
    options = parse(EVERYTHING)
    assert set(EVERYTHING) == {spec.name for spec in SPECS}
    assert options.shapes == {"ids": (1, 128), "a=b": (3,)}
    assert options.dims == {"batch": (1, 8), "length": (128,)}
    assert options.ranges == {"past": (0, 100), "past + 1": (1, 101)}
    assert options.formulas == {"total": "past + length"}
    assert options.state == {"past_*": "present_*", "h": "h_next"}
    assert options.args == (32, (3, -1), "float32", "a b", None, 0.5)
    assert (options.inputs, options.outputs) == (("/a/b", "c"), ("y", "z"))
    assert (options.trials, options.minutes, options.tolerance) == (0, 1.5, 0.01)


def test_json_and_strings_round_trip():
    options = parse(EVERYTHING)
    assert Options.from_json(json.loads(json.dumps(options.to_json()))) == options
    assert parse(options.to_strings()) == options


def test_no_request_can_name_a_local_file():
    paths = {"schedules": "a.json", "samples": "a.npz", "constants": {"w": "w.npy"}}
    assert parse({**paths, "constants": "w=w.npy"}) == Options.from_json(paths) == Options()
    assert "a.json" not in json.dumps(Options(schedules=Path("a.json")).to_json())


@pytest.mark.parametrize(
    ("name", "text", "says"),
    [
        ("trials", "-1", "whole number"),
        ("trials", "100001", "100,000"),
        ("minutes", "nan", "above 0"),
        ("dim", "n", "NAME=VALUE"),
        ("dim", "n=", "needs a size"),
        ("dim", "n=1x8", "input shape"),
        ("dim", "a=1,2,3,4,5\nb=1,2,3,4", "20 combinations"),
        ("dim", "n=512..1", "1..512"),
        ("dim", "n=..512", "not a range"),
        ("dim", "n=1..8,16", "not a range"),
        ("dim", "n=1..1,024", "not a range"),
        ("dim", "n=1:512:8", "not a range"),
        ("dim", "n=1..3000000000", "2,147,483,647"),
        ("dim", "n=-1", "whole number"),
        ("dim", "n=auto", "whole number"),
        ("dim", "n=m/2", "not a formula"),
        ("dim", "a=b+1 b=a-1", "follows from itself"),
        ("state", "past_*", "past_*=present_*"),
        ("state", "past=", "needs the outputs"),
        ("state", "past_*=present", "same number of *"),
        ("shape", "x=1\nx=2", "twice"),
        ("args", "open('x')", "numbers, words"),
        ("args", "1], [2", "numbers, words"),
        ("args", "1] + [2", "numbers, words"),
        ("prefix", "a;b", "C name"),
        ("function", "f" * 9000, "limit"),
        ("function", "a\0b", "not text"),
    ],
)
def test_a_wrong_value_names_its_option(name, text, says):
    with pytest.raises(OptionError) as raised:
        parse({name: text, "threads": "0"})
    assert says in raised.value.problems[name]
    assert "--threads" in str(raised.value)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.sampled_from([spec.name for spec in SPECS]), st.text("01x,=n (-.)'\n[]e*+", max_size=12))
def test_any_text_is_read_or_refused(name, text):
    try:
        options = parse({name: text})
    except OptionError as error:
        assert list(error.problems) == [name]
    else:
        assert Options.from_json(json.loads(json.dumps(options.to_json()))) == options


@pytest.mark.parametrize(
    "typed", ["1X128", "1×128", "1 x 128", "1*128", "[1, 128]", "(1,128)", "(1, 128,)", "1，128", "１x１２８"]
)
def test_a_shape_reads_as_people_type_it(typed):
    assert parse({"shape": f"x={typed}"}).shapes == {"x": (1, 128)}
    for between in (",", ", ", " ", "; ", " --shape "):
        assert parse({"shape": f"x={typed}{between}x2={typed}"}).shapes == {"x": (1, 128), "x2": (1, 128)}


@pytest.mark.parametrize("typed", ['{"in:0": [1, 3], "b": (2,)}', "in:0:[1,3] b:[2]", "in:0 = 1x3,b = 2"])
def test_shapes_read_as_tvms_scripts_and_tvmc_have_them(typed):
    assert parse({"shape": typed}).shapes == {"in:0": (1, 3), "b": (2,)}


@pytest.mark.parametrize("typed", ["batch=1,8,seq=128", "batch = 1, 8, seq = 128", "--dim batch=[1,8] --dim seq=128"])
def test_dimensions_may_share_a_line(typed):
    assert parse({"dim": typed}).dims == {"batch": (1, 8), "seq": (128,)}


@pytest.mark.parametrize("typed", ["1..512", "1...512", "1 .. 512", "1-512", "1–512", "1:512", "[1..512]", "1 to 512"])
def test_a_range_reads_as_people_type_it(typed):
    for between in (",", ", ", " ", "; ", " --dim "):
        options = parse({"dim": between.join([f"n={typed}", "t=max(n, 2) + m", "k=1,8", f"m={typed}", "one=5..5"])})
        assert options.ranges == {"n": (1, 512), "m": (1, 512)}
        assert (options.dims, options.formulas) == ({"k": (1, 8), "one": (5,)}, {"t": "max(n, 2) + m"})


@pytest.mark.parametrize("typed", ["a.*=b.* h=g", "'a.*=b.*'\n'h=g'", "a.* = b.*, h = g"])
def test_state_reads_as_people_type_it(typed):
    assert parse({"state": typed}).state == {"a.*": "b.*", "h": "g"}


def test_a_fix_replaces_a_size_with_a_range_and_adds_state():
    given = parse({"dim": "n=4 m=1..8 t=n+m", "state": "h=g"}).to_strings()
    options = parse(with_fix(given, Fix("", {"dim": "n=0..9\nm=2", "state": "a*=b*"})))
    assert (options.dims, options.ranges, options.formulas) == ({"m": (2,)}, {"n": (0, 9)}, {"t": "n+m"})
    assert options.state == {"h": "g", "a*": "b*"}


@pytest.mark.parametrize("given", [{"dim": "batch=1,024"}, {"shape": "x=1,024"}, {"shape": "x=8x1,500"}])
def test_a_comma_inside_a_size_is_refused_with_an_example(given):
    with pytest.raises(OptionError, match=r"would separate two sizes; write .*1024"):
        parse(given)


def test_counts_and_words_read_as_people_type_them():
    options = parse({"trials": "1,000", "precision": "FP16", "exclude": "Winograd"})
    assert (options.trials, options.precision, options.exclude) == (1000, "fp16", ("winograd",))
