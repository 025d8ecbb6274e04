"""Random ONNX graphs whose inputs have ranges, with their answers at several sizes.

A draw is made at one size, and each node is also run at the others. It is dropped unless it is usable at all of them.
An extent that differs between them is a `Varying`, and what is drawn from it follows it: an input gets its dimension's
name, and a list of numbers is computed from shapes, as exporters do.
"""

import contextlib
import itertools
from dataclasses import dataclass, field

import numpy as np

from tests.property import graph_layers
from tests.property.graph_draws import EXTENTS, PAIRS, ROUNDS, SUMS, Drawing, Unfit, Value, least
from tests.property.graph_nodes import MAKERS

SIZES, MOST_DIMENSIONS = 4, 3
SMALL = ((1, 3), (1, 5), (2, 7), (1, 9), (3, 12), (2, 19), (1, 35), (7, 33))
BATCHES, LENGTHS, PIXELS = ((1, 2), (1, 3), (2, 5)), ((1, 9), (1, 40), (2, 16), (5, 70), (17, 130)), ((7, 14), (5, 19))


class Varying(int):
    """An extent at the first size. Arithmetic gives a plain number, which then does not vary."""

    def __new__(cls, each, source=None):
        self = super().__new__(cls, each[0])
        self.each, self.source = tuple(each), source  # a tensor that has it, and the axis
        return self


def at(shape, size):
    return tuple(extent.each[size] if isinstance(extent, Varying) else extent for extent in shape)


def varies(shape):
    return any(isinstance(extent, Varying) for extent in shape)


class Drawn(np.ndarray):
    """Random numbers at the first size, with those for the others."""

    others = None


@dataclass(eq=False)
class RangedValue(Value):
    others: list[Value] = field(default_factory=list)
    dims: tuple = ()  # as an input declares them

    @property
    def each(self):
        return [Value(self.name, self.twins, self.coarse), *self.others]

    @property
    def shape(self):
        columns = enumerate(zip(*[value.shape for value in self.each]))
        return tuple(Varying(each, (self, axis)) if len(set(each)) > 1 else each[0] for axis, each in columns)

    def declared(self):
        dims = self.dims or ["?" if isinstance(extent, Varying) else extent for extent in self.shape]
        kind = super().declared().split()[0].partition("[")[0]
        return f"{kind}[{', '.join(map(str, dims))}] {self.name}" if dims else f"{kind} {self.name}"


class RangedDrawing(Drawing):
    def __init__(self, seed, **settings):
        super().__init__(seed, **settings)
        self.ranges, self._dimensions = {}, {}  # by name, and the names by their sizes
        self.order, self.state = list(range(SIZES)), {}  # of the runs, and each kept input's output
        self.keeps_cache = False

    def dimension(self, low, high):
        """First a size between the ends. The others have both ends, and one more."""
        others = [low, high, self.rng.randint(low, high)]
        self.rng.shuffle(others)
        return self._named([self.rng.randint(min(max(low, 2), high), high), *others], low, high)

    def _named(self, each, low, high):
        if tuple(each) not in self._dimensions:
            name = self._dimensions[tuple(each)] = f"d{len(self.ranges)}"
            self.ranges[name] = low, high
        return Varying(each)

    def _declared(self, extent):
        """A dimension, a sum of two, or else a new one that the model must find equal to what it meets."""
        if not isinstance(extent, Varying):
            return extent
        for (a, first), (b, second) in itertools.combinations(self._dimensions.items(), 2):
            if extent.each == tuple(np.add(a, b)) and extent.each not in self._dimensions:
                return f'"{first} + {second}"'
        if extent.each not in self._dimensions and len(self.ranges) >= MOST_DIMENSIONS:
            raise Unfit
        self._named(extent.each, min(extent.each), max(extent.each))
        return self._dimensions[extent.each]

    def random(self, shape, dtype, scale=1.0):
        return self.shaped(shape, lambda *own: Drawing.random(self, own, dtype, scale))

    def shaped(self, shape, make):
        if not varies(shape):
            return make(*shape)
        array = make(*at(shape, 0)).view(Drawn)
        array.others = [make(*at(shape, size)) for size in range(1, SIZES)]
        return array

    def _value(self, prefix, array, dtype=None):
        others = getattr(array, "others", None) or [array] * (SIZES - 1)
        name, twins = self._name(prefix), [[np.asarray(one, dtype)] * (1 + 2 * PAIRS) for one in (array, *others)]
        return RangedValue(name, twins[0], others=[Value(name, each) for each in twins[1:]])

    def constant(self, array, dtype=None):
        if getattr(array, "others", None):
            return self.input(array)
        self.constants.append(self._value("c", array, dtype))
        return self.constants[-1]

    def input(self, array):
        return self._taken(self._value("x", array))

    def _taken(self, value):
        value.dims = tuple(map(self._declared, value.shape))
        self.inputs.append(value)
        return value

    def operand(self, shape, dtype, scale=1.0):
        def fits(value):
            return value.dtype == dtype and all(at(value.shape, n) == at(shape, n) for n in range(SIZES))

        known = list(filter(fits, self.inputs + self.results + self.constants))
        if known and self.rng.random() < 0.6:
            return self.rng.choice(known)
        return self.given(self.random(shape, dtype, scale))

    def ints(self, numbers):
        if not isinstance(numbers, list | tuple) or not varies(numbers):
            return super().ints(numbers)
        count, parts = len(self.results), []
        for number in numbers:
            source, axis = getattr(number, "source", None) or (None, 0)
            parts.append(self.node("Shape", source, start=axis, end=axis + 1) if source else self.ints([int(number)]))
        joined = self.node("Concat", *parts, axis=0)
        if self.rng.random() < 0.8:  # otherwise later nodes may take the sizes as data
            del self.results[count:]
        return joined

    def rows(self, table, count):
        if not isinstance(count, Varying):
            return self.constant(table)
        whole = self.constant(np.resize(table, (max(count.each) + 3, *table.shape[1:])))
        return self.node("Slice", whole, self.ints([0]), self.ints([count]))

    def cache(self, latest, length):
        if not self.keeps_cache:
            return super().cache(latest, length)
        # At each size it holds what the runs before that one appended.
        name, each = self._name("past_"), latest.each
        before = [[each[earlier] for earlier in self.order[: self.order.index(size)]] for size in range(SIZES)]
        held = [
            Value(
                name,
                [np.concatenate([twin[:, :, :0], *[v.twins[n] for v in vs]], 2) for n, twin in enumerate(own.twins)],
            )
            for own, vs in zip(each, before)
        ]
        lengths = [value.shape[2] for value in held]
        self._named(lengths, 0, max(lengths) + self.rng.choice([0, 0, 9, 200]))
        past = self._taken(RangedValue(name, held[0].twins, latest.coarse, held[1:]))
        self.state[past] = self.node("Concat", past, latest, axis=2)
        return self.state[past]

    def _added(self, text, read, names, rounding, step):
        each = [
            self._results(text, [value.each[size] for value in read], names, rounding, step) for size in range(SIZES)
        ]
        results = [RangedValue(first.name, first.twins, first.coarse, others) for first, *others in zip(*each)]
        if any(len({len(value.shape) for value in result.each}) > 1 for result in results):
            raise Unfit
        self.results += results
        self.nodes.append((text, read, results))
        return results

    def finish(self, also_read=0.08):
        super().finish(also_read)
        self.outputs += [value for value in self.state.values() if value not in self.outputs]

    @property
    def options(self):
        declared = " ".join(value.declared() for value in self.inputs)
        dims = [f"{name}={low}..{high}" for name, (low, high) in self.ranges.items() if name in declared]
        pairs = [f"{past.name}={present.name}" for past, present in self.state.items()]
        return {option: "\n".join(lines) for option, lines in (("dim", dims), ("state", pairs)) if lines}

    def sizes(self, size):
        return {name: each[size] for each, name in self._dimensions.items()}

    @property
    def text(self):
        return f"{super().text}\nwith {self.options}, at {[self.sizes(size) for size in self.order]}"


def draw_ranges(seed):
    g = (_general, _layer, _general, _decoder)[seed % 4](seed)
    g.finish(also_read=0.08 if seed % 2 == 0 else 0.02)
    return g


def _general(seed):
    g = RangedDrawing(seed)
    dims = [g.dimension(*g.rng.choice(SMALL)) for _ in range(g.rng.randint(1, 2))]
    while len(g.inputs) < 1 + (seed % 8 > 3):
        shape = g.rng.choices(EXTENTS, k=g.rng.choice([1, 2, 2, 3, 3, 4, 4, 4]))
        for dim in dims * g.rng.choice([1, 1, 1, 2]):
            shape[g.rng.randrange(len(shape))] = dim
        if max(np.prod(at(shape, size)) for size in range(SIZES)) <= 2500:
            g.input(g.random(shape, np.float32))
    count, makers = g.rng.randint(4, 14), MAKERS | {_from_shapes: 14, _resize: 3, _top: 2}
    while len(g.nodes) < count:
        with contextlib.suppress(Unfit):
            g.rng.choices(list(makers), list(makers.values()))[0](g)
    if g.rng.random() < 0.25:
        with contextlib.suppress(Unfit):
            _picked(g)
    return g


def _from_shapes(g):
    """What exporters make of Python's arithmetic on sizes."""
    x = g.pick(lambda value: varies(value.shape))
    shape = list(x.shape)
    axis = g.rng.choice([axis for axis, extent in enumerate(shape) if isinstance(extent, Varying)])
    size, axes = g.ints([shape[axis]]), g.ints([axis])
    match g.rng.randrange(8):
        case 0:  # a half, or the last few
            cut = g.node(*g.rng.choice([("Div", size, g.ints([2])), ("Sub", size, g.ints([g.rng.randint(1, 3)]))]))
            g.node("Slice", x, *g.rng.choice([(g.ints([0]), cut), (cut, g.ints([2**62]))]), axes)
        case 1:  # padded to whole windows, and cut into them
            window = g.ints([g.rng.choice([2, 3, 4, 8])])
            rest = g.node("Mod", g.node("Sub", window, g.node("Mod", size, window)), window)
            x = g.node("Pad", x, g.node("Concat", g.ints([0]), rest, axis=0), None, axes)
            g.node("Reshape", x, g.ints([*shape[:axis], -1, int(window.array[0]), *shape[axis + 1 :]]))
        case 2 if len(shape) > 1:  # merged with a neighbour, and parted again
            first = min(axis, len(shape) - 2)
            x = g.node("Reshape", x, g.ints([*shape[:first], -1, *shape[first + 2 :]]))
            x = g.node(g.rng.choice(["Relu", "Softmax", "Neg"]), x, rounding=SUMS)
            g.node("Reshape", x, g.ints(shape))
        case 3:
            steps = g.node("Range", g.ints(0), g.node("Squeeze", size), g.ints(g.rng.choice([1, 1, 2])))
            g.node("Gather", x, g.rng.choice([steps, g.node("Sub", g.ints(-1), steps)]), axis=axis)
        case 4:
            g.node("Div", x, g.node("Sqrt", g.node("CastLike", size, x), rounding=ROUNDS), rounding=ROUNDS)
        case 5:
            g.node("Concat", g.node("CastLike", g.node("ConstantOfShape", g.ints(shape)), x), x, axis=axis)
        case 6:
            g.node("Flatten", x, axis=g.rng.randint(0, len(shape)))
        case _:
            g.node(
                "Expand",
                g.pick(lambda value: 0 < len(value.shape) < 4 and value.shape[0] == 1),
                g.node("Concat", size, g.ints([1, 1, 1]), axis=0),
            )


def _resize(g):
    x = g.pick(lambda value: value.dtype == np.float32 and len(value.shape) == 4)
    scales = g.constant([1, 1, *g.rng.choices([1, 2, 2, 4, 0.5], k=2)], np.float32)
    if g.rng.random() < 0.5:
        g.node("Resize", x, None, scales, mode="linear", rounding=SUMS)
    else:
        g.node("Resize", x, None, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


def _top(g):
    x = g.pick(lambda value: value.shape and value.dtype.kind in "fi")
    axis = g.rng.randrange(len(x.shape))
    g.node("TopK", x, g.ints([g.rng.randint(1, least(x.shape[axis]))]), axis=axis, largest=g.rng.randrange(2), count=2)


def _picked(g):
    """Rows that the data picks. It comes last, since no input can have such a size."""
    x = g.pick(lambda value: value.shape and value.dtype == np.float32)
    axis = g.rng.randrange(len(x.shape))
    keep = g.input(g.shaped([x.shape[axis]], lambda n: (g.numbers.random(n) < 0.5) | (np.arange(n) == n // 2)))
    if g.rng.random() < 0.5:
        y = g.node("Compress", x, keep, axis=axis)
    else:
        y = g.node("Gather", x, g.node("Squeeze", g.node("NonZero", keep), g.ints([0])), axis=axis)
    g.exposed.append(y)
    g.rng.choice(
        [lambda: g.node("Softmax", y, axis=axis, rounding=SUMS), lambda: g.node("ReduceMean", y, rounding=SUMS)]
    )()


def _layered(seed, draw):
    g = RangedDrawing(seed, opset=23, most_elements=200_000)
    dtype = np.dtype(g.rng.choice([np.float16, np.float32, np.float32]))
    while not g.nodes:
        g.ranges.clear(), g._dimensions.clear(), g.inputs.clear()
        with contextlib.suppress(Unfit):  # What was drawn until then stays.
            draw(g, dtype)
    return g


def _maybe(g, spans, fixed, share=0.6):
    return g.dimension(*g.rng.choice(spans)) if g.rng.random() < share else g.rng.choice(fixed)


def _layer(seed):
    def transformer(g, dtype):
        shape = [_maybe(g, BATCHES, [1, 2], 0.4), g.dimension(*g.rng.choice(LENGTHS)), g.rng.choice([32, 64, 72])]
        x = g.input(g.random(shape, dtype))
        graph_layers.feed_forward(g, x) if g.rng.random() < 0.25 else graph_layers.attention(g, x, 0)

    def convolutional(g, dtype):
        height = g.dimension(*g.rng.choice(PIXELS))
        shape = [_maybe(g, BATCHES, [1, 2], 0.3), g.rng.choice([8, 24, 32, 20]), height, _maybe(g, PIXELS, [height, 7])]
        x = g.input(g.random(shape, dtype))
        if g.rng.random() < 0.5:
            graph_layers.depthwise(g, x, g.rng.choice([3, 3, 5]), g.rng.choice([1, 1, 2]))
        else:
            filters = graph_layers.weight(g, [32, shape[1], 3, 3], dtype, 0.1)
            y = g.node("Conv", x, filters, pads=[g.rng.randrange(2)] * 4, rounding=SUMS)
            graph_layers.depthwise(g, graph_layers.activation(g, y), 3, g.rng.choice([1, 2]))

    return _layered(seed, convolutional if seed % 12 == 5 else transformer)


def _decoder(seed):
    def decoder(g, dtype):
        g.keeps_cache = g.rng.random() < 0.7
        if g.keeps_cache:  # a prompt, and then steps. The second is the one that is drawn.
            g.order, most = [1, 0, 2, 3], g.rng.choice([1, 5, 20, 70])
            each = [1, g.rng.randint(most // 2 + 1, most), g.rng.choice([1, most]), 1]
            shape = [g.rng.choice([1, 1, 2]), g._named(each, 1, most) if most > 1 else 1]
        else:
            shape = [_maybe(g, BATCHES, [1, 3], 0.2), _maybe(g, [(1, 2), (1, 20)], [1], 0.5)]
        x = g.input(g.random([*shape, g.rng.choice([64, 136])], dtype))
        graph_layers.attention(
            g, x, 1 if g.keeps_cache else g.dimension(g.rng.randrange(2), g.rng.choice([7, 64, 300]))
        )

    return _layered(seed, decoder)
