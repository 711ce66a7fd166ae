"""Deciding whether the Triton programs may be used.

Nothing is compiled for a card that the installed Triton does not know: its compiler would abort the process, and no
`except` catches that.
"""

import functools
import logging
from dataclasses import replace

import torch
from torch.nn import functional

from ..device.machine import Machine
from ..device.shortage import shortage_in

# These give the first Triton release that is used on each compute capability. On AMD, (11, 0) is gfx110x, and so on.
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
    """Say whether this Triton release is known to compile for a card of this compute capability."""
    first_release = (_AMD if amd else _NVIDIA).get(capability)
    if first_release is None:
        return False
    release = tuple(int(part) for part in triton_version.split(".")[:2])
    return release >= first_release


@functools.cache
def triton_works(device: torch.device, dtype: torch.dtype) -> bool:
    """Say whether Triton imports, knows the card, compiles our programs, and gives the same results as torch."""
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
    except Exception as error:  # a package, a compiler or a header may be missing
        if shortage_in(error):
            raise
        logging.info("Tiled Video VAE: not using Triton on %s: %s", device, error)
    return False


def _agrees(device: torch.device, dtype: torch.dtype) -> bool:
    """Run both programs on a small sample, and say whether their results are close to torch's."""
    from . import triton_programs as programs

    values = torch.randn(4, 3, 5, 7, 96, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    main, skip, total = values[:3]
    gain, shift, bias = values[3, 0, 0, :3]
    block = (slice(2, 3), slice(1, 5), slice(0, 7))
    window = (slice(0, 3), slice(0, 4), slice(1, 7))
    expected_total = total.float()
    expected_total[block] = main[block].float() + skip[block] + bias
    expected_norm = functional.normalize(expected_total[window], dim=3) * 96**0.5 * gain + shift

    normed_with_add, normed_alone = torch.zeros_like(values[:2])
    norm = programs.Norm(1e-8, gain, shift)
    programs.add(main[block], skip[block], bias, total, block, norm, normed_with_add[window], window)
    programs.norm_silu(total[window], None, norm, normed_alone[window])
    comparisons = [
        (total, expected_total),
        (normed_with_add[window], functional.silu(expected_norm)),
        (normed_alone, normed_with_add.float()),
    ]
    tolerance = 16 * torch.finfo(dtype).eps
    return all(
        torch.allclose(found.float(), expected, rtol=tolerance, atol=tolerance) for found, expected in comparisons
    )
