"""The LTX-2.5 diffusion decoder: against diffusers, in any tiling, and in every form of file."""

import copy
import functools
import json
import math
import random
from dataclasses import replace
from pathlib import Path

import comfy_kitchen
import pytest
import torch
from diffusers import LTX2VideoDiffusionDecoderModel

import tiled_video_vae as tvv
from support import CONFIGS
from support.diffusion import ODD, SMALL, DiffusionReference
from support.files import read_video, save, save_gguf, write_video
from support.models import clip, distance, latent, noise_for, small_vae
from support.plans import LateCopier, pretend, random_plan
from support.references import from_tensors, randomise
from tiled_video_vae import FileError, InputError, Tiling
from tiled_video_vae.measuring.counter import Counter
from tiled_video_vae.media.latent_files.latent_file import write_slabs
from tiled_video_vae.tiling.device.abilities import describe
from tiled_video_vae.tiling.device.machine import Rate
from tiled_video_vae.tiling.graph.ops.noise import normal
from tiled_video_vae.tiling.graph.span import size_of, whole
from tiled_video_vae.tiling.kernels.probing import attention_probe, probe, speeds
from tiled_video_vae.tiling.running import executor
from tiled_video_vae.tiling.running.steps import Steps
from tiled_video_vae.vae.families.registry import RELEASED
from tiled_video_vae.vae.files.checkpoint import Checkpoint
from tiled_video_vae.vae.jobs.job import ONE_TILE
from tiled_video_vae.vae.loading import recognise
from tiled_video_vae.vae.sources.latents import Latents
from tiled_video_vae.vae.sources.source import Sink
from tiled_video_vae.vae.synthetic import random_vae

FAMILY, CPU = "ltx2.5-diffusion", torch.device("cpu")
RELEASED_CONFIG = json.loads((CONFIGS / "ltx-2.5-diffusion.metadata.json").read_text("utf-8"))["vae"]
WIDE_HEAD = SMALL | {"decoder_head_dim": 64, "decoder_stage_channels": (512, 256, 128, 128, 64)}


@functools.cache
def reference(name):
    released_depths = {"decoder_head_dim": 16, "decoder_stage_channels": SMALL["decoder_stage_channels"]}
    return DiffusionReference(**{"small": SMALL, "odd": ODD, "wide head": WIDE_HEAD, "deep": released_depths}[name])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", ["small", "odd"])
def test_seeded_tilings_give_diffusers_picture(monkeypatch, device, name, seed):
    if device == "cpu":
        monkeypatch.setattr(executor, "copier_for", LateCopier)
    rng, theirs = random.Random(f"{name} {seed}"), reference(name)
    vae, wide = theirs.ours(device=device), theirs.ours(torch.float64, device)
    z = latent(vae, rng.randint(2, 4), rng.randint(3, 4), rng.randint(3, 4), batch=1 + seed % 2)
    noise = noise_for(vae, z)
    expected, one_tile = theirs.decode(z, noise), wide.decode(z.double(), ONE_TILE, noise=noise)
    assert expected.std() > 0.3
    for model, truth, bound in (vae, expected, 5e-4), (wide, one_tile, 1e-9):
        job = model.job(Latents(model.layout, z.to(model.dtype), model.conditioning(), noise=noise))
        job.plan = random_plan(job.plan, rng)
        assert distance(job.run().movedim(4, 1), truth) < bound


def test_against_diffusers_own_attention():
    theirs = copy.copy(reference("small"))
    theirs.model = randomise(LTX2VideoDiffusionDecoderModel(**SMALL))
    z = latent(theirs.ours(), 2, 3, 3)
    noise = noise_for(theirs.ours(), z)
    assert distance(theirs.ours().decode(z, Tiling(None, 1, 64), noise=noise), theirs.decode(z, noise)) < 5e-4


@pytest.mark.parametrize("size", [(1, 1, 1), (1, 2, 3), (2, 1, 8), (3, 2, 2)], ids=str)
def test_clips_smaller_than_the_released_neighbourhoods_decode_as_in_comfyui(device, size):
    theirs = reference("deep")
    vae = theirs.ours(device=device)
    z = latent(vae, *size)
    noise = noise_for(vae, z)
    expected = theirs.decode(z, noise)
    for tiling in None, Tiling(None, 1, 64):
        assert distance(vae.decode(z, tiling, noise=noise), expected) < 5e-4


@pytest.mark.parametrize("native", [True, False])
def test_half_precision_is_no_worse(monkeypatch, device, native):
    pretend(monkeypatch, native=native)
    full, half = reference("wide head"), DiffusionReference(**WIDE_HEAD)
    half.model.to(torch.bfloat16)
    vae = full.ours(torch.bfloat16, device)
    z = latent(vae, 2, 2, 2, dtype=torch.float32)
    noise = noise_for(vae, z)
    truth, theirs = full.decode(z, noise), half.decode(z.bfloat16(), noise.bfloat16())
    assert (vae.decode(z, Tiling(None, 1), noise=noise) - truth).norm() <= 1.25 * (theirs - truth).norm()


def test_one_seed_gives_one_video(device):
    vae = reference("small").ours(torch.float64, device)
    z = latent(vae, 3, 2, 3).expand(2, -1, -1, -1, -1)
    expected = vae.decode(z, ONE_TILE, seed=2**64 - 1)
    streamed = torch.cat([*vae.decode_stream(z, Tiling(None, 1, 32), seed=2**64 - 1)], dim=2)
    assert distance(streamed, expected) < 1e-9
    assert distance(vae.decode(z[:1], Tiling(0.01), seed=2**64 - 1, frames=5), expected[:1, :, :5]) < 1e-9
    assert distance(expected[0], expected[1]) > 0.1 and distance(vae.decode(z[:1], seed=2**32 - 1), expected[:1]) > 0.1


def test_the_noise_is_unit_gaussian_white_and_the_same_at_each_position(device):
    field = normal(12345, whole((16, 128, 128)), 3, torch.device(device), torch.float32).cpu()
    ordered = field.flatten().double().sort().values
    assert distance(torch.special.ndtr(ordered), torch.linspace(0, 1, len(ordered))) < 1.95 / len(ordered) ** 0.5
    others = [field.roll(1, axis) for axis in range(4)] + [normal(12346, whole((16, 128, 128)), 3, CPU, torch.float32)]
    assert all(abs((field * other).mean()) < 4 / len(ordered) ** 0.5 for other in others)
    box = slice(3, 5), slice(17, 40), slice(100, 128)
    assert distance(normal(12345, box, 3, CPU, torch.float64), field[box]) < 1e-5
    # Java's SplittableRandom, from 0, gives 0xE220A8397B1DCDAF first, and its last step leaves the top bits alone.
    first = normal(0, whole((1, 1, 1)), 2, CPU, torch.float64)[0, 0, 0, 1]
    assert float(torch.special.ndtr(first)) == pytest.approx(0xE220A8397B1DCDAF / 2**64 - 0.5, abs=2**-23)


def test_no_dense_score_matrix_and_no_attention_twice():
    vae = replace(reference("small").ours(), kernels="plain")
    z, counts = latent(vae, 3, 6, 6), []
    for tiling in ONE_TILE, Tiling(None, 1, 64):
        with Counter("cpu") as counter:
            vae.decode(z, tiling)
        counts.append(counter)
    cells = 17 * 48 * 48
    assert counts[0].most_elements < cells**2 / 100
    assert counts[1].attention_flops <= 1.1 * counts[0].attention_flops < 4 * 16 * cells**2 / 10


def test_without_fused_attention_the_budget_still_holds(monkeypatch):
    pretend(monkeypatch, fused_attention=False)
    vae, plans = reference("small").ours(), []
    z = latent(vae, 2, 3, 3)
    expected = vae.decode(z)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), Counter("cpu") as counter:
        result = vae.decode(z, Tiling(0.008), on_plan=plans.append)
    assert distance(result, expected) < 1e-4 and counter.peak_bytes - result.nbytes <= plans[0].working_bytes


@pytest.mark.parametrize("budget_gib", [None, 40, 3])
@pytest.mark.parametrize("stream", [False, True])
def test_no_tensor_on_the_device_nears_2_to_the_31(stream, budget_gib):
    vae = random_vae(RELEASED[FAMILY], "meta", torch.bfloat16)
    plan = vae.plan_decode((1, 128, 61, 34, 60), Tiling(budget_gib), stream=stream)
    graph, axes = plan.graph, plan.request.axes(plan.wiring)
    for segment in plan.segments:
        lengths = [
            Steps(axis, tile, segment.values).buffer_lengths for axis, tile in zip(axes, segment.tile, strict=True)
        ]
        for value in segment.values:
            copies = 2 if hasattr(graph.ops[value], "qkv") else 1  # keys and values are one tensor
            assert copies * graph.channels[value - 1] * math.prod(each[value - 1] for each in lengths) <= 2**30
        last = segment.values[-1]
        if not (segment.parked_slab or plan.chained or last == graph.last):
            assert math.prod(size_of(plan.request.boxes()[last])) * graph.channels[last] <= 2**30


def test_comfy_kitchens_kernel_is_used_where_it_is_faster_and_is_exact(monkeypatch):
    theirs, plans = reference("wide head"), []
    vae = theirs.ours()
    z = latent(vae, 2, 2, 3)
    noise = noise_for(vae, z)
    for rate, used in (1e15, True), (1e3, False):
        with monkeypatch.context() as patch:
            pretend(patch, rates={"comfy_kitchen": Rate(rate), "boxes": Rate(1e8)})
            result = vae.decode(z, Tiling(None, 1, 64), noise=noise, on_plan=plans.append)
            assert "comfy_kitchen" not in str(replace(vae, kernels="plain").plan_decode(z.shape))
        assert ("comfy_kitchen" in str(plans[-1])) == used and distance(result, theirs.decode(z, noise)) < 5e-4


@pytest.mark.probing
@pytest.mark.parametrize("fault", [None, "wrong", "broken", "absent"])
def test_the_probe_admits_only_a_comfy_kitchen_that_agrees(monkeypatch, fault):
    faulty = {"wrong": lambda q, k, v, *_: v.clone(), "broken": None}
    if fault in faulty:
        monkeypatch.setattr(comfy_kitchen, "na3d", faulty[fault])
    if fault == "absent":
        monkeypatch.setattr(attention_probe.importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr(probe, "probe", lambda machine: {})
    graph = random_vae(RELEASED[FAMILY], "meta", torch.float32).plan_decode((1, 128, 3, 7, 7)).graph
    rates = speeds.measured_for(graph, describe(CPU, torch.float32), math.inf, lambda _: True).rates
    assert set(rates) == (set() if fault else {"boxes", "comfy_kitchen"})


def test_the_released_layout_is_that_of_the_published_config_and_of_diffusers():
    with torch.device("meta"):
        model = LTX2VideoDiffusionDecoderModel()
    released, shapes = RELEASED[FAMILY], RELEASED[FAMILY].tensor_shapes()
    assert recognise(Checkpoint.of_tensors("", model.state_dict(), model.config), "").stages == released.stages
    shapes["decoder.type_emb"] = (128,)
    assert (
        len(shapes) == 396 and sum(math.prod(s) for n, s in shapes.items() if n.startswith("decoder.")) == 417_133_744
    )
    assert recognise(Checkpoint("", shapes, None, RELEASED_CONFIG), "") == released


def original_config(config):
    """diffusers' config, as the single file would hold it."""
    decoder = {key.removeprefix("decoder_"): value for key, value in config.items()}
    decoder["upsamples"] = list(
        zip(decoder.pop("upsample_strides"), decoder["upsample_channel_reductions"], strict=True)
    )
    return {"_class_name": "CausalDiffusionVAE", "decoder": decoder, "model_output_type": "x0"}


def test_every_form_with_a_config_of_its_own(tmp_path):
    theirs = reference("odd")
    expected, tensors = theirs.ours(), theirs.ours().weights.plain_tensors() | {"decoder.type_emb": torch.ones(12)}
    theirs.model.save_pretrained(tmp_path / "pipeline" / "vae")
    save(tmp_path / "single.safetensors", tensors, original_config(theirs.config))
    full = {f"vae.{name}": tensor for name, tensor in tensors.items()} | {"audio_vae.decoder.x": torch.ones(1)}
    save(tmp_path / "full.safetensors", full, original_config(theirs.config))
    for name in "pipeline", "single.safetensors", "full.safetensors":
        vae = tvv.load(tmp_path / name, "cpu")
        assert vae.layout == expected.layout and (vae.time_ratio, vae.space_ratio) == (4, 8)
        torch.testing.assert_close(vae.weights.plain_tensors(), expected.weights.plain_tensors(), rtol=0, atol=0)
    save_gguf(tmp_path / "bare.gguf", tensors)
    with pytest.raises(FileError, match="4 stages and no config"):
        tvv.load(tmp_path / "bare.gguf")


def test_its_encoder_is_that_of_ltx_2_3():
    convolutional = small_vae("ltx2.3", torch.float32, shallow=False)
    shared = {name: t for name, t in convolutional.weights.plain_tensors().items() if not name.startswith("decoder.")}
    vae = from_tensors(small_vae(FAMILY, torch.float32, shallow=False).weights.plain_tensors() | shared)
    x = clip(vae, 2, 2, 2)
    assert torch.equal(vae.encode(x), convolutional.encode(x))


@pytest.mark.parametrize(
    ("extra", "change", "message"),
    [
        *(
            (f"decoder.diff_blocks.0.{name}", {}, f"variant.*{name} tensors")
            for name in ("gate_msa", "gate_mlp", "gate_ctx")
        ),
        ("decoder.coarse_proj.weight", {}, "variant.*coarse_proj"),
        (None, {"decoder_model_output_type": "v"}, "variant.*model_output_type = 'v'"),
        (None, {"decoder_num_inference_steps": 2}, "variant.*num_inference_steps = 2"),
        (None, {"decoder": {"default_num_inference_steps": 4}}, "variant.*num_inference_steps = 4"),
        (None, {"decoder": {"resampler_kind": "conv"}}, "variant.*resampler_kind"),
        (None, {"decoder_head_dim": 8}, "does not match its config: head_dim"),
        (None, {"decoder_stage_depths": [1] * 5}, "does not match its config: stage_depths"),
        (None, {"decoder_stage5_kernel": [0, 10**9, 3]}, "cannot be understood"),
        (None, {"decoder_stage_kernels": [[3, 3, 3]]}, "cannot be understood"),
    ],
)
def test_variants_are_refused_by_name(extra, change, message):
    theirs = reference("small")
    with pytest.raises(FileError, match=message):
        from_tensors(theirs.tensors | ({extra: torch.ones(16)} if extra else {}), theirs.config | change)


def test_bad_noise_is_refused():
    vae = reference("small").ours()
    z = latent(vae, 2, 1, 2)
    for noise, message in (noise_for(vae, z)[:, :, 1:], r"\[1, 3, 9, 32, 64\]"), (noise_for(vae, z) / 0, "infinity"):
        with pytest.raises(InputError, match=message):
            vae.decode(z, noise=noise)
    with pytest.raises(InputError, match="only a diffusion decoder"):
        small_vae("ltx2.3").decode(torch.zeros(1, 128, 2, 2, 2), noise=torch.zeros(1, 3, 9, 64, 64))


def test_a_stream_that_runs_out_of_memory_goes_on_with_the_same_noise():
    vae, failed = reference("small").ours(torch.float64), []
    job = vae.job(Latents(vae.layout, latent(vae, 14, 2, 4), vae.conditioning()), Sink(stream=True), Tiling(None, 2))
    expected, slabs = torch.cat([*job.stream()], dim=1), []

    def fail_once(done, total):
        if len(slabs) == 3 and not failed:
            failed.append(done)
            raise torch.cuda.OutOfMemoryError("CUDA out of memory.")

    for slab in job.stream(fail_once):
        slabs.append(slab)
    assert failed and distance(torch.cat(slabs, dim=1), expected) < 1e-9


def test_the_command_line(run):
    theirs = reference("small")
    theirs.model.save_pretrained("vae")
    z = latent(theirs.ours(), 2, 2, 2)
    write_slabs(Path("z.latent"), z.shape, [z])
    text = run("decode z.latent --vae vae --seed 5 --timestep 0.1 --temporal-overlap 1 --quality best")
    assert "Exact" in text and "Seed 5." in text and "do not apply" in text and "temporal_overlap is ignored" in text
    write_video(Path("expected.mp4"), theirs.ours().decode(z, seed=5).movedim(1, 4), 24, "best")
    assert (read_video("z.decoded.mp4") - read_video("expected.mp4")).abs().mean() < 2
    assert "2 blocks of 16, seeing 5 x 7 x 5" in run("inspect vae")
