"""NVIDIA's own compiler, which needs no GPU. scripts/test.sh installs three versions of it, apart from torch's."""

import ctypes
import locale
import sys
from pathlib import Path

import pytest
import torch

from tiled_video_vae.tiling.device import nvrtc
from tiled_video_vae.tiling.kernels.programs import cuda_programs

WHEELS = Path(sys.prefix, "nvrtc")


@pytest.fixture
def torch_for(monkeypatch):
    """Return a function that makes torch one for this version of CUDA, with all three wheels on the path."""
    if not (WHEELS / "nvidia").exists():
        pytest.skip("NVRTC's wheels are installed only on Linux for x86")
    if torch.version.cuda:
        pytest.skip("torch has loaded an NVRTC of its own")
    monkeypatch.syspath_prepend(WHEELS)

    def become(cuda_version):
        monkeypatch.setattr(torch.version, "cuda", cuda_version)
        nvrtc._compiler.cache_clear()

    yield become
    nvrtc._compiler.cache_clear()


def machine_code(dtype, capability, channels=96, load_bytes=16):
    lanes = load_bytes // dtype.itemsize
    return nvrtc.compiled(cuda_programs.source_for(dtype, channels, lanes), capability)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("cuda_version", "capability"), [("11.8", (6, 1)), ("12.4", (8, 9)), ("13.0", (7, 5)), ("13.0", (12, 0))]
)
def test_each_version_of_torch_finds_its_own_nvrtc_and_compiles_every_precision(
    torch_for, cuda_version, capability, dtype
):
    torch_for(cuda_version)
    image = machine_code(dtype, capability)
    major, minor = ctypes.c_int(), ctypes.c_int()
    nvrtc._compiler().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    assert f"{major.value}.{minor.value}" == cuda_version
    assert image.startswith(b"\x7fELF") and b"add_and_norm" in image


@pytest.mark.parametrize(("channels", "load_bytes"), [(3, 2), (160, 4), (2048, 16)])
def test_odd_widths_and_unaligned_weights_compile(torch_for, channels, load_bytes):
    torch_for("13.0")
    assert b"add_and_norm" in machine_code(torch.bfloat16, (8, 6), channels, load_bytes)


def test_a_card_that_this_nvrtc_does_not_know_is_an_error_with_its_reason(torch_for):
    torch_for("11.8")
    with pytest.raises(RuntimeError, match="gpu-architecture"):
        machine_code(torch.float16, (12, 0))


@pytest.mark.parametrize("cuda_version", ["11.8", "12.4"])
def test_compiling_leaves_the_callers_locale_alone(torch_for, request, cuda_version):
    before = locale.setlocale(locale.LC_CTYPE)
    request.addfinalizer(lambda: locale.setlocale(locale.LC_CTYPE, before))
    locale.setlocale(locale.LC_CTYPE, "C.UTF-8")
    torch_for(cuda_version)
    machine_code(torch.float32, (8, 0))
    assert locale.nl_langinfo(locale.CODESET) == "UTF-8"


@pytest.mark.parametrize(
    ("cuda_version", "library", "builtins"),
    [
        ("11.8", "nvrtc64_112_0.dll", "nvrtc-builtins64_118.dll"),
        ("12.8", "nvrtc64_120_0.dll", "nvrtc-builtins64_128.dll"),
        ("13.0", "nvrtc64_130_0.dll", "nvrtc-builtins64_130.dll"),
    ],
)
def test_the_names_on_windows_are_those_in_nvidias_wheels(cuda_version, library, builtins):
    name, pattern = nvrtc.library_names(cuda_version, "win32")
    assert name == library and Path(builtins).match(pattern)
