"""Which speeds a job is planned with. They are measured once for a machine and kept, because plans follow them."""

import logging
import math
import os
import platform
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from ..device.abilities import own_settings
from ..device.machine import MIB, Machine, Rate
from ..device.records import Record
from ..device.shortage import shortage_in
from ..graph.graph import Graph
from ..graph.ops.conv import Conv
from ..graph.ops.transformer import NeighbourhoodAttention
from . import KERNELS, attention_probe, probe

_FORMAT = 1  # raise it when a change to a kernel, its costs or a probe outdates the figures that users have kept
_WORTH_CPU_FLOPS, _WORTH_GPU_FLOPS = 2e11, 2e13  # a smaller job would not repay a probe

MakeRoom = Callable[[float], bool]  # tries to free so many bytes on the device, and tells whether they now are free


class _Probe(NamedTuple):
    name: str
    measure: Callable[[Machine], dict[str, Any]]  # gives fields of `Machine`
    peak_bytes: float


def measured_for(graph: Graph, machine: Machine, budget_bytes: float, make_room: MakeRoom) -> Machine:
    """`machine` with measured speeds, if the job is large enough to repay a probe and its budget could hold one.

    Whether another job has already measured them plays no part, or the same job would get two plans.
    """
    if machine.device.type == "meta" or not machine.optional_kernels:
        return machine
    conv_flops = attention_flops = 0.0
    for value, op in graph.ops.items():
        if isinstance(op, Conv):
            conv_flops += op.cell_flops * math.prod(graph.sizes[value])
        elif isinstance(op, NeighbourhoodAttention):
            attention_flops += op.attending_flops * math.prod(graph.sizes[value])
    worth_flops = _WORTH_CPU_FLOPS if machine.is_cpu else _WORTH_GPU_FLOPS
    if max(conv_flops, attention_flops) < worth_flops:
        return machine
    if machine.is_cpu:
        _keep_freed_blocks()
    measured = machine
    for each in _probes(machine, with_attention=attention_flops >= worth_flops):
        if each.peak_bytes <= budget_bytes:
            measured = _with_fields(measured, _kept_or_measured(each, machine, make_room))
    return measured


def measure_afresh(machine: Machine) -> tuple[Machine, bool]:
    """`machine` with new measurements, and whether those could be kept in place of the old ones."""
    measured, kept = machine, True
    for each in _probes(machine, with_attention=True):
        fields, record = _measure(each, machine), _record(each, machine)
        measured = _with_fields(measured, fields)
        try:
            with record.locked():
                record.write(fields)
        except OSError:
            kept = False
    return measured, kept


def _probes(machine: Machine, with_attention: bool) -> list[_Probe]:
    probes = [_Probe("speeds", probe.probe, probe.peak_bytes(machine))]
    if with_attention and attention_probe.may_try(machine):
        probes.append(_Probe("attention-speeds", attention_probe.probe, attention_probe.PEAK_BYTES))
    return probes


def _kept_or_measured(wanted: _Probe, machine: Machine, make_room: MakeRoom) -> dict[str, Any]:
    """Empty where nothing can be measured or kept. Nominal speeds, unlike a timing, are the same after a restart."""
    record = _record(wanted, machine)
    if (fields := record.read()) is not None:
        return fields
    try:
        with record.locked():
            # In memory that is not free, Windows would spill to RAM, and those slow figures would be kept.
            if record.read() is None and make_room(wanted.peak_bytes):
                record.write(_measure(wanted, machine))
            return record.read() or {}
    except OSError as error:
        logging.info("Tiled Video VAE: planning with nominal speeds, as measured ones cannot be kept: %s", error)
    except Exception as error:
        if not shortage_in(error):
            raise
    return {}


def _measure(wanted: _Probe, machine: Machine) -> dict[str, Any]:
    with own_settings(machine.device):
        return wanted.measure(replace(machine, weights_resident=True))


def _with_fields(machine: Machine, fields: dict[str, Any]) -> Machine:
    rates = {name: Rate(*figures) for name, figures in fields.get("rates", {}).items()}
    return replace(replace(machine, **fields), rates={**machine.rates, **rates})


def _record(wanted: _Probe, machine: Machine) -> Record:
    """Machines may share a home folder, so it is named after the hardware and the libraries, not after the host."""
    hardware: list[Any] = [platform.machine(), torch.backends.cpu.get_cpu_capability(), os.cpu_count()]
    libraries: list[Any] = [_FORMAT, [kind.name for kind in KERNELS], torch.__version__]
    if machine.device.type in ("cuda", "xpu"):
        hardware.append(getattr(torch, machine.device.type).get_device_name(machine.device))
        libraries.append(torch.backends.cudnn.version())
    if wanted.measure is attention_probe.probe:
        libraries.append(attention_probe.library_version())
    abilities = machine.native, sorted(machine.library_dims), machine.onednn, machine.fused_norm, machine.triton
    return Record(wanted.name, (hardware, libraries, machine.device.type, machine.dtype, machine.threads, abilities))


def _keep_freed_blocks() -> None:
    """glibc gives back to the system whatever is freed past twice the largest block that it has seen freed, up to
    32 MiB. A kernel's scratch would then fault in again for every chunk, which can double its time. So show it a
    block of that size, which is never touched and so takes no memory."""
    np.empty(31 * MIB, dtype=np.uint8)
