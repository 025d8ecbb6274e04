"""Runs every check on a program."""

from collections.abc import Mapping
from dataclasses import replace

from compiler.findings import Check
from compiler.ir.buffer import Scope
from compiler.ir.index import as_index
from compiler.ir.loop import Launch, Outline, Program, expressions
from compiler.ir.renaming import launch_at
from compiler.ir.rewrite import sizes_in
from compiler.targets import Target
from compiler.verify import addressing, resources
from compiler.verify.accesses import accesses, sites
from compiler.verify.checks import Reporter, Verification
from compiler.verify.races import Scene, races

_THOROUGH, _QUICK = 1 << 22, 1 << 16  # accesses that the race check enumerates before it samples


def _for_gpus(name: str) -> Check:
    return Check(name, "skipped", "Applies to GPUs.")


def verify(
    program: Program,
    target: Target,
    usage: Mapping[str, resources.Usage] | None = None,
    quick: bool = False,
    pipelines: bool = True,
) -> Verification:
    """Every check appears in the result. `quick` samples more, so more is left undecided.

    Following `pipelines` of asynchronous copies can take as long as assembling them, so a search skips that.
    """
    report, launches, kernel = Reporter(program), program.launches, program.kernel
    scenes = list(map(_scene, launches))
    touched = [access for scene in scenes for access in scene.accesses]
    if target.is_gpu:
        shape = [
            resources.host_access(touched, report),
            resources.grid(launches, target, report),
            resources.threads(launches, target, report),
            resources.thread_extents(launches, report),
        ]
    else:
        shape = [_for_gpus(name) for name in ("host-access", "grid", "threads", "thread-extents")]
    if shape[-1].status == "failed":
        racing = Check("races", "undecided", "Checked once the thread extents agree.")
    else:
        fixed = [one for scene in scenes for one in _at_fixed_sizes(scene, quick)]
        racing = races(fixed, _QUICK if quick else _THOROUGH, report, pipelines)
        if racing.status == "passed" and any(one is not scene for one, scene in zip(fixed, scenes)):
            sizes = "one size within its range" if quick else "both ends of its range and one size between"
            racing = replace(racing, detail=f"{racing.detail} Checked at {sizes}.")
    held = dict.fromkeys(buffer for launch in launches for buffer in launch.buffers)
    checks = [
        *shape,
        resources.allocated(Scope.SHARED, launches, target, report),
        resources.allocated(Scope.LOCAL, launches, target, report),
        resources.registers(launches, target, usage or {}, report),
        resources.buffers([(report.name(buffer), buffer.bytes) for buffer in held], target, kernel.origin),
        resources.arguments(launches, target, report) if target.is_gpu else _for_gpus("arguments"),
        addressing.bounds(touched, report),
        racing,
        addressing.aligned(touched, target, report),
        addressing.index_width(touched, report),
    ]
    return Verification(tuple(checks if program.outline is None else _in_outline(checks, program.outline)))


def _scene(launch: Launch) -> Scene:
    found = list(sites(launch.body))
    return Scene(launch, found, [access for site in found for access in accesses(site)])


def _at_fixed_sizes(scene: Scene, quick: bool) -> list[Scene]:
    """Who owns an element is found by enumeration, which needs numbers."""
    if not (sizes := sizes_in(*[value for site in scene.sites for value in expressions(site.statement)])):
        return [scene]
    picks = [[(size.lo + (size.hi - size.lo) // 3) | 1 for size in sizes]]
    picks += [] if quick else [[size.lo for size in sizes], [size.hi for size in sizes]]
    return [_scene(launch_at(scene.launch, dict(zip(sizes, map(as_index, values))))) for values in picks]


def _in_outline(checks: list[Check], outline: Outline) -> list[Check]:
    """A read out of bounds stays a fault, but the part that is lacking may hold others."""
    unsure = {*outline.unknown, *[c.name for c in checks if c.name in ("bounds", "alignment") and c.status != "failed"]}
    detail = f"It depends on what {outline.lacking} does."
    kept = [Check(check.name, "undecided", detail) if check.name in unsure else check for check in checks]
    return [*kept, Check("lowering", "failed", outline.refusal.message, findings=(outline.refusal,))]
