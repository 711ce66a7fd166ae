"""Copies between host memory and the compute device."""

import itertools
from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor

PIECE_BYTES = 8 * 2**20
STAGING_BYTES = 4 * PIECE_BYTES  # on the device, and again pinned on the host


class Courier:
    """Plain, blocking copies."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def copy(self, target: Tensor, source: Tensor) -> None:
        if source.is_meta:
            with suppress(NotImplementedError):  # a dry run has no values to bring back
                target.copy_(source)
        else:
            target.copy_(source)

    def flush(self) -> None:
        """Wait until all that was copied to the host can be read there."""

    def close(self) -> None:
        """Give back any buffers, dropping what is still on its way."""


class _Slot:
    """A staging buffer on each side of the bus."""

    def __init__(self, device: torch.device) -> None:
        self.pinned = _pinned(PIECE_BYTES)
        self.staged = torch.empty(PIECE_BYTES, dtype=torch.uint8, device=device)
        self.free = torch.cuda.Event()
        self.delivery: tuple[Tensor, Tensor] | None = None  # a host target, and the pinned piece on its way there

    def shaped_as(self, piece: Tensor) -> tuple[Tensor, Tensor]:
        """Wait for the last use, then view the pinned and the staged buffer like `piece`."""
        self.settle()
        pinned, staged = (
            side[: piece.nbytes].view(piece.dtype).view(piece.shape) for side in (self.pinned, self.staged)
        )
        return pinned, staged

    def settle(self) -> None:
        self.free.synchronize()
        if self.delivery:
            self.delivery[0].copy_(self.delivery[1])
            self.delivery = None


class StreamCourier(Courier):
    """Pinned, double-buffered copies on a side stream, so that the bus works while the GPU computes."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.main, self.side = torch.cuda.current_stream(device), torch.cuda.Stream(device)
        self.slots = [_Slot(device) for _ in range(4)]
        self.up_slots, self.down_slots = itertools.cycle((0, 1)), itertools.cycle((2, 3))
        self.side.wait_stream(self.main)  # the staged buffers' memory may still be in use by queued work

    def copy(self, target: Tensor, source: Tensor) -> None:
        if source.is_cpu and not target.is_cpu:
            self.upload(target, source)
        elif target.is_cpu and not source.is_cpu:
            self.download(target, source)
        else:
            target.copy_(source)

    def upload(self, target: Tensor, source: Tensor) -> None:
        for slot in self.slots:
            if slot.delivery and _same_storage(slot.delivery[0], source):
                slot.settle()
        for device_piece, host_piece in _pieces(target, source):
            slot = self.slots[next(self.up_slots)]
            pinned, staged = slot.shaped_as(device_piece)
            pinned.copy_(host_piece)
            with torch.cuda.stream(self.side):
                staged.copy_(pinned, non_blocking=True)
            self.main.wait_stream(self.side)
            device_piece.copy_(staged)
            slot.free.record(self.main)

    def download(self, target: Tensor, source: Tensor) -> None:
        for device_piece, host_piece in _pieces(source, target):
            slot = self.slots[next(self.down_slots)]
            pinned, staged = slot.shaped_as(device_piece)
            staged.copy_(device_piece)
            self.side.wait_stream(self.main)
            with torch.cuda.stream(self.side):
                pinned.copy_(staged, non_blocking=True)
            slot.free.record(self.side)
            slot.delivery = (host_piece, pinned)

    def flush(self) -> None:
        for slot in self.slots:
            slot.settle()

    def close(self) -> None:
        self.main.wait_stream(self.side)  # before torch hands the staged buffers to other work
        self.slots.clear()


def courier_for(device: torch.device) -> Courier:
    return StreamCourier(device) if device.type == "cuda" else Courier(device)


def _pinned(size_bytes: int) -> Tensor:
    try:
        return torch.empty(size_bytes, dtype=torch.uint8, pin_memory=True)
    except RuntimeError:  # no pinned memory is left: the copies then block, and are still right
        return torch.empty(size_bytes, dtype=torch.uint8)


def _same_storage(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def _pieces(on_device: Tensor, on_host: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Matching views, each small enough for a slot."""
    if on_device.nbytes <= PIECE_BYTES:
        yield on_device, on_host
    elif rows := PIECE_BYTES // on_device[0].nbytes:
        yield from zip(on_device.split(rows), on_host.split(rows), strict=True)
    else:
        for device_row, host_row in zip(on_device, on_host, strict=True):
            yield from _pieces(device_row, host_row)
