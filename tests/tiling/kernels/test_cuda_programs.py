"""The CUDA source against torch: on a card, or else built for the processor, with warps of coroutines."""

import ctypes
import functools
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch.nn import functional

from support.models import latent, small_vae
from support.plans import pretend
from tiled_video_vae import Tiling
from tiled_video_vae.tiling.kernels.programs import cuda_programs, trial
from tiled_video_vae.tiling.kernels.programs.cuda_programs import Norm

# Each thread of a warp is a coroutine. A shuffle lets all the others run up to theirs, as a warp in lockstep would.
CUDA_NAMES = """
#include <math.h>
#include <string.h>
#include <ucontext.h>
#define __device__
#define __global__
#define __expf expf
#define __fdividef(a, b) ((a) / (b))
struct { unsigned x; } blockIdx, blockDim, threadIdx;
float __uint_as_float(unsigned bits) { float value; memcpy(&value, &bits, 4); return value; }
unsigned __float_as_uint(float value) { unsigned bits; memcpy(&bits, &value, 4); return bits; }
static ucontext_t scheduler, threads[32];
float __shfl_xor_sync(unsigned, float value, int distance) {
    static float shared[32];
    int lane = threadIdx.x % 32;
    shared[lane] = value;
    swapcontext(&threads[lane], &scheduler);
    value = shared[lane ^ distance];
    swapcontext(&threads[lane], &scheduler);
    return value;
}
"""
# The processor's own conversions take the place of the GPU's two instructions.
FLOAT16_CONVERSIONS = {
    """asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));""": "_Float16 h; memcpy(&h, &bits, 2); value = h;",
    """asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));""": "_Float16 h = value; memcpy(&bits, &h, 2);",
}
LAUNCH = """
static const Arguments *arguments;
static int finished;
static void run_thread() { add_and_norm(*arguments); finished++; }
extern "C" void launch(unsigned blocks, unsigned threads_per_block, const Arguments *given) {
    static char stacks[32][1 << 14];
    arguments = given;
    blockDim.x = threads_per_block;
    for (unsigned first = 0; first < blocks * blockDim.x; first += 32) {
        for (int lane = 0; lane < 32; lane++) {
            getcontext(&threads[lane]);
            threads[lane].uc_stack = {stacks[lane], 0, sizeof stacks[lane]};
            threads[lane].uc_link = &scheduler;
            makecontext(&threads[lane], run_thread, 0);
        }
        blockIdx.x = first / blockDim.x;
        for (finished = 0; finished < 32;) {
            if (finished) __builtin_trap();  // some threads have returned, and the others wait for them in a shuffle
            for (int lane = 0; lane < 32; lane++) {
                threadIdx.x = first % blockDim.x + lane;
                swapcontext(&scheduler, &threads[lane]);
            }
        }
    }
}
"""


@pytest.fixture(scope="module")
def processor_program(tmp_path_factory):
    """Return what `cuda_programs._program` would, but built by g++."""

    def build(source, name, device):
        if sys.platform != "linux" or not shutil.which("g++"):
            pytest.skip("no g++ for Linux")
        for instruction, stand_in in FLOAT16_CONVERSIONS.items():
            source = source.replace(instruction, stand_in)
        library = tmp_path_factory.mktemp("program") / "program.so"
        traps_like_a_gpu = "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"
        command = ["g++", "-x", "c++", "-shared", "-fPIC", *traps_like_a_gpu, "-", "-o", library]
        subprocess.run(command, input=CUDA_NAMES + source + LAUNCH, text=True, check=True)
        return ctypes.CDLL(str(library))

    uncached = cuda_programs._program.__wrapped__
    return functools.cache(mock.patch.object(cuda_programs, "Program", build)(uncached))


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=str)
def dtype(request, device, monkeypatch, processor_program):
    if device == "cpu":
        monkeypatch.setattr(cuda_programs, "_program", processor_program)
    return request.param


def noise(device, dtype, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def assert_rounded_from(found, expected):
    tolerance = max(torch.finfo(found.dtype).eps, 2e-6)
    torch.testing.assert_close(found.double(), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("channels", "weight_offset"), [(96, 0), (96, 1), (3, 0), (160, 0), (2048, 0)])
def test_sums_and_norms_are_torchs_in_parts_of_buffers(device, dtype, channels, weight_offset):
    main, skip, total = noise(device, dtype, 3, 3, 5, 7, channels)
    gain, shift, bias = noise(device, dtype, 4 * channels)[weight_offset:].split(channels)[:3]
    block = slice(2, 3), slice(1, 5), slice(0, 7)
    window = slice(0, 3), slice(0, 4), slice(1, 7)
    expected_total = total.double()
    expected_total[block] = main[block].double() + skip[block] + bias
    normed = torch.zeros_like(total)

    cuda_programs.add(main[block], skip[block], bias, total, block, Norm(1e-3, gain, shift), normed[window], window)
    assert_rounded_from(total, expected_total)
    expected = torch.zeros_like(expected_total)
    expected[window] = functional.rms_norm(total[window].double(), [channels], gain.double(), 1e-3) + shift
    assert_rounded_from(normed, functional.silu(expected))

    expected = main.double()
    expected[window] = functional.silu(functional.rms_norm(expected[window] + bias, [channels], eps=1e-3))
    cuda_programs.norm_silu(main[window], bias, Norm(1e-3, None, None), main[window])
    assert_rounded_from(main, expected)


def test_a_sum_rounds_as_torch_does_and_keeps_nan_and_infinity(device, dtype):
    main, skip = noise(device, dtype, 2, 1, 8, 8, 96)
    main[0, 0, 0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    total = torch.empty_like(main)
    cuda_programs.add(main, skip, None, total, (slice(0, 1), slice(0, 8), slice(0, 8)))
    torch.testing.assert_close(total, main + skip, rtol=0, atol=0, equal_nan=True)


def test_the_programs_pass_the_trial_before_their_first_use(device, dtype):
    assert trial._agrees(torch.empty(0, device=device).device, dtype)


@pytest.mark.parametrize(
    ("cuda", "card", "tried"),
    [("13.0", "NVIDIA GeForce RTX 5090", True), (None, "AMD Radeon", False), ("11.8", "AMD Radeon [ZLUDA]", False)],
)
def test_nvrtc_is_tried_on_nvidia_cards_alone(monkeypatch, cuda, card, tried):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: card)
    monkeypatch.setattr(trial, "_agrees", lambda *_: True)
    assert (trial.why_not(torch.device("cuda"), torch.bfloat16) == "") == tried


@pytest.mark.parametrize("family", ["wan2.1", "ltx0.9.5"])
def test_a_whole_decoder_and_its_gradient(monkeypatch, processor_program, family):
    vae = small_vae(family, torch.float32)
    z = latent(vae, 2, 2, 2).requires_grad_()
    tiling = Tiling(tile_frames=1, tile_size=vae.space_ratio)

    def results():
        clip = vae.decode(z, differentiable=True)
        return vae.decode(z.detach(), tiling), torch.autograd.grad(clip.square().mean(), z)[0]

    expected = results()
    monkeypatch.setattr(cuda_programs, "_program", processor_program)
    pretend(monkeypatch, has_programs=True)
    assert "compiled by NVRTC" in str(vae.plan_decode(z.shape, tiling))
    for found, right in zip(results(), expected, strict=True):
        assert (found - right).norm() < 1e-4 * right.norm()
