"""What an artifact with run-time sizes does on every device. Each scenario gets its folder."""

from functools import partial

import numpy as np
import pytest

from compiler.link.shipped import model
from tests.link import sized_models
from tests.link.models import assert_close
from tests.link.sized_models import appending, noise, positives, rows

RUNGS = {
    "rows": lambda: [rows(0, 2), rows(3, 20)],
    "positives": lambda: [positives()],
    "cache": lambda: [appending(1, 1), appending(2, 5)],
    "branches": lambda: [appending(1, 5, keeps=True), appending(2, 5, keeps=False)],
}


def folders(target, make):
    """A function from a name in RUNGS to its artifact, which is built once."""
    built = {}

    def folder(name):
        if name not in built:
            built[name] = make(name)
            sized_models.build(built[name], target, *RUNGS[name]())
        return built[name]

    return folder


def load(folder):
    loaded = model.load(folder)
    loaded._poison()
    return loaded


def refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def same(got, want):
    assert got.shape == np.shape(want)
    assert_close(got, np.asarray(want))


def every_size_of_a_range(folder):
    with load(folder("rows")) as loaded:
        for n in (20, 0, 2, 4, 18, 2, 20):
            x, w = noise(n, 4), noise(n)
            got = loaded.run({"x": x, "w": w})
            same(got["sums"], x.sum(0))
            same(got["y"], x + w[:, None])
            assert (loaded.sizes, loaded.variant) == ({"n": n}, int(n > 2))
        block = np.zeros(30, np.float32)
        short = loaded.bind({"x": noise(6, 4), "w": noise(6)}, {"y": block[:24].reshape(6, 4)})
        loaded.run({"x": x, "w": w})
        same(short()["y"], noise(6, 4) + noise(6)[:, None])
        assert not block[24:].any()


def sizes_that_do_not_fit(folder):
    with load(folder("rows")) as loaded:
        for x, w, message in [
            ((22, 4), 22, r"dimension n is 22 in 'x', but its range is 0\.\.20"),
            ((6, 5), 6, r"input 'x' has shape \[6, 5\], but its axis 1 must be 4 \(n = 6\)"),
            ((6, 4), 4, r"input 'w' has shape \[4\], but its axis 0 must be 2 \* \(n // 2\) = 6"),
            ((7, 4), 6, r"\(n = 7\): n % 2 = 1 must equal 0"),
            ((6,), 6, "'x' has 1 axes, but must have 2"),
        ]:
            refused(partial(loaded.run, {"x": noise(*x), "w": noise(w)}), message)
        same(loaded.run({"x": noise(2, 4), "w": noise(2)})["sums"], noise(2, 4).sum(0))


def outputs_of_the_size_that_the_data_gives(folder):
    with load(folder("positives")) as loaded:
        for x in map(np.float32, ([1, -2, 3, 4], [], [-1], [5] * 9)):
            same(loaded.run({"x": x})["y"], 2 * x[: (x > 0).sum()])
        x, room = np.float32([1, -2, -3]), np.zeros(12, np.float32)
        bound = loaded.bind({"x": x}, {"y": room})
        same(bound()["y"], [2])
        x[1] = 2
        assert np.shares_memory(bound()["y"], room) and room.tolist() == [2, 4] + [0] * 10
        same(loaded.trace({"x": x}, lambda *_: None)["y"], [2, 4])
        refused(partial(loaded.run, {"x": x}, {"y": room[:3]}), r"must have room for \(9,\)")


def state_grows_fills_and_is_reset(folder):
    with load(folder("cache")) as loaded, load(folder("cache")) as other:
        for batch, steps in [(2, [3, 1, 1, 5]), (3, [1, 2, 1])]:
            past = noise(batch, 0)
            for calls, new in enumerate(steps):
                x = noise(batch, new) + calls
                assert loaded.profile({"x": x}, 0) and loaded.trace({"x": x}, lambda *_: None)
                got = loaded.run({"x": x})
                same(got["sums"], past.sum(1) + calls)
                past = np.concatenate([past, x], 1)
                same(got["all"], past[0])
                assert loaded.sizes == {"batch": batch, "new": new, "past": past.shape[1]}
            refused(partial(loaded.run, {"x": noise(1, 1)}), rf"state 'past' has shape \[{batch}, .* batch = 1.*reset")
            if batch == 2:
                refused(partial(loaded.run, {"x": noise(2, 3)}), r"state is full.*0\.\.12.* past \+ new = 13")
                past = np.concatenate([past, noise(2, 1)], 1)
                same(loaded.run({"x": noise(2, 1)})["all"], past[0])
                refused(partial(loaded.run, {"x": noise(2, 1)}), r"state is full: past is 11, and its range is 0\.\.10")
            state = loaded.read_state()
            same(state["past"], past)
            loaded.reset()
            assert loaded.sizes["past"] == 0 and not loaded.read_state()["calls"].any()
        other.write_state(state | {"past": past[:, :2]})
        same(other.run({"x": noise(3, 1)})["sums"], past[:, :2].sum(1) + len(steps))
        refused(partial(other.write_state, state | {"past": noise(3, 13)}), r"must fit in \(3, 12\)")
        bound = loaded.bind({"x": noise(1, 1)})
        same(bound()["all"], noise(1, 1)[0])
        refused(bound, "Bind again")


def a_flag_picks_the_rung(folder):
    with load(folder("branches")) as loaded:
        past = noise(2, 0)
        for calls, keep in enumerate([False, True, True, False, True]):
            x = noise(2, 3) + calls
            inputs = {"x": x, "keep": [keep]}
            times, got = loaded.profile(inputs, 0), loaded.run(inputs)
            same(got["sums"], past.sum(1) + calls)
            past = past if keep else np.concatenate([past, x], 1)
            same(got["all"], [] if keep else past[0])
            assert loaded.variant == (not keep) and min(times) > 0
        refused(partial(loaded.run, {"x": noise(2, 1), "keep": [False]}), "not built for .* new = 1.* 'keep' false")
        same(loaded.read_state()["past"], past)


ALL = [
    every_size_of_a_range,
    sizes_that_do_not_fit,
    outputs_of_the_size_that_the_data_gives,
    state_grows_fills_and_is_reset,
    a_flag_picks_the_rung,
]
