"""A decode to a video file, for the nodes and the command line alike."""

import collections
import hashlib
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from fractions import Fraction

import torch
from torch import Tensor

from ..media.facts import ClipFacts
from ..media.formats import Encoding
from ..media.rates import is_same_rate
from ..media.recording import Film, Run, is_kept
from ..tiling.graph.graph import work_of
from ..tiling.graph.span import extent
from ..tiling.planning.plan import Plan
from ..tiling.running.executor import OnFrame, Progress
from .decoding import Latents
from .job import Job
from .source import Sink, Source


def encoding_of(
    facts: ClipFacts,
    shape: tuple[int, ...],
    latent_channels: int,
    frame_rate: float | Fraction,
    quality: str,
    format: str,
) -> tuple[Encoding, list[str]]:
    """For frames [..., H, W, C], with what to warn of. A `frame_rate` of 0 is the latent's own, else its family's."""
    own, found = facts.frame_rate, []
    if not (frame_rate or own):
        frame_rate = ClipFacts.usual_rate(latent_channels)
        found.append(
            f"The latent has no frame rate, so {frame_rate} is assumed. frame_rate (--frame-rate) overrides it."
        )
    elif own and (not frame_rate or is_same_rate(frame_rate, own)):
        frame_rate = own
    elif own:
        found.append(
            f"The latent's clip has {float(own):.5g} frames per second, but is written at {float(frame_rate):.5g}, "
            "which changes its speed. Set frame_rate to 0 to keep its own."
        )
    encoding = Encoding.checked(frame_rate, quality, format)
    encoding = encoding._replace(pixel_aspect=facts.pixel_aspect, tags=facts.tags, alpha=shape[-1] == 4)
    return encoding, found + encoding.warnings(*shape[-3:-1])


def encoding_for(source: Latents, frame_rate: float | Fraction, quality: str, format: str) -> Encoding:
    """The warnings go to the source."""
    channels = source.layout.latent_channels
    encoding, found = encoding_of(source.facts, source.output_shape, channels, frame_rate, quality, format)
    source.warnings += found
    return encoding


@dataclass
class Filming:
    """`make_job` plans. `finish` takes the engine's [1, F, H, W, C] to [F, H, W, C] in [0, 1]."""

    source: Latents
    encoding: Encoding
    make_job: Callable[[Source, Sink], Job]
    finish: Callable[[Tensor], Tensor]
    progress: Progress | None = None
    on_plan: Callable[[Plan], None] | None = None
    last_frames: int = 0
    on_frame: OnFrame | None = None
    _last: collections.deque[Tensor] = field(init=False)

    def __post_init__(self) -> None:
        self._last = collections.deque(maxlen=min(self.last_frames, self.source.frames))
        self.job = self._job(self.source.part(0, slice(0, self.source.frames)))  # so that a refusal comes first

    def _job(self, source: Source) -> Job:
        _, frames, height, width, channels = self.source.output_shape
        held_bytes = self.encoding.encoder_bytes(height, width) + 2 * self.last_frames * height * width * channels * 4
        return self.make_job(source, Sink(torch.device("cpu"), torch.float32, True, False, held_bytes, is_kept(frames)))

    def film(self, repeatable: bool = True) -> Film:
        """Without `repeatable`, `finish` may differ from one run to the next."""
        source = self.source
        key = self._key() if repeatable and is_kept(source.frames) else uuid.uuid4().hex
        return Film(source.batch, source.frames, self.encoding, key, self._decode, self._work)

    def shared_film(self) -> Film:
        """For several ranks, which must agree on the key however short the clip is."""
        return self.film(repeatable=False)._replace(key=self._key())

    def _key(self) -> str:
        """Of all that decides the picture. Tiles and devices only change its rounding."""
        source, plan, digest = self.source, self.job.plan, hashlib.sha256()
        approximation = plan.overlap is not None and (plan.overlap, plan.request.tile_frames)
        settings = source.layout, source.conditioning, source.box, plan.dtype, approximation
        digest.update(repr((*settings, source.latent.shape, source.latent.dtype)).encode())
        weights = (
            tensor.movedim(1, -1) if tensor.ndim >= 4 else tensor for tensor in self.job.engine.weights.parameters()
        )
        for tensor in *source.latent.flatten(0, 1), *source.noises, *weights:
            digest.update(tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def _work(self, run: Run) -> float:
        return work_of(self.source.graph, self.source.part(run.item, run.frames).box)

    def _decode(self, runs: list[Run]) -> Iterator[Tensor]:
        """The frames of these runs in turn, each [H, W, C] in [0, 1]."""
        total, before = sum(extent(run.frames) for run in runs), 0
        for run in runs:
            source, frames = self.source.part(run.item, run.frames), extent(run.frames)
            if (source.items, source.box) != (self.job.source.items, self.job.source.box):
                self.job = self._job(source)

            def report(done: int, tiles: int, before: int = before, frames: int = frames) -> None:
                if self.progress:
                    self.progress(before + frames * done // tiles, total)

            at_the_end = run.item == self.source.batch - 1 and run.frames.stop == self.source.frames
            with closing(self.job.stream(report, None if before else self.on_plan, self.on_frame)) as slabs:
                for slab in slabs:
                    images = self.finish(slab)
                    if at_the_end and self._last.maxlen:
                        self._last.extend(image.clone() for image in images[-self._last.maxlen :])
                    yield from images
            before += frames

    def last(self) -> Tensor:
        """The last frames. Those that an earlier run had already written are decoded again."""
        if len(self._last) < (count := self._last.maxlen or 0):
            job, frames = self.job, self.source.frames
            self._last.clear()
            collections.deque(self._decode([Run(self.source.batch - 1, slice(frames - count, frames))]), maxlen=0)
            self.job = job
        return torch.stack([*self._last])
