"""Changes that a later release may make to the compiler, made in this process."""

from dataclasses import replace
from functools import cached_property

from compiler import graph
from compiler.ir.kernel import Kernel
from compiler.ir.tensor import topological
from compiler.schedule import cpu
from compiler.tune import task


def restamp(monkeypatch):
    monkeypatch.setattr(task, "STAMPED", (*task.STAMPED, "schedule"))


def rehash(monkeypatch):
    """Every kernel gets another hash."""
    earlier = Kernel.hash.func
    later = cached_property(lambda kernel: earlier(kernel)[::-1])
    later.__set_name__(Kernel, "hash")
    monkeypatch.setattr(Kernel, "hash", later)
    restamp(monkeypatch)


def stop_fusing(monkeypatch):
    """Every computed tensor gets a kernel of its own."""

    def every_tensor(outputs, _points):
        return [tensor for tensor in topological(outputs) if tensor.body is not None]

    monkeypatch.setattr(graph.assemble, "stored_tensors", every_tensor)
    restamp(monkeypatch)


def before_chains(monkeypatch):
    """An earlier compiler, to which each link of a chain was a task."""
    monkeypatch.setattr(graph.assemble, "join_chains", lambda built, target: built)
    restamp(monkeypatch)


def add_knob(monkeypatch):
    """Every CPU family gains `later`. Its value 0 gives the code of before, and the estimate prefers 1."""

    def extended(family):
        def earlier(knobs):
            return {name: value for name, value in knobs.items() if name != "later"}

        def estimate(kernel, target, knobs):
            guess = family.estimate(kernel, target, earlier(knobs))
            return replace(guess, seconds=guess.seconds / (1 + knobs["later"]))

        return replace(
            family,
            space=lambda *args: [{**knobs, "later": n} for knobs in family.space(*args) for n in (1, 0)],
            estimate=estimate,
            lower=lambda kernel, target, knobs: family.lower(kernel, target, earlier(knobs)),
            added_knobs={"later": 0},
        )

    monkeypatch.setattr(cpu, "FAMILIES", tuple(map(extended, cpu.FAMILIES)))
