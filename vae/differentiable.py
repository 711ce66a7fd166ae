"""An encode or decode that autograd can go back through, to its input."""

import logging
import math
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from ..errors import BudgetError, InputError, warn_the_caller
from ..notices import note, warning
from ..tiling.device import abilities
from ..tiling.device.copier import copier_for
from ..tiling.device.memory import gib_text, release_cache
from ..tiling.device.shortage import DeviceFullError, Shortage, shortage_in
from ..tiling.gradients.passes import Kept, Passes
from ..tiling.gradients.planner import GradientPlan
from ..tiling.kernels import speeds
from ..tiling.planning.policy import RETRY_SHARES
from ..tiling.planning.request import Request
from ..tiling.running.executor import Progress
from ..tiling.running.tensors import Tensors
from ..tiling.settings import Tiling
from .gradient_budget import WASTEFUL_OVERLAP, GradientBudget
from .job import Compute, OnPlan, check_finite
from .job_request import request_for
from .memory_provider import MemoryProvider
from .progress import JobProgress
from .source import Sink, Source, has_a_tangent, needs_gradient
from .weights import Weights, checksum

_BOTH_PASSES = note("These figures cover the backward pass too. Repeated frames are each computed.")

_Tiles = Generator[None, None, None]  # it yields after each tile
_Pass = Callable[[Passes], tuple[int, _Tiles]]  # it gives the number of its tiles too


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


class DifferentiableJob:
    """One encode or decode with its backward pass. Both are planned as soon as it is made.

    It lives as long as autograd's record of the call, and until the backward pass it holds the values at the cuts.
    """

    def __init__(
        self, compute: Compute, source: Source, tiling: Tiling, progress: Progress | None, on_plan: OnPlan | None
    ) -> None:
        if source.noises:
            raise InputError(
                f"No gradient flows through a diffusion decoder, and this is {source.layout.name}.",
                "Use the convolutional LTX VAE, which takes the same latents.",
            )
        overlap, overlap_notices = source.overlap(tiling.temporal_overlap)
        if overlap is not None:
            raise InputError(
                "temporal_overlap cannot be used with differentiable=True: only the exact result has a gradient.",
                "Set it to None.",
            )
        self._compute = compute
        self._source = source
        self._progress = progress
        self._on_plan = on_plan
        self._notices = [*source.notices, *overlap_notices, _BOTH_PASSES]
        self._kept: dict[int, Kept] = {}  # by batch item
        self._used_weights: set[str] = set()
        self._checksum = ""  # of those, after the forward pass

        provider = MemoryProvider(compute.device)
        with abilities.own_settings(compute.device):
            machine = compute.machine()
            request = request_for(source, Sink(source.device, source.dtype), tiling, machine, at_most=False)
            request = _with_the_gradient(request, source)
            machine = speeds.measured_for(source.graph, machine, request.budget_bytes, provider.make_room)
        self._budget = GradientBudget(source, machine, provider.offer())
        plan = self._budget.plan(request)
        if plan is None:
            raise self._budget.refusal(request)
        if plan.overlap_factor > 2 * WASTEFUL_OVERLAP and not (tiling.tile_frames or tiling.tile_size):
            wasteful = warning(
                f"In so little memory the tiles overlap so much that they take {plan.overlap_factor:.0f} times the "
                "work. Raise memory_gib or host_gib."
            )
            self._notices.append(wasteful)
            warn_the_caller([wasteful])
        self._adopt(plan)

    def _adopt(self, plan: GradientPlan) -> None:
        """Make this the plan that runs, with the notices and facts that the planner does not know."""
        told = replace(plan.plan.with_notices(*self._notices, *plan.plan.notices), departure=self._source.why_inexact)
        self.plan = replace(plan, plan=told)
        if self._on_plan:
            self._on_plan(told)

    def run(self, tracked: Tensor) -> Tensor:
        """Return the result [B, T, H, W, C], recorded as a function of `tracked`, which the source was made from."""
        if has_a_tangent(tracked):
            raise NotImplementedError("The tiled VAE has no forward-mode AD. Use backward, or the model's own code.")
        return _Tiled.apply(tracked, self)

    def forward(self) -> Tensor:
        source = self._source
        order = (0, 4, 1, 2, 3) if source.channels_first else (0, 1, 2, 3, 4)
        output = torch.empty_permuted(source.output_shape, order, dtype=source.dtype, device=source.device)

        def tiles(passes: Passes) -> _Tiles:
            for item in source.items:
                self._kept[item] = {}
                yield from passes.forward(source.reader(item, self._compute.dtype), self._kept[item], output[item])
                if item < source.batch - self.plan.kept_items:
                    del self._kept[item]

        self._run(lambda passes: (source.batch * sum(passes.tile_counts), tiles(passes)))
        for item in source.items:
            check_finite(output[item : item + 1], source.box[0].start, self.plan.plan.machine)
        self._checksum = self._checksum_of_the_weights()
        return output

    def _weight(self, name: str) -> Tensor:
        if not self._checksum:
            self._used_weights.add(name)
        return self._compute.weights.tensor(name)

    def _checksum_of_the_weights(self) -> str:
        return checksum(map(self._compute.weights.tensor, sorted(self._used_weights)))

    def backward(self, output_gradient: Tensor) -> Tensor:
        """Return the gradient of the input. An item whose values are used up, or were not kept, is computed again."""
        if self._checksum_of_the_weights() != self._checksum:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: a "
                "weight of the VAE has changed since the forward pass. Call backward before you change the weights."
            )
        source = self._source
        gradient = torch.empty_permuted(
            source.gradient_shape, (0, 4, 1, 2, 3), dtype=source.dtype, device=source.device
        )
        graph_gradient = source.graph_input_in(gradient.zero_())

        def tiles(passes: Passes) -> _Tiles:
            for item in reversed(source.items):
                reader = source.reader(item, self._compute.dtype)
                if item not in self._kept:
                    self._kept[item] = {}
                    yield from passes.forward(reader, self._kept[item], None)
                yield from passes.backward(reader, self._kept.pop(item), output_gradient[item], graph_gradient[item])
                del reader

        def counted(passes: Passes) -> tuple[int, _Tiles]:
            missing = source.batch - len(self._kept)
            return source.batch * sum(passes.tile_counts) + missing * sum(passes.tile_counts[:-1]), tiles(passes)

        self._run(counted)
        return source.input_gradient(gradient)

    def _run(self, one_pass: _Pass) -> None:
        """Run a pass. If memory runs out, start it again with a smaller plan."""
        progress = JobProgress(self._progress)
        suspected_before = False
        while True:
            try:
                return self._attempt(one_pass, progress.up_to(1, 1))
            except BaseException as error:
                self._kept.clear()  # they may be unfinished, or partly overwritten
                shortage = shortage_in(error)
                if shortage is None or (shortage is Shortage.SUSPECTED and suspected_before):
                    raise
                suspected_before = suspected_before or shortage is Shortage.SUSPECTED
            # Only now, outside the handler, are the failed tile's tensors released.
            release_cache(self._compute.device)
            self._shrink_plan(shortage)

    def _attempt(self, one_pass: _Pass, progress: Progress) -> None:
        machine = self.plan.plan.machine
        lookup = Tensors(self._weight, asdict(self._source.conditioning), machine)
        with abilities.own_settings(machine.device), closing(copier_for(machine)) as copier:
            total, tiles = one_pass(Passes(self.plan, lookup, copier))
            with closing(tiles):
                progress(0, total)
                for done, _ in enumerate(tiles, start=1):
                    progress(done, total)

    def _shrink_plan(self, shortage: Shortage) -> None:
        """Replace the plan by one that takes less of the memory that ran out, or raise if there is none."""
        plan = self.plan.plan
        request = replace(plan.request, at_most=True)
        in_host_memory = shortage is Shortage.HOST and plan.machine.separate_memory
        share = RETRY_SHARES[0]
        if in_host_memory:
            request = replace(request, host_budget_bytes=plan.host_bytes - (1 - share) * plan.parked_bytes - 1)
        else:
            request = replace(request, budget_bytes=share * plan.working_bytes)
        smaller = self._budget.plan(request)
        if smaller is None:
            error = BudgetError if in_host_memory else DeviceFullError
            raise error(
                f"{'The host' if in_host_memory else plan.device} ran out of memory even with the smallest tiles.",
                "Close other programs, or use a smaller clip or another device.",
            )
        text = f"Memory ran out with a plan of {gib_text(plan.working_bytes)}, so a smaller one took over."
        logging.warning("Tiled Video VAE: %s", text)
        self._adopt(replace(smaller, plan=smaller.plan.with_notices(note(text))))


def _with_the_gradient(request: Request, source: Source) -> Request:
    """Count the input's gradient as a part of the result, and compute every frame, since each has its own gradient."""
    output = request.output
    size_bytes = math.prod(source.gradient_shape) * source.dtype.itemsize
    output = replace(
        output,
        host_bytes=output.host_bytes and output.host_bytes + size_bytes,
        device_bytes=output.device_bytes and output.device_bytes + size_bytes,
    )
    return replace(request, output=output, repeated_frames=frozenset())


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
