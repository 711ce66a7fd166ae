"""A layer's padded window on its input, and the way back from a window's gradient to the input's."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from .span import Box, Size, Spans, size_of, within


def needed_box(box: Box, spans: Spans) -> Box:
    """Return the input cells, padding included, that this box of a layer reads."""
    t, y, x = (slice(*span.needs(part.start, part.stop)) for part, span in zip(box, spans, strict=True))
    return t, y, x


def zero_outside(tensor: Tensor, box: Box) -> None:
    """Zero all cells of [T, H, W, C] that lie outside a box of its own indices."""
    for axis, part in enumerate(box):
        if part.start > 0:
            tensor.narrow(axis, 0, part.start).zero_()
        if part.stop < tensor.shape[axis]:
            tensor.narrow(axis, part.stop, tensor.shape[axis] - part.stop).zero_()


def padding_calls(window: Tensor, axis: int, lo: int, hi: int, mode: str) -> list[Callable[[], object]]:
    """Return the calls that fill all the window's rows outside [lo, hi) along an axis.

    F.pad is avoided, because it corrupts large clips on MPS.
    """
    rows_after = window.shape[axis] - hi
    if mode == "zeros" and lo == rows_after == 1:  # one strided view holds both rows, which saves a launch
        first_and_last_row = (slice(None),) * axis + (slice(0, None, hi),)
        return [window[first_and_last_row].zero_]
    inward = 1 if mode == "reflect" else 0  # reflected padding is one cell wide in every network here
    sides: list[tuple[Tensor, int]] = []  # the rows to fill, and the row that they copy
    if lo:
        sides.append((window.narrow(axis, 0, lo), lo + inward))
    if rows_after:
        sides.append((window.narrow(axis, hi, rows_after), hi - 1 - inward))
    if mode == "zeros":
        return [rows.zero_ for rows, _ in sides]
    return [functools.partial(rows.copy_, window.narrow(axis, source_row, 1)) for rows, source_row in sides]


class Window(NamedTuple):
    """The cells that a layer reads from one input in one tile."""

    spans: Spans
    box: Box  # with the padding
    inside: Box  # without it

    @staticmethod
    def of(box: Box, spans: Spans, input_size: Size) -> "Window":
        """Return the window that this box of a layer has on an input of this size."""
        padded = needed_box(box, spans)
        t, y, x = (slice(max(part.start, 0), min(part.stop, end)) for part, end in zip(padded, input_size, strict=True))
        return Window(spans, padded, (t, y, x))

    def padded(self, cells: Tensor) -> Tensor:
        """Return the whole window, given the cells inside. They are copied only if there is any padding."""
        if self.box == self.inside:
            return cells
        window = cells.new_empty(*size_of(self.box), cells.shape[3])
        place = within(self.inside, self.box)
        window[place] = cells
        for axis, (span, inside) in enumerate(zip(self.spans, place, strict=True)):
            for fill in padding_calls(window, axis, inside.start, inside.stop, span.mode):
                fill()
        return window

    def folded(self, gradient: Tensor) -> Tensor:
        """Add the padding's gradient to the cells that it copies, in place, and return a view of the cells inside."""
        for axis, padding, original in self._copied_padding():
            gradient.select(axis, original).add_(gradient.select(axis, padding))
        return gradient[within(self.inside, self.box)]

    def _copied_padding(self) -> Iterator[tuple[int, int, int]]:
        """Yield an axis, an index along it that is padding but not zeros, and the index that this repeats."""
        for axis, (span, inside) in enumerate(zip(self.spans, within(self.inside, self.box), strict=True)):
            if span.mode == "zeros":
                continue
            for padding in *range(inside.start), *range(inside.stop, size_of(self.box)[axis]):
                border = min(max(padding, inside.start), inside.stop - 1)
                yield axis, padding, border if span.mode == "replicate" else 2 * border - padding
