"""Reads a TVM script into workloads."""

import ast
import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from threading import Lock
from typing import Any

from compiler.findings import (
    Action,
    Code,
    Finding,
    Fix,
    Origin,
    Rejected,
    UsageError,
    errors,
    finding,
)
from compiler.frontend import fixes, ladder, listing
from compiler.frontend.primitives import script as primitives
from compiler.frontend.reading import Question, Reading, Signature
from compiler.frontend.script import command_line, drivers, networks, offers, ranges, syntax, versions
from compiler.frontend.script.interpreter import Interpreter
from compiler.frontend.script.selection import NoWorkload, Selector, Unanswered, fingerprint, unique
from compiler.frontend.script.session import Offer, OutOfSteps, Session
from compiler.frontend.script.template import Config
from compiler.frontend.script.values import MAX_SECONDS, MAX_STEPS, Dim, Failure
from compiler.ir import formula
from compiler.ir.blocks import BlockProgram
from compiler.ir.manual import ManualSchedule, Template
from compiler.ir.sizes import Undecided
from compiler.ir.tensor import Tensor, Workload, topological
from compiler.options import Options
from compiler.targets.profiles import parse_target

MAX_FINDINGS = 20
PROBE_SIZES = (3, 4099)  # a workload that is the same with a dimension at these sizes does not use it
MAX_PROBED_STEPS = 1_000_000  # of all such readings together
_instantiating = Lock()


def read(text: str, options: Options) -> Reading:
    try:
        tree = syntax.parse(text)
    except Rejected as rejected:
        return Reading("definition", findings=rejected.findings)
    variants = [dict(zip(options.dims, sizes)) for sizes in itertools.product(*options.dims.values())]
    if refusal := ranges.own_schedule_refusal(options):
        return Reading("definition", findings=(refusal,))
    formulas, largest = _formulas(options), {name: most for name, (_, most) in options.ranges.items()}
    readings = []
    for sizes in variants:
        readings.append(_read_once(text, tree, options, ladder.Rung(sizes | largest, {}, formulas).sizes))
        if not readings[-1].ready:
            return readings[-1]
    findings = dict.fromkeys(found for reading in readings for found in reading.findings)
    reading = replace(readings[0], workloads=tuple(r.workloads[0] for r in readings), findings=tuple(findings))
    if not (options.ranges or options.state):
        return reading
    planned = ladder.rungs(variants, options.ranges, formulas, options.target)
    return ranges.read(
        reading, planned, options, partial(_read_once, text, tree, options, inputs=[x.name for x in reading.inputs])
    )


def _formulas(options: Options) -> dict[str, formula.Formula]:
    return ladder.derived((), (), options.formulas)[0]


def _read_once(
    text: str, tree: syntax.Syntax, options: Options, sizes: Mapping[str, int], inputs: Sequence[str] = ()
) -> Reading:
    """The arguments are the workload's function's if it can take them, and otherwise the script's command line."""
    reading = (reader := _Reader(text, tree, options, sizes, inputs=inputs)).read()
    if options.args is None or not reader.session.argv_reads:
        return reading
    if reading.ready or any(question.option == "dim" for question in reading.questions):
        message = "the arguments went to the workload's function, and not to the script's command line"
        note = finding(Code.AMBIGUOUS, message, "Check that they are in its order.", Origin(reader.line), "note")
        return replace(reading, findings=(*reading.findings, note))
    return _Reader(text, tree, options, sizes, command_line=True, inputs=inputs).read()


class _Reader:
    """Reads the script once, with an int or a Size for each dimension."""

    def __init__(
        self,
        text: str,
        tree: syntax.Syntax,
        options: Options,
        sizes: Mapping[str, int],
        command_line: bool = False,
        inputs: Sequence[str] = (),
    ) -> None:
        """`inputs` names those that other sizes need, which stay inputs even if these sizes do not."""
        self.inputs = inputs
        self.text, self.tree, self.options, self.command_line = text, tree, options, command_line
        argv = tuple(map(str, options.args or ())) if command_line else ()
        self.session = Session(
            replace(options, args=None) if argv else options, sizes, versions.shown(tree.whole), argv
        )
        self.interpreter = Interpreter(self.session, tree)
        self.selector: Selector | None = None
        self.line = 1  # of the workload that was chosen

    def _again(self, sizes: Mapping[str, int]) -> "_Reader":
        return _Reader(
            self.text, self.tree, self.options, {**self.session.sizes, **sizes}, self.command_line, self.inputs
        )

    def choose(self) -> Offer:
        self.interpreter.module(self.tree.script)
        primitives.apply_traces(self.interpreter.functions)
        self.selector = Selector(self.interpreter)
        return self.selector.select()

    def read(self) -> Reading:
        with self.session.active():
            try:
                reading = self._describe(self.choose())
            except Unanswered as unanswered:
                reading = Reading("", findings=unanswered.findings, questions=(unanswered.question,))
            except (Rejected, Failure, OutOfSteps, RecursionError) as error:
                reading = self._refusal(error)
            except Undecided as undecided:
                raise ranges.Unsettled(undecided, self.session.line) from None
            self._check_settled(reading)
            if reading.format:  # read again, with the sizes that --shape gives
                return reading
            self._notice_variables()
        found = list(dict.fromkeys([*reading.findings, *self._left_out(reading)]))[:MAX_FINDINGS]
        found += self._remarks(not errors(reading.findings))
        return replace(
            reading,
            format="relay" if self.session.relay else "definition",
            findings=tuple(found),
            choices=self.selector.choices if self.selector else (),
            suggested={key: value for key, (value, _) in self.session.suggested.items()},
            schedule_line=self.session.schedule_line,
        )

    def _check_settled(self, reading: Reading) -> None:
        """Raises Unsettled, unless only driver code needed one size of a range."""
        for line, undecided in self.session.undecided.items():
            if found := next((one for one in reading.findings if str(undecided) in one.message), None):
                raise ranges.Unsettled(self.session.undecided.get(found.line or line, undecided), found.line or line)

    def _refusal(self, error: Exception) -> Reading:
        found = self._findings(error)
        if wanted := next((one for one in found if one.fix and one.fix.label == command_line.GIVE), None):
            fix = Fix(command_line.GIVE, {"args": ",".join(["32"] * self.session.argv_count)}, Action.ASK)
            question = Question("args", "the script", "its command line")
            return Reading("", findings=(wanted.advised(wanted.advice, fix),), questions=(question,))
        if isinstance(error, NoWorkload) and (cause := self._network or next(iter(self.tree.broken), None)):
            return Reading("", findings=(cause,))
        if isinstance(error, NoWorkload) and not self.session.failures and (cause := networks.unread(self.tree.script)):
            return Reading("", findings=(cause,))
        return Reading("", findings=found)

    @cached_property
    def _network(self) -> Finding | None:
        return networks.loaded(self.tree.whole, self.session.skipped)

    def _left_out(self, reading: Reading) -> Iterator[Finding]:
        """Warnings of what the user may have meant, and that was not read."""
        for found in self.tree.broken[:5]:
            if found not in reading.findings:
                yield replace(found, severity="warning", message=f"this cell is left out: {found.message}")
        if self._network and self._network not in reading.findings:
            yield replace(self._network, severity="warning")

    def _findings(self, error: Exception) -> tuple[Finding, ...]:
        if isinstance(error, Rejected):
            return error.findings
        if isinstance(error, Failure):
            return (replace(error.finding, line=error.line or self.session.line),)
        message = f"reading the script takes too long; the limit is {MAX_STEPS:,} steps or {MAX_SECONDS} seconds"
        message = "the script is nested too deeply to read" if isinstance(error, RecursionError) else message
        hint = "Check that its loops and recursion end. Loops over elements belong in te.compute."
        return (finding(Code.LIMIT, message, hint, Origin(self.session.line)),)

    def _describe(self, offer: Offer) -> Reading:
        self.line = offer.line or 1
        if offer.target and self.session.keeps_schedule:  # each of a script's schedules may be for another
            self.session.suggested["target"] = offer.target
        inputs, outputs = offers.signature(offer.tensors)
        if len(inputs) < len(self.inputs):
            named = {x.name: x for x in (*self.session.declared, *inputs)}
            inputs = [named[name] for name in self.inputs if name in named]
        outputs = outputs if offer.config else offers.stored(offer, outputs)  # a template's points must agree on them
        offer = replace(offer, dims=self._used_dims(offer))
        names = unique([x.name for x in inputs + outputs])
        declared = {name: self.session.declared.get(x, x.shape) for name, x in zip(names, inputs)}
        if sizes := self._sizes_from_shapes(declared, offer):
            return self._again(sizes).read()
        types = [x.dtype.value for x in inputs]
        if offer.dims:
            shown = [tuple(_shown(size, offer.dims) for size in shape) for shape in declared.values()]
            formulas = _formulas(self.options)
            behind = {one: line for name, line in offer.dims.items() for one in ladder.sources([name], formulas)}
            wanted = {name: line for name, line in behind.items() if name not in self.session.sizes}
            return _asking(wanted, tuple(map(Signature, declared, types, shown)))
        template = self.session.keeps_schedule and offer.config is not None and bool(offer.config.space)
        # One failing point does not condemn a template.
        offers.check(offer, outputs, self.session.keeps_schedule and not template)
        manual = self._manual(offer, inputs, outputs) if self.session.keeps_schedule else None
        dims = {name: size for name, size in self.session.sizes.items() if name in self.options.dims}
        workload = Workload(offer.name, tuple(inputs), tuple(outputs), tuple(names[len(inputs) :]), dims, manual)
        made = [
            self.session.made_by[x] for x in topological(outputs) if x in self.session.made_by and x.body is not None
        ]
        return Reading(
            "",
            workloads=(_renamed(workload, names),),
            findings=() if template else tuple(map(_as_warning, offer.failures)),
            inputs=tuple(map(Signature.of, inputs, names)),
            outputs=tuple(map(Signature.of, outputs, workload.output_names)),
            operators=dict(Counter(made)),
        )

    def _used_dims(self, offer: Offer) -> dict[str, int]:
        """Those without a size that the workload depends on. Arithmetic hides which, so other sizes are tried."""
        shapes = [self.session.declared.get(x, ()) for x in offers.signature(offer.tensors)[0]]
        evident = {size.name for shape in shapes for size in shape if isinstance(size, Dim)}
        doubted = [name for name in offer.dims if name not in evident]
        if not doubted:
            return offer.dims
        own, left = fingerprint(offer), MAX_PROBED_STEPS // (self.session.steps + 10_000)
        unused: list[str] = []
        for group in [doubted, *([name] for name in doubted)][: left // len(PROBE_SIZES)]:
            trying = [*unused, *group]
            # Each has a size of its own, or the difference of two would go unseen.
            probes = [{name: size + 2 * n for n, name in enumerate(trying)} for size in PROBE_SIZES]
            if set(group) - set(unused) and all(self._again(sizes)._outline() == own for sizes in probes):
                unused = trying
        return {name: line for name, line in offer.dims.items() if name not in unused}

    def _outline(self) -> Any:
        with self.session.active(), suppress(Rejected, Failure, OutOfSteps, RecursionError, Undecided):
            return fingerprint(self.choose())

    def _sizes_from_shapes(self, declared: Mapping[str, tuple[int, ...]], offer: Offer) -> dict[str, int]:
        """The dimensions that --shape settles. Raises Rejected if it, or --dim, does not fit the file."""
        origin, sizes = Origin(offer.line or 1), dict[str, int]()
        if not declared:
            return {}
        known = {*self.session.dim_names, *ladder.sources(self.session.dim_names, _formulas(self.options))}
        if strays := [name for name in self.options.dimensions if name not in known]:
            hint = f"Its dimensions are: {', '.join(self.session.dim_names) or 'none; te.var declares one'}."
            raise Rejected(
                finding(Code.INVALID, f"the file has no dimension {strays[0]}", hint, origin, fix=fixes.CLEAR_DIMS)
            )
        for name, shape in self.options.shapes.items():
            if name not in declared:
                hint = f"Its inputs are: {', '.join(list(declared)[:20])}."
                raise Rejected(
                    finding(Code.INVALID, f"the workload has no input {name}", hint, origin, fix=fixes.CLEAR_SHAPES)
                )
            open_sizes = zip(declared[name], shape)
            sizes.update({old.name: new for old, new in open_sizes if isinstance(old, Dim) and old.name in offer.dims})
        for name, shape in self.options.shapes.items():
            if declared[name] != shape and not offer.dims:
                hint = 'Only sizes declared with te.var("n") can be set; change the others in the file.'
                message = f"{name} is given the shape {shape}, but it is {declared[name]}"
                raise Rejected(finding(Code.INVALID, message, hint, origin, fix=fixes.CLEAR_SHAPES))
        return sizes

    def _manual(self, offer: Offer, inputs: list[Tensor], outputs: list[Tensor]) -> Any:
        if isinstance(offer.schedule, BlockProgram):
            return primitives.for_workload(offer.schedule, inputs, outputs)
        if offer.config is not None and offer.config.space:
            options = json.dumps(replace(self.options, dims={}).to_json() | {"command_line": self.command_line})
            sizes, line = tuple(self.session.sizes.items()), offer.function.node.lineno
            digest = hashlib.sha256(
                repr([ast.dump(self.tree.whole), offer.name, self.options.args]).encode()
            ).hexdigest()
            return Template(tuple(inputs), offer.config.space, digest, self.text, options, sizes, line)
        return offers.plan_of(offer, inputs, outputs)

    def _notice_variables(self) -> None:
        """Settings that the script keeps in variables, for driver code that was never reached."""
        for settings in (self.interpreter.globals.names, *self.interpreter.globals.names.values()):
            if isinstance(settings, dict):
                drivers.notice(**{key: settings[key] for key in ("target", *drivers.TRIAL_NAMES) if key in settings})

    def _remarks(self, succeeded: bool) -> list[Finding]:
        session, remarks = self.session, list(self.session.remarks)[:MAX_FINDINGS]
        if not succeeded:  # another version's reading may be why
            return [remark for remark in remarks if remark.code is Code.AMBIGUOUS]
        if lines := sorted(session.skipped):
            plural = "s" * (len(lines) > 1)
            # The lines of a listing are not the user's.
            where = (
                f"{len(lines)} line{plural} from here on"
                if listing.recognises(self.text)
                else f"line{plural} {_ranges(lines)}"
            )
            message = f"driver code was skipped, on {where}"
            hint = "The script is read, not run; the computation does not depend on these lines."
            remarks.append(finding(Code.SKIPPED, message, hint, Origin(lines[0]), "note"))
        if "target" in session.suggested:
            text, line = session.suggested["target"]
            try:
                notes = parse_target(text)[1]
            except UsageError:
                message = f"the script's target {text!r} is not known"
                fix = Fix("Choose a target", {"target": "cpu"}, Action.ASK)
                notes = [finding(Code.IGNORED, message, "Choose a target.", severity="note", fix=fix)]
            remarks += [replace(note, line=line) for note in notes]
        return remarks


def _as_warning(found: Finding) -> Finding:
    return replace(found, severity="warning", message=f"skipped, since the workload does not need it: {found.message}")


def _ranges(lines: list[int]) -> str:
    runs = [[line for _, line in run] for _, run in itertools.groupby(enumerate(lines), lambda pair: pair[1] - pair[0])]
    words = [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs]
    return ", ".join(words[:12]) + (" and more" if words[12:] else "")


def _shown(size: int, unsized: Mapping[str, int]) -> int | str:
    return size.name if isinstance(size, Dim) and size.name in unsized else int(size)


def _asking(dims: Mapping[str, int], inputs: tuple[Signature, ...]) -> Reading:
    findings, questions = [], []
    for name, line in list(dims.items())[:MAX_FINDINGS]:
        message, hint = (
            f"the dimension {name} has no size",
            "Give it one size, several as in 1,8, or a range as in 1..512.",
        )
        findings.append(finding(Code.UNBOUND_DIMENSION, message, hint, Origin(line), fix=fixes.set_dim(name)))
        questions.append(Question("dim", name, ", ".join(x.name for x in inputs if name in (x.shape or ()))))
    return Reading("", findings=tuple(findings), questions=tuple(questions), inputs=inputs)


def _renamed(workload: Workload, names: list[str]) -> Workload:
    # Tensors are compared by identity and these are not shared yet, so a name can still be settled in place.
    for x, name in zip(workload.inputs, names):
        object.__setattr__(x, "name", name)
    return workload


@lru_cache(maxsize=8)
def _reopened(text: str, options: str, sizes: tuple[tuple[str, int], ...]) -> tuple[_Reader, Offer]:
    stored = json.loads(options)
    as_command_line = stored.pop("command_line", False)
    reader = _Reader(text, syntax.parse(text), Options.from_json(stored), dict(sizes), as_command_line)
    with reader.session.active():
        return reader, reader.choose()


def instantiate(template: Template, knobs: Mapping[str, Any]) -> ManualSchedule:
    """One point of a template. Raises Rejected if the script fails there."""
    with _instantiating:
        reader, offer = _reopened(template.source, template.options, template.sizes)
        session = reader.session
        assert reader.selector is not None
        tables: list[dict[Any, Any]] = [session.declared, session.operations, session.axes, session.made_by]
        tables.append(session.scheduled)
        kept = [(table, dict(table)) for table in tables]
        session.depths, session.returned = {}, []
        with session.active():
            try:
                point = reader.selector.instance(offer, Config(knobs))
                inputs, outputs = offers.signature(point.tensors)
                offers.check(point, outputs, with_schedule=True)
                return offers.plan_of(point, inputs, outputs)
            except (Failure, OutOfSteps, RecursionError) as error:
                raise Rejected(reader._findings(error)) from None
            finally:
                for table, entries in kept:
                    table.clear()
                    table.update(entries)
