"""Each fast path against the plain operation."""

import os
import random
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
from torch.nn import functional

from support import ROOT
from support.models import distance, latent, small_vae
from tiled_video_vae.tiling import courier
from tiled_video_vae.tiling.counter import Counter
from tiled_video_vae.tiling.fast_paths import with_cpu_convs
from tiled_video_vae.tiling.ops import activation, attention, conv
from tiled_video_vae.tiling.ops.matmul_conv import MatmulConv
from tiled_video_vae.tiling.ops.winograd import WinogradConv
from tiled_video_vae.tiling.span import POINT, Span
from tiled_video_vae.tiling.weight import Weight

CPU = torch.device("cpu")


def weight(*shape):
    values = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(len(shape)))
    return Weight(str(shape), shape, lambda: values, {})


def box_of(*size):
    return tuple(slice(0, length) for length in size)


@pytest.mark.parametrize("seed", range(24))
def test_winograd_and_matmul_convolutions(seed):
    rng = random.Random(seed)
    taps, side, size = (
        rng.randint(1, 3),
        rng.choice((2, 3)),
        (rng.choice((1, 2, 5, 35)), rng.randint(1, 21), rng.randint(1, 21)),
    )
    spans = (Span(taps, before=taps - 1), Span(side, before=1), Span(side, before=1))
    kernel = (side, side) if taps == 1 else (taps, side, side)
    plain = conv.Conv(weight(5, 7, *kernel), rng.choice([None, weight(5)]), spans)
    fast = WinogradConv(plain)
    fast.rows, fast.input_rows = rng.choice([(fast.rows, fast.input_rows), (40, 60)])  # one chunk, or many
    window = weight(size[0] + taps - 1, size[1] + side - 1, size[2] + side - 1, 7).get()
    expected = plain.run(box_of(*size), window)
    assert distance(fast.run(box_of(*size), window), expected) < 1e-11
    assert distance(MatmulConv(plain).run(box_of(*size), window), expected) < 1e-11


def test_winograd_is_declined_without_room_and_in_half_precision():
    vae = small_vae("wan2.2", torch.float32, divisor=8)
    vae.weights.forget_prepared()
    plan = vae.plan_decode((1, 48, 3, 8, 8))
    plain = small_vae("wan2.2", torch.float32, "meta", divisor=8).plan_decode((1, 48, 3, 8, 8))

    def count(*args):
        return sum(isinstance(op, WinogradConv) for op in with_cpu_convs(plain.graph, *args, 1e12).ops.values())

    assert count(CPU, torch.float32, 1e12) > count(CPU, torch.float32, 2e6) > count(CPU, torch.float32, 0) == 0
    assert count(CPU, torch.bfloat16, 1e12) == 0
    assert plan.flops < plain.flops / 2 and plan.prepared_bytes > plain.prepared_bytes
    plan.prepare()
    assert sum(t.nbytes for cache in vae.weights.prepared.values() for t in cache.values()) == pytest.approx(
        plan.prepared_bytes, rel=0.01
    )


def test_folded_upsampling():
    kernel, bias, frames = weight(4, 3, 3, 3), weight(4), weight(2, 5, 6, 3).get()
    folded, spread = conv.fold_upsampling(kernel, bias)
    result = spread.run(box_of(2, 10, 12), folded.run(box_of(2, 6, 7), functional.pad(frames, (0, 0, 1, 1, 1, 1))))
    doubled = functional.interpolate(frames.movedim(3, 1), scale_factor=2)
    assert distance(result, functional.conv2d(doubled, kernel.get(), bias.get(), padding=1).movedim(1, 3)) < 1e-12


@pytest.mark.parametrize("time", [Span(3, before=2), Span(3, 1, 1, 1, "replicate"), Span(3, 2, 2, 0, "replicate")])
def test_one_frame_as_a_2d_convolution(time):
    plain, frame = conv.Conv(weight(4, 3, 3, 3, 3), weight(4), (time, Span(3), Span(3))), weight(1, 5, 6, 3).get()
    padding = frame * (time.mode != "zeros")
    window = torch.cat([padding] * time.before + [frame] + [padding] * time.after)
    still = plain.for_one_frame()
    assert still.spans[0][0] == POINT and still.flops_per_cell == plain.flops_per_cell / 3
    assert distance(still.run(box_of(1, 3, 4), frame), plain.run(box_of(1, 3, 4), window)) < 1e-12


def test_attention_in_chunks_equals_the_fused_kernel(monkeypatch):
    vae = small_vae("wan2.1")
    z = latent(vae, 2, 5, 7)
    fused = vae.decode(z)
    monkeypatch.setattr(attention, "_has_fused_attention", lambda _: False)
    assert distance(vae.decode(z), fused) < 1e-10


def test_the_triton_norm_under_the_interpreter():
    pytest.importorskip("triton")
    script = """
import conftest, torch
from tiled_video_vae.tiling.ops.activation import checked_kernel
from tiled_video_vae.tiling.ops.triton_norm import fused_norm_silu
assert checked_kernel(torch.device("cpu"), torch.float32) is fused_norm_silu
assert checked_kernel(torch.device("cpu"), torch.float16) is fused_norm_silu
block = torch.randn(2, 3, 160, 5).transpose(2, 3)
gain, shift, into = torch.randn(160), torch.randn(160), torch.zeros(4, 5, 7, 160)
fused_norm_silu(block, into[2:, 1:-1, 1:-1], 1e-8, gain, shift)
expected = torch.nn.functional.silu(torch.nn.functional.rms_norm(block, [160], gain, 1e-8) + shift)
torch.testing.assert_close(into, torch.nn.functional.pad(expected, (0, 0, 1, 1, 1, 1, 2, 0)))
"""
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", script], cwd=ROOT / "tests", env=environment, check=True)


@pytest.mark.parametrize("fault", [lambda block, into, *_: into.copy_(block), lambda *_: 1 / 0])
def test_a_wrong_or_broken_triton_kernel_is_not_used(monkeypatch, fault):
    pytest.importorskip("triton")
    monkeypatch.setattr("tiled_video_vae.tiling.ops.triton_norm.fused_norm_silu", fault)
    assert activation.checked_kernel.__wrapped__(CPU, torch.float32) is activation.plain_norm_silu


@pytest.mark.parametrize(
    ("version", "cudnn", "avoids"),
    [("2.9.1+cu128", 91002, True), ("2.10.0", 91400, True), ("2.10.0", 91500, False), ("2.8.0", 91002, False)],
)
def test_which_versions_get_the_cudnn_workaround(monkeypatch, version, cudnn, avoids):
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: cudnn)
    assert conv._torch_avoids_cudnn.__wrapped__() == avoids


class LazyStream:
    """A stand-in for a CUDA stream, which does queued copies as late as the rules allow."""

    def __init__(self, *_):
        self.queue = []

    def drain(self):
        while self.queue:
            self.queue.pop(0)()

    def wait_stream(self, other):
        other.drain()


class LazyEvent:
    stream = None

    def record(self, stream):
        self.stream = stream

    def synchronize(self):
        if self.stream:
            self.stream.drain()


def test_the_stream_courier_waits_for_every_copy(monkeypatch):
    side, copy = LazyStream(), torch.Tensor.copy_

    def lazy_copy(target, source, non_blocking=False):
        return side.queue.append(lambda: copy(target, source)) if non_blocking else copy(target, source)

    monkeypatch.setattr(courier, "PIECE_BYTES", 200)
    monkeypatch.setattr(torch.Tensor, "copy_", lazy_copy)
    fakes = {"current_stream": LazyStream, "Stream": lambda _: side, "Event": LazyEvent, "stream": nullcontext}
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    carrier = courier.StreamCourier(CPU)
    block = weight(3, 9, 8, 5).get().float()[:, 1:, 2:]
    parked, back, output = torch.zeros(block.shape), torch.zeros(block.shape), torch.zeros(block.shape).double()
    carrier.download(parked, block)
    assert not torch.equal(parked, block)  # still on its way
    carrier.upload(back, parked)
    carrier.download(output, back)
    carrier.flush()
    assert torch.equal(output, block.double())


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_the_counter_counts(device, mode):
    with mode():
        kernel, host = torch.ones(4, 2, 3, 3, 3, device=device), torch.zeros(1, 4, 3, 3, 3)
        with Counter(device) as counter:
            for _ in range(2):
                x = torch.ones(1, 2, 5, 5, 5, device=device)
                y = functional.conv3d(x, kernel).relu_()
                host.copy_(y[:])
                del x, y
    assert (counter.peak_bytes, counter.live_bytes) == (4 * (250 + 108), 0)
    assert (counter.flops, counter.launches) == (2 * 2 * 108 * 54, 8)
    assert counter.transferred_bytes == (2 * 4 * 108 if device == "meta" else 0)
