"""The nodes that give a bounded VAE."""

from pathlib import Path
from typing import Any

import comfy.model_management as management
import folder_paths
import torch
from comfy_api.latest import io

from ..demo import DEMO_VAE
from ..descriptions import INPUTS
from ..errors import FileError, check_choice
from ..tiling.settings import Tiling
from ..vae.loading import DTYPES
from . import inputs
from .host.reporting import showing
from .host.vaes import adoption

_DEVICES = {"auto": management.vae_device, "gpu": management.get_torch_device, "cpu": lambda: torch.device("cpu")}


def _vae_files() -> dict[str, Path]:
    """Return the VAE files, and the demo VAE, by the name shown.

    Names have forward slashes on every system, so that workflows are portable. The folders are searched here, not by
    ComfyUI, because their set of extensions is shared with every stock loader.
    """
    suffixes = {*folder_paths.supported_pt_extensions, ".gguf"}
    found: dict[str, Path] = {}
    for folder in (*folder_paths.get_folder_paths("vae"), *folder_paths.get_folder_paths("vae_approx")):
        names, _ = folder_paths.recursive_search(folder, excluded_dir_names=[".git"])
        for name in map(Path, names):
            if name.suffix.lower() in suffixes:
                found.setdefault(name.as_posix(), folder / name)
    files = dict(sorted(found.items()))
    files.setdefault(DEMO_VAE.name, DEMO_VAE)
    return files


class TiledVideoVAELoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="TiledVideoVAELoader",
            display_name="Load Tiled Video VAE",
            search_aliases=["vae loader", "tiled vae", "gguf vae", "wan", "ltx"],
            category=inputs.CATEGORY,
            description="Loads a Wan, LTX, HunyuanVideo 1.5, Qwen-Image or tiny VAE. Every node that takes it then "
            "tiles exactly.",
            inputs=[
                io.Combo.Input("vae_name", options=list(_vae_files()), tooltip=INPUTS["vae_name"]),
                *inputs.optional("precision", "device", "latent_scaling", "kernels"),
            ],
            outputs=[io.Vae.Output(tooltip="Connect this VAE to any node, stock ones included.")],
            has_intermediate_output=True,
        )

    @classmethod
    def execute(
        cls,
        vae_name: str,
        precision: str = "auto",
        device: str = "auto",
        latent_scaling: str = "auto",
        kernels: str = "auto",
    ) -> io.NodeOutput:
        path = _vae_files().get(vae_name.replace("\\", "/"))
        if path is None:
            raise FileError(f"{vae_name} is not in models/vae or models/vae_approx. Put it there, or choose another.")
        check_choice("precision", precision, inputs.PRECISIONS)  # ComfyUI does not check linked values
        check_choice("device", device, inputs.DEVICES)
        vae = adoption.from_file(path, _DEVICES[device](), DTYPES.get(precision), latent_scaling, kernels)
        return showing.shown(adoption.described(vae), vae)


class VideoVAETiling(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="VideoVAETiling",
            display_name="Video VAE Tiling",
            search_aliases=["tiled vae", "vae out of memory", "low vram", "wan", "ltx"],
            category=inputs.CATEGORY,
            description="Gives any Wan, LTX or HunyuanVideo 1.5 VAE exact tiling within a memory budget, in every node "
            "that takes it.",
            inputs=[
                *inputs.required("vae"),
                *inputs.optional(*inputs.TILING, "latent_scaling", "kernels", "host_gib"),
            ],
            outputs=[io.Vae.Output(tooltip="This is the same VAE, with exact tiling. The original is left as it was.")],
            has_intermediate_output=True,
        )

    @classmethod
    def execute(cls, vae: Any, latent_scaling: str = "auto", kernels: str = "auto", **tiling: Any) -> io.NodeOutput:
        result = adoption.with_settings(vae, Tiling.from_inputs(**tiling), latent_scaling, kernels)
        return showing.shown(adoption.described(result), result)
