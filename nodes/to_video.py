"""The node that decodes straight to a file."""

from typing import Any

from comfy_api.latest import io

from ..conversions.recording import Listeners
from ..conversions.to_video import VideoConversion
from ..errors import InputError
from ..media.formats import Encoding
from ..notices import Notice, note
from . import inputs
from .host.calls.decoding import decoding
from .host.jobs import saved_files
from .host.reporting import showing
from .host.values.latents import has_sound
from .host.values.video_output import Destination, video_is_unused

_UNUSED_SOUND = note("The latent's sound was left out. Decode it with the audio VAE, and connect that to audio.")


class TiledDecodeToVideo(inputs.ChecksOverlap):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="TiledDecodeToVideo",
            display_name="Tiled Decode to Video",
            search_aliases=["vae decode", "tiled vae", "save prores", "long video", "wan", "ltx"],
            category=inputs.CATEGORY,
            description="Decodes straight to a file, so that memory does not grow with the length of the clip. It "
            "saves under output/ by itself, so it needs no Save Video.",
            inputs=[
                *inputs.required("samples", "vae"),
                *inputs.optional("audio", "frame_rate", "quality", *inputs.TILING, "temporal_overlap", "host_gib"),
                *inputs.optional(*inputs.PART, "last_frames", "earlier_video", "repeated_frames"),
                *inputs.optional("latent_values", "format", "filename_prefix", "first_number", "audio_starts_with"),
            ],
            outputs=[
                io.Video.Output(
                    tooltip="This is the video. Stock nodes get an H.264 copy of ProRes, FFV1 and pictures."
                ),
                io.Image.Output(
                    "last_frame",
                    display_name="last_frame",
                    tooltip="These are the last frames, uncompressed. Use them to extend the clip.",
                ),
                inputs.plan_output(),
            ],
            is_output_node=True,
        )

    @classmethod
    def validate_inputs(  # type: ignore[override]
        cls, tile_frames: int | None = 0, temporal_overlap: int | None = -1, filename_prefix: str | None = None
    ) -> bool | str:
        return inputs.refusal_of_prefix(filename_prefix) or super().validate_inputs(tile_frames, temporal_overlap)

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> str:
        """Have the node run again if its file has gone, or now needs colours that other nodes keep."""
        return f"{video_is_unused()} {saved_files.fingerprint()}"

    @classmethod
    def execute(
        cls,
        samples: dict[str, Any],
        vae: Any,
        audio: dict[str, Any] | None = None,
        frame_rate: float | None = None,
        quality: str = "high",
        last_frames: int = 1,
        earlier_video: Any = None,
        latent_values: str = "raw",
        format: str = "h264",
        filename_prefix: str = "video/ComfyUI",
        first_number: int = 1,
        audio_starts_with: str = "auto",
        **settings: Any,
    ) -> io.NodeOutput:
        if earlier_video is None:
            settings["repeated_frames"] = 0
        with decoding(vae, samples, latent_values=latent_values, **settings) as decode:
            # ComfyUI does not check linked values.
            if last_frames < 1 or settings.get("repeated_frames", 0) < 0 or first_number < 0:
                raise InputError("last_frames must be at least 1, and repeated_frames and first_number at least 0.")
            Encoding.checked(frame_rate or 24, quality, format)

            discarded: list[Notice] = []

            def on_notice(notice: Notice) -> None:
                discarded.append(notice)
                showing.show_warnings_on_running_node([notice])  # at once, because the run may not end well

            frames = decode.frames(last_frames)
            if frame_rate is None:  # an API job has left it out. A node that is added in the editor starts at 0
                may_be_known = frames.facts.frame_rate or earlier_video is not None
                frame_rate = 0 if may_be_known or (audio is not None and frames.is_made_with_sound) else 24
            destination = Destination(filename_prefix, format, frames.shape, cls.hidden)
            with destination.opened(
                audio,
                earlier_video,
                quality=quality,
                frame_rate=frame_rate,
                first_number=first_number,
                audio_starts_with=audio_starts_with,
            ) as output:
                conversion = VideoConversion(frames, output)
                notices = conversion.run(Listeners(on_notice=on_notice))
            written = destination.finish(conversion.encoding)
            last_images = decode.last_images()
        if audio is None and has_sound(samples):
            notices.append(_UNUSED_SOUND)
        report = decode.report().with_notices(discarded + notices + written.notices)
        return showing.with_text(report, written.video, last_images, **written.files)
