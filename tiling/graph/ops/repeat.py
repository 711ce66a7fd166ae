"""Restoring frames that were left out because they equal the one before."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..span import POINT, Box, RepeatingSpan, Spans
from ..weight import Lookup
from .base import SimpleOp


@dataclass(frozen=True)
class RepeatFrames(SimpleOp):
    """Copies each frame of its input as often as its span says."""

    time: RepeatingSpan

    launches = 2

    @property
    def spans(self) -> tuple[Spans, ...]:
        return ((self.time, POINT, POINT),)

    def write(self, lookup: Lookup, box: Box, into: Tensor, *windows: Tensor) -> None:
        (window,) = windows
        if len(window) == len(into):
            into.copy_(window)
            return
        frames = np.arange(box[0].start, box[0].stop)
        source_frames, _ = self.time.needs(frames, frames + 1)
        _, copies = np.unique(source_frames, return_counts=True)
        for source, target in zip(window, torch.split(into, copies.tolist()), strict=True):
            target.copy_(source)
