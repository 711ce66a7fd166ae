"""The nodes that save and load a latent with its clip's facts and its audio part."""

from pathlib import Path
from typing import Any

from comfy.nested_tensor import NestedTensor
from comfy_api.latest import io

from ..conversions.latents import read_latent
from ..errors import FileError
from ..vae.families.latent_format import USUAL_FRAME_RATE
from ..vae.families.registry import likely_format
from . import inputs
from .host import folders
from .host.jobs import saved_files
from .host.reporting import showing
from .host.reporting.report import Report
from .host.values import latents, wan_wrapper_latents


class SaveVideoLatent(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SaveVideoLatent",
            display_name="Save Video Latent",
            search_aliases=["save latent", "export latent"],
            category=inputs.CATEGORY,
            description="Saves a latent with its clip's length, size, frame rate and colour tags, and any audio part.",
            inputs=[
                io.Latent.Input("samples", tooltip="Connect a video latent, which may hold audio too."),
                inputs.one("filename_prefix", optional=False, default="latents/ComfyUI"),
            ],
            is_output_node=True,
        )

    @classmethod
    def validate_inputs(cls, filename_prefix: str | None = None) -> bool | str:
        return inputs.refusal_of_prefix(filename_prefix) or True

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> str:
        return saved_files.fingerprint()

    @classmethod
    def execute(cls, samples: dict[str, Any], filename_prefix: str) -> io.NodeOutput:
        path = Path(f"{folders.output_stem(filename_prefix)}.latent")
        latents.save(path, wan_wrapper_latents.to_be_saved(samples), folders.workflow_metadata(cls.hidden))
        saved_files.remember([path])
        return showing.shown(Report([f"Saved as {folders.shown(path)}"]), latents=[folders.as_result(path)])


class LoadVideoLatent(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="LoadVideoLatent",
            display_name="Load Video Latent",
            search_aliases=["load latent", "rescued latent"],
            category=inputs.CATEGORY,
            description="Loads a latent that was saved, rescued from a failed decode, or made by another tool.",
            inputs=[
                io.Combo.Input(
                    "latent",
                    options=list(folders.latent_files()),
                    tooltip="Choose a .latent file under output/ or input/, or a safetensors, .pt or .pth file under "
                    "input/. Rescued ones come first. Press R to see new files.",
                ),
                inputs.one("key"),
            ],
            outputs=[
                io.Latent.Output(tooltip="This is the latent, with what was saved about its clip, and any audio part."),
                io.Float.Output(
                    "frame_rate",
                    display_name="frame_rate",
                    tooltip="This is the saved rate, or that of the audio part. Failing both, it is a guess.",
                ),
            ],
            has_intermediate_output=True,
        )

    @classmethod
    def fingerprint_inputs(cls, latent: str | None = None, **_: Any) -> Any:
        """Return a value that changes with the file, so that ComfyUI then runs the node again."""
        path = folders.latent_files().get(latent or "")
        if path is None:
            return None
        if not path.is_file():
            return False
        status = path.stat()
        return status.st_size, status.st_mtime_ns

    @classmethod
    def execute(cls, latent: str, key: str = "") -> io.NodeOutput:
        if (path := folders.latent_files().get(latent)) is None:
            raise FileError(f"{latent} is not among the latents in input/ or output/. Press R, and choose again.")
        with showing.errors_for_the_editor():
            found = read_latent(path, key or None)
        video = found.samples.float()
        notices = found.assumptions()
        has_audio = found.audio is not None
        samples = video if found.audio is None else NestedTensor([video, found.audio.float()])
        latent_format = likely_format(video.shape[1], found.facts)
        rate = found.facts.frame_rate or (latent_format.frame_rate if latent_format else USUAL_FRAME_RATE)
        line = f"{list(video.shape)}{', with audio' if has_audio else ''}, {float(rate):.5g} frames per second"
        if not found.facts.frame_rate:
            line += " (a guess: the file gives no rate)"
        details = "\n".join(f"{name.replace('_', ' ')}: {value}" for name, value in found.facts.known().items())
        report = Report([line], details=details).with_notices(notices)
        result = latents.with_facts(samples, found.facts)
        if found.batch_axis_is_a_guess:
            result[latents.BATCH_AXIS_IS_A_GUESS] = True
        return showing.shown(report, result, float(rate))
