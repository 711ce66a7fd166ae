"""The nodes' inputs. Their names and order are in users' saved workflows."""

from typing import Any

from comfy_api.latest import io

from ..descriptions import INPUTS
from ..errors import InputError
from ..media.colour import MATRICES, RANGES
from ..media.facts import LATENT_VALUES
from ..media.formats import FORMATS, QUALITIES
from ..tiling.settings import Tiling
from ..vae.encoding import EXTRA_FRAMES, EXTRA_PIXELS
from ..vae.network import Conditioning
from ..vae.source import MAX_FRAMES, MAX_SIDE_PIXELS
from ..vae.video_vae import KERNELS, LATENT_SCALINGS
from .host import versions

CATEGORY = "latent/tiled video VAE"
PRECISIONS, DEVICES = ("auto", "bfloat16", "float16", "float32"), ("auto", "gpu", "cpu")
TILING = ("memory_gib", "tile_frames", "tile_size")
PART = ("first_frame", "frame_count", "crop_x", "crop_y", "crop_width", "crop_height")
_Spec = tuple[Any, dict[str, Any]]


def _whole(least: int, most: int, default: int = 0, **more: Any) -> _Spec:
    return io.Int, {"default": default, "min": least, "max": most, **more}


def _real(most: float, default: float = 0, decimals: int = 4) -> _Spec:
    """The editor keeps as many decimals as the step has. web/steps.js gives its arrows a coarser one."""
    step = float(f"1e-{decimals}")
    return io.Float, {"default": default, "min": 0, "max": most, "step": step, "round": step}


def _choice(options: Any, default: str | None = None) -> _Spec:
    return io.Combo, {"options": list(options), "default": default or next(iter(options))}


_SPECS: dict[str, _Spec] = {
    "samples": (io.Latent, {}),
    "vae": (io.Vae, {}),
    "pixels": (io.Image, {}),
    "audio": (io.Audio, {}),
    **dict.fromkeys(["video", "earlier_video"], (io.Video, {})),
    "precision": _choice(PRECISIONS),
    "device": _choice(DEVICES),
    "kernels": _choice(KERNELS),
    "latent_scaling": _choice(LATENT_SCALINGS),
    "latent_values": _choice(LATENT_VALUES),
    "extra_frames": _choice(EXTRA_FRAMES),
    "extra_pixels": _choice(EXTRA_PIXELS),
    "colour_matrix": _choice(["auto", *MATRICES]),
    "colour_range": _choice(["auto", *RANGES]),
    "quality": _choice(QUALITIES, "high"),
    "format": _choice(FORMATS),
    "memory_gib": _real(4096),
    "host_gib": _real(65536),
    "frame_rate": _real(1000, 24, decimals=3),
    "source_frame_rate": _real(1000, decimals=3),
    "decode_timestep": _real(1, Conditioning.timestep),
    "decode_noise_scale": _real(1, Conditioning.noise_scale),
    "seed": _whole(0, 2**64 - 1, control_after_generate=versions.fixed_seed()),
    "temporal_overlap": _whole(-1, MAX_FRAMES, -1),
    "last_frames": _whole(1, MAX_FRAMES, 1),
    "first_number": _whole(0, 10**9 - 1, 1),
    **dict.fromkeys(["first_frame", "source_first_frame"], _whole(-(10**7), 10**7)),
    **dict.fromkeys(["tile_frames", "frame_count", "source_frame_count", "repeated_frames"], _whole(0, MAX_FRAMES)),
    **dict.fromkeys(["tile_size", "width", "height"], _whole(0, MAX_SIDE_PIXELS, step=8)),
    **dict.fromkeys(PART[2:], _whole(0, MAX_SIDE_PIXELS)),
    "filename_prefix": (io.String, {"default": "video/ComfyUI"}),
    "key": (io.String, {"default": ""}),
}
_ADVANCED = {
    *("tile_frames", "tile_size", "host_gib", "temporal_overlap", "device", "kernels", "latent_scaling", "key"),
    *("latent_values", "colour_matrix", "colour_range", "last_frames", "repeated_frames", "first_number", *PART),
}


def one(key: str, optional: bool = True, **changes: Any) -> Any:
    """A key that starts with "source_" is an encoder's input, and its name is the rest."""
    kind, options = _SPECS[key]
    made = kind.Input(key.removeprefix("source_"), tooltip=INPUTS[key], optional=optional, **options | changes)
    if key in _ADVANCED:
        made.extra_dict["advanced"] = True  # older versions take no such keyword
    return made


def required(*keys: str) -> list[Any]:
    return [one(key, optional=False) for key in keys]


def optional(*keys: str) -> list[Any]:
    return list(map(one, keys))


def plan_output() -> Any:
    return io.String.Output(
        "plan",
        display_name="plan",
        tooltip="Warnings, whether the result is exact, memory and time, and then the tiles.",
    )


class ChecksOverlap(io.ComfyNode):
    """Refuses a bad `temporal_overlap` when the job is queued. A linked value is None then, and is checked later."""

    @classmethod
    def validate_inputs(cls, tile_frames: int | None = 0, temporal_overlap: int | None = -1) -> bool | str:
        try:
            Tiling.from_inputs(0, tile_frames or 0, 0, -1 if temporal_overlap is None else temporal_overlap)
        except InputError as error:
            return str(error)
        return True
