"""Compiling and launching CUDA source with NVRTC and the driver, which every CUDA build of torch already uses."""

import ctypes
import functools
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from .threads import submitted

_Handle = ctypes.c_void_p


class Program:
    """One CUDA kernel that is loaded on one device, and takes a single struct as its argument.

    That device must be the current one, both to load the kernel and to launch it.
    """

    def __init__(self, source: str, name: str, device: torch.device) -> None:
        self.device = device
        image = compiled(source, torch.cuda.get_device_capability(device))
        module = _Handle()
        self._function = _Handle()
        torch.cuda.synchronize(device)  # this makes the device's context current in this thread
        _check(_driver().cuModuleLoadData(ctypes.byref(module), image))
        _check(_driver().cuModuleGetFunction(ctypes.byref(self._function), module, name.encode()))

    def launch(self, blocks: int, threads_per_block: int, struct: bytes) -> None:
        """Queue the kernel on torch's current stream."""
        stream = _Handle(torch.cuda.current_stream(self.device).cuda_stream)
        arguments = ctypes.byref(ctypes.c_char_p(struct))
        grid_and_block = blocks, 1, 1, threads_per_block, 1, 1
        _check(_driver().cuLaunchKernel(self._function, *grid_and_block, 0, stream, arguments, None))


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def library_names(cuda_version: str, platform: str) -> tuple[str, str]:
    """Return the file name of NVRTC for this version of CUDA, and a pattern for that of its built-in functions."""
    major = cuda_version.partition(".")[0]
    is_cuda_11 = major == "11"  # all its releases from 11.2 on share that one's name
    if platform == "win32":
        return f"nvrtc64_{major}{2 if is_cuda_11 else 0}_0.dll", f"nvrtc-builtins64_{major}*.dll"
    return f"libnvrtc.so.{'11.2' if is_cuda_11 else major}", f"libnvrtc-builtins.so.{major}.*"


@functools.cache
def _compiler() -> ctypes.CDLL:
    """Load the NVRTC of torch's own version of CUDA: from torch's folder, from NVIDIA's wheel, or from the system.

    torch may not have loaded it, and may even have loaded another version's from a leftover wheel.
    """
    name, builtins_pattern = library_names(str(torch.version.cuda), sys.platform)
    paths = [*Path(torch.__file__).parent.glob(f"lib/{name}")]
    paths += [path for folder in sys.path for path in Path(folder).glob(f"nvidia/*/lib/{name}")]
    if not paths:
        return ctypes.CDLL(name)
    for builtins in paths[0].parent.glob(builtins_pattern):  # NVRTC opens them by name, without looking beside itself
        ctypes.CDLL(str(builtins.absolute()))
    return ctypes.CDLL(str(paths[0].absolute()))


def compiled(source: str, capability: tuple[int, int]) -> bytes:
    """Return machine code for a card of this compute capability. Unlike PTX, it loads under an older driver too.

    NVRTC 11.7 to 12.6.1 leaves its thread's locale at ASCII (pytorch/pytorch#180569), so it gets a thread of its own.
    """
    with ThreadPoolExecutor(1) as thread:
        return submitted(thread, _compile, source, capability).result()


def _compile(source: str, capability: tuple[int, int]) -> bytes:
    nvrtc = _compiler()
    program = _Handle()
    size_bytes = ctypes.c_size_t()
    options = (ctypes.c_char_p * 2)(f"-arch=sm_{capability[0]}{capability[1]}".encode(), b"-std=c++17")
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"program.cu", 0, None, None)
    try:
        if status := nvrtc.nvrtcCompileProgram(program, len(options), options):
            nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size_bytes))
            log = ctypes.create_string_buffer(size_bytes.value)
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"NVRTC failed with status {status}: {log.value.decode(errors='replace')}")
        nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(size_bytes))
        image = ctypes.create_string_buffer(size_bytes.value)
        nvrtc.nvrtcGetCUBIN(program, image)
        return image.raw
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def _check(status: int) -> None:
    """Raise a failure of the driver in torch's wording, so that a lack of memory is recognised as one."""
    if status:
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(text))
        raise RuntimeError(f"CUDA error: {(text.value or b'unknown').decode()}")
