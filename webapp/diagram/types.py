"""The types that a run's kernels compute in, and those that its model's weights have."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from compiler.frontend.reading import ModelNode
from compiler.report import TaskReport
from compiler.tune.progress import calls_at
from webapp import units
from webapp.diagram.measures import Shade

WIDE, STORED_NARROW, NARROW, FELL_BACK = "1", "3", "5", "fell-back"  # levels of shade
LEGEND = (
    Shade(WIDE, "full width"),
    Shade(STORED_NARROW, "stored narrow"),
    Shade(NARROW, "computed narrow"),
    Shade(FELL_BACK, "fell back to floats"),
)
_NARROW_TYPES = ("int8", "uint8", "int16", "uint16", "float16", "bfloat16", "tf32")


@dataclass(frozen=True)
class Use:
    """The kernels that compute in one type."""

    text: str
    level: str
    calls: int
    share: float  # of the time
    node: str  # of the one that takes longest


def _level(task: TaskReport) -> str:
    assert task.compute_type
    if task.why_floats:
        return FELL_BACK
    return NARROW if task.compute_type.dtype in _NARROW_TYPES else STORED_NARROW if task.compute_type.stored else WIDE


class Types:
    """At the run's first sizes, which the graph shows. A run of an earlier release has none."""

    def __init__(self, tasks: Sequence[TaskReport]) -> None:
        shown = [task for task in tasks if calls_at(task, 0)]
        self._by_node: dict[str, list[tuple[str, str]]] = defaultdict(list)
        alike: dict[tuple[str, str], list[TaskReport]] = defaultdict(list)
        for task in sorted(shown, key=lambda task: -(task.share or 0)):
            if task.compute_type:
                alike[kind := (task.compute_type.text, _level(task))].append(task)
                for name in task.nodes:
                    self._by_node[name].append(kind)
        uses = [
            Use(
                *kind,
                calls=sum(calls_at(task, 0) for task in kin),
                share=sum(task.share or 0 for task in kin),
                node=next((name for task in kin for name in task.nodes), ""),
            )
            for kind, kin in alike.items()
        ]
        self.uses = sorted(uses, key=lambda use: -use.share)
        self.any_narrow = any(use.level != WIDE for use in uses)

    def shade(self, names: Sequence[str]) -> Shade:
        """Of a node or a block: its commonest type, or the slowest kernel's among equals. Any fallback shows."""
        kinds = Counter(kind for name in names for kind in self._by_node.get(name, ())[:1])
        if not kinds:
            return Shade()
        [((text, level), _)] = kinds.most_common(1)
        if any(level == FELL_BACK for _, level in kinds):
            return Shade(FELL_BACK, "fell back", text)
        return Shade(level, "mixed" * (len(kinds) > 1), text)


def weight_bytes(nodes: Iterable[ModelNode]) -> list[tuple[str, int]]:
    """By type, the most first. A weight that several nodes read counts once."""
    totals = Counter[str]()
    for weight in {weight for node in nodes for weight in node.weights}:
        totals[weight.dtype] += units.tensor_bytes(weight.dtype, weight.shape) or 0
    return sorted(totals.items(), key=lambda total: (-total[1], total[0]))
