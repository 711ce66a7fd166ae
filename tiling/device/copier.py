"""Copies between host memory and the compute device."""

import itertools
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from .machine import Machine
from .threads import submitted

PIECE_BYTES = 4 * 2**20
_STAGING_BUFFERS = 3  # for each direction
_PINNED_BUFFERS = 32  # pinned buffers, which both directions share
STAGING_BYTES = 2 * _STAGING_BUFFERS * PIECE_BYTES  # on the device
PINNED_BYTES = _PINNED_BUFFERS * PIECE_BYTES  # on the host: Python waits for the GPU only when it is this far ahead


class Copier:
    """Makes plain, blocking copies between the host and a device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Copy `source` to `target`, each of which may be on the host or on the device."""
        if source.is_cpu and not target.is_cpu:
            self.upload(target, source)
        elif target.is_cpu and not source.is_cpu:
            self.download(target, source)
        else:
            target.copy_(source)

    def upload(self, target: Tensor, source: Tensor) -> None:
        """Copy from the host to the device. `source` may be written to as soon as this returns."""
        target.copy_(source)

    def download(self, target: Tensor, source: Tensor) -> None:
        """Copy from the device to the host. `target` may be uploaded at once, but read only after `flush`."""
        try:
            target.copy_(source)
        except NotImplementedError:
            if not source.is_meta:  # a dry run has no values to bring back
                raise

    def flush(self) -> None:
        """Wait until all that was copied to the host can be read there."""

    def close(self) -> None:
        """Give back any buffers, once nothing uses them. What is still on its way may never arrive."""


class _StagingBuffer:
    """A contiguous buffer on the device, which the bus can read or write in one go."""

    def __init__(self, device: torch.device) -> None:
        self.bytes = torch.empty(PIECE_BYTES, dtype=torch.uint8, device=device)
        self.free = torch.cuda.Event()  # its contents have been read, so it may be written again


class _Download(NamedTuple):
    """A piece that is on its way through a pinned buffer to its target."""

    target_address: int  # of the target's storage
    arrival: Future[None]


class _PinnedBuffer:
    """A buffer in pinned host memory, which is allocated at its first use."""

    def __init__(self) -> None:
        self.bytes: Tensor | None = None
        self.transferred = torch.cuda.Event(blocking=True)  # the bus is done with it. A thread sleeps until then
        self.pending: _Download | None = None

    def acquire(self, like: Tensor) -> Tensor:
        """Wait until the buffer is free, and return a view of it with the shape and dtype of `like`."""
        self.finish()
        if self.bytes is None:
            self.bytes = allocate_pinned(PIECE_BYTES)
        return _view_like(self.bytes, like)

    def finish(self) -> None:
        """Wait for the buffer's last transfer and, if that was a download, until the piece is in its target."""
        self.transferred.synchronize()
        if self.pending:
            self.pending.arrival.result()
            self.pending = None

    def unload(self, pinned: Tensor, target: Tensor) -> None:
        """Wait for a download into `pinned`, and copy it to its target. This runs on the copier's own thread."""
        self.transferred.synchronize()
        with torch.inference_mode():  # each thread has its own mode, and this one may write to any tensor
            target.copy_(pinned)


class StreamCopier(Copier):
    """Copies on a CUDA stream for each direction, so that the bus works while the GPU computes.

    A tensor travels in pieces, each through a pinned buffer on the host and a staging buffer on the device. A thread
    of its own takes downloads out of the pinned buffers. The first write to a result is slower than the bus, and the
    GPU would run out of work if the launching thread did it.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.main_stream = torch.cuda.current_stream(device)
        self.upload_stream = torch.cuda.Stream(device)
        self.download_stream = torch.cuda.Stream(device)
        self.unloader = ThreadPoolExecutor(1, "tiled-video-vae", torch.cuda.set_device, (self.main_stream.device,))
        self.staging_buffers = [_StagingBuffer(device) for _ in range(2 * _STAGING_BUFFERS)]
        self.pinned_buffers = [_PinnedBuffer() for _ in range(_PINNED_BUFFERS)]
        # Uploads take turns in the first half of the staging buffers, and downloads in the second.
        self._upload_indices = itertools.cycle(range(_STAGING_BUFFERS))
        self._download_indices = itertools.cycle(range(_STAGING_BUFFERS, 2 * _STAGING_BUFFERS))
        # The staging buffers' memory may still be in use by queued work.
        self.upload_stream.wait_stream(self.main_stream)

    def _next_pinned_buffer(self) -> _PinnedBuffer:
        """Return the pinned buffer that was used longest ago, and move it to the end of the queue."""
        oldest = self.pinned_buffers.pop(0)
        self.pinned_buffers.append(oldest)
        return oldest

    def _finish_downloads_to(self, tensor: Tensor) -> None:
        """Finish the pending downloads whose targets share this tensor's storage."""
        address = tensor.untyped_storage().data_ptr()
        for buffer in self.pinned_buffers:
            if buffer.pending and buffer.pending.target_address == address:
                buffer.finish()

    def upload(self, target: Tensor, source: Tensor) -> None:
        self._finish_downloads_to(source)
        for device_piece, host_piece in _pieces(target, source):
            pinned_buffer = self._next_pinned_buffer()
            staging_buffer = self.staging_buffers[next(self._upload_indices)]
            pinned = pinned_buffer.acquire(device_piece)
            staged = _view_like(staging_buffer.bytes, device_piece)

            pinned.copy_(host_piece)
            self.upload_stream.wait_event(staging_buffer.free)
            with torch.cuda.stream(self.upload_stream):
                staged.copy_(pinned, non_blocking=True)
            pinned_buffer.transferred.record(self.upload_stream)
            self.main_stream.wait_event(pinned_buffer.transferred)
            device_piece.copy_(staged)
            staging_buffer.free.record(self.main_stream)

    def download(self, target: Tensor, source: Tensor) -> None:
        for device_piece, host_piece in _pieces(source, target):
            pinned_buffer = self._next_pinned_buffer()
            staging_buffer = self.staging_buffers[next(self._download_indices)]
            pinned = pinned_buffer.acquire(device_piece)
            staged = _view_like(staging_buffer.bytes, device_piece)

            self.main_stream.wait_event(staging_buffer.free)
            staged.copy_(device_piece)
            self.download_stream.wait_stream(self.main_stream)
            with torch.cuda.stream(self.download_stream):
                pinned.copy_(staged, non_blocking=True)
            staging_buffer.free.record(self.download_stream)
            pinned_buffer.transferred.record(self.download_stream)
            arrival = submitted(self.unloader, pinned_buffer.unload, pinned, host_piece)
            pinned_buffer.pending = _Download(target.untyped_storage().data_ptr(), arrival)

    def flush(self) -> None:
        for buffer in self.pinned_buffers:
            if buffer.pending:
                buffer.finish()

    def close(self) -> None:
        self.unloader.shutdown(cancel_futures=True)
        # Transfers must end before torch hands the staging buffers' memory to other work. It sees to that by itself
        # for the pinned ones.
        self.main_stream.wait_stream(self.upload_stream)
        self.main_stream.wait_stream(self.download_stream)
        self.staging_buffers.clear()
        self.pinned_buffers.clear()


def copier_for(machine: Machine) -> Copier:
    """Return a copier that uses CUDA streams where the machine allows pinned copies, and a blocking one elsewhere."""
    if machine.pinned_copies and not machine.is_dry:
        return StreamCopier(machine.device)
    return Copier(machine.device)


def allocate_pinned(size_bytes: int) -> Tensor:
    """Return so many bytes of pinned host memory, or of ordinary memory if there is no more."""
    try:
        return torch.empty(size_bytes, dtype=torch.uint8, pin_memory=True)
    except RuntimeError:  # the copies then block, and are still right
        return torch.empty(size_bytes, dtype=torch.uint8)


def _view_like(buffer: Tensor, like: Tensor) -> Tensor:
    """View the start of a buffer of bytes with the dtype and shape of `like`."""
    return buffer[: like.nbytes].view(like.dtype).view(like.shape)


def _pieces(on_device: Tensor, on_host: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield matching views of the two tensors, each small enough for a staging buffer."""
    if on_device.nbytes <= PIECE_BYTES:
        yield on_device, on_host
        return
    rows_per_piece = PIECE_BYTES // on_device[0].nbytes
    if rows_per_piece > 0:
        yield from zip(on_device.split(rows_per_piece), on_host.split(rows_per_piece), strict=True)
    else:
        for device_row, host_row in zip(on_device, on_host, strict=True):
            yield from _pieces(device_row, host_row)
