"""Say what a VAE file is."""

import math
from argparse import ArgumentParser, Namespace
from pathlib import Path

import torch

from ..vae.loading import opened, read_weights, recognise
from ..vae.video_vae import VideoVAE
from . import options


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("vae", type=Path, help=options.VAE_HELP)
    options.add_scaling(parser)


def run(args: Namespace) -> None:
    meta = torch.device("meta")
    with opened(args.vae) as (checkpoint, name):
        layout = recognise(checkpoint, name)
        vae = VideoVAE(layout, read_weights(checkpoint, layout, meta, torch.float32), meta, torch.float32)
    layout, shapes = vae.with_scaling(args.latent_scaling).layout, layout.tensor_shapes()
    facts = {
        "File": f"{name} ({checkpoint.form})",
        "VAE": layout.name + ("" if layout.has_encoder else ", decoder only"),
        "Weights": f"{sum(map(math.prod, shapes.values())):,} in {len(shapes)} tensors",
        "Latent channels": layout.latent_channels,
        "Ratios": f"{layout.time_ratio} in time, {layout.space_ratio} in space",
        "Decoder": "causal" if layout.causal else "looks at later frames too",
        "Timestep conditioned": "yes" if layout.timestep_conditioned else "no",
    }
    facts |= layout.facts()
    print("\n".join([*(f"{label}: {value}" for label, value in facts.items()), *layout.assumptions]))
