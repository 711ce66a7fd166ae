"""Where Tiled Decode to Video writes, and how ComfyUI is told of the result."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import folder_paths
from comfy_api.latest import InputImpl
from comfy_execution.utils import get_executing_context

from ....conversions.to_video import VideoOutput
from ....media.formats import FORMATS, Encoding
from ....media.reading.colour import Colour
from ....media.reading.footage import Selection
from ....media.sequences import PictureSequence
from ....notices import Notice, note, warning
from .. import folders
from ..jobs import running_job, saved_files
from . import videos

_NODES_THAT_KEEP_TAGS = ("TiledDecodeToVideo", "TiledEncodeVideo", "GetVideoComponents")
_TAGS_AT_RISK = warning(
    "This video needs its colour tags, which stock nodes drop when they save it trimmed or encoded again.",
    "The file that this node saves has them. To trim that one, set first_frame and frame_count.",
)


class Written(NamedTuple):
    video: Any
    notices: list[Notice]
    files: dict[str, Any]  # for the editor and the history: "images" is what is played, and "videos" what was saved


class Destination:
    """A new file under output/."""

    def __init__(self, prefix: str, format: str, shape: tuple[int, ...], hidden: Any) -> None:
        """Choose the path for frames of the shape [B, F, H, W, C]. `hidden` holds the node's hidden inputs."""
        self._format = format
        self._size = shape[2:4]
        self._metadata = folders.workflow_metadata(hidden) if hidden else {}
        self._path = _new_path(prefix, format, *shape[2:4])

    @contextmanager
    def opened(self, audio: dict[str, Any] | None, earlier_video: Any, **settings: Any) -> Iterator[VideoOutput]:
        """Yield the output to write to. `settings` are those of its fields that the node's inputs give as they are."""
        with (
            nullcontext() if earlier_video is None else videos.clip_in(earlier_video, Selection(), Colour()) as earlier
        ):
            yield VideoOutput(
                path=self._path,
                parts_parent=Path(folder_paths.get_output_directory()),  # ComfyUI empties temp/ when it starts
                format=self._format,
                audio=videos.sound_of(audio),
                earlier=earlier,
                may_lose_its_tags=self._format == "h264" and not video_is_unused(),
                metadata=self._metadata,
                **settings,
            )

    def finish(self, encoding: Encoding) -> Written:
        """Return the written file as ComfyUI wants it. A browser plays only H.264, so others get a viewing copy."""
        notices = []
        # Stock nodes get the file itself only if it is an MP4, and else the viewing copy.
        for_stock_nodes = encoding if self._path.suffix == ".mp4" else encoding.with_the_assumed_matrix(*self._size)
        if for_stock_nodes.needs_its_tags(*self._size) and _video_may_be_encoded_again():
            notices.append(_TAGS_AT_RISK)
        pictures = PictureSequence.of(self._path) if FORMATS[self._format].is_sequence else None
        paths = [pictures.path(number) for number in pictures.present()] if pictures else [self._path]
        saved_files.remember(paths)
        saved = [folders.as_result(path) for path in paths]
        notices.append(note(f"Saved as {folders.shown(self._path)}"))
        video = InputImpl.VideoFromFile(str(self._path))
        playable = saved[0]
        if self._format != "h264":
            copy = videos.viewing_copy(self._path, encoding, self._metadata)
            subfolder = copy.parent.relative_to(folder_paths.get_temp_directory()).as_posix()
            playable = {"filename": copy.name, "subfolder": subfolder, "type": "temp"}
            notices.append(note("The player shows an H.264 copy."))
            if self._path.suffix != ".mp4":
                video = videos.SavedVideo(self._path, encoding, InputImpl.VideoFromFile(str(copy)))
        return Written(video, notices, {"images": [playable], "animated": [True], "videos": saved})


def _new_path(prefix: str, format: str, height: int, width: int) -> Path:
    """Return the next free name under output/. Numbered pictures get a folder of their own."""
    suffix = "." + FORMATS[format].suffixes[0].rpartition(".")[2]
    stem = folders.output_stem(prefix, width, height, suffix)
    return (
        PictureSequence(stem, "frame_", 4, suffix).pattern if FORMATS[format].is_sequence else Path(f"{stem}{suffix}")
    )


def video_is_unused() -> bool:
    """Say whether nothing is connected to the running node's VIDEO output."""
    return _takers_of_the_video() == []


def _video_may_be_encoded_again() -> bool:
    """Say whether the running node's VIDEO goes to a node that may encode it again. Save Video by default copies it."""
    for entry in _takers_of_the_video() or []:
        copies_it = entry["class_type"] == "SaveVideo" and entry["inputs"].get("codec") == "auto"
        if not copies_it and entry["class_type"] not in _NODES_THAT_KEEP_TAGS:
            return True
    return False


def _takers_of_the_video() -> list[dict[str, Any]] | None:
    """Return the nodes that get the running node's VIDEO, or None if another node expanded into it or calls it."""
    running = get_executing_context()
    prompt = running_job.prompt()
    if not (running and prompt.get(running.node_id, {}).get("class_type") == "TiledDecodeToVideo"):
        return None
    return [entry for entry in prompt.values() if [running.node_id, 0] in entry.get("inputs", {}).values()]
