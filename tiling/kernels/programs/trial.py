"""Deciding whether our own GPU programs are used, by a trial on the real card.

NVRTC compiles them. It comes with every CUDA build of torch, on Windows too. Other cards use torch's operations.
"""

import functools
from contextlib import suppress
from dataclasses import replace

import torch
from torch.nn import functional

from ....errors import TiledVAEError
from ...device.abilities import own_settings
from ...device.hardware import hardware_of
from ...device.machine import Machine
from ...device.memory import synchronize
from ...device.records import Record
from ...device.shortage import shortage_in
from . import cuda_programs
from .cuda_programs import Norm

_UNFINISHED = "unfinished"


def with_programs(machine: Machine) -> Machine:
    """Return the machine with our programs if they work on it, or else with the reason why they do not."""
    if not machine.optional_kernels or machine.dtype == torch.float64:
        return machine
    if machine.is_dry:
        return replace(machine, has_programs=True)
    if machine.device.type != "cuda":
        return machine
    reason = _recorded_trial(machine.device, machine.dtype)
    return replace(machine, has_programs=not reason, why_no_programs=reason)


@functools.cache
def _recorded_trial(device: torch.device, dtype: torch.dtype) -> str:
    """Return `why_not`, unless a trial of these programs on this hardware was started and never finished.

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
                return f"their trial once stopped this GPU. To try them again, delete {record.path}"
            record.write(_UNFINISHED)
            try:
                return _guarded_trial(record, device, dtype)
            finally:
                if _fault_of(device) is None:
                    record.write([*finished, str(dtype)])
    except OSError as error:
        return f"their trial cannot be recorded under TORCH_HOME ({error})"


def _guarded_trial(record: Record, device: torch.device, dtype: torch.dtype) -> str:
    """Return `why_not`. If that stops the GPU, record it and raise an error that says so."""
    try:
        with own_settings(device):
            return why_not(device, dtype)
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


def why_not(device: torch.device, dtype: torch.dtype) -> str:
    """Say what keeps our programs from use. An empty text means that they compile, and that torch agrees with them."""
    try:
        # ZLUDA presents an AMD card as an NVIDIA one, but cannot run NVIDIA's machine code.
        if torch.version.cuda is None or "ZLUDA" in torch.cuda.get_device_name(device):
            return "NVRTC does not know this card"
        return "" if _agrees(device, dtype) else "NVRTC gave wrong results"
    except Exception as error:  # a library or a header may be missing
        if shortage_in(error):
            raise
        return f"NVRTC failed ({_first_line(error)})"


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _agrees(device: torch.device, dtype: torch.dtype) -> bool:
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
    cuda_programs.add(main[block], skip[block], bias, total, block, norm, normed_with_add[window], window)
    cuda_programs.norm_silu(total[window], None, norm, normed_alone[window])
    comparisons = [
        (total, expected_total),
        (normed_with_add[window], functional.silu(expected_norm)),
        (normed_alone, normed_with_add.float()),
    ]
    tolerance = 16 * torch.finfo(dtype).eps
    return all(
        torch.allclose(found.float(), expected, rtol=tolerance, atol=tolerance) for found, expected in comparisons
    )
