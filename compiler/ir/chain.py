"""Several kernels that are tuned as one, because a family may run them as one launch."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from compiler.findings import NOWHERE, Origin
from compiler.ir.buffer import Buffer
from compiler.ir.kernel import Kernel


@dataclass(frozen=True)
class Link:
    """A canonical kernel, and the chain's buffers that stand for its inputs and outputs."""

    kernel: Kernel
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]

    @property
    def buffers(self) -> dict[Buffer, Buffer]:
        return dict(zip(self.kernel.inputs + self.kernel.outputs, self.inputs + self.outputs))


@dataclass(frozen=True, eq=False)
class Chain:
    """The links in order. What passes between them, `part0` and so on, is read by nothing else and may never exist.

    The outputs are those of the last link, and then any of the others' that are needed outside it.
    """

    name: str
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    links: tuple[Link, ...]
    origins: tuple[Origin, ...]
    labels: Mapping[str, tuple[str, Origin]]  # as in Kernel
    given: tuple[Buffer, ...] = ()  # inputs that are the workload's own, and so are ready before any launch starts

    @property
    def origin(self) -> Origin:
        return self.origins[0] if self.origins else NOWHERE

    @cached_property
    def parts(self) -> tuple[Kernel, ...]:
        """The links' kernels, on the chain's own buffers."""
        return tuple(replace(link.kernel.on(link.buffers), labels=self.labels) for link in self.links)

    @cached_property
    def inner(self) -> tuple[Buffer, ...]:
        return tuple(buffer for link in self.links for buffer in link.outputs if buffer not in self.outputs)

    def after(self, count: int) -> "Chain":
        """Without its first links, whose results become inputs."""
        made = [buffer for link in self.links[:count] for buffer in link.outputs]
        outputs = tuple(buffer for buffer in self.outputs if buffer not in made)
        return replace(self, inputs=(*self.inputs, *made), outputs=outputs, links=self.links[count:]) if count else self

    @cached_property
    def hash(self) -> str:
        outline = [(link.kernel.hash, [buffer.name for buffer in link.inputs + link.outputs]) for link in self.links]
        outline += [("given", [buffer.name for buffer in self.given])] * bool(self.given)
        return hashlib.sha256(repr(outline).encode()).hexdigest()[:20]

    @cached_property
    def flops(self) -> int:
        return sum(part.flops for part in self.parts)

    @cached_property
    def traffic(self) -> int:
        """The fewest bytes that it can move: each element of an input or output that it touches, once."""
        bits = sum(min(sum(part.touched.get(b, 0) for part in self.parts), b.size) * b.dtype.bits for b in self.inputs)
        return bits // 8 + sum(buffer.bytes for buffer in self.outputs)
