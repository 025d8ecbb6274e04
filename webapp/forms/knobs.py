"""A schedule as the fields of a form, which are also the query of its link: `family`, and `knob.NAME` as JSON."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from django.core.exceptions import BadRequest
from django.http import QueryDict

from compiler import schedule as schedules
from compiler.ir.unfused import Computation
from compiler.schedule import Schedule, separate
from compiler.targets import Target
from tasks.storable import storable

PREFIX = "knob."
LONGEST_VALUE = 200


@dataclass(frozen=True)
class Knob:
    name: str
    value: str
    options: list[tuple[str, str]]
    changed: bool


def read(fields: QueryDict, base: Schedule, kind: str) -> Schedule | None:
    """`base` as the form has edited it; None for the default of a target of this `kind`.

    `knobs_of` says what the knobs in the form were drawn for. After a change of family or of kind of device, they mean
    nothing.
    """
    family = fields.get("family", "")
    drawn_kind, _, drawn_family = fields.get("knobs_of", f"{kind}:{family}").partition(":")
    if drawn_kind != kind:
        return None
    given = {name.removeprefix(PREFIX): str(text) for name, text in fields.items() if name.startswith(PREFIX)}
    knobs = {name: _value(name, text) for name, text in given.items()} if drawn_family == family else {}
    return replace(base, family=family, knobs=knobs)


def _value(name: str, text: str) -> Any:
    try:
        return storable(json.loads(text[:LONGEST_VALUE]))
    except ValueError:
        raise BadRequest(f"The value of the knob {name[:40]} is not JSON.") from None


def fitted(edit: Schedule, changed: str, kernel: Computation, target: Target) -> Schedule:
    """Knobs depend on each other, so after a change to the field `changed` the others follow as little as they must.

    A combination that exists but is over a limit stays: its report is what the user wants to see.
    """
    if links := separate.links_of(kernel, edit, target):
        number, _, name = changed.removeprefix(PREFIX).partition(".")
        own = [
            _link_fitted(one, name, link, target) if str(n) == number else one for n, (link, one) in enumerate(links)
        ]
        return separate.joined(kernel, target, own) if edit.knobs else edit
    record = schedules.applied(kernel, edit, target)
    exists = any(candidate.schedule == record for candidate in schedules.candidates(kernel, target))
    if exists or not edit.knobs or edit.family == "manual":
        return edit
    name = changed.removeprefix(PREFIX)
    close = (one for one in schedules.nearest(kernel, record, target) if one.knobs.get(name) == edit.knobs.get(name))
    return next(close, edit)


def _link_fitted(edit: Schedule, changed: str, kernel: Computation, target: Target) -> Schedule:
    """Under another family, the link's knobs mean nothing."""
    return replace(edit, knobs={}) if changed == "family" else fitted(edit, changed, kernel, target)


def _editable(schedule: Schedule) -> dict[str, Any]:
    """A hand-written schedule's record also spells out its primitives. Inspection fills in what a form leaves out."""
    return {name: value for name, value in schedule.knobs.items() if name != "primitives"}


def as_fields(schedule: Schedule) -> dict[str, str]:
    return {"family": schedule.family, **{PREFIX + name: json.dumps(v) for name, v in _editable(schedule).items()}}


def controls(schedule: Schedule, choices: Mapping[str, list[Any]], base: Schedule) -> list[Knob]:
    """One menu a knob, holding the family's values and the current one. `base` is what the edit started from."""
    knobs = []
    for name, current in _editable(schedule).items():
        values = {json.dumps(value): value for value in [*choices.get(name, ()), current]}
        options = [(text, (value or "none") if isinstance(value, str) else text) for text, value in values.items()]
        changed = base.family == schedule.family and json.dumps(base.knobs.get(name)) != json.dumps(current)
        knobs.append(Knob(name, json.dumps(current), options, changed))
    return knobs
