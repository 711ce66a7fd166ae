"""A model of a GPU's timing for dry runs, with a clock for each thread of the host and one for each CUDA stream.

It sees only torch's calls, and takes none of the planner's formulas. A call advances its thread's clock. Its kernel
starts when both that thread and its stream are ready, and takes as long as its arithmetic or its memory traffic,
whichever is slower. A wait joins two clocks.
"""

import collections
import math
import weakref
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple
from unittest import mock

import torch

from tiled_video_vae.measuring.counter import Counter
from tiled_video_vae.tiling.device import abilities
from tiled_video_vae.tiling.device.copier import Copier, StreamCopier
from tiled_video_vae.tiling.graph.span import size_of
from tiled_video_vae.tiling.kernels.probing import speeds

aten = torch.ops.aten
_ONLY_WRITE_THEIR_FIRST_ARGUMENT = {aten.copy_, aten.zero_, aten.fill_}
_READ_NOTHING = {aten.zeros_like, aten.new_zeros, aten.randn_like}
_QUEUED_KERNELS = 1024  # a launch waits once the driver holds so many
_WAVE_OUTPUTS = 128 * 128  # what one multiprocessor computes of a convolution at a time


@dataclass(frozen=True)
class Card:
    """The assumed rates of a GPU, and of the computer around it."""

    name: str
    memory_gib: int
    multiprocessors: int
    flops_per_second: float  # of convolutions, matrix products and attention
    memory_bytes_per_second: float
    bus_bytes_per_second: float

    # What a call takes on the host.
    operation_seconds: float = 10e-6
    convolution_seconds: float = 45e-6
    program_seconds: float = 25e-6
    new_shape_seconds: float = 5e-3  # more, for the first convolution of each shape
    fresh_ram_bytes_per_second: float = 3e9  # the first write to an allocation
    ram_bytes_per_second: float = 10e9

    transposes: bool = True  # cuDNN copies channels-first tensors to channels-last for the tensor cores, and back
    in_whole_waves: bool = False  # a convolution's last wave takes as long as a full one


SMALL_CARD = Card("like an RTX 3060", 12, 28, 24e12, 310e9, 12e9)
MIDDLE_CARD = Card("like an RTX 4090", 24, 128, 150e12, 880e9, 24e9)
LARGE_CARD = Card("like an H100", 80, 132, 600e12, 2800e9, 50e9)


class Clock:
    """When a thread of the host will have done all that it has been given."""

    def __init__(self):
        self.seconds = 0.0

    def wait_until(self, seconds):
        self.seconds = max(self.seconds, seconds)


class Stream(Clock):
    device = torch.device("meta")

    def __init__(self):
        super().__init__()
        self.ends = collections.deque(maxlen=_QUEUED_KERNELS)  # of its latest kernels
        self.busy_seconds = 0.0

    def wait_event(self, event):
        self.wait_until(event.seconds)

    wait_stream = wait_event


class Event:
    def __init__(self, timeline):
        self.timeline = timeline
        self.seconds = 0.0

    def record(self, stream):
        self.seconds = max(stream.seconds, self.timeline.thread.seconds)

    def synchronize(self):
        self.timeline.thread.wait_until(self.seconds)


class Worker:
    """Stands for a pool of one thread. It does each task at once, but on a clock of its own."""

    def __init__(self, timeline):
        self.timeline = timeline
        self.clock = Clock()

    def submit(self, task, *arguments):
        timeline = self.timeline
        self.clock.wait_until(timeline.thread.seconds)
        launching, timeline.thread = timeline.thread, self.clock
        task(*arguments)
        timeline.thread = launching
        end_seconds = self.clock.seconds
        future = Future()
        future.result = lambda: timeline.thread.wait_until(end_seconds)
        return future

    def shutdown(self, **_):
        self.timeline.thread.wait_until(self.clock.seconds)


class Modelled(NamedTuple):
    seconds: float
    busy_share: float  # of that time, in which the GPU computes
    peak_bytes: int


class Timeline(Counter):
    """Keeps the clocks for the torch calls in its `with` block, in which the meta device stands for the card."""

    def __init__(self, card):
        super().__init__("meta")
        self.card = card
        self.thread = Clock()
        self.streams = [Stream()]
        self.stream = self.streams[0]
        self._untouched_bytes = weakref.WeakKeyDictionary()  # of each allocation in RAM

    def perf_counter(self):
        return self.thread.seconds

    def synchronize(self, _=None):
        self.thread.wait_until(max(stream.seconds for stream in self.streams))

    def result(self):
        self.synchronize()
        return Modelled(self.thread.seconds, self.streams[0].busy_seconds / self.thread.seconds, self.peak_bytes)

    def launch(self, host_seconds, device_seconds):
        stream = self.stream
        if len(stream.ends) == _QUEUED_KERNELS:
            self.thread.wait_until(stream.ends[0])
        self.thread.seconds += host_seconds
        stream.wait_until(self.thread.seconds)
        stream.seconds += device_seconds
        stream.busy_seconds += device_seconds
        stream.ends.append(stream.seconds)

    def _kernel(self, host_seconds, traffic_bytes, flops=0):
        card = self.card
        self.launch(host_seconds, max(flops / card.flops_per_second, traffic_bytes / card.memory_bytes_per_second))

    def program(self, covered, blocks, bias, norm, summed, normed):
        """Stands for the launch of our CUDA program, whose source says what it reads and writes."""
        main, skip, total, _ = blocks
        summed_cells, normed_cells = (math.prod(size_of(box)) if box else 0 for box in (summed, normed))
        both_cells = 0
        if summed and normed:
            both = (min(a.stop, b.stop) - max(a.start, b.start) for a, b in zip(summed, normed, strict=True))
            both_cells = math.prod(max(0, length) for length in both)
        cells = summed_cells * sum(each is not None for each in (main, skip, total)) + 2 * normed_cells - both_cells
        self.launches += 1
        self._kernel(self.card.program_seconds, cells * covered.shape[3] * covered.itemsize)

    def _call(self, func, args, kwargs, inputs):
        """A large copy within RAM is only timed, since it would move nothing but uninitialised values."""
        if func is aten.copy_.default and args[0].is_cpu and args[0].nbytes > 2**16:
            return args[0]
        return super()._call(func, args, kwargs, inputs)

    def _count(self, func, args, kwargs, result, inputs, outputs):
        flops, shapes, launches = self.flops, len(self.conv_shapes), self.launches
        super()._count(func, args, kwargs, result, inputs, outputs)
        flops = self.flops - flops
        read = [tensor for tensor in inputs if tensor is not kwargs.get("out")]
        if func.overloadpacket in _ONLY_WRITE_THEIR_FIRST_ARGUMENT:
            read = read[1:]
        elif func.overloadpacket in _READ_NOTHING:
            read = []

        is_copy = func.overloadpacket in (aten.copy_, aten._to_copy)
        if is_copy and read[0].is_meta != result.is_meta:
            non_blocking = kwargs.get("non_blocking") or args[2:] == (True,)
            self._transfer(result, read[0], non_blocking)
        elif self.launches == launches:
            if read and outputs and outputs[0].is_cpu and "empty" not in func.name():
                self._work_in_ram(outputs[0], read[0])
        elif func.overloadpacket is aten.convolution:
            self._convolution(*args[:3], result, flops, is_new=len(self.conv_shapes) > shapes)
        else:
            self._kernel(self.card.operation_seconds, sum(map(_distinct_bytes, read + outputs)), flops)

    def _convolution(self, window, filters, bias, result, flops, is_new):
        card = self.card
        if card.in_whole_waves:
            waves = result.numel() / (card.multiprocessors * _WAVE_OUTPUTS)
            flops *= math.ceil(waves) / waves
        host_seconds = card.convolution_seconds + is_new * card.new_shape_seconds
        tensor_bytes = window.nbytes + filters.nbytes + result.nbytes
        self._kernel(host_seconds, tensor_bytes, flops)
        if card.transposes and window.stride(1) != 1 and filters.stride(1) != 1:
            self._kernel(0, 2 * tensor_bytes)
        if bias is not None:  # torch adds it in a pass of its own
            self._kernel(0, 2 * result.nbytes)

    def _transfer(self, target, source, non_blocking):
        """A blocking copy waits for the stream, and also has to pass through pageable RAM."""
        bus_bytes = min(source.nbytes, target.nbytes)
        self.launch(self.card.operation_seconds, bus_bytes / self.card.bus_bytes_per_second)
        if not non_blocking:
            self.thread.wait_until(self.stream.seconds)
            self._work_in_ram(target, source)

    def _work_in_ram(self, target, source):
        card = self.card
        size_bytes = max(target.nbytes, _distinct_bytes(source))
        fresh_bytes = 0
        if target.is_cpu:
            storage = target.untyped_storage()
            untouched_bytes = self._untouched_bytes.get(storage, storage.nbytes())
            fresh_bytes = min(untouched_bytes, target.nbytes)
            self._untouched_bytes[storage] = untouched_bytes - fresh_bytes
        self.thread.seconds += (
            card.operation_seconds
            + fresh_bytes / card.fresh_ram_bytes_per_second
            + (size_bytes - fresh_bytes) / card.ram_bytes_per_second
        )

    def _new_stream(self, _):
        self.streams.append(Stream())
        return self.streams[-1]

    @contextmanager
    def _on_stream(self, stream):
        before, self.stream = self.stream, stream
        yield
        self.stream = before

    @contextmanager
    def running(self):
        """Enter the timeline, with its clocks in the place of CUDA's and of the threads that the pack starts."""
        pack = "tiled_video_vae.tiling"
        stand_ins = {
            "torch.cuda.Stream": self._new_stream,
            "torch.cuda.Event": lambda **_: Event(self),
            "torch.cuda.current_stream": lambda _: self.stream,
            "torch.cuda.stream": self._on_stream,
            f"{pack}.device.copier.ThreadPoolExecutor": lambda *_, **__: Worker(self),
            f"{pack}.kernels.programs.cuda_programs._launch": self.program,
            f"{pack}.kernels.probing.timing.time": self,
            f"{pack}.kernels.probing.timing.synchronize": self.synchronize,
            f"{pack}.running.executor.copier_for": _copier_of_a_real_card,
        }
        with ExitStack() as stack:
            for name, stand_in in stand_ins.items():
                stack.enter_context(mock.patch(name, stand_in))
            yield stack.enter_context(self)


def _copier_of_a_real_card(machine):
    return StreamCopier(machine.device) if machine.pinned_copies else Copier(machine.device)


def probed_on(card):
    """Return a context in which a dry run's jobs plan with what the real probe finds on this card."""

    def measured(wanted, machine, _):
        with Timeline(card).running():
            return wanted.measure(machine)

    def describe(*arguments, describe=abilities.describe):
        return replace(describe(*arguments), multiprocessors=card.multiprocessors)

    stack = ExitStack()
    stack.enter_context(mock.patch.object(abilities, "describe", describe))
    stack.enter_context(mock.patch.object(speeds, "_kept_or_measured", measured))
    return stack


def run_on(card, job):
    """Run a dry job on this card, and return its timeline."""
    with Timeline(card).running() as timeline:
        for _ in job.stream() if job.sink.stream else [job.run()]:
            pass
    return timeline


def _distinct_bytes(tensor):
    """A value that is broadcast is read only once."""
    lengths = (length for length, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(lengths) * tensor.itemsize
