"""Tensors that lie in a file, of which the system holds in RAM only as much as it has room for."""

import math
import mmap
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import psutil
import torch
from torch import Tensor

from ...errors import BudgetError
from ...notices import Notice, note
from .memory import GIB, gib_text

_SPARE_RAM_BYTES = 2 * GIB  # what a video encoder takes at 4K
_SPARE_SHARE = 0.05  # of the file's size stays free beside it, for the video that is made of it
_REMEDY = "Free some disk space, or decode straight to a video with Tiled Decode to Video."


def crowds_the_ram(size_bytes: int, room_bytes: float) -> bool:
    """Say whether a result of this size leaves too little of the free RAM for whatever takes it next."""
    return size_bytes > max(room_bytes - _SPARE_RAM_BYTES, room_bytes / 2)


def note_on(folder: Path) -> Notice:
    return note(f"RAM is too short for the frames, so they lie in a temporary file in {folder}.")


def folder_for(size_bytes: int, folders: Sequence[Path]) -> Path:
    """Return the first folder that is on a disk with room for such a file, or raise a `BudgetError`."""
    needed_bytes = size_bytes * (1 + _SPARE_SHARE)
    reasons = []
    for folder in folders:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            free_bytes = shutil.disk_usage(folder).free
        except OSError as error:
            reasons.append(f"{folder} cannot be written ({error.strerror})")
            continue
        if _is_in_ram(folder):
            reasons.append(f"{folder} is itself in RAM")
        elif free_bytes < needed_bytes:
            reasons.append(f"the disk of {folder} has only {gib_text(free_bytes)} free")
        else:
            return folder
    cause = f"The frames do not fit in RAM, and a file of them needs {gib_text(needed_bytes)}"
    raise BudgetError(f"{cause}, but {' and '.join(reasons)}.", _REMEDY)


def _is_in_ram(folder: Path) -> bool:
    path = folder.resolve()
    mounts = [each for each in psutil.disk_partitions(all=True) if path.is_relative_to(each.mountpoint)]
    if not mounts:
        return False
    mount = max(reversed(mounts), key=lambda each: len(each.mountpoint))  # a later mount hides an earlier one
    is_ram_disk = mount.device.startswith(("/dev/ram", "/dev/zram")) or "ramdisk" in mount.opts
    return is_ram_disk or mount.fstype in ("tmpfs", "ramfs", "devtmpfs")


def empty(shape: Sequence[int], dtype: torch.dtype, folder: Path) -> Tensor:
    """Allocate a tensor in a temporary file, which the system deletes when the tensor goes or the process ends."""
    size_bytes = math.prod(shape) * dtype.itemsize
    try:
        with tempfile.TemporaryFile(dir=folder, prefix="tiled_video_vae_", suffix=".frames") as file:
            # A full disk under a mapping kills the process, so the space is taken now. Windows takes it in mapping.
            if sys.platform == "linux":
                os.posix_fallocate(file.fileno(), 0, size_bytes)
            elif sys.platform != "win32":
                file.truncate(size_bytes)
            mapping = mmap.mmap(file.fileno(), size_bytes)
    except OSError as error:
        cause = f"The frames do not fit in RAM, and their {gib_text(size_bytes)} cannot be written to {folder}"
        raise BudgetError(f"{cause} ({error.strerror}).", _REMEDY) from error
    return torch.frombuffer(mapping, dtype=dtype).view(*shape)
