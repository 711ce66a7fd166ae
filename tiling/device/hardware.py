"""Telling one computer's hardware from another's, since they may share a home folder."""

import os
import platform
import sys
from pathlib import Path

import torch

# The lines of /proc/cpuinfo that name a processor, on x86 and on Arm.
_PROCESSOR_FACTS = ("model name", "cpu family", "model", "CPU implementer", "CPU part")


def processor() -> str:
    """Return a description that differs between models of processor. `platform` has one only on Windows."""
    if sys.platform == "darwin":
        return platform.version().rpartition("/")[2]  # the kernel's build is named after the chip
    if sys.platform != "linux":
        return platform.processor()
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text("utf-8").splitlines())
    facts = {key.strip(): value.strip() for key, _, value in lines}
    return ", ".join(f"{key} {facts[key]}" for key in _PROCESSOR_FACTS if key in facts).removeprefix("model name ")


def hardware_of(device: torch.device) -> list[object]:
    """Return what a job's speed depends on: the processor, which also launches a GPU's work, and the GPU."""
    facts: list[object] = [processor(), torch.backends.cpu.get_cpu_capability(), os.cpu_count(), device.type]
    if device.type in ("cuda", "xpu"):
        facts.append(getattr(torch, device.type).get_device_name(device))
    return facts
