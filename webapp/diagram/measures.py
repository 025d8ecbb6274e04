"""What the last check measured, by node, and the shades that stand for it."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

from compiler.frontend.reading import ModelNode
from compiler.report import CallTime, TensorReport
from webapp.units import error_text, share_text

# The least value of each shade. They are fixed, so that a colour means the same in every view and every run.
STEPS = {"time": (0.001, 0.01, 0.03, 0.1, 0.3), "error": (1e-6, 1e-5, 1e-4, 1e-3, 1e-2)}


@dataclass(frozen=True)
class Shade:
    level: str = "0"  # up to 5, "overflow" or "fell-back"
    text: str = ""
    detail: str = ""  # takes the place of a box's second line


class Measures:
    """A kernel call computes several nodes. Its time counts for its main node, so that shares add up to the whole.

    `hosts` names the drawn node that stands for each merged one.
    """

    def __init__(
        self,
        nodes: Iterable[ModelNode],
        profile: Sequence[CallTime],
        tensors: Sequence[TensorReport],
        hosts: Mapping[str, str] = MappingProxyType({}),
    ) -> None:
        drawn = {node.name for node in nodes}
        self.total_ms = sum(call.ms for call in profile)
        self.calls: dict[str, list[CallTime]] = defaultdict(list)
        self.own_ms: dict[str, float] = defaultdict(float)
        for call in profile:
            names = [name for name in dict.fromkeys(call.nodes) if name in drawn]
            merged = [name for name in dict.fromkeys(call.nodes) if name in hosts]
            names = names or [hosts[name] for name in merged[:1]]
            for name in names + merged:
                self.calls[name].append(call)
            if names:
                self.own_ms[names[0]] += call.ms
        for name, host in hosts.items():  # A host may have been folded into its quantising.
            if name in self.calls and host not in self.calls:
                self.calls[host] = self.calls[name][:1]
        self.errors: dict[str, float] = {}
        for tensor in tensors:
            if tensor.error is not None:
                node = hosts.get(tensor.node, tensor.node)
                self.errors[node] = max(tensor.error, self.errors.get(node, 0))
        self.overflowing = dict.fromkeys(hosts.get(tensor.node, tensor.node) for tensor in tensors if tensor.overflows)
        self.first_overflow = next((tensor for tensor in tensors if tensor.overflows), None)
        self.kinds = [kind for kind, known in (("time", self.total_ms), ("error", tensors)) if known]

    def shade(self, kind: str, names: Sequence[str]) -> Shade:
        """Of one node or of a block: the sum of the times, or the largest error."""
        if kind == "time":
            if own := sum(self.own_ms.get(name, 0) for name in names):
                return Shade(_level(kind, own / self.total_ms), share_text(own / self.total_ms))
            fused = [call.ms for name in names for call in self.calls.get(name, ())]
            return Shade(_level(kind, max(fused) / self.total_ms), "fused") if fused else Shade()
        if kind == "error" and not self.overflowing.keys().isdisjoint(names):
            return Shade("overflow", "overflows")
        if kind == "error" and (errors := [self.errors[name] for name in names if name in self.errors]):
            return Shade(_level(kind, max(errors)), error_text(max(errors)))
        return Shade()

    def worst(self, kind: str, count: int) -> list[str]:
        """The nodes that take longest, or whose errors are largest, after those that overflow."""
        errors = dict.fromkeys(self.overflowing, math.inf)
        errors |= {name: error for name, error in self.errors.items() if name not in errors}
        values = {"time": self.own_ms, "error": errors}.get(kind, {})
        return sorted((name for name in values if values[name]), key=lambda name: -values[name])[:count]


def legend(kind: str) -> list[Shade]:
    text = share_text if kind == "time" else error_text
    steps = [Shade(str(n), text(step).replace(".0", "")) for n, step in enumerate(STEPS.get(kind, ()), 1)]
    return [*steps, Shade("overflow", "overflows")] if kind == "error" else steps


def _level(kind: str, value: float) -> str:
    return str(bisect_right(STEPS[kind], value))
