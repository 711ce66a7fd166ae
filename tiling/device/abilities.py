"""Asking torch what a device can do in a dtype."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from ...errors import InputError
from .machine import Machine
from .memory import shares_host_memory
from .triton_support import triton_works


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
        fused_norm=hasattr(torch.ops.aten, "_fused_rms_norm"),
        triton=optional_kernels and dtype != torch.float64 and triton_works(device, dtype),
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


def _check_mps(device: torch.device) -> None:
    if device.type == "mps" and _torch_release() < (2, 6):
        raise InputError(
            f"torch {torch.__version__} computes channels-last convolutions wrongly on Apple GPUs "
            "(pytorch/pytorch#141780). Update to torch 2.6 or later, or use the CPU."
        )


def _torch_release() -> tuple[int, ...]:
    return tuple(int(part) for part in torch.__version__.split(".")[:2])


@contextmanager
def own_settings(device: torch.device) -> Iterator[None]:
    """A caller's autocast would change the dtype inside our kernels. And ComfyUI's --fast has cuDNN time every
    algorithm for every new shape, in workspace that no plan covers."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    kind = device.type if torch.amp.is_autocast_available(device.type) else "cpu"
    try:
        with torch.autocast("cpu", enabled=False), torch.autocast(kind, enabled=False):
            yield
    finally:
        torch.backends.cudnn.benchmark = before
