"""Decoding latents, and encoding frames, as they arrive."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from torch import Tensor

from ..errors import InputError, check_choice, warn_the_caller
from ..notices import Notice
from ..tiling.graph.graph import demand
from ..tiling.graph.live import LIVE_UNITS
from ..tiling.graph.span import whole
from ..tiling.settings import Tiling
from .families.layout import Layout
from .jobs.job import Compute, OnPlan
from .jobs.live import LiveJob
from .network import Conditioning
from .sources.latents import Latents, placeholder
from .sources.live import LiveSource
from .sources.pixels import EXTRA_FRAMES, Pixels, check_frame_count, dropped_frames, latent_frames_for
from .sources.source import Source
from .sources.wanted_box import Crop

_Self = TypeVar("_Self", bound="_LiveCall")
_FAR_FROM_THE_START = 1000  # latent frames


class _LiveCall(ABC):
    """What a live decoder and a live encoder share. It plans at the first block, which gives it the size."""

    look_ahead: int  # so many more frames of the input have to arrive before all that one stands for is given out

    def __init__(self, compute: Compute, layout: Layout, tiling: Tiling, on_plan: OnPlan | None) -> None:
        self._compute = compute
        self._layout = layout
        self._tiling = tiling
        self._on_plan = on_plan
        self._job: LiveJob | None = None
        self._shape: list[int] = []  # of every block, without its frames
        self._warnings: list[Notice] = []  # of the block that has had the most
        self._why_closed = ""

    @abstractmethod
    def _source_of(self, block: Tensor, first_frame: int) -> Source:
        """Check a block that starts at this frame of the clip."""

    @abstractmethod
    def _graph_frames(self, frames: int) -> int:
        """Return how many frames the graph reads for a finished clip of so many."""

    def _look_ahead(self, sample: Source, input_frames: int, output_frames: int) -> int:
        """Return how far past so many input frames so many output frames reach. Raise if that has no bound."""
        graph = sample.graph_for(LIVE_UNITS)
        if graph.attends_across_frames:
            raise InputError(
                f"{self._layout.name} cannot {sample.verb} live, because its attention spans the whole clip: its "
                "memory would grow with every frame.",
                f"Collect the clip, and use {sample.verb} or {sample.verb}_stream.",
            )
        _, rows, columns = whole(graph.sizes[-1])
        return demand(graph, (slice(0, output_frames), rows, columns))[0][0].stop - input_frames

    def push(self, block: Tensor) -> Tensor:
        """Take the next frames [B, C, t, h, w], and return every frame of the result that is now final, perhaps none.

        A block that is refused changes nothing, so another can be pushed in its place.
        """
        self._check(block)
        batch, channels, frames, height, width = block.shape
        if frames == 0:
            sample = self._source_of(placeholder((batch, channels, 1, height, width)), 0)
            return block.new_empty(batch, 0, *sample.output_shape[2:]).movedim(4, 1)
        source = self._source_of(block, self._job.source.arrived_frames if self._job else 0)
        warnings = [notice for notice in source.notices if notice.is_warning]
        if len(warnings) > len(self._warnings):  # their figures differ from block to block, so they are counted
            warn_the_caller(notice for notice in warnings if notice not in self._warnings)
            self._warnings = warnings
        if self._job is None:
            live_source = LiveSource(source, frames, self._source_of, self._compute.dtype)
            self._job = LiveJob(self._compute, live_source, self._tiling, self._on_plan)
            self._shape = [batch, channels, height, width]
        with self._closing_on_failure():
            self._job.source.add(block, source)
            return self._job.advance().movedim(4, 1)

    def finish(self) -> Tensor:
        """End the clip, and return the rest of the result. This frees all memory, as leaving a `with` block does."""
        self._check_that_it_is_open()
        if self._job is None:
            raise InputError("The clip is empty: no frame has been pushed.", "Push a block before you call finish.")
        frames = self._graph_frames(self._job.source.arrived_frames)
        with self._closing_on_failure():
            rest = self._job.finish(frames).movedim(4, 1)
        self._close("its clip is finished")
        return rest

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close("its `with` block has ended")

    def _check(self, block: Tensor) -> None:
        self._check_that_it_is_open()
        if not (isinstance(block, Tensor) and block.ndim == 5 and block.is_floating_point()):
            found = f"{block.dtype} {list(block.shape)}" if isinstance(block, Tensor) else type(block).__name__
            raise InputError(f"A block must be a float tensor [batch, channels, frames, height, width], not {found}.")
        if self._shape and [*block.shape[:2], *block.shape[3:]] != self._shape:
            batch, channels, height, width = self._shape
            raise InputError(
                f"The block is {list(block.shape)}, but the earlier ones were [{batch}, {channels}, frames, {height}, "
                f"{width}].",
                "Only the frames may differ. For another size, open another stream.",
            )
        if self._job and block.device != self._job.source.device:
            raise InputError(
                f"The block is on {block.device}, but the earlier ones were on {self._job.source.device}.",
                "Move it there.",
            )

    def _check_that_it_is_open(self) -> None:
        if self._why_closed:
            raise InputError(f"This stream is closed, because {self._why_closed}.", "Open another one.")

    @contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # the tails are half of one step and half of the next
            self._close(f"an earlier call stopped midway ({type(error).__name__})")
            raise

    def _close(self, reason: str) -> None:
        self._why_closed = self._why_closed or reason
        if self._job:
            self._job.close()
        self._job = None


class LiveDecoder(_LiveCall):
    """Decodes latents [B, C, t, h, w] to frames [B, 3, f, H, W]. `look_ahead` counts latent frames."""

    def __init__(
        self,
        compute: Compute,
        layout: Layout,
        tiling: Tiling,
        on_plan: OnPlan | None,
        conditioning: Conditioning,
        crop: Crop | None,
        latent_values: str,
    ) -> None:
        super().__init__(compute, layout, tiling, on_plan)
        if tiling.temporal_overlap is not None:
            raise InputError("temporal_overlap does not apply to a live decoder, which is exact.", "Set it to None.")
        self._conditioning = conditioning
        self._crop = crop
        self._latent_values = latent_values
        sample = Latents(
            layout, placeholder((1, layout.latent_channels, 1, 2, 2)), conditioning, latent_values=latent_values
        )
        self.look_ahead = self._look_ahead(sample, _FAR_FROM_THE_START, layout.pixel_frames(_FAR_FROM_THE_START))

    def _source_of(self, block: Tensor, first_frame: int) -> Source:
        return Latents(
            self._layout,
            block,
            self._conditioning,
            crop=self._crop,
            latent_values=self._latent_values,
            first_frame=first_frame,
        )

    def _graph_frames(self, frames: int) -> int:
        return self._layout.decoder_frames(frames)


class LiveEncoder(_LiveCall):
    """Encodes frames [B, 3, f, H, W] in [-1, 1] to latents [B, C, t, h, w]. `look_ahead` counts frames of video."""

    def __init__(
        self,
        compute: Compute,
        layout: Layout,
        tiling: Tiling,
        on_plan: OnPlan | None,
        extra_frames: str,
        extra_pixels: str,
        latent_values: str,
    ) -> None:
        super().__init__(compute, layout, tiling, on_plan)
        check_choice("extra_frames", extra_frames, EXTRA_FRAMES)
        self._extra_frames = extra_frames
        self._extra_pixels = extra_pixels
        self._latent_values = latent_values
        side = 2 * layout.space_ratio
        sample = self._source_of(placeholder((1, layout.input_channels, 1, side, side)), 0)
        self.look_ahead = self._look_ahead(sample, layout.pixel_frames(_FAR_FROM_THE_START), _FAR_FROM_THE_START)

    def _source_of(self, block: Tensor, first_frame: int) -> Source:
        # A block may have any length. Only the whole clip's has to keep to `extra_frames`.
        return Pixels(
            self._layout, block.movedim(1, 4), "pad", self._extra_pixels, self._latent_values, first_frame=first_frame
        )

    def _graph_frames(self, frames: int) -> int:
        layout = self._layout
        check_frame_count(layout, frames, self._extra_frames)
        latent_frames = latent_frames_for(layout, frames, self._extra_frames)
        if (kept_frames := layout.pixel_frames(latent_frames)) < frames:
            warn_the_caller([dropped_frames(f"{layout.time_ratio}n + 1", frames, kept_frames)])
        return layout.encoder_frames(latent_frames)
