"""Where Tiled Decode to Video writes, and how ComfyUI is told of the result."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import comfy.model_management as management
import folder_paths
from comfy_api.latest import InputImpl
from comfy_execution.utils import get_executing_context

from ...conversions.parts import discard, parts_folder_in
from ...conversions.to_video import VideoOutput
from ...media.formats import FORMATS, Encoding
from ...media.sequences import PictureSequence
from ...notices import Notice, note
from . import folders, running_job, saved_files, videos


class Written(NamedTuple):
    video: Any
    notices: list[Notice]
    files: dict[str, Any]  # for the editor and the history: "images" is what is played, and "videos" what was saved


class Destination:
    """A new file under output/, or a temporary one if Save Video is going to save it."""

    def __init__(self, prefix: str, format: str, shape: tuple[int, ...], hidden: Any) -> None:
        """Choose the path for frames of the shape [B, F, H, W, C]. `hidden` holds the node's hidden inputs."""
        self._format = format
        self._metadata = folders.workflow_metadata(hidden) if hidden else {}
        # Save Video copies the packets into an MP4. It fails on most formats, and drops the tag that Apple's players
        # need for H.265.
        self._is_saved = format != "h264" or video_is_unused()
        self._path = _new_path(prefix, format, *shape[2:4]) if self._is_saved else videos.temporary_path()

    @contextmanager
    def opened(
        self, quality: str, frame_rate: float, first_number: int, audio: dict[str, Any] | None, earlier_video: Any
    ) -> Iterator[VideoOutput]:
        """Yield the output to write to. Cancel discards the finished parts, and any other failure keeps them."""
        running = get_executing_context()
        node = (running.node_id, running.list_index) if running else None
        owner = f"node {node}"
        # The parts do not lie under temp/, which ComfyUI empties when it starts.
        parts_folder = parts_folder_in(Path(folder_paths.get_output_directory()), owner)
        try:
            with nullcontext() if earlier_video is None else videos.as_a_whole_file(earlier_video) as earlier:
                yield VideoOutput(
                    path=self._path,
                    parts_folder=parts_folder,
                    format=self._format,
                    quality=quality,
                    frame_rate=frame_rate,
                    first_number=first_number,
                    audio=videos.sound_of(audio),
                    earlier=earlier,
                    metadata=self._metadata if self._is_saved else {},
                )
        except management.InterruptProcessingException:
            discard(parts_folder)
            raise

    def finish(self, encoding: Encoding) -> Written:
        """Return the written file as ComfyUI wants it. A browser plays only H.264, so others get a viewing copy."""
        if not self._is_saved:
            return Written(videos.temporary_video(self._path), [], {})
        pictures = PictureSequence.of(self._path) if FORMATS[self._format].is_sequence else None
        paths = [pictures.path(number) for number in pictures.present()] if pictures else [self._path]
        saved_files.remember(paths)
        saved = [folders.as_result(path) for path in paths]
        notices = [note(f"Saved as {folders.shown(self._path)}")]
        video = InputImpl.VideoFromFile(str(self._path))
        playable = saved[0]
        if self._format != "h264":
            copy = videos.viewing_copy(self._path, encoding, self._metadata)
            playable = {"filename": copy.name, "subfolder": copy.parent.name, "type": "temp"}
            notices.append(note("The player shows an H.264 copy."))
            if self._path.suffix != ".mp4":
                video = videos.SavedVideo(self._path, encoding, InputImpl.VideoFromFile(str(copy)))
            if not pictures:  # its media type makes ComfyUI list it among the assets
                saved = [saved[0] | {"format": f"video/{encoding.form.container}"}]
        return Written(video, notices, {"images": [playable], "animated": [True], "videos": saved})


def _new_path(prefix: str, format: str, height: int, width: int) -> Path:
    """Return the next free name under output/. Numbered pictures get a folder of their own."""
    stem = folders.output_stem(prefix, width, height)
    suffix = "." + FORMATS[format].suffixes[0].rpartition(".")[2]
    return (
        PictureSequence(stem, "frame_", 4, suffix).pattern if FORMATS[format].is_sequence else Path(f"{stem}{suffix}")
    )


def video_is_unused() -> bool:
    """Say whether nothing is connected to the running node's VIDEO output."""
    running = get_executing_context()
    prompt = running_job.prompt()
    if not (running and prompt.get(running.node_id, {}).get("class_type") == "TiledDecodeToVideo"):
        return False  # another node has expanded into this one, or calls it
    return not any([running.node_id, 0] in entry.get("inputs", {}).values() for entry in prompt.values())
