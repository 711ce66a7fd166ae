"""The Triton programs, under Triton's interpreter and its compiler, and the cards that they are kept away from."""

import os
import subprocess

import pytest
import torch

from support import python_command
from tiled_video_vae.tiling.kernels import compilers

triton = pytest.importorskip("triton", reason="no Triton, which has official builds for Linux only")
PROGRAMS = "tiled_video_vae.tiling.kernels.triton_programs"

WHOLE_NETWORKS = """
import support, pytest, torch
from support.models import distance, job_for, small_vae
from support.plans import pretend
from tiled_video_vae import Tiling
from tiled_video_vae.tiling.kernels.compilers import why_not

assert [why_not("Triton", torch.device("cpu"), dtype) for dtype in (torch.float32, torch.float16)] == [None, None]
jobs = ("wan2.1", "decode", (2, 1, 2)), ("ltx0.9.5", "decode", (2, 2, 2)), ("wan2.2", "encode", (1, 2, 1))
for family, kind, size in jobs:
    vae = small_vae(family, torch.float32)
    expected = job_for(vae, kind, size).run()
    with pytest.MonkeyPatch.context() as patch:
        pretend(patch, compiler="Triton")
        job = job_for(vae, kind, size, Tiling(tile_frames=1, tile_size=None if "ltx" in family else 1))
        assert distance(job.run(), expected) < 1e-4, family
    ops = job.plan.graph.ops
    assert job.plan.wiring.joined or "ltx" in family
    assert not any(op.bias for op in ops.values() if getattr(op, "tolerant", False))
"""


def test_whole_networks_under_the_interpreter():
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    subprocess.run(python_command(WHOLE_NETWORKS), env=environment, check=True)


@pytest.mark.parametrize("name", ["norm_program", "add_program"])
def test_the_programs_compile_for_a_real_card_with_wide_loads(name):
    pytest.importorskip("triton", "3.3", "older releases are told of alignment in another way")
    from triton.backends.compiler import GPUTarget

    program = getattr(pytest.importorskip(PROGRAMS), name)
    pointers = [
        arg for arg in program.arg_names if arg in ("block", "main", "skip", "total", "into", "bias", "gain", "shift")
    ]
    constants = {
        arg: {"CHANNELS": 96, "LANES": 128, "ROWS": 32}.get(arg, True) for arg in program.arg_names if arg.isupper()
    }
    types = dict.fromkeys(program.arg_names, "i32") | {"eps": "fp32"}
    types |= dict.fromkeys(pointers, "*bf16") | dict.fromkeys(constants, "constexpr")
    aligned = {(program.arg_names.index(arg),): [["tt.divisibility", 16]] for arg in pointers}
    compiled = triton.compile(triton.compiler.ASTSource(program, types, constants, aligned), GPUTarget("cuda", 89, 32))
    assert compiled.asm["cubin"] and "ld.global.v4" in compiled.asm["ptx"] and "st.global.v4" in compiled.asm["ptx"]


@pytest.mark.parametrize(
    ("fault", "reason"), [(lambda *_: None, "gave wrong results"), (lambda *_: 1 / 0, "failed (division by zero)")]
)
def test_a_wrong_or_broken_program_is_not_used(monkeypatch, fault, reason):
    monkeypatch.setattr(f"{PROGRAMS}.add", fault)
    monkeypatch.setattr(f"{PROGRAMS}.norm_silu", fault)
    assert compilers.why_not("Triton", torch.device("cpu"), torch.float32) == reason


@pytest.mark.parametrize(
    ("version", "capability", "tried"),
    [
        ("3.2.0", (12, 0), False),  # an RTX 50 card, which aborts that compiler
        ("3.2.0", (10, 0), False),
        ("3.3.1.post19", (12, 0), True),
        ("3.2.0", (8, 9), True),
        ("3.5.1", (12, 1), False),
        ("3.10.0", (12, 1), True),
        ("3.9.0", (13, 0), False),
        ("3.9.0", (7, 5), False),
        ("2.1.0", (8, 6), False),
    ],
)
def test_nothing_is_compiled_for_a_card_that_this_triton_does_not_know(monkeypatch, version, capability, tried):
    compiled = []
    monkeypatch.setattr(triton, "__version__", version)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(compilers, "_agrees", lambda *_: compiled.append(1) or True)
    assert (compilers.why_not("Triton", torch.device("cuda"), torch.bfloat16) is None) == bool(compiled) == tried
