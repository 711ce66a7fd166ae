"""Counting what any torch code does: memory, FLOPs, kernel launches and transfers. It works on `meta` too."""

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_SAME_FLOPS = {aten.baddbmm_: aten.baddbmm, aten.addmm_: aten.addmm}
_NO_KERNEL = {aten.empty, aten.new_empty, aten.empty_like, aten.empty_strided, aten._unsafe_view}


class Counter(TorchDispatchMode):
    """`peak_bytes` is the most that tensors created on `device` inside the `with` block held at once.

    Workspace that a kernel takes and frees inside one operation is not seen, nor are oneDNN's packed filters.
    """

    def __init__(self, device: torch.device | str) -> None:
        super().__init__()
        self.device_type = torch.device(device).type
        self.live_bytes = self.peak_bytes = self.flops = self.launches = self.transferred_bytes = 0
        self.attention_flops = 0  # the part of `flops` in fused attention
        self.most_elements = 0  # of any one of those tensors
        self.conv_shapes: set[Any] = set()  # a library plans or compiles each
        self._storages: set[int] = set()
        self._dry_results: dict[Any, Any] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE):
            # Under inference mode these arrive whole. `decompose` would prefer Python versions that eager never runs.
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        if func.is_view:
            return func(*args, **kwargs)

        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        result = self._call(func, args, kwargs, inputs)
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        here = [tensor for tensor in inputs + outputs if tensor.device.type == self.device_type]
        if here and func.overloadpacket not in _NO_KERNEL:
            self.launches += 1
        if func.overloadpacket in (aten.copy_, aten._to_copy) and 0 < len(here) < len(inputs + outputs):
            self.transferred_bytes += here[0].nbytes
        if "convolution" in func.name() and "reorder" not in func.name():
            self.conv_shapes.add((args[0].shape, args[1].shape))
            self.flops += 2 * result.numel() * math.prod(args[1].shape[1:])
        elif "scaled_dot_product" in func.name():  # torch's table lacks the CPU's
            flops = 4 * args[0].numel() * args[1].shape[-2]
            self.flops, self.attention_flops = self.flops + flops, self.attention_flops + flops
        elif formula := flop_registry.get(_SAME_FLOPS.get(func.overloadpacket, func.overloadpacket)):
            self.flops += formula(*args, out_val=result, **kwargs)

        old = {id(tensor.untyped_storage()) for tensor in inputs if not tensor.is_mkldnn}
        for tensor in (tensor for tensor in outputs if not tensor.is_mkldnn):
            storage = tensor.untyped_storage()
            if tensor.device.type == self.device_type and id(storage) not in old and id(storage) not in self._storages:
                self._storages.add(id(storage))
                self.live_bytes += storage.nbytes()
                self.most_elements = max(self.most_elements, tensor.numel())
                weakref.finalize(storage, self._release, id(storage), storage.nbytes())
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        return result

    def _release(self, key: int, size_bytes: int) -> None:
        self._storages.discard(key)
        self.live_bytes -= size_bytes

    def _call(self, func: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        if not any(tensor.is_meta for tensor in inputs):
            return func(*args, **kwargs)
        # There are no values to bring back from a dry run.
        if func is aten.copy_.default:
            torch.broadcast_shapes(args[0].shape, args[1].shape)
            return args[0]
        if func is aten._to_copy.default and kwargs.get("device", args[0].device).type != "meta":
            return torch.empty(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype), device=kwargs["device"])
        # Meta kernels are slow Python, and tiles repeat the same few shapes.
        key = (func, _signature(args), _signature(tuple(kwargs.items())))
        if key in self._dry_results:
            return self._dry_results[key](inputs)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            self._dry_results[key] = _replay(result, inputs)
        return result


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else value


def _replay(result: Tensor, inputs: list[Tensor]) -> Callable[[list[Tensor]], Tensor]:
    shape, stride, dtype = result.shape, result.stride(), result.dtype
    for place, tensor in enumerate(inputs):
        if tensor is result:
            return lambda inputs: inputs[place]
        if tensor.untyped_storage() is result.untyped_storage():
            return lambda inputs: inputs[place].as_strided(shape, stride)
    return lambda _: torch.empty_strided(shape, stride, dtype=dtype, device="meta")
