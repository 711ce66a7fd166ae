"""Our weights as a model that ComfyUI can move, and that other packs can call as `first_stage_model`."""

import weakref
from typing import Any, NoReturn

from torch import Tensor, nn

from ..errors import InputError
from ..vae.network import Conditioning
from ..vae.video_vae import VideoVAE


class ManagedModel(nn.Module):
    def __init__(self, vae: VideoVAE, stock_model: nn.Module | None = None) -> None:
        super().__init__()
        self.vae = vae
        self.stock_model = weakref.ref(stock_model) if stock_model is not None else lambda: None
        # Other packs set these two, here or on the stock model that this was copied from.
        self.decode_timestep: float | None = None
        self.decode_noise_scale: float | None = None
        for name, child in vae.weights.named_children():
            if name != "per_channel_statistics":
                self.add_module(name, child)
        names = vae.layout.statistics
        self.per_channel_statistics = _Statistics(vae, *names) if names else _NoStatistics(vae.name)

    def conditioning(self, seed: int = 0) -> Conditioning:
        def setting(name: str) -> float | None:
            ours = getattr(self, name)
            return getattr(self.stock_model(), name, None) if ours is None else ours

        return self.vae.conditioning(setting("decode_timestep"), setting("decode_noise_scale"), seed)

    def decode(self, z: Tensor, **_: Any) -> Tensor:
        conditioning = self.conditioning()
        return self.vae.decode(z, timestep=conditioning.timestep, noise_scale=conditioning.noise_scale)

    def encode(self, x: Tensor, **_: Any) -> Tensor:
        return self.vae.encode(x)


class _Statistics(nn.Module):
    """For the LTX latent upsampler, which calls it without loading the VAE."""

    def __init__(self, vae: VideoVAE, deviation: str, mean: str) -> None:
        super().__init__()
        self._deviation, self._mean = deviation, mean
        self._parameters = vae.weights.get_submodule("per_channel_statistics")._parameters

    def _vector(self, name: str, like: Tensor) -> Tensor:
        return self.get_parameter(name.partition(".")[2]).view(1, -1, 1, 1, 1).to(like)

    def normalize(self, x: Tensor) -> Tensor:
        return (x - self._vector(self._mean, x)) / self._vector(self._deviation, x)

    def un_normalize(self, x: Tensor) -> Tensor:
        return x * self._vector(self._deviation, x) + self._vector(self._mean, x)


class _NoStatistics:
    def __init__(self, vae_name: str) -> None:
        self.vae_name = vae_name

    def normalize(self, x: Tensor) -> NoReturn:
        raise InputError(
            f"The LTX latent upsampler needs the full LTX VAE's statistics, which this one ({self.vae_name}) does "
            "not hold. Give that node the full VAE; a tiny one can still decode the result."
        )

    un_normalize = normalize
