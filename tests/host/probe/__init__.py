"""Nodes for the tests alone: they carry values into and out of a running ComfyUI, and run checks inside it."""

import importlib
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

TESTS = Path(__file__).resolve().parents[2]


class Anything(str):
    def __ne__(self, other):
        return False


def probe(**inputs):
    def decorate(function):
        members = {
            "INPUT_TYPES": classmethod(lambda _: {"required": {name: (kind,) for name, kind in inputs.items()}}),
            "RETURN_TYPES": (Anything("*"),),
            "FUNCTION": "run",
            "OUTPUT_NODE": function.__name__ in ("ProbeSave", "ProbeCheck"),
            "run": lambda _, **values: (function(**values),),
        }
        NODE_CLASS_MAPPINGS[function.__name__] = type(function.__name__, (), members)

    return decorate


NODE_CLASS_MAPPINGS = {}


def stock(name):
    """As a checkpoint loader builds its VAE. Older VAE loaders ignore the file's config."""
    tensors, metadata = comfy.utils.load_torch_file(
        folder_paths.get_full_path_or_raise("vae", name), return_metadata=True
    )
    return comfy.sd.VAE(sd=tensors, metadata=metadata)


@probe(name="STRING")
def ProbeCheckpointVAE(name):
    return stock(name)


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
    if "tiled_video_vae" not in sys.modules:
        sys.path.append(str(TESTS))
        importlib.import_module("support")
    from . import checks, memory_checks, use_checks

    (vars(checks) | vars(memory_checks) | vars(use_checks))[name](*json.loads(args))
