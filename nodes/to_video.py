"""The node that decodes straight to a file."""

import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import comfy.model_management as management
import folder_paths
from comfy_api.latest import InputImpl, io
from comfy_execution.utils import get_executing_context
from torch import Tensor

from ..errors import InputError
from ..media.formats import Encoding
from ..media.joining import Earlier
from ..media.recording import Film, Run, cache_in, discard, record
from ..media.sequences import Numbered
from ..tiling.graph.span import Box, size_of
from ..tiling.settings import Tiling
from ..vae.filming import Filming, encoding_for, encoding_of
from ..vae.job import Job
from ..vae.part import box_of
from . import changes, folders, inputs, reports, versions, videos
from .adoption import routed
from .decode import as_images, own_images, source_of
from .inputs import Part
from .latents import facts_of, video_part
from .progress import Bar
from .reports import Report
from .rescue import rescuing

_Look = tuple[float, str, str]  # frame rate, quality, format


class _Decode(NamedTuple):
    """Ready to run."""

    film: Film
    box: Box
    last: Callable[[], Tensor]
    report: Callable[[], Report]


def _by_the_engine(
    vae: Any,
    samples: Any,
    tiling: Tiling,
    part: Part,
    values: str,
    look: _Look,
    last_frames: int,
    insure: Callable[[Job], Job],
) -> _Decode:
    started, source = time.perf_counter(), source_of(vae, samples, part, values)
    filming = Filming(
        source,
        encoding := encoding_for(source, *look),
        lambda wanted, sink: vae.job(wanted, tiling, sink),
        lambda slab: as_images(vae, slab, clamped=encoding.format != "exr"),
        bar := Bar(),
        last_frames=last_frames,
        on_frame=bar.show,
    )
    insure(filming.job)

    def last() -> Tensor:
        images = filming.last().to(vae.output_device, versions.output_dtype(vae))
        return images.clamp_(0, 1) if changes.is_stock(vae.process_output) else images

    film = filming.film(repeatable=changes.is_stock(vae.process_output))
    return _Decode(film, source.box, last, lambda: reports.of_job(filming.job, started))


def _by_its_own_code(
    vae: Any, samples: Any, obstacle: str, part: Part, values: str, look: _Look, last_frames: int
) -> _Decode:
    images = own_images(vae, samples, values)
    if images.shape[3] not in (3, 4):
        raise InputError(f"This VAE's own code gives {images.shape[3]} channels. Use its own decode node.")
    size = len(images), images.shape[1], images.shape[2]
    images = images[box := box_of(size, *part.of(size))]
    encoding, doubts = encoding_of(facts_of(samples), images.shape, video_part(samples["samples"]).shape[1], *look)

    def frames(runs: list[Run]) -> Iterator[Tensor]:
        for run in runs:
            yield from images[run.frames]

    film, text = Film(1, len(images), encoding, uuid.uuid4().hex, frames, lambda _: 1), reports.not_tiled(obstacle)
    return _Decode(film, box, images[-last_frames:].clone, lambda: Report(warnings=[text, *doubts]))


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


def _saved_path(prefix: str, encoding: Encoding, height: int, width: int) -> Path:
    """A sequence gets a folder of its own."""
    stem, suffix = folders.output_stem(prefix, width, height), Path(f"_{encoding.form.suffixes[0]}").suffix
    return Numbered(stem, "frame_", 4, suffix).pattern if encoding.form.is_sequence else Path(f"{stem}{suffix}")


def _video_is_unused(prompt: dict[str, Any] | None) -> bool:
    running = get_executing_context()
    if not (running and prompt and running.node_id in prompt):  # as when another node has expanded into this one
        return False
    return not any([running.node_id, 0] in entry["inputs"].values() for entry in prompt.values())


class TiledDecodeToVideo(inputs.ChecksOverlap):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return versions.schema(
            node_id="TiledDecodeToVideo",
            display_name="Tiled Decode to Video",
            search_aliases=["vae decode", "tiled vae", "save prores", "long video", "wan", "ltx"],
            category=inputs.CATEGORY,
            description="Decodes straight to a file, so that memory does not grow with the length of the clip. It "
            "saves under output/ by itself, except for H.264 whose VIDEO is connected: give that to Save Video.",
            inputs=[
                *inputs.required("samples", "vae"),
                *inputs.optional("audio", "frame_rate", "quality", *inputs.TILING, "temporal_overlap", "host_gib"),
                *inputs.optional(*inputs.PART, "last_frames", "earlier_video", "repeated_frames"),
                *inputs.optional("latent_values", "format", "filename_prefix", "first_number"),
            ],
            outputs=[
                io.Video.Output(tooltip="For ProRes, FFV1 and pictures, stock nodes get an H.264 copy of it."),
                io.Image.Output(
                    "last_frame",
                    display_name="last_frame",
                    tooltip="The last frames, uncompressed, to extend the clip.",
                ),
                inputs.plan_output(),
            ],
            is_output_node=True,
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
        latent_values: str = "raw",
        format: str = "h264",
        filename_prefix: str = "video/ComfyUI",
        first_number: int = 1,
        **settings: Any,
    ) -> io.NodeOutput:
        notes, look, earlier = list[str](), (frame_rate, quality, format), None
        # Save Video copies the packets into an MP4: it fails on most formats, and drops the tag that Apple's players
        # need for H.265.
        saves = format != "h264" or _video_is_unused(cls.hidden and cls.hidden.prompt)
        with rescuing(samples) as insure, ExitStack() as stack:
            if last_frames < 1 or min(settings.get("repeated_frames", 0), first_number) < 0:  # linked, so unchecked
                raise InputError("last_frames must be at least 1, and repeated_frames and first_number at least 0.")
            tiling, part = inputs.split(settings if earlier_video is not None else settings | {"repeated_frames": 0})
            Encoding.checked(frame_rate or 24, quality, format)
            vae, obstacle = routed(vae, "decode", video_part(samples["samples"]))
            if obstacle:
                decode = _by_its_own_code(vae, samples, obstacle, part, latent_values, look, last_frames)
            else:
                decode = _by_the_engine(vae, samples, tiling, part, latent_values, look, last_frames, insure)
            encoding, size = decode.film.encoding, size_of(decode.box)[1:]
            path = _saved_path(filename_prefix, encoding, *size) if saves else videos.temporary_path()
            sound = None if encoding.form.is_sequence else videos.sound_of(audio, decode.box[0].start / encoding.rate)
            if earlier_video is not None:
                earlier = Earlier(stack.enter_context(videos.as_a_whole_file(earlier_video)), *size, encoding.rate)
            with _cache() as cache:
                record(path, decode.film, cache, sound, earlier, on_resume=notes.append, first_number=first_number)
            video, images = _video(path, encoding, saves), decode.last()
        doubts = ["Numbered pictures hold no sound, so the audio is left out."] * bool(audio and not sound)
        notes += [*(earlier.notes if earlier else []), *[f"Saved as {folders.shown(path)}"] * saves]
        pictures = Numbered.of(path) if encoding.form.is_sequence else None
        written = [*map(pictures.path, pictures.present())] if pictures else [path]
        files = {"videos": [*map(folders.as_result, written)]} if saves else {}
        return reports.with_text(decode.report().adding(notes, doubts), video, images, **files)


def _video(path: Path, encoding: Encoding, is_saved: bool) -> Any:
    if not is_saved:
        return videos.temporary_video(path)
    return InputImpl.VideoFromFile(str(path)) if path.suffix == ".mp4" else videos.SavedVideo(path, encoding)
