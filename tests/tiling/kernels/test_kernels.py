"""Each kernel gives what torch's own operation gives, and allocates no more memory than it declares."""

import random
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from support.models import CORE_FAMILIES, distance, job_for, small_vae
from support.plans import with_half_convolutions
from tiled_video_vae.commands import check
from tiled_video_vae.measuring.measure import allocator_peak
from tiled_video_vae.tiling.device import abilities
from tiled_video_vae.tiling.graph.ops.attention import Attention
from tiled_video_vae.tiling.graph.ops.conv import Conv, PairedConv, channels_last, fold_upsampling
from tiled_video_vae.tiling.graph.ops.noise import NOISE
from tiled_video_vae.tiling.graph.ops.norm import NormSiLU
from tiled_video_vae.tiling.graph.span import POINT, GlobalSpan, Span, whole
from tiled_video_vae.tiling.graph.weight import Weight
from tiled_video_vae.tiling.kernels import KERNELS, norm, offers
from tiled_video_vae.tiling.kernels.base import Lengths, Work
from tiled_video_vae.tiling.kernels.conv import library_conv
from tiled_video_vae.tiling.kernels.programs.trial import with_programs
from tiled_video_vae.tiling.running.tensors import Tensors
from tiled_video_vae.vae.synthetic import random_vae

DTYPES = [torch.float64, torch.float32, torch.bfloat16]
SCRATCH_BYTES = 2**12, 2**19, 2**30


def noise(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape)))


class Stored(dict):
    """Weights by name, whose values every dtype holds exactly."""

    def add(self, *shape):
        """Store a random tensor of this shape under the next number, and return its `Weight`."""
        name = str(len(self))
        fan_in = torch.Size(shape[1:]).numel()
        values = noise(len(self) + 1, *shape)[-1] * fan_in**-0.5  # the extra axis gives each weight its own seed
        values = values.bfloat16().double()
        self[name] = channels_last(values) if len(shape) > 3 else values
        return Weight(name, shape)


def machine_for(device, dtype, **fields):
    return replace(with_programs(abilities.describe(torch.empty(0, device=device).device, dtype)), **fields)


def results(op, stored, machine, window, size):
    """Yield each kernel on offer with its result, twice: in a new tensor, and written into a part of a buffer."""
    lookup = Tensors(stored.__getitem__, {}, machine)
    window = window.to(machine.device, machine.dtype)
    for kernel in {kernel for scratch in SCRATCH_BYTES for kernel in offers(op, machine, scratch)}:
        values_per_chunk = getattr(kernel, "cells", 99) * getattr(kernel, "outputs", 99)
        if values_per_chunk <= 16:  # such small chunks would only make the test slow
            continue
        prepared = kernel.prepare(lookup, machine)
        buffer = window.new_zeros(*(length + 2 for length in size), op.channels)
        unbuffered = kernel.run(lookup, prepared, whole(size), None, window)
        kernel.run(lookup, prepared, whole(size), buffer[2:, 1:-1, 1:-1], window)
        assert unbuffered.is_contiguous()
        yield kernel, unbuffered.cpu().double()
        yield kernel, buffer[2:, 1:-1, 1:-1].cpu().double()
        assert not buffer[:2].any() and not buffer[:, :, 0].any() and not buffer[:, -1].any()


def assert_all_give(expected, op, stored, machine, window):
    """Check that every kernel on offer for `op` gives the expected result, and return the kernels' names."""
    found = list(results(op, stored, machine, window, expected.shape[:3]))
    limit = {8: 1e-11, 4: 1e-4, 2: 0.02}[machine.itemsize] * float(expected.abs().max())
    assert {kernel for kernel, result in found if not distance(result, expected) < limit} == set()
    return {kernel.name for kernel, _ in found}


def convolved(window, weight, bias=None, stride=1):
    """Return torch's own convolution of a window [T, H, W, in], as [t, h, w, out]."""
    return functional.conv3d(window.movedim(3, 0), weight, bias, stride).movedim(0, 3)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_convolutions(monkeypatch, device, dtype):
    if dtype.itemsize < 4:
        with_half_convolutions(monkeypatch)
    machine = machine_for(device, dtype)
    names = set()
    for seed in range(10):
        rng = random.Random(seed)
        stored = Stored()
        taps = rng.choice((1, 2, 3, 3))
        side = rng.choice((1, 2, 3, 3, 3))
        stride = rng.choice([(1, 1, 1)] * 4 + [(2, 1, 1), (1, 2, 2)])
        size = rng.choice((1, 2, 5, 35 if seed == 3 else 4)), rng.randint(1, 11), rng.randint(1, 13)
        spans = tuple(map(Span, (taps, side, side), stride))
        outputs = 136 if seed % 4 == 1 else 24  # the stored weight has one more, as in LTX's encoder
        stored_size = (taps, side, side) if taps > 1 else (side, side)
        weight = stored.add(outputs + 1, 16, *stored_size)
        bias = rng.choice([None, stored.add(outputs + 1)])
        window = noise(*map(Span.window, spans, size), 16).bfloat16().double()
        filters = stored[weight.name].view(-1, 16, taps, side, side)
        expected = convolved(window, filters, stored[bias.name] if bias else None, stride)[..., :outputs]
        names |= assert_all_give(expected, Conv(outputs, 16, weight, bias, spans, True), stored, machine, window)
    if device == "cpu" and machine.onednn:
        assert names >= {"library", "patches", "Winograd", "oneDNN Winograd"}
    assert ("time Winograd" in names) == (dtype.itemsize < 4)


@pytest.mark.parametrize("needs_contiguous_filters", [False, True])
def test_a_library_that_misreads_other_filters_is_given_contiguous_ones_or_fails_the_check(
    monkeypatch, needs_contiguous_filters
):
    """It stands for Metal, in half precision alone, so that the check's reference is right."""
    with_half_convolutions(monkeypatch)
    convolve = torch.mkldnn_convolution

    def misreading(x, weight, *options):
        if weight.itemsize < 4:
            weight = weight.as_strided(weight.shape, torch.empty(weight.shape).stride())
        return convolve(x, weight, *options)

    monkeypatch.setattr(torch, "mkldnn_convolution", misreading)
    monkeypatch.setattr(library_conv, "needs_contiguous_filters", lambda _: needs_contiguous_filters)
    machine = machine_for("cpu", torch.bfloat16)
    (case,) = (case for case in check._cases(["wan2.1"], machine) if case.convolution == "library")
    vae = random_vae(case.layout, "cpu", torch.bfloat16)
    faults = [check._check(case, vae, source, limit=0.1)["fault"] for source in check._sources(case)]
    assert faults == ["" if needs_contiguous_filters else "wrong values"] * 2


def test_contiguous_filters_are_for_metal_and_their_copies_are_declared(monkeypatch):
    assert [library_conv.needs_contiguous_filters(torch.device(kind)) for kind in ("mps", "cuda")] == [True, False]
    monkeypatch.setattr(library_conv, "needs_contiguous_filters", lambda _: True)
    with_half_convolutions(monkeypatch)
    machine = machine_for("cpu", torch.bfloat16)
    stored = Stored()
    op = Conv(256, 64, stored.add(256, 64, 3, 3, 3), None, (Span(3),) * 3, tolerant=True)
    lookup = Tensors(stored.__getitem__, {}, machine)
    lookup(op.weight)
    kernels = [
        kernel for kernel in offers(op, machine, 2**30) if kernel.kept and kernel.name in ("library", "time Winograd")
    ]
    for kernel in kernels:
        with allocator_peak(machine.device) as preparing:
            kernel.prepare(lookup, machine)
        assert 0 < preparing.size_bytes <= kernel.prepared_bytes(machine) + kernel.preparing_bytes(machine)
    assert len(kernels) == 2


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_folded_upsampling(device, dtype):
    stored = Stored()
    frames = noise(2, 5, 6, 16)
    weight = stored.add(6, 16, 3, 3)
    bias = stored.add(6)
    folded, spread = fold_upsampling(weight, bias)
    doubled = functional.interpolate(frames.movedim(3, 1), scale_factor=2)
    expected = functional.conv2d(doubled, stored[weight.name], stored[bias.name], padding=1).movedim(1, 3)
    padded = functional.pad(frames, (0, 0, 1, 1, 1, 1))
    result = torch.empty_like(expected).contiguous()
    for _, deep in results(folded, stored, machine_for(device, dtype), padded, (2, 6, 7)):
        spread.write(lambda weight: stored[weight.name], whole((2, 10, 12)), result, deep.contiguous())
        assert distance(result, expected) < (1e-11 if dtype == torch.float64 else 1e-4)


@pytest.mark.parametrize("time", [Span(3, before=2), Span(3, 1, 1, 1, "replicate"), Span(3, 2, 2, 0, "replicate")])
def test_one_frame_as_a_2d_convolution(device, time):
    stored = Stored()
    frame = noise(1, 5, 6, 16)
    weight = stored.add(8, 16, 3, 3, 3)
    padding = torch.zeros_like(frame) if time.mode == "zeros" else frame
    window = torch.cat([padding] * time.before + [frame] + [frame] * time.after)
    still = Conv(8, 16, weight, None, (time, Span(3), Span(3))).for_one_frame()
    assert still.reach[0] == POINT
    assert_all_give(convolved(window, stored[weight.name]), still, stored, machine_for(device, torch.float64), frame)


def test_a_frame_paired_with_the_one_before(device):
    stored = Stored()
    frames = noise(3, 5, 6, 16)
    weight = stored.add(8, 32, 3, 3)
    expected = convolved(torch.cat([frames[1:], frames[:-1]], dim=3), stored[weight.name][:, :, None])
    op = PairedConv(8, 16, weight, None, (Span(2), Span(3), Span(3)))
    assert_all_give(expected, op, stored, machine_for(device, torch.float64), frames)


@pytest.mark.parametrize("vectors", range(3))
@pytest.mark.parametrize("dtype", [*DTYPES, torch.float16], ids=str)
def test_norms(monkeypatch, device, dtype, vectors):
    stored = Stored()
    block = (noise(3, 7, 9, 24) * 3000).bfloat16().double()  # its squares overflow float16
    block[0, 0, 0] = 0
    block[0, 0, 1] = 2**-10
    op = NormSiLU(24, 1e-6, *(stored.add(24) for _ in range(vectors)))
    expected = functional.silu(functional.rms_norm(block, [24], stored.get("0"), 1e-6) + stored.get("1", 0))
    fused = hasattr(torch.ops.aten, "_fused_rms_norm")  # before that, torch's own norm overflows
    machine = machine_for(device, dtype, fused_norm=fused, has_programs=False)
    assert len(assert_all_give(expected, op, stored, machine, block)) == 1 + fused
    # Now try the calls that a GPU makes. A CPU can make them too, at the cost of copies.
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(norm, "_mixes_dtypes_freely", lambda _: True)
    assert assert_all_give(expected, op, stored, replace(machine, fused_norm=False), block) == {"torch norm"}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("time", "sees"),
    [(POINT, torch.eq), (GlobalSpan(3, causal=True), torch.ge), (GlobalSpan(3), None)],
)
def test_attention(device, dtype, time, sees):
    stored = Stored()
    block = noise(3, 5, 7, 16).bfloat16().double()
    weights = stored.add(16), (stored.add(48, 16), stored.add(48)), (stored.add(16, 16), stored.add(16))
    op = Attention(16, 1e-20, *weights, time)
    gain, *qkv, project, project_bias = stored.values()
    tokens = functional.rms_norm(block, [16], gain, 1e-20).flatten(0, 2)
    frames = torch.arange(3).repeat_interleave(5 * 7)
    mask = sees and sees(frames[:, None], frames)
    mixed = functional.scaled_dot_product_attention(*functional.linear(tokens, *qkv).chunk(3, 1), mask)
    expected = block + functional.linear(mixed, project, project_bias).view_as(block)
    machine = machine_for(device, dtype)
    assert len(assert_all_give(expected, op, stored, machine, block)) == 1 + machine.fused_attention


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("family", [*CORE_FAMILIES, "ltx0.9.0"])
def test_no_kernel_allocates_more_than_it_declares(family, dtype):
    """This covers every kind of layer that the families have, and counts the copies inside torch and its libraries."""
    rng = random.Random(family)
    vae = small_vae(family, dtype, divisor=8)
    seen = set()
    for kind, frames in ("decode", 1), ("decode", 2), ("encode", 2):
        plan = job_for(vae, kind, (frames, 2, 2)).plan
        graph = plan.graph
        machine = plan.machine
        lookup = Tensors(vae.weights.tensor, vars(vae.conditioning()), machine)
        lookup.give(NOISE, torch.tensor(1))
        for value, op in graph.ops.items():
            for kernel in offers(op, machine, rng.choice([2**17, 2**21, 2**30])):
                buffered = rng.random() < 0.5
                dense = rng.random() < 0.5
                variety = type(kernel), type(op), op.spans, getattr(kernel, "kept", None), buffered
                if variety not in seen:
                    seen.add(variety)
                    size = [rng.randint(1, min(length, 9)) for length in graph.sizes[value]]
                    input_channels = [graph.channels[source] for source in graph.sources(value)]
                    assert_within_declared(kernel, machine, lookup, size, input_channels, buffered, dense)


def assert_within_declared(kernel, machine, lookup, size, input_channels, buffered, dense):
    """Check that preparing the kernel, and running it on a box of this size, allocate no more than it declares."""
    op = kernel.op
    box = whole(size)
    windows = []
    for spans, channels in zip(op.spans, input_channels, strict=True):
        t, h, w = (hi - lo for lo, hi in (span.needs(0, length) for span, length in zip(spans, size, strict=True)))
        allocated_width = w if dense else w + 1
        windows.append(torch.ones(t, h, allocated_width, channels, dtype=machine.dtype)[:, :, :w])
    into = None
    if buffered:
        into = torch.ones(*(length + 1 for length in size), op.channels, dtype=machine.dtype)[1:, 1:, 1:]
    for weight in op.weights:
        lookup(weight)
    with allocator_peak(machine.device) as preparing:
        prepared = kernel.prepare(lookup, machine)
    with allocator_peak(machine.device) as running:
        result = kernel.run(lookup, prepared, box, into, *windows)
    cost = kernel.cost(Work([Lengths(length, length) for length in size], buffered, dense), machine)
    assert preparing.size_bytes <= kernel.prepared_bytes(machine) + kernel.preparing_bytes(machine) + 16, kernel
    result_bytes = 0 if buffered else result.nbytes
    assert running.size_bytes <= cost.scratch_bytes + result_bytes + 32, (kernel, size, buffered, dense)


def test_plain_turns_every_optional_kernel_off():
    vae = small_vae("wan2.1", torch.float32, divisor=2)
    plans = [job_for(replace(vae, kernels=kernels), "decode", (3, 8, 8)).plan for kernels in ("auto", "plain")]
    assert [any(kernel.optional for kernel in plan.kernels.values()) for plan in plans] == [True, False]
    assert {kind.name for kind in KERNELS if not kind.optional} == {
        *("direct", "library", "patches", "float32 patches"),
        *("torch norm", "float32 norm", "fused attention", "chunked attention"),
        *("linear", "MLP", "boxes"),
    }
