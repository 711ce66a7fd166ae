"""diffusers' own pipelines and VAEs, tiny and with random weights, with and without our stand-in."""

import copy

import diffusers
import pytest
import torch

import tiled_video_vae as tvv
from support.models import distance, image_to_video
from support.references import diffusers_model, randomise
from tiled_video_vae.measuring.counter import Counter

TILES = tvv.Tiling(tile_frames=1, tile_size=32)


def their_vae(family):
    vae = randomise(diffusers_model(family, 16))
    if family == "ltx0.9.5":  # the class counts one resampler too many in this layout, unless its config says
        vae.spatial_compression_ratio, vae.temporal_compression_ratio = 32, 8
    for layer in vae.decoder.modules() if family.startswith("ltx0") else ():
        layer.padding_mode = "zeros"  # as the class builds it
    return vae


def wan(kind, family):
    channels, torch_seed = (16 if family == "wan2.1" else 48), torch.manual_seed(0)
    transformer = diffusers.WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=12,
        in_channels=36 if kind is diffusers.WanImageToVideoPipeline else channels,
        out_channels=channels,
        text_dim=8,
        ffn_dim=16,
        num_layers=1,
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = kind(tokenizer=None, text_encoder=None, vae=their_vae(family), transformer=transformer, scheduler=scheduler)
    return pipe, {"prompt_embeds": torch.randn(1, 4, 8, generator=torch_seed)}


def ltx(kind, family):
    torch_seed = torch.manual_seed(0)
    transformer = diffusers.LTXVideoTransformer3DModel(
        num_attention_heads=2, attention_head_dim=12, cross_attention_dim=24, caption_channels=8, num_layers=1
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = kind(tokenizer=None, text_encoder=None, vae=their_vae(family), transformer=transformer, scheduler=scheduler)
    text = {"prompt_embeds": torch.randn(1, 4, 8, generator=torch_seed), "prompt_attention_mask": torch.ones(1, 4)}
    return pipe, text | {"decode_timestep": 0.1, "decode_noise_scale": 0.05}


@pytest.mark.parametrize(
    ("build", "name", "family"),
    [
        (wan, "WanImageToVideoPipeline", "wan2.1"),
        (wan, "WanPipeline", "wan2.2"),
        (ltx, "LTXPipeline", "ltx0.9.0"),
        (ltx, "LTXImageToVideoPipeline", "ltx0.9.5"),
    ],
)
def test_a_pipeline_gives_the_same_video(build, name, family):
    pipe, inputs = build(getattr(diffusers, name), family)
    inputs |= {"height": 64, "width": 64, "num_frames": 9, "num_inference_steps": 2, "guidance_scale": 1}
    inputs |= {"image": torch.rand(1, 3, 64, 64)} if "Image" in name else {}

    def video():
        return pipe(**inputs, generator=torch.manual_seed(1), output_type="pt").frames

    expected = video()
    pipe.vae = tvv.for_diffusers(pipe.vae, TILES)
    pipe.to("cpu").vae.enable_tiling()
    assert expected.std() > 0.05 and distance(video(), expected) < 1e-4
    pipe.enable_model_cpu_offload(device="cpu")
    assert distance(video(), expected) < 1e-4


@pytest.mark.parametrize("family", ["wan2.1", "wan2.1-upscale", "wan2.2", "ltx0.9.5", "ltx2", "ltx2.3"])
def test_the_distribution_and_the_decode_are_diffusers_own(family):
    theirs = their_vae(family)
    before, ours = copy.deepcopy(theirs.state_dict()), tvv.for_diffusers(theirs, TILES)
    x = torch.rand(2, 3, 9, 64, 64, generator=torch.manual_seed(0)) * 2 - 1
    expected, (found,) = theirs.encode(x).latent_dist, ours.encode(x, return_dict=False)
    z = expected.sample(torch.manual_seed(1))
    assert distance(z, expected.mode()) > 0.1
    assert max(distance(found.mode(), expected.mode()), distance(found.sample(torch.manual_seed(1)), z)) < 5e-4
    more = {"ltx0.9.5": {"temb": torch.tensor([0.0, 0.2])}, "ltx2": {"causal": True}}.get(family, {})
    assert distance(ours.decode(z, **more).sample, theirs.decode(z, **more).sample) < 5e-4
    torch.testing.assert_close(theirs.state_dict(), before, rtol=0, atol=0)

    assert ours.config is theirs.config and ours.to(torch.bfloat16) is ours and ours.dtype == torch.bfloat16
    assert ours.decode(z.bfloat16(), **more).sample.dtype == torch.bfloat16


@pytest.mark.parametrize("kind", ["wan", "ltx"])
def test_the_smallest_vaes_that_people_test_with(kind):
    if kind == "wan":
        theirs, arguments = diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1), [False]
    else:
        halves = {"block_out_channels": (8,) * 4, "layers_per_block": (1,) * 5}
        halves |= {"spatio_temporal_scaling": (True, True, False, False)}
        halves |= {f"decoder_{name}": value for name, value in halves.items()}
        theirs, arguments = diffusers.AutoencoderKLLTXVideo(latent_channels=8, patch_size=1, **halves), [None, False]
    ours, x = tvv.for_diffusers(randomise(theirs)), torch.rand(1, 3, 9, 16, 16)
    z = theirs.encode(x).latent_dist.mode()
    assert distance(ours.encode(x, False)[0].mode(), z) < 5e-4
    assert distance(ours.decode(z, *arguments)[0], theirs.decode(z, *arguments)[0]) < 5e-4


def test_another_model_is_refused():
    with pytest.raises(tvv.InputError, match="got a Linear"):
        tvv.for_diffusers(torch.nn.Linear(1, 1))


def test_a_picture_and_blank_frames_give_diffusers_latent_for_a_third_of_the_work():
    theirs = their_vae("wan2.1")
    x = image_to_video(torch.rand(1, 3, 81, 16, 16, generator=torch.Generator().manual_seed(0)))
    found = []
    for vae in theirs, tvv.for_diffusers(theirs, kernels="plain"):
        with torch.no_grad(), Counter("cpu") as counter:
            found.append((vae.encode(x).latent_dist.parameters, counter.flops))
    assert distance(found[1][0], found[0][0]) < 5e-4 and found[1][1] < 0.3 * found[0][1]
