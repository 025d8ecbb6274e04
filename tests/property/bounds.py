"""Arrays in float64, each element with how far a right answer may lie from it.

Rounding to an integer is exact unless a tie lies within that distance. Then both neighbours are right, and the doubt is
carried on through later operators. So a flip at a tie is tolerated, and nothing else is.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np

SINGLE = 2.0**-24  # the most that rounding to float32 moves a value, relative to it
TIE = 2e-4  # of a step: float32's error at 255, a few times over, since zero points may be added in any order


@dataclass(frozen=True)
class Bounds:
    mid: np.ndarray
    radius: np.ndarray

    @staticmethod
    def exact(array):
        return Bounds(np.asarray(array).astype(np.float64), np.zeros(np.shape(array)))

    @staticmethod
    def between(low, high):
        return Bounds((low + high) / 2, (high - low) / 2)

    def rounded(self, share):
        return Bounds(self.mid, self.radius + share * (np.abs(self.mid) + self.radius))

    def moved(self, function):
        """By a function that only moves, repeats or averages elements."""
        return Bounds(function(self.mid), function(self.radius))

    def rising(self, function):
        return Bounds.between(function(self.mid - self.radius), function(self.mid + self.radius))

    def __add__(self, other):
        return Bounds(self.mid + other.mid, self.radius + other.radius)

    def __mul__(self, other):
        radius = np.abs(self.mid) * other.radius + self.radius * (np.abs(other.mid) + other.radius)
        return Bounds(self.mid * other.mid, radius)

    def quantised(self, scale, zero, limits):
        inverse = scale.rising(lambda s: -1 / s) * Bounds.exact(-1)
        ratio = (self * inverse).rounded(4 * SINGLE)
        return Bounds(ratio.mid, ratio.radius + TIE).rising(lambda v: np.clip(np.rint(v) + zero, *limits))

    def softmax(self):
        raised = np.exp(self.mid - self.mid.max(-1, keepdims=True))
        shares = raised / raised.sum(-1, keepdims=True)
        return Bounds(shares, shares * np.expm1(2 * self.radius.max(-1, keepdims=True) + 1e-5))


def joined(parts, axis):
    return Bounds(np.concatenate([x.mid for x in parts], axis), np.concatenate([x.radius for x in parts], axis))


def product(function, a, b, terms, is_noise=False):
    """A sum of so many `terms` in float32. Errors that are noise, as those of narrow floats are, partly cancel."""
    mid, sizes = function(a.mid, b.mid), function(np.abs(a.mid), np.abs(b.mid))
    pairs = (np.abs(a.mid), b.radius), (a.radius, np.abs(b.mid) + b.radius)
    radius = sum(function(x, y) for x, y in pairs)
    if is_noise:
        radius = np.minimum(radius, 4 * np.sqrt(sum(function(x * x, y * y) for x, y in pairs)))
    return Bounds(mid, radius + SINGLE * (3 * sizes + math.sqrt(terms) * np.abs(mid)))


@dataclass(frozen=True)
class Windows:
    kernel_shape: list[int]
    strides: list[int]
    dilations: list[int]
    pads: list[int]

    def _taps(self, counts):
        """Each tap's place in the kernel, and the pixels of the padded image that it meets."""
        for tap in itertools.product(*map(range, self.kernel_shape)):
            runs = zip(tap, self.dilations, self.strides, counts)
            yield (..., *tap), (..., *[slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in runs])

    def _axes(self, extents):
        rank = len(extents)
        spans = [(k - 1) * d + 1 for k, d in zip(self.kernel_shape, self.dilations)]
        return list(zip(extents, spans, self.strides, self.pads[:rank], self.pads[rank:]))

    def counts(self, extents):
        return [(n + before + after - span) // s + 1 for n, span, s, before, after in self._axes(extents)]

    def patches(self, x, fill=0.0):
        axes = self._axes(x.shape[2:])
        padded = np.pad(x, [(0, 0), (0, 0), *[axis[3:] for axis in axes]], constant_values=fill)
        return [(tap, padded[pixels]) for tap, pixels in self._taps(self.counts(x.shape[2:]))]

    def conv(self, groups, x, w):
        total = 0
        for tap, patch in self.patches(x):
            total += w[tap].reshape(groups, -1, w.shape[1]) @ patch.reshape(len(x), groups, w.shape[1], -1)
        return total.reshape(len(x), len(w), *self.counts(x.shape[2:]))

    def conv_transpose(self, groups, x, w):
        axes = self._axes(x.shape[2:])
        whole = np.zeros((len(x), groups * w.shape[1], *[(n - 1) * s + span for n, span, s, _, _ in axes]))
        for tap, pixels in self._taps(x.shape[2:]):
            part = w[tap].reshape(groups, -1, w.shape[1]).mT @ x.reshape(len(x), groups, len(w) // groups, -1)
            whole[pixels] += part.reshape(len(x), -1, *x.shape[2:])
        return whole[..., *[slice(before, -after or None) for *_, before, after in axes]]

    def largest(self, x):
        return np.max([patch for _, patch in self.patches(x, -np.inf)], 0)

    def mean(self, counts_padding, x):
        counts = sum(patch for _, patch in self.patches(np.ones_like(x), counts_padding))
        return sum(patch for _, patch in self.patches(x)) / counts
