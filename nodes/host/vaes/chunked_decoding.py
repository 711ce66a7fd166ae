"""A decode by a `ChunkedVAE` to an IMAGE, which lies in a file if RAM is short."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ....media.latent_files.facts import ClipFacts
from ....tiling.device import mapped
from ....tiling.device.memory import GIB, free_host_bytes
from ....tiling.device.shortage import Shortage, shortage_in
from ....tiling.graph.span import Box, size_of, whole
from ....vae.sources.latents import check_finite_latent, checked_latent
from ....vae.sources.source import check_size
from .. import folders
from ..reporting.progress import Bar
from ..reporting.report import Report
from .chunked_vae import ChunkedVAE


class Decoded(NamedTuple):
    clips: Tensor  # [B, F, H, W, C]
    report: Report


def checked(vae: ChunkedVAE, latent: Tensor, facts: ClipFacts) -> Tensor:
    """Return a latent as [B, C, t, h, w], or raise if this VAE cannot decode it."""
    latent = checked_latent(vae.latent_format.family, vae.latent_format.channels, latent, facts)
    check_size(*vae.decoded_size(latent.shape), vae.chunk_frames, len(latent))
    check_finite_latent(latent)
    return latent


def decode(vae: ChunkedVAE, latent: Tensor, host_gib: float | None, box: Box | None = None) -> Decoded:
    """Decode a checked latent, or this box of it. If RAM is short, the result lies in a file."""
    time, rows, columns = box = box or whole(vae.decoded_size(latent.shape))
    clips, folder = _allocated(vae, (len(latent), *size_of(box), 3), host_gib)
    bar = Bar()
    images = clips.flatten(0, 1)
    done_frames = 0
    for item in latent:
        for piece in vae.decode(item, time):
            images[done_frames : done_frames + len(piece)] = piece[:, rows, columns]
            done_frames += len(piece)
            bar(done_frames, len(images))
    report = vae.report("decode", clips.nbytes if folder else 0)
    return Decoded(clips, report.with_notices([mapped.note_on(folder)] if folder else []))


def _allocated(vae: ChunkedVAE, shape: tuple[int, ...], host_gib: float | None) -> tuple[Tensor, Path | None]:
    """Allocate the result, and return it with the folder of its file if it lies in one."""
    dtype = vae.vae.vae_output_dtype()
    device = torch.device(vae.vae.output_device)
    size_bytes = torch.Size(shape).numel() * dtype.itemsize
    is_too_large = size_bytes > host_gib * GIB if host_gib else mapped.crowds_the_ram(size_bytes, free_host_bytes())
    if device.type != "cpu" or not is_too_large:
        try:
            return torch.empty(shape, dtype=dtype, device=device), None
        except (RuntimeError, MemoryError) as error:
            if shortage_in(error) is not Shortage.HOST:
                raise
    folder = mapped.folder_for(size_bytes, folders.for_frames())
    return mapped.empty(shape, dtype, folder), folder
