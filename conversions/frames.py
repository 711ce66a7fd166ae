"""The frames that go into a video file: decoded by the engine as they are asked for, or held in memory."""

import collections
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Generator
from contextlib import closing
from fractions import Fraction
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..media.formats import Encoding
from ..media.latent_files.facts import ClipFacts
from ..notices import Notice
from ..tiling.graph.graph import work_of
from ..tiling.graph.span import Box, extent
from ..tiling.running.executor import OnFrame, Progress
from ..vae.families.latent_format import USUAL_FRAME_RATE, LatentFormat
from ..vae.jobs.job import Job, OnPlan
from ..vae.sources.latents import Latents
from ..vae.sources.source import Sink, Source
from ..vae.weights import fingerprint

_RESUMABLE_FROM_FRAMES = 129  # a shorter clip is one part: each part starts with a key frame, which costs bits


def is_resumable(frames: int) -> bool:
    """Say whether a clip is long enough to be written in parts that outlast a failure."""
    return frames >= _RESUMABLE_FROM_FRAMES


class Run(NamedTuple):
    """Consecutive frames of one batch item."""

    item: int
    frames: slice


class Frames(ABC):
    """The frames to write to a video file, in which the batch items follow one another."""

    shape: tuple[int, ...]  # [B, F, H, W, C]
    first_frame: int  # where they start in the whole clip
    clip_frames: int  # the length of that whole clip
    facts: ClipFacts
    latent_format: LatentFormat | None

    @property
    def usual_frame_rate(self) -> Fraction:
        """The rate for when neither the user nor the facts give one."""
        return self.latent_format.frame_rate if self.latent_format else USUAL_FRAME_RATE

    @property
    def is_made_with_sound(self) -> bool:
        return self.latent_format is not None and self.latent_format.has_sound

    @abstractmethod
    def prepare(self, encoding: Encoding, notices: list[Notice]) -> None:
        """Get ready to be read for this encoding, or raise. The notices are to be reported with the result."""

    @abstractmethod
    def read(self, runs: list[Run]) -> Generator[Tensor, None, None]:
        """Yield the frames of these runs in turn, each [H, W, C] in [0, 1]."""

    @abstractmethod
    def last(self) -> Tensor:
        """Return the last frames [F, H, W, C], once all have been written."""

    def key(self) -> str | None:
        """Return a text that is equal wherever the frames are, or None if they cannot be recognised again."""
        return None

    def work(self, run: Run) -> float:
        """Estimate what reading a run takes, for sharing runs among ranks."""
        return extent(run.frames)


class HeldFrames(Frames):
    """Clips [B, F, H, W, C], or one clip, in [0, 1], which other code than the engine has decoded."""

    def __init__(
        self,
        images: Tensor,
        box: Box | None = None,
        facts: ClipFacts | None = None,
        latent_format: LatentFormat | None = None,
        last_count: int = 1,
    ) -> None:
        """Take the part `box` of each clip, or all of it."""
        clips = images if images.ndim == 5 else images[None]
        self._clips = clips[:, box[0], box[1], box[2]] if box else clips
        self.shape = tuple(self._clips.shape)
        self.first_frame = box[0].start if box else 0
        self.clip_frames = clips.shape[1]
        self.facts = facts or ClipFacts()
        self.latent_format = latent_format
        self.notices: list[Notice] = []
        self._last_count = last_count

    def prepare(self, encoding: Encoding, notices: list[Notice]) -> None:
        self.notices = notices

    def read(self, runs: list[Run]) -> Generator[Tensor, None, None]:
        for run in runs:
            yield from self._clips[run.item, run.frames]

    def last(self) -> Tensor:
        return self._clips[-1, -self._last_count :].clone()


class StreamedFrames(Frames):
    """Frames that are decoded while they are written. It holds only the last `last_count` of them."""

    def __init__(self, shape: tuple[int, ...], last_count: int) -> None:
        self.shape = shape
        self._last_count = min(last_count, shape[1])
        self._last = collections.deque[Tensor](maxlen=self._last_count)

    @abstractmethod
    def _pieces(self, run: Run, done_frames: int, total_frames: int) -> Generator[Tensor, None, None]:
        """Yield a run in pieces [F, H, W, C]. Its progress counts as a part of `total_frames`, after `done_frames`."""

    def read(self, runs: list[Run]) -> Generator[Tensor, None, None]:
        items, frames = self.shape[:2]
        total_frames = sum(extent(run.frames) for run in runs)
        done_frames = 0
        for run in runs:
            ends_the_video = run.item == items - 1 and run.frames.stop == frames
            with closing(self._pieces(run, done_frames, total_frames)) as pieces:
                for images in pieces:
                    if ends_the_video and self._last_count:
                        self._last.extend(image.clone() for image in images[-self._last_count :])
                    yield from images
            done_frames += extent(run.frames)

    def last(self) -> Tensor:
        """Return the last frames. If a stopped call had already written any of them, they are decoded again."""
        if len(self._last) < self._last_count:
            items, frames = self.shape[:2]
            self._last.clear()
            for _ in self.read([Run(items - 1, slice(frames - self._last_count, frames))]):
                pass
        return torch.stack([*self._last])


class Decoder(Protocol):
    """A VAE together with its tiling settings."""

    @property
    def is_repeatable(self) -> bool:
        """Whether `to_images` is known to do the same in every process."""

    def job(self, source: Source, sink: Sink) -> Job: ...

    def to_images(self, pixels: Tensor, clamped: bool) -> Tensor:
        """Convert the engine's [B, F, H, W, C] to [B * F, H, W, C] in [0, 1]."""


class Callbacks(NamedTuple):
    progress: Progress | None = None  # counts in frames
    on_plan: OnPlan | None = None
    on_frame: OnFrame | None = None


class DecodedFrames(StreamedFrames):
    """Frames that the engine decodes."""

    job: Job  # the one that is to run next, or that ran last

    def __init__(self, source: Latents, decoder: Decoder, callbacks: Callbacks, last_count: int = 0) -> None:
        super().__init__(source.output_shape, last_count)
        self.first_frame = source.box[0].start
        self.facts = source.facts
        self.clip_frames = source.size[0]
        self.latent_format = source.layout.latent_format
        self._source = source
        self._decoder = decoder
        self._callbacks = callbacks

    def prepare(self, encoding: Encoding, notices: list[Notice]) -> None:
        _, frames, height, width, channels = self.shape
        last_bytes = 2 * self._last_count * height * width * channels * 4
        self._sink = Sink(
            torch.device("cpu"),
            torch.float32,
            stream=True,
            lockstep=False,
            held_bytes=encoding.encoder_bytes(height, width) + last_bytes,
            progressive=is_resumable(frames),
        )
        self._clamped = encoding.format != "exr"
        self._source.notices += notices
        self.job = self._decoder.job(self._source.part(0, slice(0, frames)), self._sink)

    def key(self) -> str | None:
        """Digest all that decides the picture. Tiles and devices only change its rounding, so they are left out."""
        if not self._decoder.is_repeatable:
            return None
        source = self._source
        plan = self.job.plan
        approximation = None if plan.request.overlap is None else (plan.request.overlap, plan.request.tile_frames)
        values = fingerprint(
            [*source.latent.flatten(0, 1), *source.noises, *self.job.compute.weights.in_memory_order()]
        )
        settings = source.layout, source.conditioning, source.box, plan.dtype, approximation
        return hashlib.sha256(repr((*settings, source.latent.shape, source.latent.dtype, values)).encode()).hexdigest()

    def work(self, run: Run) -> float:
        return work_of(self._source.graph, self._source.part(run.item, run.frames).box)

    def _pieces(self, run: Run, done_frames: int, total_frames: int) -> Generator[Tensor, None, None]:
        progress, on_plan, on_frame = self._callbacks
        part = self._source.part(run.item, run.frames)
        if (part.items, part.box) != (self.job.source.items, self.job.source.box):
            self.job = self._decoder.job(part, self._sink)

        def report(done_tiles: int, tiles: int) -> None:
            if progress:
                progress(done_frames + extent(run.frames) * done_tiles // tiles, total_frames)

        with closing(self.job.stream(report, None if done_frames else on_plan, on_frame)) as slabs:
            for slab in slabs:
                yield self._decoder.to_images(slab, self._clamped)

    def last(self) -> Tensor:
        main_job = self.job  # it stays the one that is reported on
        images = super().last()
        self.job = main_job
        return images
