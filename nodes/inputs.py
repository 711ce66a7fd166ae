"""The nodes' inputs. Their names and order are in users' saved workflows."""

from typing import Any

from comfy_api.latest import io

from ..descriptions import INPUTS
from ..errors import InputError
from ..media.formats import FORMATS, QUALITIES
from ..media.latent_files.facts import LATENT_VALUES
from ..media.reading.colour import MATRICES, RANGES
from ..media.writing.earlier_video import AUDIO_STARTS
from ..notices import Audience
from ..tiling.settings import Tiling
from ..vae.network import Conditioning
from ..vae.sources.pixels import EXTRA_FRAMES, EXTRA_PIXELS
from ..vae.sources.source import MAX_FRAMES, MAX_SIDE_PIXELS
from ..vae.video_vae import KERNEL_SETTINGS, LATENT_SCALINGS
from .host import folders
from .host.calls.encoding import IMAGES_ARE

CATEGORY = "latent/tiled video VAE"
PRECISIONS = ("auto", "bfloat16", "float16", "float32")
DEVICES = ("auto", "gpu", "cpu")
WHEN_NOT_TILED = ("warn", "stop")
TILING = ("memory_gib", "tile_frames", "tile_size")
PART = ("first_frame", "frame_count", "crop_x", "crop_y", "crop_width", "crop_height")
_Spec = tuple[Any, dict[str, Any]]  # ComfyUI's type for an input, and the keywords for that type's `Input`


def _integer(minimum: int, maximum: int, default: int = 0, **options: Any) -> _Spec:
    return io.Int, {"default": default, "min": minimum, "max": maximum, **options}


def _float(maximum: float, default: float = 0, decimals: int = 4) -> _Spec:
    """Specify a number from 0 to `maximum`.

    The editor keeps only as many decimals as the step has, so the step is fine. web/steps.js gives the widget's
    arrows a coarser one.
    """
    step = float(f"1e-{decimals}")
    return io.Float, {"default": default, "min": 0, "max": maximum, "step": step, "round": step}


def _choice(options: Any, default: str | None = None) -> _Spec:
    """Specify a choice among options. The first is the default, unless another is given."""
    return io.Combo, {"options": list(options), "default": default or next(iter(options))}


_SPECS: dict[str, _Spec] = {
    "samples": (io.Latent, {}),
    "vae": (io.Vae, {}),
    "pixels": (io.Image, {}),
    "audio": (io.Audio, {}),
    "video": (io.Video, {}),
    "earlier_video": (io.Video, {}),
    "precision": _choice(PRECISIONS),
    "device": _choice(DEVICES),
    "kernels": _choice(KERNEL_SETTINGS),
    "when_not_tiled": _choice(WHEN_NOT_TILED),
    "latent_scaling": _choice(LATENT_SCALINGS),
    "latent_values": _choice(LATENT_VALUES),
    "images_are": _choice(IMAGES_ARE),
    "extra_frames": _choice(EXTRA_FRAMES),
    "extra_pixels": _choice(EXTRA_PIXELS),
    "colour_matrix": _choice(["auto", *MATRICES]),
    "colour_range": _choice(["auto", *RANGES]),
    "quality": _choice(QUALITIES, "high"),
    "format": _choice(FORMATS),
    "audio_starts_with": _choice(AUDIO_STARTS),
    "memory_gib": _float(4096),
    "host_gib": _float(65536),
    "frame_rate": _float(1000, decimals=3),
    "source_frame_rate": _float(1000, decimals=3),
    "decode_timestep": _float(1, default=Conditioning.timestep),
    "decode_noise_scale": _float(1, default=Conditioning.noise_scale),
    "seed": _integer(0, 2**64 - 1, control_after_generate=io.ControlAfterGenerate.fixed),
    "temporal_overlap": _integer(-1, MAX_FRAMES, default=-1),
    "last_frames": _integer(1, MAX_FRAMES, default=1),
    "first_number": _integer(0, 10**9 - 1, default=1),
    "first_frame": _integer(-(10**7), 10**7),
    "source_first_frame": _integer(-(10**7), 10**7),
    "tile_frames": _integer(0, MAX_FRAMES),
    "frame_count": _integer(0, MAX_FRAMES),
    "source_frame_count": _integer(0, MAX_FRAMES),
    "repeated_frames": _integer(0, MAX_FRAMES),
    "tile_size": _integer(0, MAX_SIDE_PIXELS, step=8),
    "width": _integer(0, MAX_SIDE_PIXELS, step=8),
    "height": _integer(0, MAX_SIDE_PIXELS, step=8),
    "crop_x": _integer(0, MAX_SIDE_PIXELS),
    "crop_y": _integer(0, MAX_SIDE_PIXELS),
    "crop_width": _integer(0, MAX_SIDE_PIXELS),
    "crop_height": _integer(0, MAX_SIDE_PIXELS),
    "filename_prefix": (io.String, {"default": "video/ComfyUI"}),
    "key": (io.String, {"default": ""}),
}
_ADVANCED = {
    "tile_frames",
    "tile_size",
    "host_gib",
    "temporal_overlap",
    "device",
    "kernels",
    "latent_scaling",
    "key",
    "latent_values",
    "colour_matrix",
    "colour_range",
    "last_frames",
    "repeated_frames",
    "first_number",
    "audio_starts_with",
    *PART,
}


def one(key: str, optional: bool = True, **overrides: Any) -> Any:
    """Make the input that `key` stands for, with its tooltip. `overrides` replace keywords of its specification.

    A key that starts with "source_" is an encoder's input, whose name is the rest of the key.
    """
    kind, options = _SPECS[key]
    options = options | overrides
    name = key.removeprefix("source_")
    return kind.Input(name, tooltip=INPUTS[key], optional=optional, advanced=key in _ADVANCED or None, **options)


def required(*keys: str) -> list[Any]:
    return [one(key, optional=False) for key in keys]


def optional(*keys: str) -> list[Any]:
    return [one(key) for key in keys]


def plan_output() -> Any:
    return io.String.Output(
        "plan",
        display_name="plan",
        tooltip="This text gives any warnings, whether the result is exact, the memory and time, and the tiles.",
    )


def refusal_of_prefix(filename_prefix: str | None) -> str | None:
    """Return why a file cannot be saved under this prefix, or None. A linked value is None, and is checked later."""
    try:
        folders.checked_prefix(filename_prefix or "")
    except InputError as error:
        return str(error)
    return None


class ChecksOverlap(io.ComfyNode):
    """A node that refuses a bad `temporal_overlap` as soon as the job is queued."""

    @classmethod
    def validate_inputs(cls, tile_frames: int | None = 0, temporal_overlap: int | None = -1) -> bool | str:
        """Return True, or the message of the refusal. A linked value is None at this point, and is checked later."""
        if temporal_overlap is None:
            temporal_overlap = -1
        try:
            Tiling.from_inputs(tile_frames=tile_frames or 0, temporal_overlap=temporal_overlap)
        except InputError as error:
            return error.text(Audience.EDITOR)
        return True
