"""A schedule as stored: plain data with no positional references."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

from compiler.records import Record

VERSION = 1
Knobs: TypeAlias = Mapping[str, Any]  # values are JSON scalars: int, bool or str


@dataclass(frozen=True)
class Schedule(Record):
    workload: str  # the kernel's hash
    target: str  # the target's key
    family: str
    knobs: Knobs
    version: int = VERSION

    @cached_property
    def id(self) -> str:
        """Names it among the schedules of one task and target. Ids are stored, so their form must not change."""
        return hashlib.sha256(json.dumps([self.family, dict(self.knobs)], sort_keys=True).encode()).hexdigest()[:12]

    @cached_property
    def families(self) -> frozenset[str]:
        """Its own, and those of the kernels that it runs one after another."""
        return frozenset({self.family, *(str(value) for name, value in self.knobs.items() if name.endswith(".family"))})

    def uses(self, families: Iterable[str]) -> bool:
        return not self.families.isdisjoint(families)

    def extends(self, stored: "Schedule") -> bool:
        """Whether it is that schedule, allowing for knobs that were added after that one was stored."""
        return self.family == stored.family and stored.knobs.items() <= self.knobs.items()

    def __hash__(self) -> int:
        return hash(self.id)
