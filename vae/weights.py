"""The tensors of one VAE.

They may be our own copies, or those of another program, such as diffusers. A job treats both alike: it looks where they
lie and in what order, and its plan pays for any uploading, casting or transposing.
"""

import hashlib
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from ..tiling.graph.ops.conv import channels_last
from ..tiling.kernels.prepared import PreparedStore

_ROW_BYTES = 8 * 1021  # an odd count of integers, so that the same change to each of them never adds up to nothing


class _Branch(nn.Module):
    """An inner node of the tree of weights."""

    def __getitem__(self, number: int) -> nn.Module:
        """Return a numbered child, because other packs read `decoder[1].weight` as they would from a `Sequential`."""
        return self.get_submodule(str(number))


class Weights(nn.Module):
    """A tree of modules under the original tensor names, so that ComfyUI can move it, measure it and save it."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.prepared = PreparedStore()
        self._checksum_when_prepared = ""
        self._owners: dict[str, tuple[nn.Module, str]] = {}
        for name, tensor in tensors.items():
            *path, leaf = name.split(".")
            owner: nn.Module = self
            for part in path:
                if part not in owner._modules:
                    owner.add_module(part, _Branch())
                owner = owner.get_submodule(part)
            owner.register_parameter(leaf, nn.Parameter(tensor, requires_grad=False))
            self._owners[name] = owner, leaf

    def tensor(self, name: str) -> Tensor:
        owner, leaf = self._owners[name]
        return getattr(owner, leaf).data

    def drop_stale_preparations(self) -> None:
        """Drop the prepared weights if the weights have changed since this was last called."""
        current = checksum(map(self.tensor, self._owners))
        if current != self._checksum_when_prepared:
            self._checksum_when_prepared = current
            self.prepared.clear()

    def in_memory_order(self) -> list[Tensor]:
        """Return the tensors with the channels of filters last, as they are stored, so that flattening copies none."""
        return [tensor.movedim(1, -1) if tensor.ndim >= 4 else tensor for tensor in self.parameters()]

    def are_resident(self, device: torch.device, dtype: torch.dtype) -> bool:
        """Say whether kernels can read the matrices where they lie. If not, each is uploaded or cast at every use."""
        return all(_is_on(matrix, device) and matrix.dtype == dtype for matrix in self._real_tensors(least_axes=2))

    @property
    def have_channels_last(self) -> bool:
        """Whether the filters lie as `own_copy` lays them out. Those that another program lends us seldom do."""
        return all(filters.movedim(1, -1).is_contiguous() for filters in self._real_tensors(least_axes=4))

    def _real_tensors(self, least_axes: int) -> list[Tensor]:
        return [tensor for tensor in self.parameters() if tensor.ndim >= least_axes and not tensor.is_meta]

    def plain_tensors(self) -> dict[str, Tensor]:
        """Return the tensors by name, in host memory and in the memory order that files use."""
        tensors = {name: self.tensor(name) for name in self._owners}
        return {name: (tensor if tensor.is_meta else tensor.cpu()).contiguous() for name, tensor in tensors.items()}


def _is_on(tensor: Tensor, device: torch.device) -> bool:
    found = tensor.device
    return found.type == device.type and (found.type == "cpu" or device.index in (None, found.index))


def own_copy(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return a copy that shares nothing with the file or ComfyUI's model. Filters are stored with channels last."""
    like = torch.empty(tensor.shape, device="meta")
    strides = (channels_last(like) if like.ndim >= 4 else like).stride()
    return torch.empty_strided(tensor.shape, strides, device=device, dtype=dtype).copy_(tensor.detach())


def fingerprint(tensors: Iterable[Tensor]) -> str:
    """Return a digest of the tensors' values, to name stored work by. Its value must not change."""
    digest = hashlib.sha256()
    for tensor in tensors:
        if not tensor.is_meta:
            digest.update(tensor.detach().reshape(-1).cpu().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def checksum(tensors: Iterable[Tensor], dtype: torch.dtype | None = None) -> str:
    """Return a text that changes with the values of these tensors in `dtype`, however they were changed.

    It reads every value, since torch's version counters miss a change through `.data`. To do so at the speed of memory
    and on any device, it takes a tensor's bytes as a table of integers, and digests only its rows' and columns' sums.
    So it misses only changes that cancel in each row and in each column that they touch.
    """
    digest = hashlib.sha256()
    for tensor in tensors:
        if tensor.is_meta:
            continue
        in_memory_order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        data = tensor.detach().permute(in_memory_order).reshape(-1).to(dtype).contiguous().view(torch.uint8)
        start = min(len(data), -data.storage_offset() % 8)
        stop = start + (len(data) - start) // _ROW_BYTES * _ROW_BYTES
        parts = [data[:start], data[stop:]]
        if stop > start:
            table = data[start:stop].view(torch.int64).view(-1, _ROW_BYTES // 8)
            parts += [table.sum(axis).view(torch.uint8) for axis in (0, 1)]
        digest.update(torch.cat(parts).cpu().numpy().data)
    return digest.hexdigest()
