"""Nodes for the tests alone: they carry values into and out of a running ComfyUI, and run checks inside it."""

import asyncio
import gc
import importlib
import inspect
import json
import sys
from pathlib import Path
from unittest import mock

import comfy.latent_formats
import comfy.sd
import comfy.utils
import folder_paths
import nodes
import torch
from comfy.model_patcher import ModelPatcher
from comfy.taesd.taesd import TAESD
from comfy_execution.graph_utils import GraphBuilder

TESTS = Path(__file__).resolve().parents[2]
_RANGES = {"seed": {"min": 0, "max": 2**48}}

# Other packs may do this, which hides objects from a search. It also speeds up ComfyUI's collections after its jobs.
gc.freeze()


class Anything(str):
    def __ne__(self, other):
        return False


def probe(output="*", **inputs):
    def decorate(function):
        members = {
            "INPUT_TYPES": classmethod(
                lambda _: {"required": {name: (kind, _RANGES.get(name, {})) for name, kind in inputs.items()}}
            ),
            "RETURN_TYPES": (Anything("*") if output == "*" else output,),
            "FUNCTION": "run",
            "OUTPUT_NODE": function.__name__ in ("ProbeSave", "ProbeCheck"),
            "run": lambda _, **values: (function(**values),),
        }
        NODE_CLASS_MAPPINGS[function.__name__] = type(function.__name__, (), members)

    return decorate


NODE_CLASS_MAPPINGS = {}


def import_the_pack():
    """Give the pack the name under which the checks import it."""
    if "tiled_video_vae" not in sys.modules:
        sys.path.append(str(TESTS))
        importlib.import_module("support")


def stock(name):
    """As a checkpoint loader builds its VAE. Older VAE loaders ignore the file's config."""
    tensors, metadata = comfy.utils.load_torch_file(
        folder_paths.get_full_path_or_raise("vae", name), return_metadata=True
    )
    return comfy.sd.VAE(sd=tensors, metadata=metadata)


@probe(name="STRING")
def ProbeCheckpointVAE(name):
    return stock(name)


@probe(output="VAE", name="STRING")
def ProbeHookedVAE(name):
    """Its decodes are handed over."""
    vae = stock(name)
    vae.first_stage_model.decoder.register_forward_hook(lambda *_: None)
    return vae


@probe(output="VAE", kind="STRING")
def ProbeOtherVAE(kind):
    """A VAE that the pack cannot run: for images, for video but unknown, or in another pack's class."""
    if kind == "taesd":
        return comfy.sd.VAE(sd=TAESD().state_dict())
    vae = stock("wan2.1-2x.safetensors") if kind == "2x" else comfy.sd.VAE(sd={"pixel_space_vae": torch.tensor(1.0)})
    if kind != "image":
        vae.latent_dim = 3
    if kind in ("another pack's", "2x"):
        vae.__class__ = type("CustomVAE", (comfy.sd.VAE,), {"extra": None})
    return vae


@probe(output="VAE", name="STRING")
def ProbeNarrowVAE(name):
    import_the_pack()
    from .stock_vaes import narrow_vae

    return narrow_vae(name)


@probe()
def ProbeUpsampler():
    """The stock LTX latent upsampler, narrow and with random weights."""
    from comfy.ldm.lightricks.latent_upsampler import LatentUpsampler

    needs_operations = "operations" in inspect.signature(LatentUpsampler).parameters  # and a patcher: newer versions
    options = {"operations": torch.nn} if needs_operations else {}
    model = LatentUpsampler(in_channels=128, mid_channels=32, num_blocks_per_stage=1, dims=3, **options)
    return ModelPatcher(model, torch.device("cpu"), torch.device("cpu")) if needs_operations else model


class ProbeSlowAsync:
    """Like a node that waits for a service."""

    RETURN_TYPES, FUNCTION = (Anything("*"),), "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"value": (Anything("*"),)}}

    async def run(self, value):
        await asyncio.sleep(0.3)
        return (value,)


NODE_CLASS_MAPPINGS["ProbeSlowAsync"] = ProbeSlowAsync


@probe(name="STRING")
def ProbeLoad(name):
    return torch.load(Path(folder_paths.base_path, f"{name}.pt"))


@probe(value=Anything("*"), name="STRING")
def ProbeSave(value, name):
    torch.save(value, Path(folder_paths.base_path, f"{name}.pt"))


@probe(latent="LATENT")
def ProbeSampled(latent):
    """The stock samplers' own code, around a model that returns its input."""
    model = mock.Mock(**{"get_model_object.return_value": comfy.latent_formats.Wan21()})
    with (
        mock.patch("comfy.sample.sample", lambda *arguments, **_: arguments[8].clone()),
        mock.patch("latent_preview.prepare_callback"),
    ):
        return nodes.common_ksampler(model, 0, 1, 1, "euler", "simple", [], [], latent)[0]


@probe(output="LATENT", latent="LATENT", seed="INT", steps="INT")
def ProbeSampler(latent, seed, steps):
    noise = torch.randn(latent["samples"].shape, generator=torch.Generator().manual_seed(seed))
    return {"samples": latent["samples"] + noise}


@probe(output="IMAGE", vae="VAE", samples="LATENT", way="STRING")
def ProbeDecode(vae, samples, way):
    """As other packs' nodes decode."""
    from . import decodes

    return getattr(decodes, way)(vae, samples["samples"]).flatten(0, 1)


@probe(output="PIPE_LINE", vae="VAE", samples="LATENT")
def ProbePipe(vae, samples):
    return {"vae": vae, "network": vae.first_stage_model, "samples": samples}


@probe(output="IMAGE", pipe="PIPE_LINE", way="STRING")
def ProbePipeDecode(pipe, way):
    from . import decodes

    return getattr(decodes, way)(pipe["vae"], pipe["samples"]["samples"]).flatten(0, 1)


class ProbeExpandingDecode:
    """It creates a loader and a decode during the run."""

    RETURN_TYPES, FUNCTION = ("IMAGE",), "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"samples": ("LATENT",), "name": ("STRING",)}}

    def run(self, samples, name):
        graph = GraphBuilder()
        decode = graph.node("VAEDecode", samples=samples, vae=graph.node("VAELoader", vae_name=name).out(0))
        return {"result": (decode.out(0),), "expand": graph.finalize()}


NODE_CLASS_MAPPINGS["ProbeExpandingDecode"] = ProbeExpandingDecode


@probe(name="STRING", args="STRING")
def ProbeCheck(name, args):
    import_the_pack()
    files = ["checks", "stock_vaes", *(path.stem for path in Path(__file__).parent.glob("*_checks.py"))]
    modules = [importlib.import_module(f".{file}", __package__) for file in files]
    next(getattr(module, name) for module in modules if hasattr(module, name))(*json.loads(args))
