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
from ..vae.video_vae import KERNELS, LATENT_SCALINGS
from . import inputs, reports, versions
from .adoption import bounded, from_file, routed
from .bounded_vae import BoundedVAE
from .reports import Report

_DEVICES = {"auto": management.vae_device, "gpu": management.get_torch_device, "cpu": lambda: torch.device("cpu")}


def _files() -> dict[str, Path]:
    """By the name shown, which has forward slashes on every system so that workflows travel.

    The folders are searched here because their set of extensions is shared with every stock loader.
    """
    suffixes, found = {*folder_paths.supported_pt_extensions, ".gguf"}, dict[str, Path]()
    for folder in (*folder_paths.get_folder_paths("vae"), *folder_paths.get_folder_paths("vae_approx")):
        names, _ = folder_paths.recursive_search(folder, excluded_dir_names=[".git"])
        for name in map(Path, names):
            if name.suffix.lower() in suffixes:
                found.setdefault(name.as_posix(), folder / name)
    return dict(sorted(found.items())) | {DEMO_VAE.name: found.get(DEMO_VAE.name, DEMO_VAE)}


def _announce(vae: BoundedVAE) -> io.NodeOutput:
    obstacles = dict.fromkeys(filter(None, (routed(vae, verb, None)[1] for verb in ("decode", "encode"))))
    if obstacles:
        return reports.shown(Report(warnings=[*map(reports.not_tiled, obstacles)]), vae)
    layout = vae.layout
    lines = [f"{layout.name}, {str(vae.vae_dtype).removeprefix('torch.')} on {vae.device}", *layout.assumptions]
    warnings = []
    if vae.is_adopted and layout.output_scale > 1:
        warnings.append(
            "Stock nodes get its 12 channels unshuffled, as from the stock loader. For the picture, decode with "
            "Tiled Temporal Decode, or load it with Load Tiled Video VAE."
        )
    return reports.shown(Report(lines, warnings), vae)


class TiledVideoVAELoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return versions.schema(
            node_id="TiledVideoVAELoader",
            display_name="Load Tiled Video VAE",
            search_aliases=["vae loader", "tiled vae", "gguf vae", "wan", "ltx"],
            category=inputs.CATEGORY,
            description="Loads a Wan, LTX or tiny video VAE. Every node that takes it then tiles exactly, by itself.",
            inputs=[
                io.Combo.Input("vae_name", options=list(_files()), tooltip=INPUTS["vae_name"]),
                *inputs.optional("precision", "device", "latent_scaling", "kernels"),
            ],
            outputs=[io.Vae.Output(tooltip="A VAE that stock nodes accept.")],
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
        path = _files().get(vae_name.replace("\\", "/"))
        if path is None:
            raise FileError(f"{vae_name} is not in models/vae or models/vae_approx. Put it there, or choose another.")
        check_choice("precision", precision, inputs.PRECISIONS)  # ComfyUI does not check linked values
        check_choice("device", device, inputs.DEVICES)
        vae = from_file(path, _DEVICES[device](), DTYPES.get(precision), latent_scaling, kernels)
        return _announce(vae)


class VideoVAETiling(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return versions.schema(
            node_id="VideoVAETiling",
            display_name="Video VAE Tiling",
            search_aliases=["tiled vae", "vae out of memory", "low vram", "wan", "ltx"],
            category=inputs.CATEGORY,
            description="Gives any Wan or LTX VAE exact tiling within a memory budget, in every node that takes it.",
            inputs=[
                *inputs.required("vae"),
                *inputs.optional(*inputs.TILING, "latent_scaling", "kernels", "host_gib"),
            ],
            outputs=[io.Vae.Output(tooltip="The same VAE, bounded. The original is left as it was.")],
        )

    @classmethod
    def execute(cls, vae: Any, latent_scaling: str = "auto", kernels: str = "auto", **tiling: Any) -> io.NodeOutput:
        check_choice("latent_scaling", latent_scaling, LATENT_SCALINGS)
        check_choice("kernels", kernels, KERNELS)
        settings, (result, obstacle) = Tiling.from_inputs(**tiling), bounded(vae)
        if obstacle:
            return reports.shown(Report(warnings=[reports.not_tiled(obstacle)]), vae)
        result.tiling = settings.over(result.tiling)
        if latent_scaling != "auto":
            result.latent_scaling = latent_scaling
        if kernels != "auto":
            result.kernels = kernels
        return _announce(result)
