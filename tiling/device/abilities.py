"""Asking torch what a device can do in a dtype."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch
from torch.nn import functional

from ...errors import InputError
from .machine import Machine
from .memory import shares_host_memory

_USABLE_SHARE = 0.85  # on a GPU


def describe(device: torch.device, dtype: torch.dtype, optional_kernels: bool = True) -> Machine:
    """Return what the device can do in this dtype, with nominal speeds.

    The answer is not cached, because ComfyUI may switch torch's backends between calls.
    """
    if device.type == "meta":
        machine = _describe_typical_card(device, dtype, optional_kernels)
    elif device.type == "cpu":
        machine = _describe_cpu(dtype)
    elif device.type == "cuda":
        machine = _describe_cuda(device, dtype, optional_kernels)
    else:
        _check_mps(device)
        separate_memory = not shares_host_memory(device)
        machine = Machine(
            device, dtype, multiprocessors=16, separate_memory=separate_memory, usable_share=_USABLE_SHARE
        )
    return replace(machine, optional_kernels=optional_kernels)


def has_bfloat16(device: torch.device) -> bool:
    """Say whether a GPU computes in bfloat16 without emulation."""
    if device.type == "cuda":
        major_version, _ = torch.cuda.get_device_capability(device)
        return major_version >= 8
    return device.type == "xpu"


def _describe_cpu(dtype: torch.dtype) -> Machine:
    has_onednn = bool(torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)
    native = dtype.itemsize >= 4
    if has_onednn and not native:
        ops = torch.ops.mkldnn
        native = ops._is_mkldnn_bf16_supported() if dtype == torch.bfloat16 else ops._is_mkldnn_fp16_supported()
    uses_onednn = has_onednn and dtype != torch.float64
    return replace(
        Machine.cpu(dtype, torch.get_num_threads()),
        native=native,
        library_dims=frozenset({2, 3}) if uses_onednn and native else frozenset(),
        onednn=uses_onednn,
    )


def _describe_cuda(device: torch.device, dtype: torch.dtype, optional_kernels: bool) -> Machine:
    bfloat16 = has_bfloat16(device)
    return Machine(
        device,
        dtype,
        native=bfloat16 or dtype != torch.bfloat16,
        has_bfloat16=bfloat16,
        library_dims=frozenset(dims for dims in (2, 3) if _library_convolves(device, dtype, dims)),
        fused_attention=torch.version.cuda is not None and _attends_fused(device, dtype),  # AMD fails on a wide head
        fused_norm=_norms_fused(device, dtype),
        multiprocessors=torch.cuda.get_device_properties(device).multi_processor_count,
        usable_share=_USABLE_SHARE,
        pinned_copies=optional_kernels,
    )


def _describe_typical_card(device: torch.device, dtype: torch.dtype, optional_kernels: bool) -> Machine:
    """Return what `_describe_cuda` finds on a recent NVIDIA card, for which a dry run stands."""
    return Machine(
        device,
        dtype,
        fused_attention=dtype != torch.float64,
        usable_share=_USABLE_SHARE,
        pinned_copies=optional_kernels,
    )


def _library_convolves(device: torch.device, dtype: torch.dtype, dims: int) -> bool:
    """Say whether cuDNN takes a convolution with `dims` dimensions in this dtype.

    Where it does not, as in bfloat16 on an older card, torch copies out every patch at once. AMD's MIOpen is never
    used: it searches for 8 to 80 seconds at each new shape (Comfy-Org/ComfyUI#12672), tiles have many shapes, and no
    plan covers its workspace or its copies of channels-last tensors.
    """
    x = torch.empty(1, *[3] * dims, 8, device=device, dtype=dtype).movedim(-1, 1)  # it serves as the filter too
    stride = [1] * dims
    padding = [0] * dims
    dilation = [1] * dims
    output_padding = [0] * dims
    backend = torch._C._select_conv_backend(x, x, None, stride, padding, dilation, False, output_padding, 1)
    return backend.name == "Cudnn"


def _attends_fused(device: torch.device, dtype: torch.dtype) -> bool:
    """Say whether torch has a fused attention kernel for a wide head. Without one it holds the whole score matrix."""
    head = torch.empty(1, 1, 1, 384, device=device, dtype=dtype)
    enable_gqa = [False] if _torch_release() >= (2, 5) else []  # older releases lack this argument
    return torch.backends.cuda.can_use_efficient_attention(
        torch.backends.cuda.SDPAParams(head, head, head, None, 0.0, False, *enable_gqa)
    )


def _norms_fused(device: torch.device, dtype: torch.dtype) -> bool:
    """Say whether torch's RMS norm is one operation here, or several that hold float32 copies of the block.

    Autograd's record of a trial shows which: one operation leads straight back to the input.
    """
    with torch.inference_mode(False), torch.enable_grad():
        block = torch.empty(1, 8, device=device, dtype=dtype)
        gain = torch.empty(8, device=device, dtype=dtype)
        last_step = functional.rms_norm(block.requires_grad_(), [8], gain, 1e-8).grad_fn
    return last_step is not None and getattr(last_step.next_functions[0][0], "variable", None) is block


def _check_mps(device: torch.device) -> None:
    """Refuse an Apple GPU under a release of torch that convolves wrongly on it."""
    if device.type == "mps" and _torch_release() < (2, 6):
        raise InputError(
            f"torch {torch.__version__} computes channels-last convolutions wrongly on Apple GPUs "
            "(pytorch/pytorch#141780). Update to torch 2.6 or later, or use the CPU."
        )


def _torch_release() -> tuple[int, ...]:
    """Return torch's major and minor version."""
    return tuple(int(part) for part in torch.__version__.split(".")[:2])


# These switches are turned off during our work, where this release of torch has them.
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
    """Make `device` the current one, and turn off cuDNN's autotuning, half-precision sums and autocast.

    Our programs and other packages' kernels launch on the current device, wherever their tensors are. The caller's
    autocast would change the dtype inside our kernels.
    """
    with ExitStack() as stack:
        for owner, name in _SWITCHES:
            if getattr(owner, name, False):
                stack.callback(setattr, owner, name, True)
                setattr(owner, name, False)
        if device.type in ("cuda", "xpu"):
            stack.enter_context(getattr(torch, device.type).device(device))
        for device_type in filter(torch.amp.is_autocast_available, ("cpu", device.type)):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield
