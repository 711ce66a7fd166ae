"""Asking torch what a device can do in a dtype."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch.nn import functional

from ...errors import InputError
from .machine import Machine
from .memory import shares_host_memory


def describe(device: torch.device, dtype: torch.dtype, optional_kernels: bool = True) -> Machine:
    """With nominal speeds. It is asked anew for each call, because ComfyUI may switch torch's backends."""
    if device.type == "meta":
        machine = Machine(device, dtype)
    elif device.type == "cpu":
        machine = _cpu(dtype)
    elif device.type == "cuda":
        machine = _cuda(device, dtype, optional_kernels)
    else:
        _check_mps(device)
        machine = Machine(device, dtype, separate_memory=not shares_host_memory(device), usable_share=0.85)
    return replace(machine, optional_kernels=optional_kernels)


def has_bfloat16(device: torch.device) -> bool:
    """Whether a GPU computes in it without emulation."""
    return torch.cuda.get_device_capability(device)[0] >= 8 if device.type == "cuda" else device.type == "xpu"


def _cpu(dtype: torch.dtype) -> Machine:
    onednn = bool(torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)
    native = dtype.itemsize >= 4
    if onednn and not native:
        ops = torch.ops.mkldnn
        native = ops._is_mkldnn_bf16_supported() if dtype == torch.bfloat16 else ops._is_mkldnn_fp16_supported()
    return replace(
        Machine.cpu(dtype, torch.get_num_threads()),
        native=native,
        library_dims=frozenset({2, 3} if onednn and native and dtype != torch.float64 else ()),
        onednn=onednn and dtype != torch.float64,
    )


def _cuda(device: torch.device, dtype: torch.dtype, optional_kernels: bool) -> Machine:
    bfloat16 = has_bfloat16(device)
    return Machine(
        device,
        dtype,
        native=bfloat16 or dtype != torch.bfloat16,
        has_bfloat16=bfloat16,
        library_dims=frozenset(dims for dims in (2, 3) if _library_convolves(device, dtype, dims)),
        fused_attention=torch.version.cuda is not None and _attends_fused(device, dtype),  # AMD fails on a wide head
        fused_norm=_norms_fused(device, dtype),
        usable_share=0.85,
        pinned_copies=optional_kernels,
    )


def _library_convolves(device: torch.device, dtype: torch.dtype, dims: int) -> bool:
    """Else torch would copy out every patch at once: on AMD under ComfyUI, or in bfloat16 on an older card."""
    x = torch.empty(1, *[3] * dims, 8, device=device, dtype=dtype).movedim(-1, 1)  # serves as the filter too
    ones, zeros = [1] * dims, [0] * dims
    backend = torch._C._select_conv_backend(x, x, None, ones, zeros, ones, False, zeros, 1)
    return backend.name in ("Cudnn", "Miopen")


def _attends_fused(device: torch.device, dtype: torch.dtype) -> bool:
    """Else torch would hold the whole score matrix."""
    head = torch.empty(1, 1, 1, 384, device=device, dtype=dtype)
    grouped = [False] * (_torch_release() >= (2, 5))
    return torch.backends.cuda.can_use_efficient_attention(
        torch.backends.cuda.SDPAParams(head, head, head, None, 0.0, False, *grouped)
    )


def _norms_fused(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether torch's RMS norm is one operation here. Else it is several, which hold float32 copies of the block.

    Autograd's record of a trial shows which: one operation leads straight back to the input.
    """
    with torch.inference_mode(False), torch.enable_grad():
        block, gain = (torch.empty(*shape, device=device, dtype=dtype) for shape in ((1, 8), (8,)))
        last_step = functional.rms_norm(block.requires_grad_(), [8], gain, 1e-8).grad_fn
    return last_step is not None and getattr(last_step.next_functions[0][0], "variable", None) is block


def _check_mps(device: torch.device) -> None:
    if device.type == "mps" and _torch_release() < (2, 6):
        raise InputError(
            f"torch {torch.__version__} computes channels-last convolutions wrongly on Apple GPUs "
            "(pytorch/pytorch#141780). Update to torch 2.6 or later, or use the CPU."
        )


def _torch_release() -> tuple[int, ...]:
    return tuple(int(part) for part in torch.__version__.split(".")[:2])


# Switches of torch's that are off during our work, where this release has them.
_SWITCHES = (
    # ComfyUI's --fast has cuDNN time every algorithm for every new shape, in workspace that no plan covers.
    (torch.backends.cudnn, "benchmark"),
    # Some of our convolutions are matrix products. Like cuDNN's convolutions, they must sum in float32.
    (torch.backends.cuda.matmul, "allow_fp16_accumulation"),
    (torch.backends.cuda.matmul, "allow_fp16_reduced_precision_reduction"),
    (torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction"),
)


@contextmanager
def own_settings(device: torch.device) -> Iterator[None]:
    """Turn those switches off, and the caller's autocast, which would change the dtype inside our kernels."""
    turned_on = [(owner, name) for owner, name in _SWITCHES if getattr(owner, name, False)]
    kind = device.type if torch.amp.is_autocast_available(device.type) else "cpu"
    try:
        for owner, name in turned_on:
            setattr(owner, name, False)
        with torch.autocast("cpu", enabled=False), torch.autocast(kind, enabled=False):
            yield
    finally:
        for owner, name in turned_on:
            setattr(owner, name, True)
