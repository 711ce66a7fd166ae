"""Edge activations: ReLU, and the per-position norm with modulation and SiLU."""

import functools
import logging
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ..devices import is_out_of_memory
from ..weight import Weight
from .base import Activation

NormKernel = Callable[[Tensor, Tensor, float, Tensor | None, Tensor | None], None]


class ReLU(Activation):
    def write(self, block: Tensor, into: Tensor) -> None:
        torch.clamp_min(block, 0, out=into)


class NormSiLU(Activation):
    """silu(x / sqrt(mean over channels of x^2 + eps) * gain + shift). A shift needs a gain."""

    launches = 6
    scratch_per_cell = 4  # two float32 numbers, in half-precision elements

    def __init__(self, eps: float, gain: Weight | None = None, shift: Weight | None = None) -> None:
        self.eps, self.gain, self.shift = eps, gain, shift
        self.weights = tuple(weight for weight in (gain, shift) if weight)

    def write(self, block: Tensor, into: Tensor) -> None:
        gain = self.gain.get().view(-1) if self.gain else None
        shift = self.shift.get().view(-1) if self.shift else None
        kernel = checked_kernel(block.device, block.dtype) if block.is_cuda else plain_norm_silu
        kernel(block, into, self.eps, gain, shift)


def inverse_rms(block: Tensor, eps: float) -> Tensor:
    """[..., C] -> [..., 1], in at least float32: squares of activations overflow float16."""
    wide = torch.promote_types(block.dtype, torch.float32)
    norm = torch.linalg.vector_norm(block, dim=-1, keepdim=True, dtype=wide)
    return torch.addcmul(norm.new_full((), eps), norm, norm, value=1 / block.shape[-1]).rsqrt_()


def plain_norm_silu(block: Tensor, into: Tensor, eps: float, gain: Tensor | None, shift: Tensor | None) -> None:
    torch.mul(block, inverse_rms(block, eps), out=into)
    if gain is not None and shift is not None:
        torch.addcmul(shift, into, gain, out=into)
    elif gain is not None:
        into.mul_(gain)
    functional.silu(into, inplace=True)


@functools.cache
def checked_kernel(device: torch.device, dtype: torch.dtype) -> NormKernel:
    """The Triton kernel if it imports, compiles and agrees with the plain operation here; else the plain one."""
    if dtype == torch.float64:
        return plain_norm_silu
    try:
        from .triton_norm import fused_norm_silu

        if _agrees(fused_norm_silu, device, dtype):
            return fused_norm_silu
        logging.warning("Tiled Video VAE: the Triton norm is wrong on %s, so it is not used.", device)
    except Exception as error:  # a missing package, compiler or header; an unsupported card
        if is_out_of_memory(error):
            raise
        logging.info("Tiled Video VAE: not using Triton on %s: %s", device, error)
    return plain_norm_silu


def _agrees(kernel: NormKernel, device: torch.device, dtype: torch.dtype) -> bool:
    values = torch.randn(3 * 5 * 7 + 2, 96, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    block, gain, shift = values[2:].view(3, 5, 7, 96), values[0], values[1]
    tolerance = 16 * torch.finfo(dtype).eps
    for modulation in ((None, None), (gain, None), (gain, shift)):
        ours, plain = torch.zeros(2, 5, 7, 9, 96, device=device, dtype=dtype)
        kernel(block, ours[2:, 1:-1, 1:-1], 1e-8, *modulation)
        plain_norm_silu(block, plain[2:, 1:-1, 1:-1], 1e-8, *modulation)
        if not torch.allclose(ours, plain, rtol=tolerance, atol=tolerance):
            return False
    return True
