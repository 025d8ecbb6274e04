"""The filters and small tags that templates are written with."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from django import template
from django.template.context import RequestContext
from django.urls import reverse
from django.utils import timezone
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString

from compiler.findings import Finding
from compiler.frontend.reading import Reading, Signature
from tasks import figures, standing
from tasks.models import Run
from webapp import discussion, findings, units
from webapp.access import Request

register = template.Library()

for _format in (units.duration, units.size, units.speedup, units.gflops, units.percent, units.amount):
    register.filter(_format)
register.filter(units.number)
register.filter(units.shape)
register.filter(units.error_text)
register.filter(units.tensor_bytes)
register.filter(units.held_bytes)
register.filter(discussion.place)
register.filter("figures", figures.of)
register.simple_tag(findings.node_url)

# The first part of a path, where it differs from the section of the main navigation that holds the page.
SECTIONS = {"": "runs", "tasks": "runs", "failures": "inbox"}


@register.filter
def may(request: Request, role: str) -> bool:
    return request.membership.allows(role)


@register.filter
def ago(moment: datetime | None) -> str:
    if not moment:
        return "never"
    seconds = int((timezone.now() - moment).total_seconds())
    if seconds < 60:
        text = "just now"
    elif seconds < 86400:
        text = f"{seconds // 60} min ago" if seconds < 3600 else f"{seconds // 3600} h ago"
    else:
        text = f"{moment.day} {moment:%b %Y}"
    exact = f"{moment:%Y-%m-%d %H:%M:%S} UTC"
    return format_html('<time class="nowrap" datetime="{}" title="{}">{}</time>', moment.isoformat(), exact, text)


@register.filter
def words(name: str) -> str:
    """A name such as `shared-memory` or `target_host`, as a label."""
    return re.sub("[-_]", " ", name).capitalize()


@register.filter
def badge(state: str) -> SafeString:
    return format_html('<span class="badge is-{}">{}</span>', state, state.capitalize())


@register.filter
def run_badge(run: Run) -> SafeString:
    """Its state, and then what is amiss with its artifact."""
    return format_html("{}{}", status_badge(run), caveats(run))


@register.filter
def status_badge(run: Run) -> SafeString:
    now = run.standing or standing.of(run)
    tone = "warning" if run.active and now.waiting else "queued" if now.status == "queued" else run.state
    return format_html('<span class="badge is-{}">{}</span>', tone, now.label)


@register.filter
def caveats(run: Run) -> SafeString:
    now = run.standing or standing.of(run)
    labels = [("Out of date",)] * now.out_of_date + [("Never run",)] * now.never_run
    return format_html_join("", ' <span class="badge is-warning">{}</span>', labels)


@register.filter
def chips(values: Mapping[str, Any]) -> SafeString:
    """Names with their values: knobs, counts, options."""
    items = format_html_join(" ", '<span class="chip">{} <b>{}</b></span>', (values or {}).items())
    return format_html('<span class="chips">{}</span>', items)


@register.filter
def state(signature: Reading | Mapping[str, Any]) -> Sequence[Any]:
    """The tensors that the context keeps, of a reading or a manifest."""
    return [x for x in signature.inputs if x.state] if isinstance(signature, Reading) else signature.get("state", ())


@register.filter
def extents(port: Signature | Mapping[str, Any]) -> list[str]:
    """Each as a factor of a product: a formula is in brackets."""
    sizes = port.shape or () if isinstance(port, Signature) else port.get("extents", port["shape"])
    return ["?" if size is None else f"({size})" if " " in str(size) else str(size) for size in sizes]


@register.filter
def progress(run: Run) -> float:
    """How much of its budget a run has used, from 0 to 1."""
    by_trials = run.trial_count / run.trial_budget if run.trial_budget else 0
    return max(by_trials, run.seconds_spent / run.seconds_budget if run.seconds_budget else 0)


@register.simple_tag
def bar(part: float | None, whole: float | None = 1, tone: str = "") -> SafeString:
    """An SVG, because the content security policy allows no inline style to set a width."""
    share = min((part or 0) / whole, 1) if whole else float(bool(part))
    return format_html(
        '<svg class="bar is-{}" role="img" aria-label="{}"><rect width="{}%" height="100%" rx="3"/></svg>',
        tone or "neutral",
        units.percent(share),
        round(max(share, 0.01 if part else 0) * 100, 1),
    )


@register.simple_tag
def acts_on(value: object) -> SafeString:
    """In a form, names what its action is meant for, so that it is refused once the page is out of date."""
    return format_html('<input type="hidden" name="seen" value="{}">', value)


@register.simple_tag(takes_context=True)
def fix_button(context: RequestContext, finding: Finding) -> findings.Button | None:
    """A page offers fixes by giving `fixable`, the run that they would apply to, or `typed`, its form's options."""
    run = context.get("fixable")
    return findings.button(finding, run if run and may(context["request"], "member") else None, context.get("typed"))


def _link(href: str, label: str, current: bool, count: int = 0) -> SafeString:
    number = format_html('<span class="count">{}</span>', f"{count:,}") if count else ""
    attribute = SafeString(' aria-current="page"' if current else "")
    return format_html('<a href="{}"{}>{}{}</a>', href, attribute, label, number)


@register.simple_tag(takes_context=True)
def section_link(context: RequestContext, name: str, label: str) -> SafeString:
    first = context.request.path.split("/")[1]
    return _link(reverse(name), label, SECTIONS.get(first, first) == name)


@register.simple_tag(takes_context=True)
def tab(context: RequestContext, name: str, pk: int, label: str, count: int = 0) -> SafeString:
    href = reverse(name, args=[pk])
    return _link(href, label, context.request.path == href, count)
