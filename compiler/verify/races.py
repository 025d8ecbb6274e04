"""Finds races: in global memory between any two threads, and in shared memory between those of one block."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from compiler.findings import Check, Code, Finding
from compiler.ir import arith
from compiler.ir.buffer import Scope
from compiler.ir.expr import Load, Var
from compiler.ir.intrinsics import Use
from compiler.ir.loop import BLOCK, GRID, Barrier, Intrinsic, Launch, Store
from compiler.ir.prove import is_static
from compiler.verify.accesses import Access, Site
from compiler.verify.checks import Reporter, outcome
from compiler.verify.footprints import Clash, Pattern, Ranges, Workers, clash, pattern, sample
from compiler.verify.injective import determines
from compiler.verify.ordering import Block, Race
from compiler.verify.timeline import Timeline, Undecided, queue_of

_SHARED_FACTOR = 4  # shared memory is small, so its accesses are cheaper to compare
_ACCESSES_AN_EVENT = 8  # what following one statement costs, in the budget's terms


@dataclass(frozen=True)
class Scene:
    launch: Launch
    sites: Sequence[Site]
    accesses: Sequence[Access]


def races(scenes: Sequence[Scene], budget: int, report: Reporter, pipelines: bool = True) -> Check:
    """`budget` is how many accesses may be enumerated for one buffer; beyond it they are sampled."""
    faults: list[Finding] = []
    doubts: list[str] = []
    for scene in scenes:
        finder = _Finder(scene, budget, report)
        finder.divergent_barriers()
        followed = pipelines or not any(queue_of(site.statement) for site in scene.sites)
        finder.memory(followed)
        doubts += [] if followed else ["its asynchronous copies were not followed"]
        faults += finder.faults.values()
        doubts += finder.doubts
    if doubts and not faults:
        return Check("races", "undecided", f"None was found, but {'; '.join(dict.fromkeys(doubts))}.")
    return outcome("races", faults, "No element is written by one thread while another may touch it.")


def _as_data(access: Access, shape: Pattern) -> Pattern:
    """What an intrinsic really does to shared memory, where its region says less."""
    call = access.site.statement
    if not isinstance(call, Intrinsic):
        return shape
    operand = next(o for o, region in call.operands if (region.buffer, region.offset) == (access.buffer, access.index))
    if operand.use is Use.ATOMIC:  # Like reads, these may meet each other, but not the write that initialises them.
        return replace(shape, writes=False)
    if not operand.partial or (matrix := call.signature.matrix) is None:
        return shape
    # A wgmma names only where an operand starts, in a tile whose lines are swizzled.
    side, size = "ab".index(operand.name), shape.buffer.dtype.bytes
    rows = call.regions[0].count // matrix.sums(matrix.n) * matrix.n if side else matrix.m
    pitch, line = call.args[side - 2].hi // size, call.signature.line // size
    if not pitch:
        return replace(shape, index=shape.index // line * line, count=rows * line)
    return replace(shape, index=shape.index + Var("run", -(-rows // line)) * pitch, count=matrix.k * line)


def _by_the_last(shape: Pattern, axes: Sequence[Var]) -> Pattern:
    last = [arith.equal(axis, axis.extent - 1) for axis in axes if axis not in shape.owners]
    return shape.owned_by(axes).given([*shape.facts, *last])


class _Finder:
    def __init__(self, scene: Scene, budget: int, report: Reporter) -> None:
        self.scene, self.budget, self.report = scene, budget, report
        self.workers = Workers(scene.launch, scene.sites)
        self.faults: dict[object, Finding] = {}
        self.doubts: list[str] = []
        self._mixed = self._as_last = False

    def memory(self, shared: bool) -> None:
        """A store that all threads make alike counts as the first's. Beside other stores, it is also the last's."""
        for self._as_last in (False, True):
            if not self._as_last or (self._mixed and not self.faults):
                self.global_memory()
                if shared:
                    self.shared_memory()

    def divergent_barriers(self) -> None:
        for site in self.scene.sites:
            if isinstance(site.statement, Barrier):
                varying = self.workers.varies_with(*site.facts)
                if axis := next((axis.name for axis in self.workers.threads if axis in varying), None):
                    message = f"Only some threads reach this barrier: a condition around it depends on {axis}."
                    hint = "Move the barrier out of the condition, and guard the accesses instead."
                    self.faults.setdefault(Barrier, self.report.at(site.statement, Code.RACE, message, hint))

    def _patterns(self, accesses: Sequence[Access], axes: Sequence[Var]) -> dict[Access, tuple[Pattern, bool]] | None:
        found = {access: pattern(access, self.workers, axes) for access in accesses}
        if len({shape.owners for shape, _ in found.values() if shape.writes}) > 1:
            self._mixed = True
            if self._as_last:
                found = {access: (_by_the_last(shape, axes), exact) for access, (shape, exact) in found.items()}
        if all(is_static(shape.index) for shape, _ in found.values()):
            return found
        self.doubts.append(f"{self.report.name(accesses[0].buffer)} is indexed by data")
        return None

    def global_memory(self) -> None:
        axes, launch = self.workers.blocks + self.workers.threads, self.scene.launch
        for buffer in launch.buffers if axes else ():
            accesses = [access for access in self.scene.accesses if access.buffer == buffer]
            if buffer not in launch.written or (found := self._patterns(accesses, axes)) is None:
                continue
            shapes = {shape: (access, exact) for access, (shape, exact) in found.items()}
            first = next(iter(shapes))
            uniform = all((s.index, s.count, s.owners) == (first.index, first.count, first.owners) for s in shapes)
            common = [fact for fact in first.facts if all(fact in shape.facts for shape in shapes)]
            if uniform and determines(first.index + Var("element", first.count), first.owners, common):
                continue
            ranges = sample(list(shapes), self.budget, {})
            if (collision := clash(list(shapes), axes, ranges)) is None:
                if ranges:
                    self.doubts.append(f"the writes to {self.report.name(buffer)} were only sampled")
                continue
            same_block = all(collision.owners[0][axis] == collision.owners[1][axis] for axis in self.workers.blocks)
            ordered_maybe = same_block and any(isinstance(site.statement, Barrier) for site in self.scene.sites)
            ordered_maybe = ordered_maybe and not self._at_once(collision, shapes[collision.writer][0])
            if ordered_maybe or not (shapes[collision.writer][1] and shapes[collision.other][1]):
                self.doubts.append(f"threads share elements of {self.report.name(buffer)} under conditions")
            else:
                self._record(collision, shapes[collision.other][0])

    def _at_once(self, collision: Clash, access: Access) -> bool:
        """Whether one store gives an element two threads' own values, with no barrier in a loop around it."""
        store, sites = access.site.statement, self.scene.sites
        if collision.writer is not collision.other or not isinstance(store, Store):
            return False
        serial = {loop.var for loop in access.site.loops if loop.kind not in (*GRID, *BLOCK)}
        if any(loop.var in serial for site in sites if isinstance(site.statement, Barrier) for loop in site.loops):
            return False
        parts = [store.value]
        if isinstance(value := store.value, Load) and value.buffer.scope is Scope.LOCAL:  # it may have been broadcast
            for site in itertools.takewhile(lambda site: site is not access.site, sites):
                if isinstance(earlier := site.statement, Store) and earlier.buffer == value.buffer:
                    parts = [value.index, earlier.value, *site.facts]
        first, second = collision.owners
        return any(
            first[axis] != second[axis] for axis in self.workers.threads if axis in self.workers.varies_with(*parts)
        )

    def shared_memory(self) -> None:
        found: dict[Access, tuple[Pattern, bool]] = {}
        for buffer in self.scene.launch.shared_offsets if self.workers.threads and Barrier not in self.faults else ():
            accesses = [access for access in self.scene.accesses if access.buffer == buffer]
            found |= self._patterns(accesses, self.workers.threads) or {}
        patterns = {access: _as_data(access, shape) for access, (shape, _) in found.items()}
        try:
            # Without the conditions that vary between blocks and steps, a few steps of one block stand for them all.
            suspect = patterns and self._first_race(patterns, exact=False)
            if suspect and (race := self._first_race(patterns, exact=True)):
                if not all(exact for access, (_, exact) in found.items() if access.buffer == race.access.buffer):
                    name = self.report.name(race.access.buffer)
                    raise Undecided(f"threads share elements of {name} under conditions")
                self._record(race.clash, race.access, race.in_flight)
        except Undecided as doubt:
            self.doubts.append(str(doubt))

    def _first_race(self, patterns: dict[Access, Pattern], exact: bool) -> Race | None:
        """Raises Undecided if none was found, but not everything was followed."""
        timeline = Timeline(self.scene.launch.body, self.scene.sites, patterns, self.workers, exact)
        doubt = ""

        def narrow(shape: Pattern, threads: Ranges) -> Ranges:
            nonlocal doubt
            if ranges := sample([shape], _SHARED_FACTOR * self.budget, threads):
                doubt = f"the accesses to {self.report.name(shape.buffer)} were only sampled"
            return {**threads, **ranges}

        for block in timeline.blocks():
            events = list(itertools.islice(timeline.events(block), most := self.budget // _ACCESSES_AN_EVENT))
            if len(events) == most:
                doubt = "the accesses to shared memory were followed only in part"
            try:
                if events:
                    Block(events, self.workers.threads, narrow).run()
            except Race as race:
                return race
            except Undecided as stopped:
                raise Undecided(doubt or str(stopped)) from None
        if doubt or not timeline.complete:
            raise Undecided(doubt or "shared memory was followed for some blocks only")
        return None

    def _record(self, collision: Clash, access: Access, in_flight: bool = False) -> None:
        first, second = collision.owners
        differing = [axis for axis in first if first[axis] != second[axis]] or list(first)
        one, two = (", ".join(f"{axis.name} = {owner[axis]}" for axis in differing) for owner in collision.owners)
        name = self.report.name(access.buffer)
        message = f"Element {collision.element} of {name} is written at {one} while {two} {access.verb} it"
        subject: object = access.site.statement
        if in_flight:
            message += ", and nothing has waited for the asynchronous one of the two."
            hint = "Wait for the copy or the product before its memory is used again."
        elif access.buffer.scope is Scope.SHARED:
            message += ", with no barrier between."
            hint = "Put a barrier between the two accesses, or give each thread elements of its own."
        else:
            message += "."
            hint = (
                f"Do not bind a summed axis to {differing[0].name}: leave it serial, bind it to threadIdx.x to reduce "
                "across threads, or use rfactor and a second stage."
            )
            bound = [loop for loop in access.site.loops if self.workers.renaming.get(loop.var) is differing[0]]
            subject = bound[0] if bound else subject
        self.faults.setdefault(access.buffer.scope, self.report.at(subject, Code.RACE, message, hint))
