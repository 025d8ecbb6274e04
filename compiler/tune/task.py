"""A task: one distinct kernel of a workload, tuned once however often it is called."""

import hashlib
import pickle
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from compiler.graph import Graph
from compiler.ir.buffer import Buffer
from compiler.ir.kernel import Kernel
from compiler.targets import Target
from compiler.tune.records import Json, Record

NAME_LENGTH = 180


@dataclass(frozen=True)
class TaskInfo(Record):
    """What is known of a task without its kernel. With TaskState and the trials, enough for budget and report."""

    key: str  # the kernel's structural hash; schedules are remembered by (key, Target.key)
    name: str  # unique in its run
    count: int  # calls in one run of the workload; with several sizes, the most in any
    nodes: tuple[str, ...]  # ONNX nodes
    signature: str  # such as "24x32 over 40: float32[960], const float32[1280] -> float32[768]"
    flops: int
    traffic: int  # bytes
    families: tuple[str, ...]
    default: Json  # the default schedule
    estimate_ms: float  # its analytic time
    floor_ms: float  # the time at the target's nominal compute or bandwidth ceiling
    defaults: tuple[Json, ...] = ()  # each family's default, the best first
    line: int | None = None  # of a definition
    cold: bool = False  # the workload's weights outgrow the caches, so each call fetches its own from memory


@dataclass(frozen=True)
class Task:
    info: TaskInfo
    kernel: Kernel

    def to_blob(self) -> bytes:
        """A discardable cache without weights. Load only blobs that a worker wrote: they are pickles."""
        return _stamp() + zlib.compress(pickle.dumps((self.info.to_json(), self.kernel)), 1)

    @staticmethod
    def from_blob(blob: bytes) -> "Task | None":
        """None if another version wrote it, or it is damaged: prepare the upload again."""
        if not blob.startswith(_stamp()):
            return None
        try:
            info, kernel = pickle.loads(zlib.decompress(blob[len(_stamp()) :]))
        except (zlib.error, pickle.UnpicklingError, AttributeError, ImportError, TypeError):
            return None
        return Task(TaskInfo.from_json(info), kernel)


@cache
def _stamp() -> bytes:
    """Follows the source of the pickled classes, which can change between two installs of one version number."""
    folder = Path(__file__).parent.parent / "ir"
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))).digest()[:16]


@dataclass(frozen=True)
class Use:
    """How a workload uses one kernel."""

    kernel: Kernel
    name: str
    count: int
    nodes: tuple[str, ...]


def uses(graphs: Sequence[Graph]) -> list[Use]:
    """The distinct kernels of some graphs in order of first call, under unique names."""
    kernels: dict[str, list[Kernel]] = {}
    counts: Counter[str] = Counter()
    for graph in graphs:
        counts |= Counter(call.kernel.hash for call in graph.calls)
        for call in graph.calls:
            kernels.setdefault(call.kernel.hash, []).append(call.kernel)
    found: dict[str, Use] = {}
    for key, equal in kernels.items():
        name = wanted = equal[0].name[:NAME_LENGTH] or "kernel"
        number = 1
        while name in found:
            number += 1
            name = f"{wanted} ({number})"
        nodes = dict.fromkeys(origin.node for kernel in equal for origin in kernel.origins if origin.node)
        found[name] = Use(equal[0], name, counts[key], tuple(nodes))
    return list(found.values())


def outgrows_cache(graphs: Sequence[Graph], target: Target) -> bool:
    """Whether a CPU's last cache is too small to keep the weights from one run to the next, beside all else."""
    weights = max(sum(buffer.bytes for buffer in graph.constants) for graph in graphs)
    return not target.is_gpu and len(graphs[0].calls) > 1 and weights > max(target.l2_bytes, target.l3_bytes) // 2


def signature(kernel: Kernel) -> str:
    def show(buffers: Sequence[Buffer]) -> str:
        return ", ".join(f"{'const ' * buffer.constant}{buffer.dtype}[{buffer.size}]" for buffer in buffers)

    loops = [kernel.axes, *[reduction.axes for reduction in kernel.reductions[:1]]]
    extents = " over ".join("x".join(str(axis.extent) for axis in axes) or "1" for axes in loops)
    buffers = f"{show(kernel.inputs)} -> {show(kernel.outputs)}".strip()
    return buffers if extents == "1" else f"{extents}: {buffers}"
