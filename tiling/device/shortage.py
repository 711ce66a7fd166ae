"""Telling from an error which memory ran out."""

from enum import Enum, auto

import torch

from ...errors import BudgetError, TiledVAEError


class Shortage(Enum):
    HOST = auto()
    DEVICE = auto()
    SUSPECTED = auto()  # a GPU's library failed in a way that a lack of workspace often causes


class DeviceFullError(BudgetError, torch.cuda.OutOfMemoryError):
    """Also torch's own kind, which is what makes ComfyUI unload its models."""


_TEXTS = {  # most arrive as a plain RuntimeError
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
    if isinstance(error, MemoryError):
        return Shortage.HOST
    if isinstance(error, TiledVAEError) or not isinstance(error, RuntimeError):
        return None
    found = (kind for kind, texts in _TEXTS.items() if any(text in str(error).lower() for text in texts))
    return next(found, Shortage.DEVICE if isinstance(error, torch.cuda.OutOfMemoryError) else None)
