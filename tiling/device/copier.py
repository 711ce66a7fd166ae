"""Copies between host memory and the compute device."""

import itertools
from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor

from .machine import Machine

PIECE_BYTES = 4 * 2**20
_STAGING_BUFFERS, _PINNED = 3, 32
STAGING_BYTES = 2 * _STAGING_BUFFERS * PIECE_BYTES  # on the device
PINNED_BYTES = _PINNED * PIECE_BYTES  # on the host: Python waits for the GPU only when it is this far ahead


class Copier:
    """Plain, blocking copies."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Between any two places."""
        if source.is_cpu and not target.is_cpu:
            self.upload(target, source)
        elif target.is_cpu and not source.is_cpu:
            self.download(target, source)
        else:
            target.copy_(source)

    def upload(self, target: Tensor, source: Tensor) -> None:
        """`source` may be written to as soon as this returns."""
        target.copy_(source)

    def download(self, target: Tensor, source: Tensor) -> None:
        """`target` may be uploaded at once, but read only after `flush`."""
        with suppress(*[NotImplementedError] * source.is_meta):  # a dry run has no values to bring back
            target.copy_(source)

    def flush(self) -> None:
        """Wait until all that was copied to the host can be read there."""

    def close(self) -> None:
        """Give back any buffers, dropping what is still on its way."""


class _StagingBuffer:
    """A contiguous buffer on the device, which the bus can read or write in one go."""

    def __init__(self, device: torch.device) -> None:
        self.bytes, self.free = torch.empty(PIECE_BYTES, dtype=torch.uint8, device=device), torch.cuda.Event()


class _Pinned:
    def __init__(self) -> None:
        self.bytes: Tensor | None = None
        self.crossed = torch.cuda.Event()  # the bus is done with it
        self.delivery: tuple[Tensor, Tensor] | None = None  # a host target, and the pinned piece on its way there

    def take(self, like: Tensor) -> Tensor:
        self.settle()
        if self.bytes is None:
            self.bytes = _pinned(PIECE_BYTES)
        return _shaped(self.bytes, like)

    def settle(self) -> None:
        self.crossed.synchronize()
        if self.delivery:
            self.delivery[0].copy_(self.delivery[1])
            self.delivery = None


class StreamCopier(Copier):
    """Pinned copies on a side stream for each direction, so that the bus works while the GPU computes."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.main = torch.cuda.current_stream(device)
        self.up, self.down = torch.cuda.Stream(device), torch.cuda.Stream(device)
        self.staging_buffers, self.pinned = (
            [_StagingBuffer(device) for _ in range(2 * _STAGING_BUFFERS)],
            [_Pinned() for _ in range(_PINNED)],
        )
        self.up_turns, self.down_turns = (
            itertools.cycle(range(_STAGING_BUFFERS)),
            itertools.cycle(range(_STAGING_BUFFERS, 2 * _STAGING_BUFFERS)),
        )
        self.up.wait_stream(self.main)  # the staging_buffers' memory may still be in use by queued work

    def _oldest_pinned(self) -> _Pinned:
        self.pinned.append(self.pinned.pop(0))
        return self.pinned[-1]

    def upload(self, target: Tensor, source: Tensor) -> None:
        address = source.untyped_storage().data_ptr()
        for slot in self.pinned:
            if slot.delivery and slot.delivery[0].untyped_storage().data_ptr() == address:
                slot.settle()
        for device_piece, host_piece in _pieces(target, source):
            slot, staging = self._oldest_pinned(), self.staging_buffers[next(self.up_turns)]
            pinned, staged = slot.take(device_piece), _shaped(staging.bytes, device_piece)
            pinned.copy_(host_piece)
            self.up.wait_event(staging.free)
            with torch.cuda.stream(self.up):
                staged.copy_(pinned, non_blocking=True)
            slot.crossed.record(self.up)
            self.main.wait_event(slot.crossed)
            device_piece.copy_(staged)
            staging.free.record(self.main)

    def download(self, target: Tensor, source: Tensor) -> None:
        for device_piece, host_piece in _pieces(source, target):
            slot, staging = self._oldest_pinned(), self.staging_buffers[next(self.down_turns)]
            pinned, staged = slot.take(device_piece), _shaped(staging.bytes, device_piece)
            self.main.wait_event(staging.free)
            staged.copy_(device_piece)
            self.down.wait_stream(self.main)
            with torch.cuda.stream(self.down):
                pinned.copy_(staged, non_blocking=True)
            staging.free.record(self.down)
            slot.crossed.record(self.down)
            slot.delivery = host_piece, pinned

    def flush(self) -> None:
        for slot in self.pinned:
            if slot.delivery:
                slot.settle()

    def close(self) -> None:
        self.main.wait_stream(self.up)  # before torch hands the staging_buffers to other work
        self.staging_buffers.clear()
        self.pinned.clear()


def copier_for(machine: Machine) -> Copier:
    return (StreamCopier if machine.pinned_copies else Copier)(machine.device)


def _pinned(size_bytes: int) -> Tensor:
    try:
        return torch.empty(size_bytes, dtype=torch.uint8, pin_memory=True)
    except RuntimeError:  # no pinned memory is left: the copies then block, and are still right
        return torch.empty(size_bytes, dtype=torch.uint8)


def _shaped(buffer: Tensor, like: Tensor) -> Tensor:
    return buffer[: like.nbytes].view(like.dtype).view(like.shape)


def _pieces(on_device: Tensor, on_host: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Matching views, each small enough for a staging."""
    if on_device.nbytes <= PIECE_BYTES:
        yield on_device, on_host
    elif rows := PIECE_BYTES // on_device[0].nbytes:
        yield from zip(on_device.split(rows), on_host.split(rows), strict=True)
    else:
        for device_row, host_row in zip(on_device, on_host, strict=True):
            yield from _pieces(device_row, host_row)
