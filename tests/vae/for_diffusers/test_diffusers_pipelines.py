"""Each distinct way in which diffusers' pipelines use these VAEs gives the same result on the engine."""

import diffusers
import pytest
import torch
from diffusers.modular_pipelines.wan.decoders import WanVaeDecoderStep

import tiled_video_vae as tvv
from support.diffusers_vaes import STRICT_WARNINGS, TILES, clip, latent, on_the_engine, small
from support.models import distance

pytestmark = STRICT_WARNINGS

SIZE = {"height": 32, "width": 32}
SAMPLING = {"num_inference_steps": 2, "output_type": "pt", **SIZE}
TEXT = {"prompt_embeds": torch.randn(1, 4, 8, generator=torch.Generator().manual_seed(0)), "guidance_scale": 1}
MASK = torch.ones(1, 4)
PICTURE = clip(1, 32, 32)[:, :, 0].abs()
HEADS = {"num_attention_heads": 2, "attention_head_dim": 12, "num_layers": 1}


def seeded(seed=1):
    return torch.Generator().manual_seed(seed)


def pipeline(name, vae, transformer=None):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    kind = getattr(diffusers, name)
    return kind(tokenizer=None, text_encoder=None, vae=vae, transformer=transformer, scheduler=scheduler)


def wan_transformer(in_channels):
    return diffusers.WanTransformer3DModel(in_channels=in_channels, text_dim=8, ffn_dim=16, **HEADS)


def assert_same(pipe, result, component="vae"):
    """Compare `result()` before and after the pipeline's VAE is replaced."""
    expected = result()
    tiled = tvv.for_diffusers(getattr(pipe, component), TILES)
    setattr(pipe, component, tiled)
    with on_the_engine(tiled):
        found = result()
    assert expected.std() > 0.05 and distance(found, expected) < 1e-4
    return expected


@pytest.fixture(autouse=True)
def same_transformers():
    torch.manual_seed(0)


def test_the_mode_of_a_padded_picture_and_statistics_from_the_config_under_model_offloading():
    pipe = pipeline("WanImageToVideoPipeline", small("wan"), wan_transformer(36))

    def video():
        return pipe(image=PICTURE, num_frames=5, generator=seeded(), **TEXT, **SAMPLING).frames

    expected = assert_same(pipe, video)
    pipe.enable_model_cpu_offload(device="cpu")
    with on_the_engine(pipe.vae):
        assert distance(video(), expected) < 1e-4


def test_a_sample_of_each_item_statistics_from_buffers_and_a_timestep_for_each_item():
    transformer = diffusers.LTXVideoTransformer3DModel(8, 8, cross_attention_dim=24, caption_channels=8, **HEADS)
    pipe = pipeline("LTXImageToVideoPipeline", small("ltx"), transformer)
    inputs = {"image": PICTURE.expand(2, -1, -1, -1), "num_frames": 5, "decode_timestep": [0.1, 0.3], **TEXT}
    inputs |= {"prompt_embeds": TEXT["prompt_embeds"].expand(2, -1, -1), "prompt_attention_mask": MASK.expand(2, -1)}
    assert_same(pipe, lambda: pipe(generator=seeded(), **inputs, **SAMPLING).frames)


@pytest.mark.parametrize(("kind", "channels"), [("wan", 16), ("ltx2", 8)])
def test_statistics_chosen_by_the_vaes_class(kind, channels):
    attention = {"num_cross_attention_heads": 2, "cross_attention_head_dim": 12, "cross_attention_dim": 24}
    transformer = diffusers.SanaVideoTransformer3DModel(channels, channels, caption_channels=8, **attention, **HEADS)
    pipe = pipeline("SanaVideoPipeline", small(kind), transformer)
    inputs = {"frames": 5, "prompt_attention_mask": MASK, "negative_prompt": None, "use_resolution_binning": False}
    assert_same(pipe, lambda: pipe(generator=seeded(), **inputs, **TEXT, **SAMPLING).frames)


def test_moments_from_the_private_encode():
    pipe = pipeline("AnyFlowPipeline", small("wan"))
    assert_same(pipe, lambda: pipe.encode_video(clip(5, 32, 32).abs().transpose(1, 2), **SIZE))


def test_a_still_as_a_clip_of_one_frame_and_a_ratio_from_an_attribute():
    transformer = diffusers.QwenImageTransformer2DModel(joint_attention_dim=8, axes_dims_rope=(4, 4, 4), **HEADS)
    pipe = pipeline("QwenImageImg2ImgPipeline", small("qwen"), transformer)
    inputs = {"image": PICTURE, "prompt_embeds": TEXT["prompt_embeds"], "prompt_embeds_mask": MASK, "true_cfg_scale": 1}
    assert_same(pipe, lambda: pipe(generator=seeded(), **inputs, **SAMPLING).images)


def test_samples_of_one_chunk_after_another_from_one_generator():
    pipe = pipeline("HeliosPipeline", small("wan"))
    video = torch.cat([clip(5, 32, 32), -clip(5, 32, 32)], dim=2)
    assert_same(pipe, lambda: torch.cat(pipe.prepare_video_latents(video, 0, 1, 2, generator=seeded()), dim=2))


@pytest.mark.parametrize("own_tiles", [False, True])
def test_a_pipeline_that_turns_tiling_on_or_cuts_the_latent_itself(own_tiles):
    pipe = pipeline("LTXI2VLongMultiPromptPipeline", small("ltx"))
    z = torch.randn(1, 8, 2, 4, 6)
    options = {"horizontal_tiles": 2, "vertical_tiles": 1, "overlap": 2, "last_frame_fix": False}
    z = z if own_tiles else z[..., :4]
    assert_same(pipe, lambda: pipe.vae_decode_tiled(z, 0.1, enable_vae_tiling=not own_tiles, **options))


def test_the_diffusion_decoder_draws_its_noise_from_the_generators():
    pipe = diffusers.LTX2VideoDiffusionDecodePipeline(small("diffusion"), diffusers.FlowMatchEulerDiscreteScheduler())
    z = latent(pipe.diffusion_decoder, batch=2)
    assert_same(pipe, lambda: pipe(z, [seeded(1), seeded(2)], output_type="pt").frames, "diffusion_decoder")


def test_a_modular_pipeline_checks_the_class_of_its_component():
    pipe = WanVaeDecoderStep().init_pipeline()
    theirs = small("wan")
    tiled = tvv.for_diffusers(theirs, TILES)
    videos = []
    for vae in theirs, tiled:
        pipe.update_components(vae=vae)
        with on_the_engine(tiled):
            videos.append(pipe(latents=latent(vae), output_type="pt", output="videos"))
    assert distance(*videos) < 1e-4


def test_a_saved_pipeline_loads_without_this_package(tmp_path):
    theirs = small("wan")
    pipeline("WanPipeline", tvv.for_diffusers(theirs), wan_transformer(16)).save_pretrained(tmp_path)
    assert not any("tiled" in file.read_text() for file in tmp_path.rglob("*.json"))
    loaded = diffusers.WanPipeline.from_pretrained(tmp_path, tokenizer=None, text_encoder=None).vae
    torch.testing.assert_close(loaded.state_dict(), theirs.state_dict(), rtol=0, atol=0)
