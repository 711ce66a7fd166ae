"""Answering the calls of the VAE of kijai's WanVideoWrapper, which has its own loader, wire and classes.

Its `encode` and `decode` take a list of clips and work on normalised latents. Its nodes move the weights themselves, so
the engine uses them where they are. With `end_`, the last frame is a still of its own.
"""

import functools
import inspect
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ....errors import FileError
from ....vae.families.layout import Layout
from ....vae.sources.latents import Latents
from ....vae.sources.pixels import Pixels
from ....vae.sources.source import Sink, Source, needs_gradient
from ....vae.video_vae import VideoVAE
from ....vae.weights import Weights
from .. import changes, folders
from ..jobs import running_job
from ..jobs.job_graph import Role
from ..reporting import showing
from ..reporting.obstacle import Obstacle
from ..reporting.progress import Bar, check_cancel
from ..reporting.report import HANDED_OVER, Call, Report
from ..vaes import handover, network_calls, stock_network
from ..vaes.memory import FreeMemoryOnly
from ..values.rescue import Rescue
from ..values.wan_wrapper_latents import runs_a_node_of_the_wrapper
from . import interception
from .interception import Handler


def install() -> None:
    for name, module in list(sys.modules.items()):
        if name.endswith(changes.WAN_WRAPPER_MODULE) and hasattr(module, "WanVideoVAE"):
            for verb in "decode", "encode":
                interception.inside(module.WanVideoVAE, verb, functools.partial(_serve, verb))


def _serve(verb: str, own: Handler, vae: Any, *arguments: Any, **options: Any) -> Any:
    if not running_job.serves_calls():
        return own(vae, *arguments, **options)
    given = inspect.signature(own).bind_partial(vae, *arguments, **options)
    given.apply_defaults()
    _, clips, device, *_ = given.arguments.values()
    running_job.node_run().has_called_a_vae = True
    if obstacle := _obstacle(vae, verb, clips):
        return _handed_over(verb, obstacle, functools.partial(own, vae, *arguments, **options))
    call = _Call(vae, torch.device(device), given.arguments)
    if verb == "decode":
        return [call.decode(latent) for latent in clips]
    with showing.errors_for_the_editor():
        return torch.stack([call.encode(clip) for clip in clips])


def _obstacle(vae: Any, verb: str, clips: Any) -> Obstacle | None:
    try:
        layout = stock_network.layout_of(vae.model)
    except FileError as error:
        return Obstacle(f"it {error.cause.removesuffix('.')}")
    if change := changes.change_in_network(vae.model, verb, {}):
        return Obstacle.from_another_node(change)
    if changes.is_replaced(vae.model, verb):
        return Obstacle.from_another_node(f"replaced its network's {verb}")
    if any(map(needs_gradient, clips)):
        return Obstacle("its input requires a gradient")
    ratio = layout.space_ratio
    if verb == "encode" and any(side % ratio for clip in clips for side in clip.shape[-2:]):
        return Obstacle(f"the clip's sides are no multiples of {ratio}", "Crop or resize it.")
    return None


def _handed_over(verb: str, obstacle: Obstacle, own_call: Callable[[], Any]) -> Any:
    if running_job.switch().must_be_tiled:
        raise obstacle.as_error()
    showing.tell(obstacle.warning)
    started = time.perf_counter()
    result = own_call()
    call = Call(verb, HANDED_OVER, obstacle.reason, None, False, time.perf_counter() - started)
    showing.show_on_running_node(Report(calls=[call]))
    return result


class _Call:
    """One call of the wrapper's `encode` or `decode`. It gives the untiled result, whatever tiles were asked for."""

    def __init__(self, vae: Any, device: torch.device, arguments: dict[str, Any]) -> None:
        self._model = vae.model
        self._arguments = arguments
        self._layout: Layout = stock_network.layout_of(vae.model)
        tensors = stock_network.tensors_of(vae.model)
        weights = Weights({name: tensors[name].reshape(shape) for name, shape in self._layout.tensor_shapes().items()})
        device = torch.empty(0, device=device).device  # with its index, as the weights' has
        dtype = next(vae.model.parameters()).dtype
        self._engine = VideoVAE(self._layout, weights, device, dtype, running_job.switch().kernels)

    def decode(self, normalised: Tensor) -> Tensor:
        """Decode [C, t, h, w] to [3, F, H, W] in [-1, 1]."""
        wide = normalised[None].float()
        latent = wide / self._model.inv_std.to(wide) + self._model.mean.to(wide)
        # The wrapper's own tiles give float32 in RAM, and that is where its decode node takes the frames next.
        to_ram = self._arguments["tiled"] or running_job.node_run().role is Role.DECODE
        in_ram = Sink(torch.device("cpu"), torch.float32, folders=folders.for_frames())
        sink = in_ram if to_ram else Sink(self._engine.device, self._engine.dtype)
        conditioning = self._layout.conditioning
        has_still = self._arguments["end_"] and latent.shape[2] > 1
        with Rescue({"samples": latent[:, :, :-1] if has_still else latent}) as rescue:
            if not runs_a_node_of_the_wrapper():  # those trim and loop latents, but do not tile them
                handover.note_call("decode", latent)
            # A Wan decoder never looks ahead, so the last latent frame changes none before it. It makes room for the
            # still.
            frames = slice(0, self._layout.pixel_frames(latent.shape[2] - 1) + 1) if has_still else None
            source = Latents(self._layout, latent, conditioning, frames)
            source.notices.clear()
            pixels = self._run(source, sink, rescue)
            if has_still:
                pixels[:, -1:] = self._run(Latents(self._layout, latent[:, :, -1:], conditioning), sink)
        return pixels[0].movedim(3, 0)

    def encode(self, clip: Tensor) -> Tensor:
        """Encode [3, F, H, W] in [-1, 1] to a normalised latent [C, t, h, w] in float32, on the device."""
        pixels = clip[None].movedim(1, 4)
        parts = [pixels]
        if self._arguments["end_"] and pixels.shape[1] > 1:
            head_frames = pixels.shape[1] - 1 - (pixels.shape[1] - 2) % self._layout.time_ratio
            parts = [pixels[:, :head_frames], pixels[:, -1:]]
        # Only the wrapper's plain encode of Wan 2.1 draws a sample.
        draws = self._arguments.get("sample") and not self._arguments["end_"] and self._layout.latent_channels == 16
        layout = replace(self._layout, moments=bool(draws))
        sink = Sink(self._engine.device, torch.float32)
        moments = torch.cat([self._run(Pixels(layout, part), sink) for part in parts], dim=1).movedim(4, 1)
        mean = moments[:, : layout.latent_channels]
        latent = (mean - self._model.mean.to(mean)) * self._model.inv_std.to(mean)
        if draws:
            deviation = (moments[:, layout.latent_channels :].clamp(-30, 20) / 2).exp()
            latent += deviation * torch.randn(latent.shape, dtype=self._engine.dtype, device=latent.device)
        return latent[0]

    def _run(self, source: Source, sink: Sink, rescue: Rescue | None = None) -> Tensor:
        engine = replace(self._engine, layout=source.layout)
        job = engine.job(source, sink, running_job.switch().tiling, FreeMemoryOnly(None, engine.device))
        if rescue:
            rescue.save_if_risky(job)
        return network_calls.run_and_report(job, Bar() if self._arguments.get("pbar", True) else check_cancel)
