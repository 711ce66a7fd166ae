"""Answering the calls of ComfyUI's own VAEs and their networks with the engine, in the jobs that ask for it."""

import functools
import sys
from typing import Any

import comfy.sd

from ..jobs import running_job
from ..jobs.job_graph import Role
from ..vaes import adoption, vae_kinds
from ..vaes.bounded_vae import BoundedVAE
from . import interception, other_tilers, wan_wrapper
from .interception import Handler

# ComfyUI's classes for the networks that the engine runs, by module. ComfyUI 0.18 lacks some.
_NETWORK_CLASSES = {
    "comfy.ldm.wan.vae": "WanVAE",
    "comfy.ldm.wan.vae2_2": "WanVAE",
    "comfy.ldm.lightricks.vae.causal_video_autoencoder": "VideoVAE",
    "comfy.ldm.lightricks.vae.na_diffusion_decoder": "CausalDiffusionVAE",
    "comfy.ldm.models.autoencoder": "AutoencodingEngine",  # HunyuanVideo 1.5's, among many
    "comfy.taesd.taehv": "TAEHV",
}


def install() -> None:
    for method in "decode", "encode", "decode_tiled", "encode_tiled":
        interception.inside(comfy.sd.VAE, method, functools.partial(_serve_a_vae, method))
    for module, name in _NETWORK_CLASSES.items():
        if network_class := getattr(sys.modules.get(module), name, None):
            for verb in "decode", "encode":
                interception.inside(network_class, verb, functools.partial(_serve_a_network, verb))
    wan_wrapper.install()
    other_tilers.install()


def _serve_a_vae(method: str, stock: Handler, vae: Any, *arguments: Any, **options: Any) -> Any:
    own_call = functools.partial(stock, vae, *arguments, **options)
    if not running_job.serves_calls():
        return own_call()
    if not vae_kinds.is_for_video(vae) or _is_a_samplers_preview(method, vae.first_stage_model):
        running_job.node_run().has_called_a_vae = True
        with running_job.own_code():
            return own_call()
    return getattr(BoundedVAE, method)(adoption.for_one_call(vae, own_call), *arguments, **options)


def _serve_a_network(verb: str, stock: Handler, network: Any, *arguments: Any, **options: Any) -> Any:
    """Serve a caller of `first_stage_model`, who has taken the network out of its VAE."""
    own_call = functools.partial(stock, network, *arguments, **options)
    if not (running_job.serves_calls() and arguments) or _is_a_samplers_preview(verb, network):
        return own_call()
    values, *others = arguments
    vae = adoption.around_a_network(network, options.get("device") or values.device, values.dtype, own_call)
    return own_call() if vae is None else vae.as_network(verb, values, tuple(others), options)


def _is_a_samplers_preview(method: str, network: Any) -> bool:
    """A tiny VAE that shows a sampler's progress takes little memory, and is no part of the job's result."""
    return method == "decode" and type(network).__name__ == "TAEHV" and running_job.node_run().role is Role.SAMPLER
