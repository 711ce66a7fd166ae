"""The loaded tensors of one VAE."""

import hashlib
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from ..tiling.graph.ops.conv import channels_last
from ..tiling.kernels.prepared import PreparedStore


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

    def in_memory_order(self) -> list[Tensor]:
        """Return the tensors with the channels of filters last, as they are stored, so that flattening copies none."""
        return [tensor.movedim(1, -1) if tensor.ndim >= 4 else tensor for tensor in self.parameters()]

    def are_on(self, device: torch.device) -> bool:
        """Say whether the weights are on this device, judging by the largest tensor."""
        found = max(self.parameters(), key=Tensor.numel).device
        return found.type == device.type and (found.type == "cpu" or device.index in (None, found.index))

    def plain_tensors(self) -> dict[str, Tensor]:
        """Return the tensors by name, in host memory and in the memory order that files use."""
        tensors = {name: self.tensor(name) for name in self._owners}
        return {name: (tensor if tensor.is_meta else tensor.cpu()).contiguous() for name, tensor in tensors.items()}


def own_copy(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return a copy that shares nothing with the file or ComfyUI's model. Filters are stored with channels last."""
    like = torch.empty(tensor.shape, device="meta")
    strides = (channels_last(like) if like.ndim >= 4 else like).stride()
    return torch.empty_strided(tensor.shape, strides, device=device, dtype=dtype).copy_(tensor.detach())


def fingerprint(tensors: Iterable[Tensor], dtype: torch.dtype | None = None, sampled: bool = False) -> str:
    """Return a digest of the tensors' values in `dtype`, whatever device they are on.

    With `sampled`, only a few hundred values of each large tensor are read. A merge or a LoRA still changes that.
    """
    digest = hashlib.sha256()
    for tensor in tensors:
        if tensor.is_meta:
            continue
        values = tensor.detach().reshape(-1)
        if sampled and len(values) > 4096:
            odd_step = len(values) // 256 | 1
            values = values[::odd_step]
        digest.update(values.to("cpu", dtype).contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()
