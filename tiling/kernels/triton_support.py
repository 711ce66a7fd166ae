"""Whether the Triton programs may be used. Nothing is compiled for a card that the installed Triton does not know:
its compiler would abort the process, and no `except` catches that."""

import functools
import logging
from dataclasses import replace

import torch
from torch.nn import functional

from ..device.machine import Machine
from ..device.shortage import shortage_in

# By compute capability, the first Triton release that is used on it. On AMD, (11, 0) is gfx110x, and so on.
_NVIDIA = {
    **dict.fromkeys([(8, 0), (8, 6), (8, 7), (8, 9), (9, 0)], (3, 0)),
    **dict.fromkeys([(10, 0), (12, 0)], (3, 3)),
    **dict.fromkeys([(10, 3), (11, 0), (12, 1)], (3, 6)),
}
_AMD = {
    **dict.fromkeys([(9, 0), (9, 4), (11, 0)], (3, 2)),
    **dict.fromkeys([(9, 5), (11, 5), (12, 0)], (3, 5)),
}


def with_triton(machine: Machine) -> Machine:
    """Return the machine with Triton turned on, if Triton works on it."""
    if machine.device.type != "cuda" or not machine.optional_kernels or machine.dtype == torch.float64:
        return machine
    return replace(machine, triton=triton_works(machine.device, machine.dtype))


def knows_card(triton_version: str, capability: tuple[int, int], amd: bool) -> bool:
    first = (_AMD if amd else _NVIDIA).get(capability)
    return first is not None and tuple(int(part) for part in triton_version.split(".")[:2]) >= first


@functools.cache
def triton_works(device: torch.device, dtype: torch.dtype) -> bool:
    """It imports, knows the card, compiles, and agrees with torch."""
    try:
        import triton

        if device.type == "cuda":
            capability = torch.cuda.get_device_capability(device)
            if not knows_card(triton.__version__, capability, torch.version.hip is not None):
                logging.info("Tiled Video VAE: not using Triton %s on capability %s.", triton.__version__, capability)
                return False
        if _agrees(device, dtype):
            return True
        logging.warning("Tiled Video VAE: the Triton programs are wrong on %s, so they are not used.", device)
    except Exception as error:  # a missing package, compiler or header
        if shortage_in(error):
            raise
        logging.info("Tiled Video VAE: not using Triton on %s: %s", device, error)
    return False


def _agrees(device: torch.device, dtype: torch.dtype) -> bool:
    from . import triton_programs as programs

    values = torch.randn(4, 3, 5, 7, 96, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    main, skip, total, (gain, shift, bias) = *values[:3], values[3, 0, 0, :3]
    block, window = (slice(2, 3), slice(1, 5), slice(0, 7)), (slice(0, 3), slice(0, 4), slice(1, 7))
    expected_total = total.float()
    expected_total[block] = main[block].float() + skip[block] + bias
    expected = functional.normalize(expected_total[window], dim=3) * 96**0.5 * gain + shift

    joined, alone = torch.zeros_like(values[:2])
    norm = programs.Norm(1e-8, gain, shift)
    programs.add(main[block], skip[block], bias, total, block, norm, joined[window], window)
    programs.norm_silu(total[window], None, norm, alone[window])
    pairs = (total, expected_total), (joined[window], functional.silu(expected)), (alone, joined.float())
    tolerance = 16 * torch.finfo(dtype).eps
    return all(torch.allclose(ours.float(), right, rtol=tolerance, atol=tolerance) for ours, right in pairs)
