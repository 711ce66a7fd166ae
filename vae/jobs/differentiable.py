"""An encode or decode that autograd can go back through, to its input."""

import math
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from ...errors import InputError, warn_the_caller
from ...notices import note, warning
from ...tiling.device import abilities
from ...tiling.device.copier import copier_for
from ...tiling.device.memory import Memory
from ...tiling.device.shortage import Shortage
from ...tiling.planning.plan import Plan
from ...tiling.running.backward.passes import Kept, Passes
from ...tiling.running.executor import Finished, OnFrame, Progress
from ...tiling.running.tensors import Tensors
from ...tiling.settings import Tiling
from ..sources.source import Sink, Source, has_a_tangent, needs_gradient
from ..weights import Weights, checksum
from .job import AllocateForItem, Compute, Job, OnPlan
from .memory_provider import MemoryProvider
from .progress import JobProgress

_BOTH_PASSES = note("These figures cover the backward pass too. Repeated frames are each computed.")
_WARNED_WORK_FACTOR = 4


def wants_gradient(weights: Weights, values: object, noise: object = None) -> bool:
    """Say whether autograd will want the gradient of `values`. Raise if it will want one that cannot be given."""
    if torch.is_grad_enabled() and any(weight.requires_grad for weight in weights.parameters()):
        raise InputError(
            "The VAE's weights require a gradient, but only the input can get one.",
            "Freeze them with vae.weights.requires_grad_(False), or train them with the model's own code.",
        )
    if isinstance(noise, Tensor) and needs_gradient(noise):
        raise InputError("The noise requires a gradient, but none flows through a diffusion decoder.", "Detach it.")
    return isinstance(values, Tensor) and needs_gradient(values)


class _LeavingRoomForTheLoss(MemoryProvider):
    """Keeps half of the device's free memory in reserve, because the loss needs some between the two passes."""

    def offer(self) -> Memory:
        free = super().offer()
        if free.device_bytes == math.inf:
            return free
        return replace(free, device_bytes=free.device_bytes / 2, reserve_bytes=free.device_bytes / 2)


class DifferentiableJob(Job):
    """A job whose plan covers a backward pass too.

    It lives as long as autograd's record of the call, and until the backward pass it keeps the segments' results.
    """

    def __init__(
        self, compute: Compute, source: Source, tiling: Tiling, progress: Progress | None, on_plan: OnPlan | None
    ) -> None:
        if source.noises:
            raise InputError(
                f"No gradient flows through a diffusion decoder, and this is {source.layout.name}.",
                "Use the convolutional LTX VAE, which takes the same latents.",
            )
        self._progress = progress
        self._on_plan = on_plan
        self._kept: dict[int, Kept] = {}  # by batch item
        self._used_weights: set[str] = set()
        self._checksum = ""  # of those, after the forward pass

        source.is_differentiable = True
        source.notices.append(_BOTH_PASSES)
        provider = MemoryProvider(compute.device) if tiling.memory_gib else _LeavingRoomForTheLoss(compute.device)
        super().__init__(compute, source, Sink(), tiling, provider, at_most=False)

        assert self.plan.backward is not None
        work_factor = self.plan.backward.work_factor
        if work_factor > _WARNED_WORK_FACTOR and not (tiling.tile_frames or tiling.tile_size):
            wasteful = warning(
                f"In so little memory the tiles overlap so much that they take {work_factor:.0f} times the work. "
                "Raise memory_gib or host_gib."
            )
            self.plan = self.plan.with_notices(*self.plan.notices, wasteful)
            warn_the_caller([wasteful])

    def run_recorded(self, tracked: Tensor) -> Tensor:
        """Return the result [B, T, H, W, C], recorded as a function of `tracked`, which the source was made from."""
        if has_a_tangent(tracked):
            raise NotImplementedError("The tiled VAE has no forward-mode AD. Use backward, or the model's own code.")
        return _Tiled.apply(tracked, self)

    def forward(self) -> Tensor:
        output = self.run(self._progress, self._on_plan)
        self._checksum = self._checksum_of_the_weights()
        return output.detach()  # autograd would refuse to let a view be changed in place

    def _attempt(
        self, plan: Plan, items: range, allocate: AllocateForItem, progress: Progress, on_frame: OnFrame | None
    ) -> Generator[Finished, None, None]:
        """Run the forward pass of one batch item, and keep its segments' results if the plan has room for them."""
        (item,) = items
        assert plan.backward is not None
        time = self.source.box[0]
        output = allocate(item, time.start, time.stop)
        kept: Kept = {}
        with self._passes() as passes:
            tiles = passes.forward(self.source.reader(item, plan.dtype), kept, output[0])
            _count_off(tiles, sum(passes.tile_counts), progress)
        if item >= self.source.batch - plan.backward.kept_items:
            self._kept[item] = kept
        yield Finished(time.start, output, is_finite=False)

    def backward(self, output_gradient: Tensor) -> Tensor:
        """Return the gradient of the input."""
        if self._checksum_of_the_weights() != self._checksum:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: a "
                "weight of the VAE has changed since the forward pass. Call backward before you change the weights."
            )
        source = self.source
        channels_first = 0, 4, 1, 2, 3
        gradient = torch.empty_permuted(source.gradient_shape, channels_first, dtype=source.dtype, device=source.device)
        graph_gradient = source.graph_input_in(gradient.zero_())
        job_progress = JobProgress(self._progress)
        waiting = list(source.items)
        while waiting:
            item = waiting[-1]
            progress = job_progress.up_to(source.batch - item, source.batch)
            attempt = self._backward_attempt(item, output_gradient[item], graph_gradient[item], progress)
            for finished_item in self._until_memory_runs_out(attempt, self._on_plan):
                waiting.remove(finished_item)
        return source.input_gradient(gradient)

    def _backward_attempt(
        self, item: int, output_gradient: Tensor, input_gradient: Tensor, progress: Progress
    ) -> Generator[int, None, None]:
        """Run the backward pass of one batch item, and then yield it. What was not kept for it is computed again."""
        reader = self.source.reader(item, self.plan.dtype)
        with self._passes() as passes:
            tile_count = sum(passes.tile_counts)
            if item not in self._kept:
                tile_count += sum(passes.tile_counts[:-1])
            tiles = passes.backward(reader, self._kept.pop(item, None), output_gradient, input_gradient)
            _count_off(tiles, tile_count, progress)
        yield item

    @contextmanager
    def _passes(self) -> Iterator[Passes]:
        machine = self.plan.machine
        lookup = Tensors(self._weight, asdict(self.source.conditioning), machine)
        with abilities.own_settings(machine.device), closing(copier_for(machine)) as copier:
            yield Passes(self.plan, lookup, copier)

    def _free_memory(self, shortage: Shortage) -> None:
        self._kept.clear()  # the next plan has other segments
        super()._free_memory(shortage)

    def _weight(self, name: str) -> Tensor:
        if not self._checksum:
            self._used_weights.add(name)
        return self.compute.weights.tensor(name)

    def _checksum_of_the_weights(self) -> str:
        return checksum(map(self.compute.weights.tensor, sorted(self._used_weights)))


def _count_off(tiles: Generator[None, None, None], tile_count: int, progress: Progress) -> None:
    """Run a pass to its end, and report each tile."""
    with closing(tiles):
        progress(0, tile_count)
        for done, _ in enumerate(tiles, start=1):
            progress(done, tile_count)


class _Tiled(torch.autograd.Function):
    """Autograd's record of a `DifferentiableJob`."""

    @staticmethod
    def forward(ctx: Any, tracked: Tensor, job: DifferentiableJob) -> Tensor:
        ctx.job = job
        ctx.save_for_backward(tracked)
        return job.forward()

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled():
            raise InputError(
                "create_graph=True asks for a second derivative, but the tiled VAE gives only the first.",
                "Leave it out, or use the model's own code.",
            )
        # The job reads the input again. Unpacking it makes torch raise if it has been changed in place, or was freed.
        _ = ctx.saved_tensors
        with torch.inference_mode(False), torch.no_grad():  # some layers use autograd, which inference mode forbids
            return ctx.job.backward(output_gradient), None
