"""What is particular to HunyuanVideo 1.5: attention across frames, as its makers run it and as ComfyUI does."""

import random
from dataclasses import replace

import pytest
import torch

from support.files import save
from support.models import clip, distance, image_to_video, job_for, latent, small_vae
from support.plans import random_plan
from support.references import diffusers_model, from_tensors, reference
from tiled_video_vae import BudgetError, FileError, Tiling, load
from tiled_video_vae.measuring.counter import Counter
from tiled_video_vae.measuring.measure import allocator_peak
from tiled_video_vae.vae.families.registry import RELEASED
from tiled_video_vae.vae.jobs.job import ONE_TILE
from tiled_video_vae.vae.synthetic import random_vae

GIB = 2**30


def as_in_comfyui(vae):
    return replace(vae, layout=vae.layout.as_stock_loads_it(None))


def gradient_of(call, data):
    data = data.detach().requires_grad_()
    return torch.autograd.grad(call(data).square().sum(), data)[0]


def test_only_comfyuis_attention_sees_later_frames():
    vae = small_vae("hunyuan1.5")
    z = latent(vae, 3, 2, 2)
    assert distance(vae.decode(z)[:, :, :5], vae.decode(z[:, :, :2])) < 1e-9
    assert distance(as_in_comfyui(vae).decode(z)[:, :, :5], as_in_comfyui(vae).decode(z[:, :, :2])) > 1e-3


@pytest.mark.parametrize("seed", range(3))
def test_attention_to_the_whole_clip_is_the_same_in_any_plan(device, seed):
    vae = as_in_comfyui(small_vae("hunyuan1.5", device=device))
    for kind in "decode", "encode":
        job = job_for(vae, kind, (4, 2, 1), ONE_TILE)
        expected = job.run()
        job.plan = replace(random_plan(job.plan, random.Random(seed)), kernels=job.plan.kernels)
        assert distance(job.run(), expected) < 1e-9


def test_its_streams_parts_and_repeated_frames(device):
    vae = as_in_comfyui(small_vae("hunyuan1.5", device=device))
    z = latent(vae, 6, 2, 2)
    expected = vae.decode(z, ONE_TILE)
    slabs = list(vae.decode_stream(z, Tiling(tile_frames=1)))
    assert distance(torch.cat(slabs, dim=2), expected) < 1e-9
    assert max(slab.shape[2] for slab in slabs) == 4  # they do not all come at once
    part = vae.decode(z, Tiling(tile_frames=2), frames=slice(7, 12), crop=(3, 5, 9, 8))
    assert distance(part, expected[:, :, 7:12, 5:13, 3:12]) < 1e-9

    x, plans = image_to_video(clip(vae, 8, 1, 1)), []
    moving = x + 1e-13 * torch.arange(x.shape[2]).view(-1, 1, 1)
    assert distance(vae.encode(x, Tiling(tile_frames=2), on_plan=plans.append), vae.encode(moving, ONE_TILE)) < 1e-9
    assert plans[0].saved_share > 0.3


def test_its_gradient_is_that_of_diffusers_without_the_mask(device, monkeypatch):
    theirs = reference("hunyuan1.5")
    attention = type(theirs.model.decoder.mid_block.attentions[0])
    monkeypatch.setattr(attention, "prepare_causal_attention_mask", lambda *_, **__: None)
    vae = as_in_comfyui(theirs.ours(device=device))
    z = latent(vae, 3, 1, 2)
    found = gradient_of(lambda z: vae.decode(z, Tiling(tile_frames=1), differentiable=True), z)
    expected = gradient_of(theirs.decode, z)
    assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("causal", [True, False])
def test_a_backward_pass_through_long_attention_stays_within_its_plan(causal):
    vae = small_vae("hunyuan1.5", torch.float32)
    vae, plans = replace(vae, layout=replace(vae.layout, causal=causal)), []
    z = latent(vae, 12, 8, 8)
    with allocator_peak(vae.device) as peak:
        gradient_of(
            lambda z: vae.decode(z, on_plan=plans.append, frames=slice(43, 45), crop=(0, 0, 2, 2), differentiable=True),
            z,
        )
    assert peak.size_bytes <= plans[0].working_bytes + 3 * z.nbytes  # the input's gradient is beside the plan


def test_no_tensor_holds_all_the_scores():
    vae = as_in_comfyui(random_vae(RELEASED["hunyuan1.5"], "meta", torch.bfloat16))
    with Counter("meta") as counter:
        vae.decode(torch.zeros(1, 32, 31, 45, 80), Tiling(1.5), frames=1, crop=(0, 0, 16, 16))
    assert counter.peak_bytes <= 1.5 * GIB and counter.most_elements < (31 * 45 * 80) ** 2 / 50


def test_a_clip_that_is_too_long_for_its_attention_is_told_so():
    vae = random_vae(RELEASED["hunyuan1.5"], "meta", torch.bfloat16)
    assert vae.plan_decode((1, 32, 291, 45, 80)).exact
    with pytest.raises(BudgetError, match="attention holds all its frames.*Split the clip"):
        vae.plan_decode((1, 32, 292, 45, 80))


def test_an_overlap_is_ignored():
    vae = as_in_comfyui(small_vae("hunyuan1.5"))
    z = latent(vae, 3, 1, 1)
    plans = []
    found = vae.decode(z, Tiling(tile_frames=2, temporal_overlap=1), on_plan=plans.append)
    assert distance(found, vae.decode(z)) < 1e-9 and "attention spans the clip" in plans[0].warnings[0]


def test_a_file_that_comfyui_saved_holds_unused_projections(tmp_path):
    vae = small_vae("hunyuan1.5", torch.float32)
    unused = {"decoder.mid.block_1.temb_proj.weight": torch.full((64, 512), torch.nan)}
    loaded = load(save(tmp_path / "saved.safetensors", vae.weights.plain_tensors() | unused), "cpu")
    z = latent(vae, 1, 1, 1)
    assert torch.equal(loaded.decode(z), vae.decode(z))


def test_widths_that_no_skip_fits_are_refused():
    tensors = diffusers_model("hunyuan1.5", 32).state_dict()
    with pytest.raises(FileError, match="no skip connection fits"):
        from_tensors(tensors)


@pytest.mark.parametrize("name", ["AutoencoderKLHunyuanVideo", "AutoencoderKLCogVideoX"])
def test_its_relatives_with_group_norms_are_not_taken_for_damaged_files(name):
    import diffusers

    with torch.device("meta"):
        tensors = getattr(diffusers, name)().state_dict()
    with pytest.raises(FileError, match="not a VAE that this pack knows"):
        from_tensors(tensors)
