"""What the planner knows about a device in one dtype: what it can do, and how fast."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

MIB = 2**20


class Rate(NamedTuple):
    """The speed of one kernel. Its time has three terms: for its work, its weights and its calls."""

    work_per_second: float  # FLOPs, for a convolution
    weight_bytes_per_second: float = math.inf
    seconds_per_call: float = 0  # on the host


@dataclass(frozen=True)
class Machine:
    """A device's abilities and speeds in one dtype. The nominal speeds are a typical card's, like an RTX 4090."""

    device: torch.device
    dtype: torch.dtype

    # What it can do.
    optional_kernels: bool = True  # False leaves only what torch itself would run
    native: bool = True  # it multiplies matrices in this dtype without emulation
    has_bfloat16: bool = True
    library_dims: frozenset[int] = frozenset({2, 3})  # cuDNN, oneDNN or the like takes 2-D, 3-D or both
    onednn: bool = False  # oneDNN is there for work in float32, whatever the dtype
    fused_attention: bool = False
    fused_norm: bool = False
    has_programs: bool = False  # our own GPU programs run on it
    why_no_programs: str = ""
    threads: int = 1
    multiprocessors: int = 128  # of a GPU

    # Its memory.
    separate_memory: bool = True  # its memory is not the host's, so parking helps
    weights_resident: bool = True  # if False, each use uploads them, as under ComfyUI's --novram
    filters_channels_last: bool = True  # if False, a kernel has to transpose the stored filters, which copies them
    usable_share: float = 1.0  # the rest of a budget is left for cuDNN's workspace and for fragmentation
    pinned_copies: bool = False  # copies go through pinned memory, on CUDA streams of their own
    chunk_bytes: int = 256 * MIB  # a kernel gains nothing from larger scratch tensors
    cache_bytes: float = math.inf  # passes over larger blocks are slower
    fresh_block_bytes: float = math.inf  # the C allocator maps larger blocks afresh each time, and every page faults

    # How fast it is. A probe measures the first four.
    rates: Mapping[str, Rate] = field(default_factory=dict, hash=False)  # by kernel; any other has its nominal rate
    seconds_per_launch: float = 1e-5  # on the host
    memory_bytes_per_second: float = 8.8e11
    bus_bytes_per_second: float = 2.4e10
    seconds_per_shape: float = 5e-3  # a library plans or compiles each new shape of convolution
    ram_bytes_per_second: float = 1e10  # of a copy in host memory that does not stay in the cache
    fresh_bytes_per_second: float = 3e9  # the first write to newly allocated host memory

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def is_dry(self) -> bool:
        """Whether this is a dry run, which computes nothing and stands for a typical NVIDIA card."""
        return self.device.type == "meta"

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def wide(self) -> torch.dtype:
        """The dtype for sums that half precision cannot hold."""
        return torch.promote_types(self.dtype, torch.float32)

    @staticmethod
    def cpu(dtype: torch.dtype, threads: int) -> "Machine":
        """Return a description that suits any processor, with nominal speeds and no library."""
        return Machine(
            torch.device("cpu"),
            dtype,
            library_dims=frozenset(),
            fused_attention=True,
            threads=threads,
            multiprocessors=0,
            separate_memory=False,
            chunk_bytes=28 * MIB,
            cache_bytes=8 * MIB,
            fresh_block_bytes=32 * MIB,
            seconds_per_launch=8e-6,
            memory_bytes_per_second=4e10,
            seconds_per_shape=1e-3,
            bus_bytes_per_second=math.inf,
            ram_bytes_per_second=1.5e10,
            fresh_bytes_per_second=1e9,
        )
