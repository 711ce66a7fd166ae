"""The VAEs of ComfyUI that work across frames but stay on their own code: which is which, and why."""

from operator import attrgetter
from typing import Any, NamedTuple

from ....vae.modules import uncompiled
from ..reporting.obstacle import Obstacle

_GROUP_NORM = "whose group norms pool over whole frames"


class OtherVAE(NamedTuple):
    name: str
    reason: str  # phrased to follow the name
    decoder_module: str  # where the class of its decoder is defined
    telltale: str = "forward"  # an attribute of its decoder, where other models' decoders come from that module too
    is_for_video: bool = True

    @property
    def obstacle(self) -> Obstacle:
        return Obstacle(f"it is {self.name}, {self.reason}")


MINIMAX_H3 = OtherVAE(
    "MiniMax H3's VAE",
    "which cuts its own tiles of 256 pixels, and whose decoder attends across the whole of each",
    "comfy.ldm.minimax.vae",
)
_OTHER_VAES = (
    OtherVAE("CogVideoX's VAE", _GROUP_NORM, "comfy.ldm.cogvideo.vae"),
    OtherVAE("the Cosmos tokenizer", _GROUP_NORM, "comfy.ldm.cosmos.cosmos_tokenizer.layers3d"),
    OtherVAE("Mochi's VAE", _GROUP_NORM, "comfy.ldm.genmo.vae.model"),
    OtherVAE("SeedVR2's VAE", _GROUP_NORM, "comfy.ldm.seedvr.vae"),
    # ComfyUI sets it up as an image VAE, and its decoder takes the batch for the frames.
    OtherVAE("Stable Video Diffusion's VAE", _GROUP_NORM, "comfy.ldm.modules.temporal_ae"),
    # It has Stable Diffusion's classes, with a wrapper around each convolution.
    OtherVAE("HunyuanVideo 1.0's VAE", _GROUP_NORM, "comfy.ldm.modules.diffusionmodules.model", "conv_in.conv"),
    # It has HunyuanVideo 1.5's classes, with other norms and no wrapper around each convolution.
    OtherVAE(
        "HunyuanImage 2.1's refiner VAE",
        _GROUP_NORM,
        "comfy.ldm.hunyuan_video.vae_refiner",
        "conv_in.weight",
        is_for_video=False,
    ),
    MINIMAX_H3,
)


def recognised(model: Any) -> OtherVAE | None:
    """Return which of these VAEs a network is, if any. Classes tell, so a quantised network is recognised too."""
    decoder = uncompiled(getattr(model, "decoder", None))
    for other in _OTHER_VAES:
        if type(decoder).__module__ == other.decoder_module and _has(decoder, other.telltale):
            return other
    return None


def _has(holder: Any, dotted_name: str) -> bool:
    try:
        attrgetter(dotted_name)(holder)
    except AttributeError:
        return False
    return True
