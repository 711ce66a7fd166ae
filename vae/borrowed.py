"""A VAE whose weights belong to another program, and stay where that keeps them, in its dtype and its memory order."""

from dataclasses import replace

from ..tiling.device.machine import Machine
from .job import Compute
from .video_vae import VideoVAE


class _BorrowingCompute(Compute):
    def machine(self) -> Machine:
        """Return a machine whose plans count what it takes to upload, cast and transpose the weights."""
        matrices = [tensor for tensor in self.weights.parameters() if tensor.ndim > 1 and not tensor.is_meta]
        resident = all(tensor.device == self.device and tensor.dtype == self.dtype for tensor in matrices)
        return replace(super().machine(), weights_resident=resident, filters_channels_last=False)


class BorrowingVAE(VideoVAE):
    @property
    def _compute(self) -> Compute:
        return _BorrowingCompute(*super()._compute)
