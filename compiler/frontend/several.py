"""Picks one of a text's workloads, or joins them all into one."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product

from compiler.findings import USE_OUR_SCHEDULES, Action, Code, Finding, Fix, Origin, errors, finding
from compiler.frontend import fixes
from compiler.frontend.reading import Choice, Question, Reading, Signature
from compiler.frontend.script.selection import MAX_CHOICES, unique
from compiler.ir.tensor import Workload
from compiler.options import Options

ALL = "all"


@dataclass(frozen=True)
class Candidate:
    choice: Choice
    read: Callable[[Options], Reading]


def within(read: Callable[[Options], Reading], choices: Sequence[Choice]) -> list[Candidate]:
    """The workloads of a reader that takes their names as the function."""

    def reader(name: str) -> Callable[[Options], Reading]:
        return lambda options: read(replace(options, function=name))

    return [Candidate(choice, reader(choice.name)) for choice in choices]


def read(reader: Callable[[Options], Reading], options: Options) -> Reading:
    """What `reader` gives, with one more choice if it has several."""
    reading = reader(options)
    if len(reading.choices) < 2 or any(choice.name == ALL for choice in reading.choices):
        return reading
    candidates = within(reader, reading.choices)
    if options.function in (None, ALL) and any(question.option == "function" for question in reading.questions):
        return replace(choose(candidates, options, reading.format), suggested=reading.suggested)
    return replace(reading, choices=_choices(candidates))


def choose(candidates: Sequence[Candidate], options: Options, kind: str) -> Reading:
    """`kind` is the format of a reading that only asks which."""
    candidates = candidates[:MAX_CHOICES]
    choices = _choices(candidates)
    named = {choice.name: candidate for choice, candidate in zip(choices, candidates)}
    name = choices[0].name if options.function is None and len(choices) == 1 else options.function
    if name in named or (name == ALL and len(choices) == 1):
        reading = named.get(name, candidates[0]).read(replace(options, function=None))
    elif name == ALL:
        reading = _together(named, options, kind)
    else:
        names = ", ".join(list(named)[:20])
        message = f"the file has {len(named)} workloads: {names}"
        hint = f"Pick one, or {ALL} to tune them together."
        if name is not None:
            message, hint = f"the file has no workload {name[:80]}", f"Its workloads are: {names}."
        fix = Fix("Choose a workload", {"function": choices[0].name}, Action.ASK)
        found = finding(Code.AMBIGUOUS, message, hint, Origin(choices[0].line or 1), fix=fix)
        reading = Reading(kind, findings=(found,), questions=(Question("function", "", names),))
    return replace(reading, choices=choices)


def _choices(candidates: Sequence[Candidate]) -> tuple[Choice, ...]:
    names = unique([candidate.choice.name for candidate in candidates])
    choices = [replace(candidate.choice, name=name) for candidate, name in zip(candidates, names)]
    if len(choices) > 1 and ALL not in names:
        choices.append(Choice(ALL, choices[0].line, f"the {len(choices)} workloads together"))
    return tuple(choices)


def _together(named: dict[str, Candidate], options: Options, kind: str) -> Reading:
    """One workload, whose inputs and outputs have their own workload's name in front."""
    if options.schedule == "own":
        message, hint = "the file's own schedules are built one at a time", "Pick one workload, or use our schedules."
        origin = Origin(next(iter(named.values())).choice.line or 1)
        return Reading(kind, findings=(finding(Code.INVALID, message, hint, origin, fix=USE_OUR_SCHEDULES),))
    if options.ranges or options.formulas or options.state:
        message = "workloads that are built together take only exact sizes, and no ranges, formulas or state"
        fix = Fix("Choose a workload", {"function": next(iter(named))}, Action.ASK)
        found = finding(Code.UNSUPPORTED, message, "Pick one workload, or list the sizes.", Origin(1), fix=fix)
        return Reading(kind, findings=(found,))
    own = {name: _share(options, name) for name in named}
    probes = {name: one.read(own[name]) for name, one in named.items()}
    dims = {name: [q.name for q in probe.questions if q.option == "dim"] for name, probe in probes.items()}
    if problem := _misnamed(options, dims):
        return Reading(kind, findings=(problem,))
    variants = []
    for sizes in product(*options.dims.values()):
        given = {dim: (size,) for dim, size in zip(options.dims, sizes)}
        readings = {
            name: one.read(replace(own[name], dims={dim: given[dim] for dim in dims[name] if dim in given}))
            if options.dims
            else probes[name]
            for name, one in named.items()
        }
        asking = [reading for reading in readings.values() if any(q.option == "dim" for q in reading.questions)]
        ready = {name: reading for name, reading in readings.items() if reading.ready}
        if asking or not ready:
            return (asking or list(readings.values()))[0]
        failed = {name: reading for name, reading in readings.items() if name not in ready}
        if failed and options.dims:  # every size must have the same inputs and outputs
            return next(iter(failed.values()))
        variants.append(ready)
    findings = [found for reading in ready.values() for found in reading.findings if found.severity != "note"]
    findings += [_left_out(name, errors(reading.findings)[0]) for name, reading in failed.items()]
    workloads = [_joined({name: reading.workloads[0] for name, reading in parts.items()}) for parts in variants]
    return Reading(
        next(iter(ready.values())).format,
        workloads=tuple(workloads),
        findings=tuple(dict.fromkeys(findings)),
        inputs=tuple(map(Signature.of, workloads[0].inputs)),
        outputs=tuple(map(Signature.of, workloads[0].outputs, workloads[0].output_names)),
        operators=dict(sum((Counter(reading.operators) for reading in ready.values()), Counter[str]())),
        suggested=next(iter(ready.values())).suggested,
    )


def _share(options: Options, name: str) -> Options:
    shapes = {x.removeprefix(f"{name}."): shape for x, shape in options.shapes.items() if x.startswith(f"{name}.")}
    return replace(options, function=None, shapes=shapes, dims={})


def _misnamed(options: Options, dims: dict[str, list[str]]) -> Finding | None:
    """`dims` has the open dimensions of each workload."""
    known = dict.fromkeys(dim for names in dims.values() for dim in names)
    if strays := [dim for dim in options.dims if dim not in known]:
        message, hint = f"no workload has the dimension {strays[0]}", f"Theirs are: {', '.join(known) or 'none'}."
        return finding(Code.INVALID, message, hint, Origin(1), fix=fixes.CLEAR_DIMS)
    if strays := [x for x in options.shapes if not x.startswith(tuple(f"{name}." for name in dims))]:
        hint = f"Put its workload's name in front, as in {next(iter(dims))}.{strays[0]}."
        return finding(Code.INVALID, f"no input is called {strays[0]}", hint, Origin(1), fix=fixes.CLEAR_SHAPES)
    return None


def _left_out(name: str, why: Finding) -> Finding:
    return replace(why, severity="warning", message=f"{name} is left out: {why.message}")


def _joined(parts: dict[str, Workload]) -> Workload:
    for name, part in parts.items():
        for x in part.inputs:  # each part was read by itself, and nothing else holds its tensors yet
            object.__setattr__(x, "name", f"{name}.{x.name}")
    return Workload(
        ALL,
        tuple(x for part in parts.values() for x in part.inputs),
        tuple(y for part in parts.values() for y in part.outputs),
        tuple(f"{name}.{y}" for name, part in parts.items() for y in part.output_names),
        {dim: size for part in parts.values() for dim, size in part.dims.items()},
    )
