"""Nodes for the tests alone: they carry values into and out of a running ComfyUI, and run checks inside it."""

import asyncio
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

TESTS = Path(__file__).resolve().parents[2]


class Anything(str):
    def __ne__(self, other):
        return False


def probe(output="*", **inputs):
    def decorate(function):
        members = {
            "INPUT_TYPES": classmethod(lambda _: {"required": {name: (kind,) for name, kind in inputs.items()}}),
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


@probe(vae="VAE")
def ProbeClassName(vae):
    return type(vae).__name__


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


@probe(name="STRING", args="STRING")
def ProbeCheck(name, args):
    import_the_pack()
    from . import checks, image_checks, memory_checks, recent_checks, stock_vaes, switch_checks, tiny_checks, use_checks

    modules = checks, image_checks, memory_checks, recent_checks, stock_vaes, switch_checks, tiny_checks, use_checks
    next(getattr(module, name) for module in modules if hasattr(module, name))(*json.loads(args))
