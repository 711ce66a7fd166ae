"""Choosing the compiler for our own GPU programs.

NVRTC comes with every CUDA build of torch, on Windows too. Triton serves AMD cards. Nothing is compiled for a card that
the installed Triton does not know: its compiler would abort the process, and no `except` catches that.
"""

import functools
from contextlib import suppress
from dataclasses import replace
from types import ModuleType
from typing import NamedTuple, get_args

import torch
from torch.nn import functional

from ...errors import TiledVAEError
from ..device.abilities import own_settings
from ..device.hardware import hardware_of
from ..device.machine import Compiler, Machine
from ..device.memory import synchronize
from ..device.records import Record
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
_UNFINISHED = "unfinished"


class _Choice(NamedTuple):
    compiler: Compiler | None
    why_none: str = ""


def with_compiler(machine: Machine) -> Machine:
    """Return the machine with the first compiler that works on it, or else with the reason why none does."""
    if not machine.optional_kernels or machine.dtype == torch.float64:
        return machine
    if machine.is_dry:
        return replace(machine, compiler="NVRTC")
    if machine.device.type != "cuda":
        return machine
    compiler, why_none = _recorded_choice(machine.device, machine.dtype)
    return replace(machine, compiler=compiler, why_no_compiler=why_none)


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
def _recorded_choice(device: torch.device, dtype: torch.dtype) -> _Choice:
    """Try the compilers, unless a trial of these programs on this hardware was started and never finished.

    A program that faults leaves the GPU unusable until the process ends, or ends it. So the start of the first trial in
    each dtype is written to disk, and a fault can cost only one run. Later trials write nothing unless they fault, so
    that a process which is killed during one leaves no false record.
    """
    record = Record("trial", (hardware_of(device), torch.__version__, cuda_programs.SOURCE.read_bytes()))
    synchronize(device)  # a fault in earlier work is not the trial's
    finished = record.read()  # the dtypes whose trial has finished, or `_UNFINISHED`
    if isinstance(finished, list) and str(dtype) in finished:
        return _guarded_trial(record, device, dtype)
    try:
        with record.locked():
            finished = record.read() or []
            if finished == _UNFINISHED:
                return _Choice(None, f"their trial once stopped this GPU. To try them again, delete {record.path}")
            record.write(_UNFINISHED)
            try:
                return _guarded_trial(record, device, dtype)
            finally:
                if _fault_of(device) is None:
                    record.write([*finished, str(dtype)])
    except OSError as error:
        return _Choice(None, f"their trial cannot be recorded under TORCH_HOME ({error})")


def _guarded_trial(record: Record, device: torch.device, dtype: torch.dtype) -> _Choice:
    """Try the compilers. If that stops the GPU, record it and raise an error that says so."""
    try:
        return _first_that_works(device, dtype)
    finally:
        if fault := _fault_of(device):
            with suppress(OSError):
                record.write(_UNFINISHED)
            raise TiledVAEError(
                f"The trial of this pack's compiled norms has stopped {device} ({fault}).",
                "Restart the program and run the job again. It will then do without them.",
            )


def _fault_of(device: torch.device) -> str | None:
    """Return the error with which a stopped GPU answers every call, or None if it works."""
    try:
        synchronize(device)
    except RuntimeError as error:
        return _first_line(error)
    return None


def _first_that_works(device: torch.device, dtype: torch.dtype) -> _Choice:
    reasons = []
    for compiler in get_args(Compiler):
        with own_settings(device):
            reason = why_not(compiler, device, dtype)
        if reason is None:
            return _Choice(compiler)
        reasons.append(f"{compiler} {reason}")
    return _Choice(None, "; ".join(reasons))


def why_not(compiler: Compiler, device: torch.device, dtype: torch.dtype) -> str | None:
    """Say what keeps this compiler from use. None means that it compiles our programs, and that torch agrees."""
    try:
        if not _may_try(compiler, device):
            return "does not know this card"
        return None if _agrees(programs_of(compiler), device, dtype) else "gave wrong results"
    except Exception as error:  # a package, a library or a header may be missing
        if shortage_in(error):
            raise
        return f"failed ({_first_line(error)})"


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _agrees(programs: ModuleType, device: torch.device, dtype: torch.dtype) -> bool:
    """Run both programs on a small sample, and say whether their results are close to torch's."""
    values = torch.randn(4, 3, 5, 7, 96, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    main, skip, total = values[:3]
    gain, shift, bias = values[3, 0, 0, :3]
    block = (slice(2, 3), slice(1, 5), slice(0, 7))
    window = (slice(0, 3), slice(0, 4), slice(1, 7))
    expected_total = total.to(torch.float32, copy=True)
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
