"""Which input cells an output cell reads, along one axis.

Blocks are laid out [T, H, W, C] throughout the engine, and axes 0, 1 and 2 are time, height and width.
"""

import functools
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

Index = TypeVar("Index", int, np.ndarray)
Size = tuple[int, int, int]
Box = tuple[slice, slice, slice]  # whole-clip coordinates


@dataclass(frozen=True)
class Span:
    """How a layer reads its input along one axis.

    A filter slides over the padded input, and each of its positions yields `up` outputs.
    """

    taps: int = 1
    stride: int = 1
    before: int = 0  # cells of padding at the start of the clip
    after: int = 0  # cells of padding at its end
    mode: str = "zeros"  # or "replicate", or "reflect"
    up: int = 1
    drop: int = 0  # outputs thrown away at the start of the clip
    drop_after: int = 0  # outputs thrown away at its end
    length: int = 0  # the axis's length, if the filter is centred and shifted inward at both ends instead of padded

    @staticmethod
    def shifted(taps: int, length: int) -> "Span":
        """Return the span of a centred filter that is shifted inward at both ends of an axis of this length.

        On an axis shorter than the filter, every cell sees all others.
        """
        return Span(min(taps, length), length=length)

    def endless(self) -> "Span":
        """Return this span as it would be on an axis with no far end."""
        return replace(self, length=2**62) if self.length else self

    @property
    def slides(self) -> bool:
        """Whether it reads other cells than those that have just arrived."""
        return self.taps > 1 or self.stride > 1

    def size(self, inputs: Index) -> Index:
        """Return the output length for an input of this length."""
        return inputs if self.length else self.ready(inputs + self.after) - self.drop_after

    def ready(self, inputs: Index) -> Index:
        """Return how many outputs can be computed from the first `inputs` cells of an endless clip."""
        if self is POINT:  # most spans are, and a schedule asks thousands of times
            return inputs
        if self.length:
            outputs = np.where(inputs >= self.taps, inputs - (self.taps - 1) // 2, 0)
            return outputs if np.ndim(inputs) else int(outputs)  # type: ignore[return-value]
        positions = (inputs + self.before - self.taps) // self.stride + 1
        return positions * self.up - self.drop

    def needs(self, lo: Index, hi: Index) -> tuple[Index, Index]:
        """Return the input range that outputs [lo, hi) read. What lies outside the clip is padding."""
        if self is POINT:
            return lo, hi
        if self.length:
            last_possible = self.length - self.taps
            start = np.clip(lo - self.taps // 2, 0, last_possible)
            end = np.clip(hi - 1 - self.taps // 2, 0, last_possible) + self.taps
            return (start, end) if np.ndim(lo) else (int(start), int(end))  # type: ignore[return-value]
        first_position = (lo + self.drop) // self.up
        last_position = (hi - 1 + self.drop) // self.up
        return first_position * self.stride - self.before, last_position * self.stride - self.before + self.taps

    def window(self, outputs: Index) -> Index:
        """Return the most input cells that so many consecutive outputs read."""
        cells = (outputs + self.up - 2) // self.up * self.stride + self.taps
        return np.minimum(cells, self.length) if self.length else cells  # type: ignore[return-value]


@dataclass(frozen=True)
class RepeatingSpan(Span):
    """A span in which each output is a copy of one input, and some inputs are given out several times in a row."""

    repeats: tuple[tuple[int, int], ...] = ()  # in order: an input, and how many more copies of it follow the first

    @property
    def slides(self) -> bool:
        return True

    @functools.cached_property
    def _table(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Three columns with a row for each repeated input, after a first row that stands for all before them.

        They hold the input's number, the number of its first output, and the copies added up to its last output.
        """
        inputs, copies = np.array([(-1, 0), *self.repeats]).T
        added = copies.cumsum()
        return inputs, inputs + added - copies, added

    def ready(self, inputs: Index) -> Index:
        repeated, _, added = self._table
        outputs = inputs + added[np.searchsorted(repeated[1:], inputs)]
        return outputs if np.ndim(inputs) else int(outputs)  # type: ignore[return-value]

    def needs(self, lo: Index, hi: Index) -> tuple[Index, Index]:
        return self._input_of(lo), self._input_of(hi - 1) + 1

    def _input_of(self, output: Index) -> Index:
        """Return the input that this output is a copy of."""
        repeated, first_copies, added = self._table
        row = np.searchsorted(first_copies[1:], output, side="right")
        source = np.maximum(repeated[row], output - added[row])
        return source if np.ndim(output) else int(source)  # type: ignore[return-value]


@dataclass(frozen=True)
class GlobalSpan(Span):
    """A span in which each output reads all `taps` cells of the axis or, if it is causal, all up to its own."""

    causal: bool = False

    def endless(self) -> Span:
        return Span(self.taps, before=self.taps - 1 if self.causal else 0)

    def size(self, inputs: Index) -> Index:
        return inputs

    def ready(self, inputs: Index) -> Index:
        """Give out one output for each further input. All at once would make every later block as long as the clip."""
        return inputs if self.causal else inputs - (self.taps - 1)

    def needs(self, lo: Index, hi: Index) -> tuple[Index, Index]:
        start = 0 * lo  # an array, if `lo` is one
        return start, hi if self.causal else start + self.taps

    def window(self, outputs: Index) -> Index:
        return 0 * outputs + self.taps


Spans = tuple[Span, Span, Span]
POINT = Span()
POINTWISE: Spans = (POINT, POINT, POINT)


def extent(part: slice) -> int:
    """Return the number of cells in one axis of a box."""
    return int(part.stop - part.start)


def whole(size: Size) -> Box:
    """Return the box that covers all of a value of this size."""
    return slice(0, size[0]), slice(0, size[1]), slice(0, size[2])


def size_of(box: Box) -> Size:
    return extent(box[0]), extent(box[1]), extent(box[2])


def within(box: Box, outer: Box) -> Box:
    """Return `box` in coordinates that start at the corner of `outer`."""
    t, y, x = (slice(part.start - held.start, part.stop - held.start) for part, held in zip(box, outer, strict=True))
    return t, y, x
