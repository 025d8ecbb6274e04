"""The commands that need no server: check, tune and replay."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from compiler import __version__
from compiler.findings import Finding, Rejected, UsageError, flag
from compiler.options import SPECS, OptionError, Options, assignments, parse
from compiler.report import Report
from compiler.terminal import ProgressBar, print_report, printable

if TYPE_CHECKING:
    from compiler.pipeline import Placement, Prepared, Progress

INTERRUPTED = 130


def add_options(parser: argparse.ArgumentParser) -> None:
    """The options of a run, which `read_options` collects."""
    for spec in SPECS:
        parser.add_argument(flag(spec.name), metavar=spec.metavar, help=spec.help, action="append")
    parser.add_argument("--schedules", metavar="FILE", help="start from these schedules")
    parser.add_argument("--constant", metavar="NAME=FILE.npy", action="append", help="an input known at build time")
    parser.add_argument("--samples", metavar="FILE.npz", help="inputs for the final check, by name")
    parser.add_argument("--json", action="store_true", help="print the report")


def read_options(args: argparse.Namespace) -> Options:
    """Raises UsageError."""
    try:
        constants = assignments("\n".join(args.constant or ()), "weight=weight.npy")
    except ValueError as error:
        raise OptionError({"constant": str(error)}) from None
    return replace(
        parse(vars(args)),
        schedules=_existing(args.schedules) if args.schedules else None,
        constants={name: _existing(path) for name, path in constants.items()},
        samples=_existing(args.samples) if args.samples else None,
    )


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    """Each sets `args.run`, which takes the arguments and returns the exit status, or raises UsageError."""
    for name, run, summary in (
        ("check", _check, "read, lower and verify a workload; runs nothing"),
        ("tune", _tune, "tune a workload on this machine and write its artifact"),
    ):
        parser = commands.add_parser(name, help=summary, description=summary)
        parser.add_argument("file", metavar="FILE", help="a definition or a model")
        add_options(parser)
        parser.set_defaults(run=run)
    parser.add_argument("--out", metavar="DIR", required=True, type=Path, help="where the artifact goes")

    summary = "measure one trial again, from its reproducer"
    parser = commands.add_parser("replay", help=summary, description=summary)
    parser.add_argument("reproducer", metavar="REPRODUCER", help="downloaded from the trial's page")
    parser.add_argument("file", metavar="FILE", help="the upload that the trial came from")
    parser.add_argument("--constant", metavar="NAME=FILE.npy", action="append", help="as in the run")
    parser.add_argument("--json", action="store_true", help="print the trial")
    parser.set_defaults(run=_replay, schedules=None, samples=None)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("tuneyard", description="Checks, tunes and builds tensor workloads.")
    parser.add_argument("--version", action="version", version=f"tuneyard {__version__}")
    add_commands(parser.add_subparsers(metavar="COMMAND", required=True))
    args = parser.parse_args(argv)
    try:
        return int(args.run(args))
    except UsageError as error:
        print(f"tuneyard: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return INTERRUPTED


def _existing(name: str) -> Path:
    path = Path(name)
    if not os.path.exists(path):
        raise UsageError(f"{name} does not exist.")
    if not os.access(path, os.R_OK):
        raise UsageError(f"{name} cannot be read: permission denied.")
    return path


def _finish(report: Report, args: argparse.Namespace) -> int:
    if args.json:
        print(json.dumps(report.to_json(), indent=2))
    else:
        print_report(report, args.file)
    return 0 if report.ok else 1


def _check(args: argparse.Namespace) -> int:
    from compiler import pipeline

    return _finish(pipeline.check(_existing(args.file), read_options(args)), args)


def _tune(args: argparse.Namespace) -> int:
    from compiler import pipeline
    from compiler.tune import remembered

    path, options = _existing(args.file), read_options(args)
    pipeline.check_destination(args.out, options)
    asked = options.trials or (options.minutes and options.trials is None)
    placement = pipeline.place(options, must_measure=bool(asked) or (options.trials is None and _real(options)))
    device, folder = placement.device, remembered.default_folder()
    # A profile's best schedules depend on the device that stood in for it.
    memory = device and folder and remembered.Remembered(folder, f"{placement.target.key} {device.target.key}")
    recalls = memory and options.trials != 0
    try:
        prepared = pipeline.prepare(path, options, placement.target, placement.notes)
        if not prepared.ok:
            return _finish(pipeline.unmeasured(prepared), args)
        states, findings = pipeline.starting_states(prepared, memory.get if memory and recalls else lambda key: None)
    except Rejected as rejected:
        return _finish(Report(findings=(*placement.notes, *rejected.findings)), args)

    run = pipeline.LocalRun(prepared.tasks, states)
    trials = pipeline.trial_budget(options, len(prepared.tasks))
    try:
        if device and trials and prepared.tasks:
            with ProgressBar(trials, options.minutes, len(prepared.tasks)) as bar:
                run.tune(placement.target, device, trials, options.minutes, bar.update)
    except KeyboardInterrupt:
        print("Interrupted; building from what was measured. Press Ctrl-C again to quit.", file=sys.stderr)
    finally:
        for task in run.progress:
            # A search that was steered away from the remembered schedule has not shown that it beats it.
            steered = task.state.pinned or task.state.excluded or options.schedules
            if memory and task.best_ms and task.spent > 1 and not (steered and memory.get(task.info.key)):
                memory.put(task.info.key, task.choice[0])
    return _build(prepared, run.progress, placement, findings, args)


def _real(options: Options) -> bool:
    from compiler.targets.profiles import parse_target

    return parse_target(options.target)[0] is None


def _build(
    prepared: "Prepared",
    progress: Sequence["Progress"],
    placement: "Placement",
    findings: Sequence[Finding],
    args: argparse.Namespace,
) -> int:
    from compiler import pipeline

    written = False
    try:
        report = pipeline.build(prepared, progress, args.out, placement.device, findings)
        written = report.ok
    finally:
        if not written and any(task.best_ms for task in progress):
            kept = pipeline.rescue_schedules(progress, placement.target, args.out)
            print(f"What was measured is kept in {kept}; pass it as --schedules.", file=sys.stderr)
    status = _finish(report, args)
    if written and not args.json:
        print(f"Wrote {args.out}, {'run and checked' if report.ran else 'which has never been run'}.")
    return status


def _replay(args: argparse.Namespace) -> int:
    from compiler import pipeline

    try:
        trial = pipeline.replay(_existing(args.reproducer), _existing(args.file), read_options(args).constants)
    except Rejected as rejected:
        return _finish(Report(findings=rejected.findings), args)
    if args.json:
        print(json.dumps(trial.to_json(), indent=2))
    elif trial.ok:
        print(f"The answer is right, in {trial.time_ms:.4g} ms.")
    else:
        print(printable(f"{trial.status} in the {trial.stage} stage: {trial.error}\n{trial.hint}"))
    return 0 if trial.ok else 1
