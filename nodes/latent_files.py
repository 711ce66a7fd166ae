"""The nodes that save and load a latent with its clip's facts and its audio part."""

from pathlib import Path
from typing import Any

from comfy_api.latest import io

from ..errors import FileError
from ..media.facts import ClipFacts
from ..media.latents import read_latent
from . import folders, inputs, latents, reports, versions
from .reports import Report


class SaveVideoLatent(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return versions.schema(
            node_id="SaveVideoLatent",
            display_name="Save Video Latent",
            search_aliases=["save latent", "export latent"],
            category=inputs.CATEGORY,
            description="Saves a latent with its clip's length, size, frame rate and colour tags, and any audio part.",
            inputs=[
                io.Latent.Input("samples", tooltip="A video latent, or an audio and video one."),
                inputs.one("filename_prefix", optional=False, default="latents/ComfyUI"),
            ],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, samples: dict[str, Any], filename_prefix: str) -> io.NodeOutput:
        path = Path(f"{folders.output_stem(filename_prefix)}.latent")
        latents.save(path, samples, folders.workflow_metadata(cls.hidden))
        return reports.shown(Report([f"Saved as {folders.shown(path)}"]), latents=[folders.as_result(path)])


class LoadVideoLatent(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return versions.schema(
            node_id="LoadVideoLatent",
            display_name="Load Video Latent",
            search_aliases=["load latent", "rescued latent"],
            category=inputs.CATEGORY,
            description="Loads a latent that was saved, rescued from a failed decode, or made by another tool.",
            inputs=[
                io.Combo.Input(
                    "latent",
                    options=list(folders.latent_files()),
                    tooltip="A .latent file under output/ or input/, or a safetensors, .pt or .pth file under input/. "
                    "Rescued ones come first. Press R to see new files.",
                ),
                inputs.one("key"),
            ],
            outputs=[
                io.Latent.Output(tooltip="The latent, with its clip's facts and any audio part."),
                io.Float.Output("frame_rate", display_name="frame_rate", tooltip="The clip's own, else the family's."),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, latent: str | None = None, **_: Any) -> Any:
        path = folders.latent_files().get(latent or "")
        return path and path.is_file() and (path.stat().st_size, path.stat().st_mtime_ns)

    @classmethod
    def execute(cls, latent: str, key: str = "") -> io.NodeOutput:
        if (path := folders.latent_files().get(latent)) is None:
            raise FileError(f"{latent} is not among the latents in input/ or output/. Press R, and choose again.")
        found = read_latent(path, key or None)
        video, doubts = found.samples.float(), found.doubts()
        samples = video if found.audio is None else versions.nested(video, found.audio.float())
        if found.audio is not None and samples is video:
            doubts.append("The audio part is left out: this ComfyUI has no audio and video latents. Update it.")
        rate = found.facts.frame_rate or ClipFacts.usual_rate(video.shape[1])
        line = f"{list(video.shape)}{', with audio' * (samples is not video)}, {float(rate):.5g} frames per second"
        known = "\n".join(f"{name.replace('_', ' ')}: {value}" for name, value in found.facts.known().items())
        return reports.shown(Report([line], doubts, known), latents.marked(samples, found.facts), float(rate))
