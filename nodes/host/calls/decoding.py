"""One decode by one of our nodes. It runs on the engine, in the VAE's own chunks, or in one call of its own code."""

import copy
import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import comfy.model_management as management
import torch
from torch import Tensor

from ....conversions.frames import Callbacks, DecodedFrames, Frames, HeldFrames
from ....errors import InputError
from ....measuring.measure import Measured, measure
from ....notices import Notice, warning
from ....tiling.graph.span import Box
from ....tiling.running.executor import OnFrame, Progress
from ....vae.jobs.job import Job
from ....vae.sources.latents import IGNORED_CONDITIONING, Latents
from ....vae.sources.source import Sink, Source
from ....vae.sources.wanted_box import box_of, unpadded
from .. import changes
from ..attributes import overridden
from ..jobs import running_job
from ..reporting.obstacle import Obstacle
from ..reporting.progress import Bar, check_cancel
from ..reporting.report import Call, Report, report_on
from ..vaes import adoption, chunked_decoding, handover, memory, vae_kinds
from ..vaes.chunked_vae import ChunkedVAE
from ..vaes.engine_vae import EngineVAE, as_images_
from ..vaes.model_view import model_behind
from ..values import wan_wrapper_latents
from ..values.latents import (
    facts_of,
    for_a_vae,
    has_sound,
    in_stock_shape,
    padding_warnings,
    video_part,
    without_padding,
)
from ..values.rescue import Rescue
from . import stock_decoders
from .chunked_frames import ChunkedFrames
from .decode_settings import DecodeSettings, WantedPart

_AROUND_OURS = (
    "ComfyUI cannot run this VAE rightly itself, so its tiler ran around this pack's network, and there is no stock "
    "plain decode."
)


class Reference(NamedTuple):
    """The best decode that we can give, and what the stock nodes need to decode the same latent without noise."""

    measured: Measured
    label: str
    report: Report
    stock_vae: Any
    has_plain: bool  # the stock VAE's untiled decode is ComfyUI's own
    latent: Tensor
    output_scale: int
    starts_from_noise: bool  # so two right decodes differ in their grain
    # Decodes a small latent rightly, but with other rounding and other noise than the stock VAE's untiled decode.
    decode_otherwise: Callable[[Tensor], Tensor]


class Decode(ABC):
    """The decode of one LATENT. A node calls one of `images`, `frames` and `reference`."""

    @abstractmethod
    def images(self) -> Tensor:
        """Decode to an IMAGE."""

    @abstractmethod
    def frames(self, last_count: int) -> Frames:
        """Return the frames for a video file. They keep their last `last_count` for `last_images`."""

    @abstractmethod
    def last_images(self) -> Tensor:
        """Return the last frames as an IMAGE, once the video is written."""

    @abstractmethod
    def report(self) -> Report:
        """Say how `images` or `frames` were decoded."""

    @abstractmethod
    def reference(self, progress: Progress, on_frame: OnFrame) -> AbstractContextManager[Reference]:
        """Decode for a comparison. Within the block, the stock VAE draws no noise."""


@contextmanager
def decoding(vae: Any, samples: dict[str, Any], **inputs: Any) -> Iterator[Decode]:
    """Yield the decode of a LATENT with a node's inputs. If the block fails, the latent is saved."""
    if (images := wan_wrapper_latents.finished_frames(samples)) is not None:
        yield _FinishedDecode(vae, images, DecodeSettings.from_inputs(**inputs))
        return
    given = for_a_vae(samples, getattr(vae, "latent_channels", 0))
    if wan_wrapper_latents.is_normalised(given):
        given = wan_wrapper_latents.with_raw_values(given)
        inputs["latent_values"] = "raw"
    elif wan_wrapper_latents.comes_straight_from_us() and facts_of(given).latent_values == "normalised":
        inputs["latent_values"] = "normalised"
    samples = wan_wrapper_latents.shown_part(given)
    with Rescue(samples) as rescue:
        settings = DecodeSettings.from_inputs(**inputs)
        if given.get("looped"):
            yield _LoopedDecode(vae, given, settings, rescue)
        else:
            yield _decode_of(vae, samples, settings, rescue)


def _decode_of(vae: Any, samples: dict[str, Any], settings: DecodeSettings, rescue: Rescue) -> Decode:
    vae, obstacle = adoption.routed(vae, "decode", video_part(samples["samples"]))
    if obstacle:
        handed_over = functools.partial(_HandedOverDecode, vae, samples, settings, obstacle)
        chunked = ChunkedVAE.of(vae, obstacle)
        return _ChunkedDecode(chunked, samples, settings, handed_over) if chunked else handed_over()
    return _TiledDecode(vae, samples, settings, rescue)


class _TiledDecode(Decode):
    """A decode that runs on the engine. It is also the `Decoder` of its own frames."""

    def __init__(self, vae: EngineVAE, samples: dict[str, Any], settings: DecodeSettings, rescue: Rescue) -> None:
        self._started = time.perf_counter()
        self._vae = vae
        self._tiling = settings.tiling
        self._rescue = rescue
        self._source = _source_of(vae, samples, settings)
        self._frames: DecodedFrames | None = None
        self.is_repeatable = changes.is_stock(vae.process_output)

    def job(self, source: Source, sink: Sink | None = None) -> Job:
        """Plan a job and keep it for the report. The latent is saved first if the job may get the process killed."""
        self._job = self._vae.job(source, self._tiling, sink)
        self._rescue.save_if_risky(self._job)
        return self._job

    def to_images(self, pixels: Tensor, clamped: bool = True) -> Tensor:
        """Turn the engine's pixels [B, F, H, W, C] into an IMAGE, through any other pack's `process_output`.

        Without one, the clamp is done here, because ComfyUI leaves a tiny VAE's pixels unclamped.
        """
        if not changes.is_stock(self._vae.process_output):
            return self._vae.processed(pixels).flatten(0, 1)
        return as_images_(pixels, clamped).flatten(0, 1)

    def images(self) -> Tensor:
        job = self.job(self._source)
        bar = Bar()
        return self.to_images(job.run(bar, on_frame=bar.show))

    def frames(self, last_count: int) -> Frames:
        bar = Bar()
        self._frames = DecodedFrames(self._source, self, Callbacks(bar, on_frame=bar.show), last_count)
        return self._frames

    def last_images(self) -> Tensor:
        assert self._frames is not None
        images = self._frames.last().to(self._vae.output_device, self._vae.vae_output_dtype())
        return images.clamp_(0, 1) if changes.is_stock(self._vae.process_output) else images

    def report(self) -> Report:
        return report_on(self._frames.job if self._frames else self._job, time.perf_counter() - self._started)

    @contextmanager
    def reference(self, progress: Progress, on_frame: OnFrame) -> Iterator[Reference]:
        source = self._source.with_its_noise_mixed_in()
        stock_vae, has_plain = stock_decoders.stock_vae_for(self._vae)
        job = self.job(source)
        measured = measure(lambda: self.to_images(job.run(progress, on_frame=on_frame)), self._vae.device)

        def decode_otherwise(latent: Tensor) -> Tensor:
            sample = Latents(source.layout, latent, replace(source.conditioning, seed=1))
            return self.to_images(self._vae.job(sample, replace(self._tiling, tile_frames=1)).run(check_cancel))

        report = report_on(job, measured.seconds)
        if not has_plain:
            report = report._replace(details=f"{_AROUND_OURS}\n{report.details}")
        with stock_decoders.without_noise(stock_vae):
            if has_plain:
                memory.unload(self._vae.engine_patcher.model)
                management.load_models_gpu([stock_vae.patcher])  # so that neither time nor memory counts the weights
            yield Reference(
                measured,
                "Exact",
                report,
                stock_vae,
                has_plain,
                in_stock_shape(source.latent, source.layout) if has_plain else source.latent,
                source.layout.output_scale,
                source.layout.takes_noise,
                decode_otherwise,
            )


def _source_of(vae: EngineVAE, samples: dict[str, Any], settings: DecodeSettings) -> Latents:
    """Return the source that decodes the wanted part of a LATENT."""
    latent = video_part(samples["samples"])
    about_the_latent = {"facts": facts_of(samples), "latent_values": settings.latent_values}
    source = vae.latents(latent, settings.conditioning, **about_the_latent)
    if any(settings.part):
        frames = settings.part.frames_of(source.size)
        crop = settings.part.crop_of(source.size)
        source = vae.latents(latent, settings.conditioning, frames=frames, crop=crop, **about_the_latent)
    source.notices += padding_warnings(samples, source.layout.space_ratio)
    if settings.conditioning:
        source.note_unused(timestep_given=True, seed_given=True)
    return source


class _ChunkedDecode(Decode):
    """A decode by ComfyUI's own model, a chunk at a time."""

    def __init__(
        self, vae: ChunkedVAE, samples: dict[str, Any], settings: DecodeSettings, whole: Callable[[], Decode]
    ) -> None:
        """`whole` makes the same decode in one call of the VAE's own code, which is what a comparison shows."""
        self._vae = vae
        self._whole = whole
        self._facts = facts_of(samples)
        if has_sound(samples) and not self._facts.frame_rate:  # so its own model made it, which knows only one rate
            self._facts = replace(self._facts, frame_rate=vae.latent_format.frame_rate)
        self._latent = chunked_decoding.checked(vae, video_part(samples["samples"]), self._facts)
        own_tiling = vae.vae.settings if isinstance(vae.vae, EngineVAE) else running_job.switch().tiling
        self._host_gib = settings.tiling.host_gib or own_tiling.host_gib
        size = unpadded(vae.decoded_size(self._latent.shape), self._facts, vae.chunk_frames, vae.space_ratio, 1)
        self._clip_frames = size[0]
        self._box = box_of(size, settings.part.frames_of(size), settings.part.crop_of(size))
        self._notices = padding_warnings(samples, vae.space_ratio)
        if settings.conditioning:
            self._notices.append(IGNORED_CONDITIONING)
        self._frames: ChunkedFrames | None = None

    def images(self) -> Tensor:
        clips, self._report = chunked_decoding.decode(self._vae, self._latent, self._host_gib, self._box)
        return clips.flatten(0, 1)

    def frames(self, last_count: int) -> Frames:
        self._frames = ChunkedFrames(self._vae, self._latent, self._box, self._clip_frames, self._facts, last_count)
        return self._frames

    def last_images(self) -> Tensor:
        assert self._frames is not None
        return self._frames.last()

    def report(self) -> Report:
        report = self._vae.report("decode").with_notices(self._frames.notices) if self._frames else self._report
        return report.with_notices(self._notices)

    def reference(self, progress: Progress, on_frame: OnFrame) -> AbstractContextManager[Reference]:
        return self._whole().reference(progress, on_frame)


class _HeldDecode(Decode):
    """A decode that holds the whole clip, even if only a part is wanted or it goes to a file."""

    def __init__(self, vae: Any, samples: dict[str, Any], settings: DecodeSettings) -> None:
        self._vae = vae
        self._samples = samples
        self._settings = settings
        self._notices: list[Notice] = []
        self._frames: HeldFrames | None = None

    @abstractmethod
    def _clips(self) -> Tensor:
        """Return the whole result as [B, F, H, W, C] in [0, 1]."""

    def _with_notices(self, report: Report) -> Report:
        return report.with_notices(self._notices + (self._frames.notices if self._frames else []))

    def _wanted_box(self, clip: Tensor) -> Box:
        size = clip.shape[0], clip.shape[1], clip.shape[2]
        return box_of(size, self._settings.part.frames_of(size), self._settings.part.crop_of(size))

    def images(self) -> Tensor:
        clips = self._clips()
        if clips.shape[4] > 4:
            self._notices.append(warning(*_unshuffled_channels(clips.shape[4])))
        frames, rows, columns = self._wanted_box(clips[0])
        return clips[:, frames, rows, columns].flatten(0, 1)

    def frames(self, last_count: int) -> Frames:
        clips = self._clips()
        if clips.shape[4] not in (3, 4):
            raise InputError(*_unshuffled_channels(clips.shape[4]))
        box = self._wanted_box(clips[0])
        latent_format = vae_kinds.latent_format_of(self._vae)
        self._frames = HeldFrames(clips, box, facts_of(self._samples), latent_format, last_count)
        return self._frames

    def last_images(self) -> Tensor:
        assert self._frames is not None
        return self._frames.last()


class _FinishedDecode(_HeldDecode):
    """The frames of a WanVideoWrapper sampler that has decoded them as it went."""

    def __init__(self, vae: Any, images: Tensor, settings: DecodeSettings) -> None:
        super().__init__(vae, {"samples": None}, settings)
        self._images = images

    def _clips(self) -> Tensor:
        return self._images[None]

    def report(self) -> Report:
        return self._with_notices(Report(["WanVideoWrapper's sampler had decoded these frames itself."]))

    def reference(self, progress: Progress, on_frame: OnFrame) -> AbstractContextManager[Reference]:
        raise InputError("WanVideoWrapper's sampler has decoded this clip itself, so there is no latent to compare.")


class _LoopedDecode(_HeldDecode):
    """A WanVideoWrapper loop, whose first frames come from a decode of its seam."""

    def __init__(self, vae: Any, samples: dict[str, Any], settings: DecodeSettings, rescue: Rescue) -> None:
        super().__init__(vae, samples, settings)
        self._whole_settings = settings._replace(part=WantedPart())
        self._rescue = rescue
        self._clip = _decode_of(vae, wan_wrapper_latents.shown_part(samples), self._whole_settings, rescue)

    def _clips(self) -> Tensor:
        unclamped = copy.copy(self._vae)
        unclamped.process_output = torch.nn.Identity()
        seam = [
            _decode_of(unclamped, {"samples": part}, self._whole_settings, self._rescue).images()
            for part in wan_wrapper_latents.seam_of_the_loop(self._samples)
        ]
        return wan_wrapper_latents.looped(self._clip.images(), torch.cat(seam))[None]

    def report(self) -> Report:
        return self._with_notices(self._clip.report())

    def reference(self, progress: Progress, on_frame: OnFrame) -> AbstractContextManager[Reference]:
        return self._clip.reference(progress, on_frame)


class _HandedOverDecode(_HeldDecode):
    """A decode by the VAE's own code."""

    def __init__(self, vae: Any, samples: dict[str, Any], settings: DecodeSettings, obstacle: Obstacle) -> None:
        super().__init__(vae, samples, settings)
        self._obstacle = obstacle
        self._latent = adoption.converted(vae, video_part(samples["samples"]), settings.latent_values, "raw")
        self._calls: list[Call] = []

    def _clips(self) -> Tensor:
        """Decode to [B, F, H, W, C]. An image VAE's batch counts as one clip."""
        if vae_kinds.latent_format_of(self._vae) is None:
            handover.refuse_a_clip_for_an_image_vae(self._vae, self._latent)
        with self._conditioning():
            own_code = functools.partial(self._vae.decode, self._latent)
            images, call = handover.hand_over(self._vae, "decode", self._obstacle, self._latent, own_code)
        self._calls.append(call)
        if images.ndim not in (4, 5):
            raise InputError("This VAE makes no pictures: it may be an audio VAE. Connect the video VAE.")
        return without_padding(images, self._samples) if images.ndim == 5 else images[None]

    @contextmanager
    def _conditioning(self) -> Iterator[None]:
        """Set a stock LTX model's timestep, noise scale and seed within the block."""
        conditioning = self._settings.conditioning
        model = model_behind(getattr(self._vae, "first_stage_model", None))
        if conditioning and changes.is_stock(type(model)) and getattr(model, "timestep_conditioning", False):
            with (
                torch.random.fork_rng(range(torch.cuda.device_count())),
                overridden(model, decode_timestep=conditioning.timestep, decode_noise_scale=conditioning.noise_scale),
            ):
                torch.manual_seed(conditioning.seed)
                yield
            return
        if conditioning:
            self._notices.append(IGNORED_CONDITIONING)
        yield

    def report(self) -> Report:
        return self._with_notices(Report(warnings=[self._obstacle.warning], calls=self._calls))

    @contextmanager
    def reference(self, progress: Progress, on_frame: OnFrame) -> Iterator[Reference]:
        with stock_decoders.without_noise(self._vae):
            measured = measure(self.images, self._vae.device)
            yield Reference(
                measured, "Its own decode", self.report(), self._vae, True, self._latent, 1, False, self._images_of
            )

    def _images_of(self, latent: Tensor) -> Tensor:
        return self._vae.decode(latent).flatten(0, -4)


def _unshuffled_channels(count: int) -> tuple[str, str]:
    """Return the cause and the remedy for a result that is no picture, as from a VAE with a 2x head."""
    return (
        f"This VAE's own code gives {count} channels, which is no picture yet.",
        "Load its file with Load Tiled Video VAE, or decode with the node of the pack that loaded it.",
    )
