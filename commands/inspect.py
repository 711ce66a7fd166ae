"""Say what a VAE file or a latent file is."""

import math
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

import torch

from ..conversions.latents import SeveralLatentsError, read_latent
from ..errors import FileError
from ..media.latent_files.latent_file import TENSOR, read_header
from ..notices import Audience, warning_texts
from ..vae.families.registry import formats_with
from ..vae.loading import opened, read_weights, recognise
from ..vae.video_vae import VideoVAE
from . import data, options

# These attributes of a VAE's layout go into the JSON result.
_LAYOUT_FIELDS = (
    "name",
    "family",
    "latent_channels",
    "time_ratio",
    "space_ratio",
    "has_encoder",
    "causal",
    "timestep_conditioned",
)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("vae", type=Path, metavar="file", help="A VAE's file or folder, or a latent file.")
    options.add(parser, "key")
    options.add(parser, "latent_scaling")


def run(args: Namespace) -> data.Data:
    if args.key is not None or _is_latent_file(args.vae):
        return _inspect_latent(args.vae, args.key)
    try:
        return _inspect_vae(args.vae, args.latent_scaling)
    except FileError:
        if _is_another_tools_latent(args.vae):
            return _inspect_latent(args.vae, None)
        raise


def _is_another_tools_latent(path: Path) -> bool:
    """Say whether a file that is no VAE holds a latent with a known number of channels, or several latents."""
    try:
        return bool(formats_with(read_latent(path).samples.shape[1]))
    except FileError as error:
        return isinstance(error, SeveralLatentsError)


def _is_latent_file(path: Path) -> bool:
    """Say whether a file has the suffix of a latent file, or holds a tensor of the name that those use."""
    with suppress(FileError):
        return path.suffix.lower() == ".latent" or TENSOR in read_header(path).shapes
    return False


def _inspect_latent(path: Path, key: str | None) -> data.Data:
    """Print a latent file's shapes and the facts of its clip, and return them as data."""
    found = read_latent(path, key)
    shapes = {"latent_shape": list(found.samples.shape)}
    if found.audio is not None:
        shapes["audio_shape"] = list(found.audio.shape)
    under_key = f", under {found.key}" if found.key else ""
    print(f"File: {path.name} (a latent{under_key})")
    for name, value in (shapes | found.facts.known()).items():
        decimal = f" ({float(value):.5g})" if isinstance(value, Fraction) and value.denominator > 1 else ""
        print(f"{name.replace('_', ' ').capitalize()}: {value}{decimal}")
    families = [each.family for each in formats_with(found.samples.shape[1])]
    if families and not found.facts.family:
        print(f"Family, by its channels: {' or '.join(families)}")
    warnings = warning_texts(found.assumed_axes(), Audience.COMMAND_LINE)
    for warning in warnings:
        print(warning)
    result = {"kind": "latent", "key": found.key, **shapes, "clip": data.of_facts(found.facts)}
    return result | {"possible_families": families, "warnings": warnings}


def _inspect_vae(path: Path, latent_scaling: str) -> data.Data:
    """Print what a VAE's file holds, and return it as data. No weight is read."""
    meta = torch.device("meta")
    with opened(path) as (checkpoint, name):
        layout = recognise(checkpoint, name)
        vae = VideoVAE(layout, read_weights(checkpoint, layout, meta, torch.float32), meta, torch.float32)
    shapes = layout.tensor_shapes()
    layout = vae.with_scaling(latent_scaling).layout
    weights = sum(map(math.prod, shapes.values()))
    facts = {
        "File": f"{name} ({checkpoint.form})",
        "VAE": layout.name + ("" if layout.has_encoder else ", decoder only"),
        "Weights": f"{weights:,} in {len(shapes)} tensors",
        "Latent channels": layout.latent_channels,
        "Ratios": f"{layout.time_ratio} in time, {layout.space_ratio} in space",
        "Decoder": "causal" if layout.causal else "looks at later frames too",
        "Timestep conditioned": "yes" if layout.timestep_conditioned else "no",
    }
    facts |= layout.facts()
    lines = [f"{label}: {value}" for label, value in facts.items()]
    print("\n".join([*lines, *layout.assumptions]))
    figures = {field: getattr(layout, field) for field in _LAYOUT_FIELDS}
    return {"kind": "vae", "form": checkpoint.form, **figures, "weights": weights, "notes": layout.assumptions}
