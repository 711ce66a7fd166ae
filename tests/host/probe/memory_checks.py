"""Checks of what is asked of the host's memory manager and given back to it, through its own functions."""

import gc
import inspect
import weakref
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import comfy.model_management as management
import comfy.ops
import comfy.utils
import folder_paths
import torch
from comfy.model_patcher import ModelPatcher

from support.models import distance, latent
from tiled_video_vae import BudgetError, Tiling
from tiled_video_vae.measuring.counter import Counter
from tiled_video_vae.measuring.measure import allocator_peak
from tiled_video_vae.nodes import adoption, lending
from tiled_video_vae.nodes.bounded_vae import BoundedVAE
from tiled_video_vae.nodes.decode import _to_images
from tiled_video_vae.nodes.managed_model import ManagedModel
from tiled_video_vae.tiling.device.memory import GIB
from tiled_video_vae.vae.synthetic import RELEASED, random_vae

from . import stock
from .checks import CPU, ours, raises

META = torch.device("meta")


def stock_nodes_stay_within_the_budget(name):
    from comfy_extras.nodes_wan import WanImageToVideo

    vae, text, peaks = ours(name), [[torch.zeros(1, 1, 8), {}]], []
    for budget_gib in None, 0.008:
        vae.tiling = Tiling(budget_gib, *[None if budget_gib else 9999] * 2)

        def measured(pixels, encode=vae.encode):
            with allocator_peak(CPU) as peak:
                result = encode(pixels)
            peaks.append(peak.size_bytes - result.nbytes)
            return result

        with mock.patch.object(vae, "encode", measured):
            WanImageToVideo.execute(text, text, vae, 192, 128, 17, 1, torch.rand(1, 128, 192, 3))
    assert peaks[1] <= 0.008 * GIB < peaks[0] / 4


@contextmanager
def card(diffusion_gib, other_programs_gib=0):
    """Of 24 GiB, on `meta`, with a diffusion model loaded. The host's own code decides what to unload."""

    def free_bytes(device=None, torch_free_too=False):
        held = sum(loaded.model.loaded_size() for loaded in management.current_loaded_models)
        free = (24 - other_programs_gib) * GIB - held
        return (free, 0) if torch_free_too else free

    linear = comfy.ops.manual_cast.Linear
    layers = [linear(2048, 2048, bias=False, device=META) for _ in range(round(diffusion_gib * 64))]  # 1/64 GiB each
    diffusion = ModelPatcher(torch.nn.Sequential(*layers), META, META)
    with (
        mock.patch.object(management, "current_loaded_models", []),
        mock.patch.object(management, "get_total_memory", lambda *_: 24 * GIB),
        mock.patch.object(management, "get_free_memory", free_bytes),
        mock.patch.object(management, "vae_offload_device", lambda: META),
    ):
        management.load_models_gpu([diffusion], force_full_load=True)
        yield diffusion


def memory_requests():
    def decode_beside(diffusion_gib, tiling, other_programs_gib=0):
        """Its plan, and the GiB of the diffusion model that were unloaded for it."""
        with card(diffusion_gib, other_programs_gib) as diffusion:
            vae = BoundedVAE(ManagedModel(random_vae(RELEASED["wan2.1"], "meta", torch.bfloat16)))
            before = diffusion.loaded_size()
            plan = vae.job(vae.latents(torch.zeros(1, 16, 21, 90, 160)), tiling).plan
            assert plan.working_bytes <= management.get_free_memory() and vae.patcher.loaded_size() > 0
            return plan, (before - diffusion.loaded_size()) / GIB

    fastest, unloaded = decode_beside(8, Tiling())
    assert unloaded == 0 and fastest.working_bytes < 4 * GIB
    plan, unloaded = decode_beside(21.5, Tiling())  # a little slower, and the diffusion model stays
    assert unloaded == 0 and plan.working_bytes < fastest.working_bytes and plan.seconds <= 1.1 * fastest.seconds
    plan, unloaded = decode_beside(23.75, Tiling())  # only a part of it goes
    assert 1 < unloaded < 4 and plan.seconds <= 1.15 * fastest.seconds
    plan, unloaded = decode_beside(23.75, Tiling(0.25))  # the host has a floor of its own
    assert plan.working_bytes <= 0.25 * GIB and 0.8 < unloaded < 1.5
    assert decode_beside(0.1, Tiling(), other_programs_gib=23.2)[0].working_bytes < 0.6 * GIB


def the_stock_model_is_copied_once_unloaded_and_let_go(name):
    theirs = stock(name)
    before = {key: tensor.clone() for key, tensor in theirs.get_sd().items()}
    mine = adoption.bounded(theirs)
    assert adoption.bounded(theirs).first_stage_model is mine.first_stage_model
    management.load_models_gpu([theirs.patcher])
    theirs.patcher.offload_device = torch.device("cpu", 0)  # as if it were on a GPU now
    mine.decode(latent(mine.engine, 1, 2, 2))
    assert mine.patcher in management.loaded_models() and theirs.patcher not in management.loaded_models()
    assert all(torch.equal(before[key], tensor) for key, tensor in theirs.get_sd().items())
    copied = weakref.ref(mine.first_stage_model)
    del mine, theirs
    gc.collect()
    gc.collect()
    assert copied() is None


def prepared_weights_go_when_the_host_asks_for_memory(name):
    vae = ours(name)
    z, store = latent(vae.engine, 2, 4, 4), vae.engine.weights.prepared

    def nothing_free(device, torch_free_too=False):
        return (0, 0) if torch_free_too else 0

    def partly():
        with mock.patch.object(management, "get_free_memory", nothing_free):
            management.free_memory(1000, CPU, keep_loaded=management.current_loaded_models[1:])
        assert 0 < vae.patcher.loaded_size() < vae.patcher.model_size()

    expected = vae.decode(z)
    for unload in partly, management.unload_all_models:
        management.load_models_gpu([vae.patcher])
        assert store.held_bytes > 0
        unload()
        assert store.held_bytes == 0 and torch.equal(vae.decode(z), expected)


def host_memory_is_reclaimed_before_a_refusal(name):
    """Another model holds it all in pinned weights. Hosts that cannot pin have nothing to give back."""
    vae, other, free = ours(name), ModelPatcher(torch.nn.Linear(2, 2), CPU, CPU), [1e3]
    other.partially_unload_ram = free.append
    management.load_models_gpu([other])
    with mock.patch.object(lending, "free_host_bytes", lambda: max(free)):
        if "pins_required" in inspect.signature(management.free_memory).parameters:
            assert vae.decode(latent(vae.engine, 2, 2, 2)).shape == (1, 5, 16, 16, 3) and len(free) == 2
            return
        with raises(BudgetError, "host memory"):
            vae.decode(latent(vae.engine, 2, 2, 2))


def cancel(name):
    vae, updates = ours(name), []
    samples, tiling = {"samples": latent(vae.engine, 4, 6, 6)}, {"tile_frames": 1, "tile_size": 32}
    expected = vae.decode(samples["samples"])[0]
    saved = set(Path(folder_paths.get_output_directory()).rglob("*"))

    def press_cancel(bar, done, total):
        updates.append(done)
        management.interrupt_current_processing(len(updates) == 20)

    vae.engine.weights.prepared.clear()
    with Counter("cpu") as counter, mock.patch.object(comfy.utils.ProgressBar, "update_absolute", press_cancel):
        try:
            _to_images(samples, vae, tiling)
        except management.InterruptProcessingException:
            vae.engine.weights.prepared.clear()
            assert len(updates) == 20 and counter.live_bytes == 0
        else:
            raise AssertionError("it went on")
    assert set(Path(folder_paths.get_output_directory()).rglob("*")) == saved
    assert distance(_to_images(samples, vae, tiling).args[0], expected) < 1e-4
