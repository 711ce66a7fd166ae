"""Compiling and launching CUDA source with NVRTC and the driver, which every CUDA build of torch already uses."""

import ctypes
import functools
import sys

import torch

_Handle = ctypes.c_void_p


class Program:
    """One CUDA kernel that is loaded on one device, and takes a single struct as its argument."""

    def __init__(self, source: str, name: str, device: torch.device) -> None:
        self.device = device
        image = _compile(source, torch.cuda.get_device_capability(device))
        module = _Handle()
        self._function = _Handle()
        with torch.cuda.device(device):
            torch.cuda.synchronize()  # this makes the device's context current in this thread
            _check(_driver().cuModuleLoadData(ctypes.byref(module), image))
            _check(_driver().cuModuleGetFunction(ctypes.byref(self._function), module, name.encode()))

    def launch(self, blocks: int, threads_per_block: int, struct: bytes) -> None:
        """Queue the kernel on torch's current stream."""
        with torch.cuda.device(self.device):
            stream = _Handle(torch.cuda.current_stream().cuda_stream)
            arguments = ctypes.byref(ctypes.c_char_p(struct))
            grid_and_block = blocks, 1, 1, threads_per_block, 1, 1
            _check(_driver().cuLaunchKernel(self._function, *grid_and_block, 0, stream, arguments, None))


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


@functools.cache
def _compiler() -> ctypes.CDLL:
    """Return the NVRTC that torch brings, and has loaded or put on the search path."""
    major = str(torch.version.cuda).partition(".")[0]
    return ctypes.CDLL(f"nvrtc64_{major}0_0.dll" if sys.platform == "win32" else f"libnvrtc.so.{major}")


def _compile(source: str, capability: tuple[int, int]) -> ctypes.Array[ctypes.c_char]:
    """Return machine code for a card of this compute capability. Unlike PTX, it loads under an older driver too."""
    nvrtc = _compiler()
    program = _Handle()
    size_bytes = ctypes.c_size_t()
    option = ctypes.c_char_p(f"-arch=sm_{capability[0]}{capability[1]}".encode())
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"program.cu", 0, None, None)
    try:
        if status := nvrtc.nvrtcCompileProgram(program, 1, ctypes.byref(option)):
            nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size_bytes))
            log = ctypes.create_string_buffer(size_bytes.value)
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"NVRTC failed with status {status}: {log.value.decode(errors='replace')}")
        nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(size_bytes))
        image = ctypes.create_string_buffer(size_bytes.value)
        nvrtc.nvrtcGetCUBIN(program, image)
        return image
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def _check(status: int) -> None:
    """Raise a failure of the driver in torch's wording, so that a lack of memory is recognised as one."""
    if status:
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(text))
        raise RuntimeError(f"CUDA error: {(text.value or b'unknown').decode()}")
