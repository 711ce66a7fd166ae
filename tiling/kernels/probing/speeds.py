"""Which speeds a job is planned with. They are measured once for a machine and kept, because plans follow them."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ...device.abilities import own_settings
from ...device.hardware import hardware_of
from ...device.machine import MIB, Machine, Rate
from ...device.records import Record
from ...device.shortage import shortage_in
from ...graph.graph import Graph
from ...graph.ops.conv import Conv
from ...graph.ops.transformer import NeighbourhoodAttention
from .. import KERNELS
from . import attention_probe, probe
from .timing import DisturbedError, having_cores

_FORMAT = 2  # raise it when a change to a kernel, its costs or a probe outdates the figures that users have kept
# A smaller job than these would not repay a probe.
_WORTH_CPU_FLOPS = 2e11
_WORTH_GPU_FLOPS = 2e13
# After a disturbed probe, jobs plan with nominal speeds for so long before one of them tries again.
_SECONDS_BETWEEN_TRIES = 60
_next_try: dict[Path, float] = {}  # by record, on the monotonic clock

MakeRoom = Callable[[float], bool]  # it tries to free so many bytes on the device, and says whether they are now free


class _Probe(NamedTuple):
    """A set of timings that are taken together and kept in one record."""

    name: str
    measure: Callable[[Machine], dict[str, Any]]  # it returns fields of `Machine`
    peak_bytes: float


def measured_for(graph: Graph, machine: Machine, budget_bytes: float, make_room: MakeRoom) -> Machine:
    """Return `machine` with measured speeds, if the job is large enough to repay a probe and its budget can hold one.

    Whether another job has already measured them plays no part, or the same job would get two plans.
    """
    if not machine.optional_kernels:
        return machine
    conv_flops, attention_flops = _conv_and_attention_flops(graph)
    worth_flops = _WORTH_CPU_FLOPS if machine.is_cpu else _WORTH_GPU_FLOPS
    if max(conv_flops, attention_flops) < worth_flops:
        return machine
    if machine.is_cpu:
        _keep_freed_blocks()
    measured = machine
    for wanted in _probes(machine, with_attention=attention_flops >= worth_flops):
        if wanted.peak_bytes <= budget_bytes:
            measured = _with_fields(measured, _kept_or_measured(wanted, machine, make_room))
    return measured


def _conv_and_attention_flops(graph: Graph) -> tuple[float, float]:
    """Return the FLOPs of all convolutions, and of all neighbourhood attention without its linear maps."""
    conv_flops = 0.0
    attention_flops = 0.0
    for value, op in graph.ops.items():
        if isinstance(op, Conv):
            conv_flops += op.cell_flops * math.prod(graph.sizes[value])
        elif isinstance(op, NeighbourhoodAttention):
            attention_flops += op.attending_flops * math.prod(graph.sizes[value])
    return conv_flops, attention_flops


def measure_afresh(machine: Machine) -> tuple[Machine, bool]:
    """Run all probes again. Return `machine` with the new speeds, and whether they replaced the old ones on disk.

    Raises `DisturbedError` if other programs keep the machine busy.
    """
    measured = machine
    kept = True
    for wanted in _probes(machine, with_attention=True):
        fields = _measure(wanted, machine)
        record = _record(wanted, machine)
        measured = _with_fields(measured, fields)
        try:
            with record.locked():
                record.write(fields)
        except OSError:
            kept = False
    return measured, kept


def _probes(machine: Machine, with_attention: bool) -> list[_Probe]:
    """Return the probes that can run on this machine."""
    probes = [_Probe("speeds", probe.probe, probe.peak_bytes(machine))]
    if with_attention and not machine.is_dry and attention_probe.may_try(machine):
        probes.append(_Probe("attention-speeds", attention_probe.probe, attention_probe.PEAK_BYTES))
    return probes


def _kept_or_measured(wanted: _Probe, machine: Machine, make_room: MakeRoom) -> dict[str, Any]:
    """Return a probe's results from its record, after measuring and writing them if there are none yet.

    The result is empty if they cannot be measured undisturbed or cannot be kept. Nominal speeds then apply, which
    unlike a timing are the same after a restart.
    """
    if machine.is_dry:
        return _of_a_typical_card(machine)
    record = _record(wanted, machine)
    if (fields := record.read()) is not None:
        return fields
    if time.monotonic() < _next_try.get(record.path, -math.inf):
        return {}
    try:
        with record.locked():
            # In memory that is not free, Windows would spill to RAM, and those slow figures would be kept.
            if record.read() is None and make_room(wanted.peak_bytes):
                record.write(_measure(wanted, machine))
            return record.read() or {}
    except DisturbedError as error:
        _next_try[record.path] = time.monotonic() + _SECONDS_BETWEEN_TRIES
        logging.info("Tiled Video VAE: planning with nominal speeds for now, as %s.", error)
    except OSError as error:
        logging.info("Tiled Video VAE: planning with nominal speeds, as measured ones cannot be kept: %s", error)
    except Exception as error:
        if not shortage_in(error):
            raise
    return {}


def _of_a_typical_card(machine: Machine) -> dict[str, Any]:
    """Return what the probe finds on the modelled RTX 4090 of the benchmarks. Its other speeds are the nominal ones."""
    bytes_per_second = machine.memory_bytes_per_second
    rates = {
        "library": Rate(1.5e14, bytes_per_second, 45e-6),
        "patches": Rate(1.6e14, bytes_per_second, 1e-6),
        "time Winograd": Rate(1.52e14, bytes_per_second, 260e-6),
    }
    return {"rates": rates}


def _measure(wanted: _Probe, machine: Machine) -> dict[str, Any]:
    """Run a probe under the torch settings of a real job, with its weights on the device and ready to use."""
    with own_settings(machine.device), having_cores(machine.threads):
        return wanted.measure(replace(machine, weights_resident=True, filters_channels_last=True))


def _with_fields(machine: Machine, fields: dict[str, Any]) -> Machine:
    """Return `machine` with a probe's results, whose rates are added to those that it already has."""
    rates = {name: Rate(*figures) for name, figures in fields.get("rates", {}).items()}
    return replace(replace(machine, **fields), rates={**machine.rates, **rates})


def _record(wanted: _Probe, machine: Machine) -> Record:
    """Return the record on disk that holds this probe's results for this machine.

    Machines may share a home folder, so it is named after the hardware and the libraries, not after the host.
    """
    libraries: list[Any] = [_FORMAT, [kind.name for kind in KERNELS], torch.__version__]
    if machine.device.type == "cuda":
        libraries.append(torch.backends.cudnn.version())
    if wanted.measure is attention_probe.probe:
        libraries.append(attention_probe.library_version())
    abilities = machine.native, sorted(machine.library_dims), machine.onednn, machine.fused_norm, machine.has_programs
    settings = machine.dtype, machine.threads, machine.pinned_copies
    return Record(wanted.name, (hardware_of(machine.device), libraries, abilities, settings))


def _keep_freed_blocks() -> None:
    """Make glibc keep freed blocks of up to 32 MiB, by allocating and freeing one of nearly that size.

    glibc gives back to the system whatever is freed past twice the largest block that it has seen freed, up to 32 MiB.
    A kernel's scratch would then fault in again for every chunk, which can double its time. The block is never
    touched, so it takes no memory.
    """
    np.empty(31 * MIB, dtype=np.uint8)
