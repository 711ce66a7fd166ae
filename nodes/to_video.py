"""The node that decodes straight to a file."""

import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import comfy.model_management as management
import folder_paths
from comfy_api.latest import InputImpl, io
from comfy_execution.utils import get_executing_context
from torch import Tensor

from ..errors import InputError
from ..media.joining import Earlier
from ..media.recording import Film, Run, cache_in, discard, record
from ..media.video_writer import ALPHA_DROPPED, QUALITIES, Encoding, Sound
from ..tiling.graph.span import size_of
from ..vae.filming import Filming
from ..vae.part import box_of
from ..vae.source import MAX_FRAMES
from . import changes, inputs, reports, versions
from .adoption import routed
from .decode import as_images, own_images, source_of
from .latents import video_part
from .rescue import rescuing


class _TemporaryPath(str):
    """Its file goes when it does. A VIDEO holds it, and hands it on to any that is trimmed from that one."""

    def __deepcopy__(self, memo: Any) -> "_TemporaryPath":
        return self


def _temporary_video(path: Path) -> Any:
    name = _TemporaryPath(path)
    weakref.finalize(name, _remove, path)
    return InputImpl.VideoFromFile(name)


def _remove(path: Path) -> None:
    with suppress(OSError):  # ComfyUI empties the folder itself in the end
        path.unlink()


def _temporary_path() -> Path:
    return Path(folder_paths.get_temp_directory(), f"tiled_video_vae_{uuid.uuid4().hex}.mp4")


@contextmanager
def _cache() -> Iterator[Path]:
    """This node's own. It is not under temp/, which ComfyUI empties when it starts."""
    output, running = Path(folder_paths.get_output_directory()), get_executing_context()
    cache = cache_in(output, f"node {running and (running.node_id, running.list_index)}")
    try:
        yield cache
    except management.InterruptProcessingException:
        discard(cache)
        raise


@contextmanager
def _earlier(video: Any, height: int, width: int, rate: Fraction) -> Iterator[Earlier | None]:
    backing = versions.backing_file(video)
    if video is None or backing:
        yield Earlier(backing, height, width, rate) if backing else None
        return
    path = _temporary_path()
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        video.save_to(str(path), metadata={"prompt": {}})  # which marks its colours as ComfyUI's
        yield Earlier(path, height, width, rate)
    finally:
        _remove(path)


def _film_of(images: Tensor, encoding: Encoding) -> Film:
    if images.shape[3] not in (3, 4):
        raise InputError(f"This VAE's own code gives {images.shape[3]} channels. Use its own decode node.")

    def frames(runs: list[Run]) -> Iterator[Tensor]:
        for run in runs:
            yield from images[run.frames]

    return Film(1, len(images), encoding, uuid.uuid4().hex, frames, lambda _: 1)


def _count_input(name: str, least: int, tooltip: str) -> Any:
    return io.Int.Input(name, default=least, min=least, max=MAX_FRAMES, optional=True, tooltip=tooltip)


class TiledDecodeToVideo(inputs.ChecksOverlap):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="TiledDecodeToVideo",
            display_name="Tiled Decode to Video",
            category=inputs.CATEGORY,
            description="Decodes straight to an MP4, so that memory does not grow with the length of the clip.",
            inputs=[
                inputs.samples_input(),
                inputs.vae_input(),
                io.Audio.Input(
                    "audio", optional=True, tooltip="Starts with the latent's first frame, and is cut to match."
                ),
                io.Float.Input(
                    "frame_rate",
                    default=24,
                    min=0.01,
                    max=1000,
                    step=1,
                    round=0.001,
                    optional=True,
                    tooltip="Frames per second: 16 for Wan 2.1 and Wan 2.2 14B, 24 for Wan 2.2 5B, 24 or 25 for LTX.",
                ),
                io.Combo.Input(
                    "quality",
                    options=list(QUALITIES),
                    default="high",
                    optional=True,
                    tooltip="H.264 rate factor: " + ", ".join(f"{name} {crf}" for name, crf in QUALITIES.items()) + ".",
                ),
                *inputs.tiling_inputs(),
                inputs.overlap_input(),
                inputs.host_input(),
                *inputs.part_inputs(),
                _count_input("last_frames", 1, "How many frames the last_frame output gives."),
                io.Video.Input(
                    "earlier_video",
                    optional=True,
                    tooltip="A video of the same size and rate, which the new frames follow. If this node made it, it "
                    "is copied, not encoded again.",
                ),
                _count_input(
                    "repeated_frames",
                    0,
                    "How many of the first new frames repeat the earlier video's last, and are dropped.",
                ),
            ],
            outputs=[
                io.Video.Output(tooltip="A temporary file: keep it with SaveVideo."),
                io.Image.Output(
                    "last_frame",
                    display_name="last_frame",
                    tooltip="The last frames, uncompressed, to extend the clip.",
                ),
                inputs.plan_output(),
            ],
        )

    @classmethod
    def execute(
        cls,
        samples: dict[str, Any],
        vae: Any,
        audio: dict[str, Any] | None = None,
        frame_rate: float = 24,
        quality: str = "high",
        last_frames: int = 1,
        earlier_video: Any = None,
        **settings: Any,
    ) -> io.NodeOutput:
        started, path, notes = time.perf_counter(), _temporary_path(), list[str]()
        with rescuing(samples) as insure:
            if last_frames < 1 or settings.get("repeated_frames", 0) < 0:  # ComfyUI does not check linked values
                raise InputError("last_frames must be at least 1, and repeated_frames at least 0.")
            tiling, part = inputs.split(settings if earlier_video is not None else settings | {"repeated_frames": 0})
            encoding = Encoding.checked(frame_rate, quality)
            vae, obstacle = routed(vae, "decode", video_part(samples["samples"]))
            last: Callable[[], Tensor]
            if obstacle:
                images = own_images(vae, samples)
                wanted = part.of((len(images), images.shape[1], images.shape[2]))
                box = box_of((len(images), images.shape[1], images.shape[2]), *wanted)
                images = images[box]
                film, last = _film_of(images, encoding), images[-last_frames:].clone
                notes += [reports.not_tiled(obstacle), *[ALPHA_DROPPED] * (images.shape[3] == 4)]
            else:
                source = source_of(vae, samples, part)
                source.warnings += [ALPHA_DROPPED] * (source.layout.output_channels > 3)
                filming = Filming(
                    source,
                    lambda wanted, sink: vae.job(wanted, tiling, sink),
                    lambda slab: as_images(vae, slab),
                    reports.progress(),
                    last_frames=last_frames,
                )
                insure(filming.job)
                box, film, last = source.box, filming.film(encoding, changes.is_stock(vae.process_output)), filming.last

            skipped = round(box[0].start / encoding.rate * audio["sample_rate"]) if audio else 0
            sound = Sound(audio["waveform"][0, :, skipped:], audio["sample_rate"]) if audio else None
            with _earlier(earlier_video, *size_of(box)[1:], encoding.rate) as earlier, _cache() as cache:
                record(path, film, cache, sound, earlier, on_resume=notes.append)
                video, images = _temporary_video(path), last()
            notes += earlier.notes if earlier else []
        if not obstacle:
            images, notes = (
                images.to(vae.output_device, versions.output_dtype(vae)),
                [reports.plan_text(filming.job, started), *notes],
            )
        return reports.with_text("\n".join(notes), video, images)
