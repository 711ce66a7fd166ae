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
    """Counts the memory, FLOPs, launches and transfers of the torch calls inside its `with` block.

    `peak_bytes` is the most that tensors created on `device` inside the block held at once. Workspace that a kernel
    takes and frees inside one operation is not seen, nor are oneDNN's packed filters.
    """

    def __init__(self, device: torch.device | str) -> None:
        super().__init__()
        self.device_type = torch.device(device).type
        self.live_bytes = 0
        self.peak_bytes = 0
        self.launches = 0
        self.transferred_bytes = 0
        self.flops = 0
        self.attention_flops = 0  # the part of `flops` in fused attention
        self.most_elements = 0  # in any one tensor that was created on the device
        self.conv_shapes: set[Any] = set()  # a library plans or compiles each
        self._storages: set[int] = set()  # the ids of those that `live_bytes` counts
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
        self._count(func, args, kwargs, result, inputs, outputs)
        return result

    def _count(
        self, func: Any, args: Any, kwargs: Any, result: Any, inputs: list[Tensor], outputs: list[Tensor]
    ) -> None:
        """Count one operation that has just run. `inputs` and `outputs` are the tensors among its other arguments."""
        self._count_launch_and_transfer(func, inputs + outputs)
        self._count_flops(func, args, kwargs, result)
        self._count_new_storages(inputs, outputs)

    def _count_launch_and_transfer(self, func: Any, tensors: list[Tensor]) -> None:
        """Count a launch if the operation works on the device, and a transfer if it copies to or from it."""
        on_device = [tensor for tensor in tensors if tensor.device.type == self.device_type]
        if on_device and func.overloadpacket not in _NO_KERNEL:
            self.launches += 1
        if func.overloadpacket in (aten.copy_, aten._to_copy) and 0 < len(on_device) < len(tensors):
            self.transferred_bytes += on_device[0].nbytes

    def _count_flops(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Add an operation's FLOPs, and record its shapes if it is a convolution."""
        if "convolution" in func.name() and "reorder" not in func.name() and "backward" not in func.name():
            window, filters = args[:2]
            self.conv_shapes.add((window.shape, filters.shape))
            self.flops += 2 * result.numel() * math.prod(filters.shape[1:])
        elif "scaled_dot_product" in func.name():  # torch's table of formulas lacks the CPU's attention
            queries, keys = args[:2]
            flops = 4 * queries.numel() * keys.shape[-2]
            self.flops += flops
            self.attention_flops += flops
        elif formula := flop_registry.get(_SAME_FLOPS.get(func.overloadpacket, func.overloadpacket)):
            self.flops += formula(*args, out_val=result, **kwargs)

    def _count_new_storages(self, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Count the memory that an operation allocated on the device, for as long as it lives."""
        input_storages = {id(tensor.untyped_storage()) for tensor in inputs if not tensor.is_mkldnn}
        for tensor in outputs:
            if tensor.is_mkldnn:
                continue
            storage = tensor.untyped_storage()
            is_new = id(storage) not in input_storages and id(storage) not in self._storages
            if is_new and tensor.device.type == self.device_type:
                self._storages.add(id(storage))
                self.live_bytes += storage.nbytes()
                self.most_elements = max(self.most_elements, tensor.numel())
                weakref.finalize(storage, self._release, id(storage), storage.nbytes())
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def _release(self, key: int, size_bytes: int) -> None:
        self._storages.discard(key)
        self.live_bytes -= size_bytes

    def _call(self, func: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        """Run an operation. In a dry run, copies are skipped, and calls that were seen before are replayed."""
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
    """Turn arguments into a hashable key, in which a tensor is known by all but its values."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else value


def _replay(result: Tensor, inputs: list[Tensor]) -> Callable[[list[Tensor]], Tensor]:
    """Return a function that remakes this result from a later call's inputs, as one of them, a view or a new tensor."""
    shape = result.shape
    stride = result.stride()
    dtype = result.dtype
    for place, tensor in enumerate(inputs):
        if tensor is result:
            return lambda inputs: inputs[place]
        if tensor.untyped_storage() is result.untyped_storage():
            return lambda inputs: inputs[place].as_strided(shape, stride)
    return lambda _: torch.empty_strided(shape, stride, dtype=dtype, device="meta")
