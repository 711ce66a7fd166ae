"""Plans that the planner might never choose, machines that are not here, and the memory that a plan really takes."""

import math
import re
from dataclasses import replace

import pytest
import torch

from support.models import ORDERS
from tiled_video_vae import BudgetError, Tiling
from tiled_video_vae.measuring.measure import allocator_peak
from tiled_video_vae.tiling.device import abilities
from tiled_video_vae.tiling.device.copier import Copier
from tiled_video_vae.tiling.kernels import offers
from tiled_video_vae.tiling.kernels.probing import timing
from tiled_video_vae.tiling.planning.plan import Segment
from tiled_video_vae.tiling.running.tiles import SegmentRun


def random_plan(plan, rng):
    """Any grouping of stages, tile, loop order, parking and kernel."""
    chained, frames, graph = rng.random() < 0.4, rng.randint(1, 3), plan.graph
    groups = []
    for stage in graph.stages():
        alone = graph.ops[stage[0]].whole_frames or (groups and graph.ops[groups[-1][0]].whole_frames)
        if groups and not alone and rng.random() < 0.6:
            groups[-1] = range(groups[-1].start, stage.stop)
        else:
            groups.append(stage)
    segments = []
    for values in groups:
        sides = (99, 99) if graph.ops[values[0]].whole_frames else (rng.randint(1, 3), rng.randint(1, 3))
        tile, order = (frames if chained else rng.randint(1, 3), *sides), rng.choice(ORDERS[:2] if chained else ORDERS)
        segments.append(Segment(values, tile, order, rng.randint(0, 2), parked_slab=rng.random() < 0.5))
    kernels = {value: rng.choice(offers(op, plan.machine, 2**22)) for value, op in graph.ops.items()}
    return replace(plan, segments=tuple(segments), chained=chained, keeps_buffers=rng.random() < 0.5, kernels=kernels)


class LateCopier(Copier):
    """Lets a CPU park: what is sent to the host is NaN until the rules say that it must have arrived."""

    def __init__(self, machine):
        super().__init__(machine.device)
        self.pending = []

    def download(self, target, source):
        self.pending.append((target.fill_(torch.nan), source.clone()))

    def upload(self, target, source):
        self.flush(lambda pending: pending.untyped_storage() is source.untyped_storage())
        target.copy_(source)

    def copy(self, target, source):
        """The output is the one target that is a part of a batch."""
        (self.download if target._base is not None and target._base.ndim == 5 else self.upload)(target, source)

    def flush(self, due=lambda _: True):
        for target, values in self.pending:
            if due(target):
                target.copy_(values)
        self.pending = [pair for pair in self.pending if not due(pair[0])]


def pretend(monkeypatch, **fields):
    """Every device is described with these fields changed."""
    describe = abilities.describe
    monkeypatch.setattr(abilities, "describe", lambda *arguments: replace(describe(*arguments), **fields))


def with_hasty_timing(replace_attribute=setattr):
    """A probe takes one round, and keeps what it finds although other tests are loading the machine."""
    replace_attribute(timing, "_MAX_ROUNDS", 1)
    replace_attribute(timing, "_MOST_MISSING_CORES", math.inf)


def with_half_convolutions(monkeypatch):
    """Gives any processor a library for half precision. Like a real one, it sums in float32 and rounds once."""
    convolve = torch.mkldnn_convolution

    def widened(x, weight, bias, *options):
        return convolve(x.float(), weight.float(), None if bias is None else bias.float(), *options).to(x.dtype)

    monkeypatch.setattr(torch, "mkldnn_convolution", widened)
    pretend(monkeypatch, library_dims=frozenset({2, 3}))


def first_call_peak(job):
    """With the prepared weights and their making, and without the result."""
    job.compute.weights.prepared.clear()
    with allocator_peak(job.plan.device) as peak:
        for _ in job.stream() if job.sink.stream else [job.run()]:
            pass
    return peak.size_bytes - job.plan.request.output.device_bytes


def smallest_gib(planning):
    with pytest.raises(BudgetError, match="smallest that works") as refusal:
        planning(Tiling(memory_gib=1e-9))
    return float(re.search(r"works is ([\d.]+) GiB", str(refusal.value))[1])


def fail_layers(monkeypatch, failing, error=None):
    """Makes the layer calls with these numbers run out of memory. Returns the layers and boxes of all calls."""
    calls, compute = [], SegmentRun._compute

    def faulty(self, value, box, *rest):
        calls.append((value, box))
        if len(calls) in failing:
            raise error or torch.OutOfMemoryError("CUDA out of memory.")
        return compute(self, value, box, *rest)

    monkeypatch.setattr(SegmentRun, "_compute", faulty)
    return calls
