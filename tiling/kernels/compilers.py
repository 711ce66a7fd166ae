"""Choosing the compiler for our own GPU programs.

NVRTC comes with every CUDA build of torch, on Windows too. Triton serves AMD cards. Nothing is compiled for a card that
the installed Triton does not know: its compiler would abort the process, and no `except` catches that.
"""

import functools
import logging
from dataclasses import replace
from types import ModuleType
from typing import get_args

import torch
from torch.nn import functional

from ..device.machine import Compiler, Machine
from ..device.shortage import shortage_in
from . import cuda_programs
from .programs import Norm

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


def with_compiler(machine: Machine) -> Machine:
    """Return the machine with the first compiler that works on it, if there is one."""
    if machine.device.type != "cuda" or not machine.optional_kernels or machine.dtype == torch.float64:
        return machine
    working = (compiler for compiler in get_args(Compiler) if works(compiler, machine.device, machine.dtype))
    return replace(machine, compiler=next(working, None))


def programs_of(compiler: Compiler) -> ModuleType:
    """Return the module that has this compiler's `add` and `norm_silu`. Triton is imported only if it is asked for."""
    if compiler == "NVRTC":
        return cuda_programs
    from . import triton_programs

    return triton_programs


def knows_card(triton_version: str, capability: tuple[int, int], amd: bool) -> bool:
    """Say whether this Triton release is known to compile for a card of this compute capability."""
    first_release = (_AMD if amd else _NVIDIA).get(capability)
    if first_release is None:
        return False
    release = tuple(int(part) for part in triton_version.split(".")[:2])
    return release >= first_release


def triton_is_safe(device: torch.device) -> bool:
    """Say whether code that may compile with Triton can be tried on this device, without aborting the process."""
    if device.type != "cuda":
        return True
    try:
        import triton
    except ImportError:
        return True
    return knows_card(triton.__version__, torch.cuda.get_device_capability(device), torch.version.hip is not None)


def _may_try(compiler: Compiler, device: torch.device) -> bool:
    if compiler == "Triton":
        return triton_is_safe(device)
    # ZLUDA presents an AMD card as an NVIDIA one, but cannot run NVIDIA's machine code.
    return torch.version.cuda is not None and "ZLUDA" not in torch.cuda.get_device_name(device)


@functools.cache
def works(compiler: Compiler, device: torch.device, dtype: torch.dtype) -> bool:
    """Say whether this compiler is there, compiles our programs for the card, and gives the same results as torch."""
    try:
        if not _may_try(compiler, device):
            logging.info("Tiled Video VAE: not using %s, which does not know the card of %s.", compiler, device)
        elif _agrees(programs_of(compiler), device, dtype):
            return True
        else:
            logging.warning("Tiled Video VAE: the %s programs are wrong on %s, and are not used.", compiler, device)
    except Exception as error:  # a package, a library or a header may be missing
        if shortage_in(error):
            raise
        logging.info("Tiled Video VAE: not using %s on %s: %s", compiler, device, error)
    return False


def _agrees(programs: ModuleType, device: torch.device, dtype: torch.dtype) -> bool:
    """Run both programs on a small sample, and say whether their results are close to torch's."""
    values = torch.randn(4, 3, 5, 7, 96, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    main, skip, total = values[:3]
    gain, shift, bias = values[3, 0, 0, :3]
    block = (slice(2, 3), slice(1, 5), slice(0, 7))
    window = (slice(0, 3), slice(0, 4), slice(1, 7))
    expected_total = total.float()
    expected_total[block] = main[block].float() + skip[block] + bias
    expected_norm = functional.normalize(expected_total[window], dim=3) * 96**0.5 * gain + shift

    normed_with_add, normed_alone = torch.zeros_like(values[:2])
    norm = Norm(1e-8, gain, shift)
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
