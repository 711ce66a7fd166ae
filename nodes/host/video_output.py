"""Where Tiled Decode to Video writes, and how ComfyUI is told of the result."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import comfy.model_management as management
import folder_paths
from comfy_api.latest import InputImpl
from comfy_execution.utils import get_executing_context

from ...conversions.parts import discard, parts_folder_in
from ...conversions.to_video import VideoOutput
from ...media.formats import FORMATS, Encoding
from ...media.sequences import PictureSequence
from ...notices import Notice, note
from . import folders, videos


class Destination:
    """A new file under output/, or a temporary one if Save Video is going to save it."""

    def __init__(self, prefix: str, format: str, shape: tuple[int, ...], hidden: Any) -> None:
        """Choose the path for frames of the shape [B, F, H, W, C]. `hidden` holds the node's hidden inputs."""
        self._format = format
        # Save Video copies the packets into an MP4. It fails on most formats, and drops the tag that Apple's players
        # need for H.265.
        self._is_saved = format != "h264" or _video_is_unused(hidden.prompt if hidden else None)
        self._path = _new_path(prefix, format, *shape[2:4]) if self._is_saved else videos.temporary_path()

    @contextmanager
    def opened(
        self, quality: str, frame_rate: float, first_number: int, audio: dict[str, Any] | None, earlier_video: Any
    ) -> Iterator[VideoOutput]:
        """Yield the output to write to. Cancel discards the finished parts, and any other failure keeps them."""
        running = get_executing_context()
        node = (running.node_id, running.list_index) if running else None
        owner = f"node {node}"
        parts_folder = parts_folder_in(
            Path(folder_paths.get_output_directory()), owner
        )  # ComfyUI empties temp/ at its start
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
                )
        except management.InterruptProcessingException:
            discard(parts_folder)
            raise

    def video(self, encoding: Encoding) -> Any:
        """Return the written file as a VIDEO."""
        if not self._is_saved:
            return videos.temporary_video(self._path)
        if self._path.suffix == ".mp4":
            return InputImpl.VideoFromFile(str(self._path))
        return videos.SavedVideo(self._path, encoding)

    def notices(self) -> list[Notice]:
        return [note(f"Saved as {folders.shown(self._path)}")] if self._is_saved else []

    def files(self) -> dict[str, Any]:
        """List the saved files in the form that the API's history has."""
        if not self._is_saved:
            return {}
        pictures = PictureSequence.of(self._path) if FORMATS[self._format].is_sequence else None
        paths = map(pictures.path, pictures.present()) if pictures else [self._path]
        return {"videos": [folders.as_result(path) for path in paths]}


def _new_path(prefix: str, format: str, height: int, width: int) -> Path:
    """Return the next free name under output/. Numbered pictures get a folder of their own."""
    stem = folders.output_stem(prefix, width, height)
    suffix = "." + FORMATS[format].suffixes[0].rpartition(".")[2]
    return (
        PictureSequence(stem, "frame_", 4, suffix).pattern if FORMATS[format].is_sequence else Path(f"{stem}{suffix}")
    )


def _video_is_unused(prompt: dict[str, Any] | None) -> bool:
    """Say whether nothing is connected to the running node's VIDEO output."""
    running = get_executing_context()
    if not (running and prompt and running.node_id in prompt):  # as when another node has expanded into this one
        return False
    return not any([running.node_id, 0] in entry["inputs"].values() for entry in prompt.values())
