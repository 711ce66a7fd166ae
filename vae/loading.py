"""Making a `VideoVAE` from a file, or from tensors in memory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ..errors import FileError, InputError, check_choice
from ..tiling.device.abilities import has_bfloat16
from .families.layout import Layout
from .families.tiny.graphs import TinyLayout
from .files.checkpoint import Checkpoint, open_checkpoint
from .files.folder import config_beside, weight_file
from .files.identify import identify
from .files.naming import in_original_names
from .video_vae import KERNEL_SETTINGS, LATENT_SCALINGS, VideoVAE
from .weights import Weights, own_copy

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16, "float64": torch.float64}


def load(
    path: str | os.PathLike[str],
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    latent_scaling: str = "auto",
    kernels: str = "auto",
) -> VideoVAE:
    """Load a VAE from a safetensors, GGUF or PyTorch file, or from a diffusers folder.

    `device` defaults to the best one present; "meta" is a dry run. `dtype` defaults to bfloat16 on a GPU that has
    it, else float32. `latent_scaling` ("auto", "raw" or "normalised") says which latents a tiny VAE takes.
    `kernels="plain"` turns off compiled norms, Winograd and all else that torch would not run by itself.
    """
    device = usable_device(device)
    dtype = dtype or default_dtype(device)
    if dtype not in DTYPES.values():
        raise InputError(f"The VAE cannot run in {dtype!r}. Use one of torch's {', '.join(DTYPES)}.")
    check_choice("latent_scaling", latent_scaling, LATENT_SCALINGS)
    check_choice("kernels", kernels, KERNEL_SETTINGS)
    with opened(Path(path)) as (checkpoint, name):
        layout = recognise(checkpoint, name)
        weights = read_weights(checkpoint, layout, device, dtype)
    return VideoVAE(layout, weights, device, dtype, kernels).with_scaling(latent_scaling)


@contextmanager
def opened(path: Path) -> Iterator[tuple[Checkpoint, str]]:
    """Open a file or a folder, and yield its checkpoint, with any config that lies beside it, and its name.

    Errors that are raised inside the `with` block get that name in front.
    """
    name = path.name or str(path)
    try:
        file = weight_file(path)
        name = file.name if file == path else f"{name}/{file.relative_to(path).as_posix()}"
        with open_checkpoint(file) as checkpoint:
            config = checkpoint.config or config_beside(file, file != path)
            yield replace(checkpoint, config=config), name
    except FileError as error:
        raise error.about(name) from error.__cause__
    except OSError as error:
        raise FileError(f"{name} cannot be read ({error.strerror}).", "Check the path and its permissions.") from error


def recognise(checkpoint: Checkpoint, name: str) -> Layout:
    """Return the layout of the VAE in a checkpoint, with every tensor's shape checked. No tensor is read."""
    layout = identify(in_original_names(checkpoint).shapes, checkpoint.shapes, checkpoint.config)
    return layout.named(name) if isinstance(layout, TinyLayout) else layout  # several tiny VAEs have the same shapes


def read_weights(checkpoint: Checkpoint, layout: Layout, device: torch.device, dtype: torch.dtype) -> Weights:
    """Copy the tensors that the layout needs onto the device. A dry run reads none."""
    stored = in_original_names(checkpoint)

    def read(original: str, shape: tuple[int, ...]) -> Tensor:
        tensor = torch.empty(shape, device="meta") if device.type == "meta" else stored.read(original)
        if not tensor.is_floating_point():
            raise FileError(f"stores {original} as {tensor.dtype}, not as floats.", "Use the original release.")
        return own_copy(tensor.reshape(shape), device, dtype)

    return Weights({original: read(original, shape) for original, shape in layout.tensor_shapes().items()})


def usable_device(device: torch.device | str | None) -> torch.device:
    """Return the given device, or the best one present if none is given. Raises if torch cannot use it."""
    if device is None:
        present = [name for name in ("cuda", "xpu", "mps") if hasattr(torch, name) and _is_available(name)]
        device = present[0] if present else "cpu"
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0][:200]
        raise InputError(
            f"The device {str(device)!r} cannot be used ({reason}). Choose another, such as 'cpu'."
        ) from error


def _is_available(backend: str) -> bool:
    module = torch.backends.mps if backend == "mps" else getattr(torch, backend)
    return bool(module.is_available())


def default_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if has_bfloat16(device) else torch.float32
