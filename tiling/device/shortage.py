"""Telling from an error which memory ran out."""

from enum import Enum, auto

import torch

from ...errors import BudgetError, TiledVAEError


class Shortage(Enum):
    """The kind of memory that ran out."""

    HOST = auto()
    DEVICE = auto()
    SUSPECTED = auto()  # a GPU's library failed in a way that a lack of workspace often causes


class DeviceFullError(BudgetError, torch.cuda.OutOfMemoryError):
    """The device's memory ran out. It is also torch's own error for that, which makes ComfyUI unload its models."""


# Most shortages arrive as a plain RuntimeError, so they are recognised by these parts of its message.
_TEXTS = {
    Shortage.HOST: ("defaultcpuallocator", "cannot allocate memory", "bad_alloc", "bad allocation", "cudahostalloc"),
    Shortage.DEVICE: ("out of memory", "not enough memory", "alloc_failed", "allocation_failed", "allocfailed"),
    Shortage.SUSPECTED: (
        "unable to find an engine",
        "unable to find a valid cudnn algorithm",
        "cudnn_status_internal_error",
        "cudnn_status_execution_failed",
        "cudnn_status_not_supported",
        "miopenstatusinternalerror",
    ),
}


def shortage_in(error: BaseException) -> Shortage | None:
    """Return the kind of memory that this error says ran out, or None if it is about something else."""
    if isinstance(error, MemoryError):
        return Shortage.HOST
    if isinstance(error, TiledVAEError) or not isinstance(error, RuntimeError):
        return None
    message = str(error).lower()
    for shortage, texts in _TEXTS.items():
        if any(text in message for text in texts):
            return shortage
    return Shortage.DEVICE if isinstance(error, torch.cuda.OutOfMemoryError) else None
