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
import psutil
import torch
from comfy.model_patcher import ModelPatcher

from support.models import distance, latent, preparing_for_free
from tiled_video_vae import BudgetError, Tiling
from tiled_video_vae.measuring.counter import Counter
from tiled_video_vae.measuring.measure import allocator_peak
from tiled_video_vae.nodes.decode import _to_images
from tiled_video_vae.nodes.host.vaes import adoption, memory
from tiled_video_vae.nodes.host.vaes.managed_model import ManagedModel
from tiled_video_vae.tiling.device.memory import GIB
from tiled_video_vae.tiling.running.tiles import SegmentRun
from tiled_video_vae.vae.families.registry import RELEASED
from tiled_video_vae.vae.synthetic import random_vae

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
            WanImageToVideo.execute(text, text, vae, 192, 128, 17, 1, torch.rand(17, 128, 192, 3))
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
        # Newer versions take a weight on `meta` for one that its file lacked, and give it real zeros.
        mock.patch.object(comfy.ops.disable_weight_init, "_zero_init_parameter", create=True),
    ):
        management.load_models_gpu([diffusion], force_full_load=True)
        yield diffusion


def memory_requests():
    def decode_beside(diffusion_gib, tiling, other_programs_gib=0):
        """Its plan, and the GiB of the diffusion model that were unloaded for it."""
        with card(diffusion_gib, other_programs_gib) as diffusion:
            model = ManagedModel(random_vae(RELEASED["wan2.1"], "meta", torch.bfloat16))
            vae = adoption.from_patcher(memory.Patcher(model, META, META))
            before = diffusion.loaded_size()
            plan = vae.job(vae.latents(torch.zeros(1, 16, 21, 90, 160)), tiling).plan
            assert plan.working_bytes <= management.get_free_memory() and vae.patcher.loaded_size() > 0
            return plan, (before - diffusion.loaded_size()) / GIB

    default, unloaded = decode_beside(21.5, Tiling())
    assert unloaded == 0 and default.working_bytes <= 2 * GIB
    for diffusion_gib in 8, 22.5, 23.75:  # what is loaded changes no plan, and only what the plan needs goes
        plan, unloaded = decode_beside(diffusion_gib, Tiling())
        weights_and_reserve_gib = 0.27 + management.extra_reserved_memory() / GIB
        lacking_gib = max(0, diffusion_gib + plan.working_bytes / GIB + weights_and_reserve_gib - 24)
        assert plan.segments == default.segments and abs(unloaded - lacking_gib) < 0.1, (unloaded, lacking_gib)
    plan, unloaded = decode_beside(23.75, Tiling(0.25))  # the host has a floor of its own
    assert plan.working_bytes <= 0.25 * GIB and 0.8 < unloaded < 1.5
    assert decode_beside(0.1, Tiling(), other_programs_gib=23.2)[0].working_bytes < 0.6 * GIB


def the_stock_model_is_copied_once_unloaded_and_let_go(name):
    theirs = stock(name)
    before = {key: tensor.clone() for key, tensor in theirs.get_sd().items()}
    mine, _ = adoption.bounded(theirs)
    assert adoption.bounded(theirs)[0].engine_patcher is mine.engine_patcher
    management.load_models_gpu([theirs.patcher])
    theirs.patcher.offload_device = torch.device("cpu", 0)  # as if it were on a GPU now
    mine.first_stage_model.decode(torch.zeros(1, 128, 1, 2, 2))
    mine.decode(torch.zeros(1, 128, 1, 2, 2))
    assert mine.engine_patcher in management.loaded_models() and theirs.patcher not in management.loaded_models()
    torch.testing.assert_close(dict(theirs.get_sd()), before, rtol=0, atol=0, equal_nan=True)
    copied = weakref.ref(mine.engine_patcher.model)
    del mine, theirs
    gc.collect()
    gc.collect()
    assert copied() is None


@preparing_for_free()
def prepared_weights_go_when_the_host_asks_for_memory(name):
    vae = ours(name)
    z, store = latent(vae.model.vae, 2, 4, 4), vae.model.vae.weights.prepared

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


def little_host_memory_is_no_reason_to_refuse(name):
    """Another model holds it all in pinned weights. Versions that cannot pin have nothing to give back."""
    vae, other, free, on_disk = ours(name), ModelPatcher(torch.nn.Linear(2, 2), CPU, CPU), [1e3], []
    samples, output = {"samples": latent(vae.model.vae, 2, 2, 2)}, Path(folder_paths.get_output_directory())
    expected, before = vae.decode(samples["samples"])[0], set(output.rglob("*.latent"))

    def unpin(size_bytes, **_):
        free.append(size_bytes)
        return size_bytes

    management.load_models_gpu([other])
    other.partially_unload_ram = unpin
    other.model.dynamic_pins = {CPU: {"active": False, "current_prompt": False}}
    with (
        mock.patch.object(memory, "free_host_bytes", lambda: max(free)),
        mock.patch.object(other, "is_dynamic", return_value=True, create=True),  # newer versions pin no other kind
    ):
        images, text = _to_images(samples, vae, {}).args
    can_release = "pins_required" in inspect.signature(management.free_memory).parameters
    assert distance(images, expected) < 1e-4 and ("leanest plan" in text) != can_release == (len(free) == 2)

    def look(*_):
        on_disk.append(len(set(output.rglob("*.latent")) - before))

    nearly_full = psutil.virtual_memory()._replace(available=1000)
    with (
        mock.patch.object(psutil, "virtual_memory", lambda: nearly_full),
        mock.patch.object(comfy.utils.ProgressBar, "update_absolute", look),
    ):
        images, text = _to_images(samples, vae, {}).args
    assert distance(images, expected) < 1e-4 and "leanest plan" in text
    assert set(on_disk) == {1} and set(output.rglob("*.latent")) == before


def a_true_shortage_is_one_that_comfyui_knows(name):
    with (
        mock.patch.object(SegmentRun, "_compute", side_effect=torch.cuda.OutOfMemoryError("CUDA out of memory.")),
        raises(management.OOM_EXCEPTION, r"(?s)smallest tiles.*The latent was saved") as caught,
    ):
        ours(name).decode(torch.zeros(1, 16, 2, 2, 2))
    assert isinstance(caught.exception, BudgetError)


def cancel(name):
    vae, updates = ours(name), []
    samples, tiling = {"samples": latent(vae.model.vae, 4, 6, 6)}, {"tile_frames": 1, "tile_size": 32}
    expected = vae.decode(samples["samples"])[0]
    saved = set(Path(folder_paths.get_output_directory()).rglob("*"))

    def press_cancel(bar, done, total):
        updates.append(done)
        management.interrupt_current_processing(len(updates) == 20)

    vae.model.vae.weights.prepared.clear()
    with Counter("cpu") as counter, mock.patch.object(comfy.utils.ProgressBar, "update_absolute", press_cancel):
        try:
            _to_images(samples, vae, tiling)
        except management.InterruptProcessingException:
            vae.model.vae.weights.prepared.clear()
            assert len(updates) == 20 and counter.live_bytes == 0
        else:
            raise AssertionError("it went on")
    assert set(Path(folder_paths.get_output_directory()).rglob("*")) == saved
    assert distance(_to_images(samples, vae, tiling).args[0], expected) < 1e-4
