"""The CUDA copier, against streams that run their work in any order that CUDA's rules allow."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from tiled_video_vae.tiling.device import copier

NAMES = "main", "up", "down"


class Stream:
    """Work is done when something waits for it or, if the stream is eager, as soon as its own waits are over."""

    device = None

    def __init__(self, card):
        self.card, self.queue, self.done = card, [], 0

    def add(self, work):
        self.queue.append(work)
        self.card.hurry()

    def advance(self, end, insist):
        while self.done < end:
            work = self.queue[self.done]
            if callable(work):
                work()
            elif insist:
                work[0].advance(work[1], insist)
            elif work[0].done < work[1]:
                return
            self.done += 1

    def wait_stream(self, other):
        self.add((other, len(other.queue)))

    def wait_event(self, event):
        if event.mark:
            self.add(event.mark)


class Event:
    mark = None

    def __init__(self, blocking=False):
        pass

    def record(self, stream):
        self.mark = stream, len(stream.queue)

    def synchronize(self):
        if self.mark:
            self.mark[0].advance(self.mark[1], insist=True)


class LateThread:
    """Does its tasks in order, and only when something waits for one."""

    def __init__(self, *_):
        self.tasks = []

    def submit(self, *call):
        self.tasks.append(call)
        return SimpleNamespace(result=lambda: self.advance(call))

    def advance(self, awaited):
        while any(call is awaited for call in self.tasks):
            task, *arguments = self.tasks.pop(0)
            task(*arguments)

    def shutdown(self, cancel_futures):
        self.tasks.clear()


class Card:
    """Any copy to or from its tensors is queued on the current stream."""

    def __init__(self, monkeypatch, eager, thread=LateThread):
        monkeypatch.setattr(copier, "ThreadPoolExecutor", thread)
        self.streams, self.eager, self.storages = {name: Stream(self) for name in NAMES}, eager, set()
        self.main = self.current = self.streams["main"]
        sides, copy = iter([self.streams["up"], self.streams["down"]]), torch.Tensor.copy_

        def queued_copy(target, source, non_blocking=False):
            on_card = {tensor.untyped_storage().data_ptr() for tensor in (target, source)} & self.storages
            return self.current.add(lambda: copy(target, source)) if on_card else copy(target, source)

        monkeypatch.setattr(torch.Tensor, "copy_", queued_copy)
        monkeypatch.setattr(copier, "PIECE_BYTES", 200)
        monkeypatch.setattr(copier, "_PINNED_BUFFERS", 7)
        fakes = {
            "current_stream": lambda _: self.main,
            "Stream": lambda _: next(sides),
            "Event": Event,
            "set_device": lambda _: None,
            "stream": self.on,
        }
        for name, fake in fakes.items():
            monkeypatch.setattr(torch.cuda, name, fake)

        # Earlier work, still queued, uses the memory that the copier's staging_buffers are about to be given.
        staging_buffers = []
        self.main.queue.append(lambda: [staging.bytes.fill_(255) for staging in staging_buffers])
        self.eager, self.copier = (), None
        self.copier = copier.StreamCopier(torch.device("cpu"))
        staging_buffers += self.copier.staging_buffers
        self.staging_buffers, self.eager = [self.holding(staging.bytes) for staging in staging_buffers], eager

    def holding(self, tensor):
        self.storages.add(tensor.untyped_storage().data_ptr())
        return tensor

    @contextmanager
    def on(self, stream):
        self.current = stream
        yield
        self.current = self.main

    def hurry(self):
        for name in self.eager * 2:
            self.streams[name].advance(len(self.streams[name].queue), insist=False)

    def finish(self):
        for stream in self.streams.values():
            stream.advance(len(stream.queue), insist=True)


@pytest.mark.parametrize("shape", [(3, 9, 8, 5), (1, 2, 3, 5)], ids=["many pieces", "one piece"])
@pytest.mark.parametrize(
    "eager", [names for count in range(4) for names in itertools.combinations(NAMES, count)], ids=str
)
def test_every_copy_waits_for_what_it_must(monkeypatch, eager, shape):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    card = Card(monkeypatch, eager)
    block = card.holding(torch.zeros(shape[0], shape[1] + 1, *shape[2:]))[:, 1:]
    source, parked, outputs = values.clone(), torch.zeros(shape), torch.zeros(9, *shape, dtype=torch.float64)
    for output in outputs[:5]:
        card.copier.upload(block, source)
        source += 1  # which may be written to at once
        card.main.add(lambda: block.mul_(2))
        card.copier.download(parked, block)
        card.main.add(block.zero_)
        card.copier.upload(block, parked)
        card.copier.download(output, block)
    # Several in one direction, so that each staging and each pinned buffer is taken again while it may be busy.
    blocks = card.holding(torch.zeros(9, *shape))
    for number, each in enumerate(blocks):
        card.copier.upload(each, torch.full(shape, float(number)))
    for output, each in zip(outputs[5:], blocks, strict=False):
        card.copier.download(output, each)
    card.copier.flush()
    expected = [(values + number) * 2 for number in range(5)] + [torch.full(shape, float(n)) for n in range(4)]
    torch.testing.assert_close(outputs.float(), torch.stack(expected))
    card.finish()
    assert all((each == number).all() for number, each in enumerate(blocks))


def test_the_host_runs_ahead_of_the_card(monkeypatch):
    card = Card(monkeypatch, eager=())
    for _ in range(7):
        card.copier.download(torch.zeros(8), card.holding(torch.ones(8)))
    assert card.main.done == 0


def test_after_an_interrupt_no_copy_lands_in_memory_that_was_given_back(monkeypatch):
    def interrupt(event):
        raise KeyboardInterrupt

    card = Card(monkeypatch, eager=())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(card.main, "wait_event", interrupt)
        card.copier.upload(card.holding(torch.zeros(8)), torch.ones(8))
    card.copier.close()
    card.main.add(lambda: [staging.fill_(7) for staging in card.staging_buffers])
    card.finish()
    assert all((staging == 7).all() for staging in card.staging_buffers)


def test_after_a_cancel_no_download_reads_memory_that_was_given_back(monkeypatch):
    card = Card(monkeypatch, eager=())
    card.copier.download(torch.zeros(8), card.holding(torch.ones(8)))
    card.copier.close()
    card.main.advance(len(card.main.queue), insist=True)
    downloads = card.streams["down"]
    assert downloads.done == len(downloads.queue) > 0


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_a_thread_of_its_own_writes_the_result_and_ends_with_the_copier(monkeypatch, mode):
    threads_before = threading.active_count()
    writers = set()
    with mode():
        card = Card(monkeypatch, NAMES, ThreadPoolExecutor)
        block, result = card.holding(torch.randn(40, 30)), torch.zeros(40, 30)
        copy = torch.Tensor.copy_

        def noting_copy(target, source, **options):
            if target.untyped_storage().data_ptr() == result.data_ptr():
                writers.add(threading.current_thread())
            return copy(target, source, **options)

        monkeypatch.setattr(torch.Tensor, "copy_", noting_copy)
        card.copier.download(result, block)
        card.copier.flush()
    assert torch.equal(result, block) and len(writers - {threading.current_thread()}) == len(writers) == 1
    card.copier.close()
    assert threading.active_count() == threads_before


def test_a_job_that_outlives_the_main_thread_does_its_own_copies(monkeypatch):
    card = Card(monkeypatch, NAMES, ThreadPoolExecutor)
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)  # as when the main thread has returned
    block, result = card.holding(torch.randn(40, 30)), torch.zeros(40, 30)
    card.copier.download(result, block)
    card.copier.flush()
    assert torch.equal(result, block)
