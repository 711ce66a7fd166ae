"""What the nodes say, and that it is true."""

import re

import av
import pytest
import safetensors.torch
import torch

from support.files import read_video
from support.models import distance
from support.server import Failed, node, prompt_for
from tiled_video_vae import load, write_latent
from tiled_video_vae.demo import DEMO_VAE
from tiled_video_vae.demo.shapes import moving_shapes

VAE = node("TiledVideoVAELoader", vae_name=DEMO_VAE.name)


def ours(name):
    return node("TiledVideoVAELoader", vae_name=f"{name}.safetensors")


def noise(server, *shape):
    return server.given({"samples": torch.randn(shape, generator=torch.Generator().manual_seed(0))})


def on_the_node(text):
    """Without what is folded away."""
    return text.partition("\n\n")[0]


def verdict(server, **inputs):
    return server.values(node("CompareVideoVAEDecode", **inputs)[1])[0]


@pytest.mark.parametrize("include_plain", [False, True])
def test_compare_judges_against_the_rounding_of_this_run(server, include_plain):
    """The grid is within what bfloat16 may do to some VAEs, but far above what it does to this one."""
    still = server.given({"samples": load(DEMO_VAE, "cpu").encode(moving_shapes(1, 128, 160, seed=0)[None])})
    vae = node("TiledVideoVAELoader", vae_name=DEMO_VAE.name, precision="bfloat16")
    text = verdict(server, samples=still, vae=vae, stock_tile_size=96, stock_overlap=32, include_plain=include_plain)
    rounding, tiled = map(
        float, re.search(r"alone gives ([\d.]+)/255.*?difference ([\d.]+)/255", text, re.DOTALL).groups()
    )
    assert "The stock tiles change the picture" in text and 0 < rounding < tiled / 2


def test_compare_says_when_nothing_was_tiled_and_runs_with_no_output_connected(server):
    compare = node("CompareVideoVAEDecode", samples=noise(server, 1, 16, 2, 4, 4), vae=VAE)
    output = server.run(compare.nodes)[compare.key]
    assert "Nothing was tiled" in on_the_node(output["text"][0]) and len(output["images"]) == 1


def test_compare_says_what_to_change_where_stock_cannot_take_its_tiles(server):
    with pytest.raises(Failed, match="stock tiled decoder cannot run.*Raise stock_tile_size"):
        verdict(
            server, samples=noise(server, 1, 128, 1, 2, 3), vae=ours("ltx0.9.5"), stock_tile_size=64, stock_overlap=0
        )


def test_compare_does_not_blame_tiling_for_the_diffusion_decoders_noise(server):
    inputs = {"samples": noise(server, 1, 128, 1, 2, 17), "vae": ours("ltx2.5-diffusion")}
    assert "Only the noise differs" in verdict(server, **inputs, stock_tile_size=512, stock_overlap=128)


@pytest.mark.parametrize("decoder", ["VAEDecode", "TiledTemporalDecode", "TiledDecodeToVideo"])
@pytest.mark.parametrize("frames", [1, 3])
def test_a_wan_latent_in_an_image_vae_names_the_right_vae_and_is_saved(server, decoder, frames):
    vae = node("VideoVAETiling", vae=node("ProbeOtherVAE", kind="taesd"))
    with pytest.raises(Failed, match=r"(?s)^Your latent is saved\. .*wan_2\.1_vae.*saved as output/latents/"):
        server.values(node(decoder, samples=noise(server, 1, 16, frames, 4, 4), vae=vae))


def test_padding_is_cut_off_after_the_ltx_latent_upsampler_or_else_the_crop_is_named(server):
    vae = ours("ltx2.3")
    encoded = node("TiledSpatialEncode", pixels=server.given(torch.rand(1, 72, 128, 3)), vae=vae, extra_pixels="pad")
    doubled = node("LTXVLatentUpsampler", samples=encoded, upscale_model=node("ProbeUpsampler"), vae=vae)
    stretched = node("LatentUpscale", samples=encoded, upscale_method="bilinear", width=64, height=72, crop="disabled")
    decodes = [node("TiledTemporalDecode", samples=each, vae=vae) for each in (doubled, stretched)]
    frames, text, warned = server.values(decodes[0], decodes[0][1], decodes[1][1])
    assert frames.shape == (1, 144, 256, 3) and "Warning" not in text
    assert "set crop_width to 256 and crop_height to 216" in on_the_node(warned)


def test_what_changes_the_result_is_told_on_the_node_and_not_folded_away(server):
    shared = {"samples": noise(server, 1, 16, 3, 4, 4), "vae": VAE}
    first = node("TiledDecodeToVideo", **shared)
    texts = server.values(
        node("TimestepConditionedDecode", **shared, seed=3)[1],
        node("TiledTemporalDecode", **shared, first_frame=2)[1],
        node("TiledDecodeToVideo", **shared, earlier_video=first, repeated_frames=1)[2],
        node("TiledDecodeToVideo", **shared, crop_width=31)[2],
    )
    wanted = "seed were ignored", "Frames 2 to 8 of 9", "8 new frames to the earlier video's 9: 17 frames", "4:4:4"
    assert [words in on_the_node(text) for words, text in zip(wanted, texts, strict=True)] == [True] * 4


@pytest.mark.parametrize(
    "part",
    [{"first_frame": 9}, {"first_frame": -10}, {"frame_count": 10}, {"crop_x": 32}, {"crop_height": 33}],
    ids=str,
)
def test_an_error_about_a_part_names_its_input(server, part):
    with pytest.raises(Failed, match=f"{next(iter(part))} (is|=) {next(iter(part.values()))}"):
        server.values(node("TiledTemporalDecode", samples=noise(server, 1, 16, 3, 4, 4), vae=VAE, **part))


def test_another_packs_loader_with_a_2x_head_gets_a_remedy(server):
    decode = node("TiledTemporalDecode", samples=noise(server, 1, 16, 1, 2, 2), vae=node("ProbeOtherVAE", kind="2x"))
    assert re.search("Warning: .* 12 channels.*Load Tiled Video VAE", server.values(decode[1])[0])


@pytest.mark.parametrize("name", ["taew2_1-float16", "taew2_2", "taehv1_5"])
def test_a_tiny_vae_from_the_stock_loader_goes_by_its_files_name(server, name):
    channels = {"taew2_2": 48, "taehv1_5": 32}.get(name, 16)
    samples, stock = noise(server, 1, channels, 2, 2, 2), node("VAELoader", vae_name=f"{name}.safetensors")
    decode = node("TiledTemporalDecode", samples=samples, vae=stock)
    behind_tiling = node("VAEDecode", samples=samples, vae=node("VideoVAETiling", vae=stock))
    by_our_loader = node("TiledTemporalDecode", samples=samples, vae=ours(name))
    found, text, by_a_stock_node, expected = server.values(decode, decode[1], behind_tiling, by_our_loader)
    assert max(distance(found, expected), distance(by_a_stock_node.clamp(0, 1), expected)) < 5e-4
    assert "Warning" not in text and expected.std() > 0.01


def test_a_guess_about_a_tiny_vae_is_a_warning(server):
    vae = node("VAELoader", vae_name="tiny-float16.safetensors")
    (text,) = server.values(node("TiledTemporalDecode", samples=noise(server, 1, 16, 1, 2, 2), vae=vae)[1])
    assert text.startswith("Warning: It is a guess")


def test_hunyuan_video_says_whose_picture_it_gives(server):
    (text,) = server.values(
        node("TiledTemporalDecode", samples=noise(server, 1, 32, 2, 1, 1), vae=ours("hunyuan1.5"))[1]
    )
    assert "This is the result of Tencent's own code" in on_the_node(text)


@pytest.mark.parametrize("loader", ["LoadVideoLatent", "LoadLatent"])
@pytest.mark.parametrize(("family", "frames"), [("wan2.1", 125), ("hunyuan1.5", 16)])
def test_the_vae_says_which_of_a_files_four_axes_holds_the_channels(server, loader, family, frames):
    values = {"latent_tensor": torch.zeros(16, 32, 1, 1), "latent_format_version_0": torch.zeros(0)}
    safetensors.torch.save_file(values, server.base / "input" / "four_axes.latent")
    samples = node(loader, latent="input/" * (loader == "LoadVideoLatent") + "four_axes.latent")
    assert len(*server.values(node("TiledTemporalDecode", samples=samples, vae=ours(family)))) == frames


def test_a_rate_that_no_file_gave_is_called_a_guess(server):
    write_latent(server.base / "input" / "no_rate.latent", torch.zeros(1, 128, 1, 1, 1))
    loading = node("LoadVideoLatent", latent="input/no_rate.latent")
    outputs = server.run(prompt_for(node("PreviewAny", source=loading[1])))
    assert "24 frames per second (a guess" in outputs[loading.key]["text"][0]


def test_a_part_of_each_clip_of_a_batch_goes_to_the_video_also_when_it_is_handed_over(server):
    videos = []
    for vae in node("ProbeHookedVAE", name="wan2.1.safetensors"), ours("wan2.1"):
        saver = node("TiledDecodeToVideo", samples=noise(server, 3, 16, 3, 2, 2), vae=vae, frame_count=4, format="ffv1")
        outputs = server.run(saver.nodes)
        videos.append(read_video(*server.files(outputs)))
        assert ("Not tiled" in outputs[saver.key]["text"][0]) == (len(videos) == 1)
    assert len(videos[0]) == 12 and distance(*videos) <= 1


def test_a_decode_takes_the_values_and_the_rate_that_our_encode_has_noted(server):
    video = node("CreateVideo", images=server.given(torch.rand(5, 16, 16, 3)), fps=12)
    raw, normalised = (
        node("TiledEncodeVideo", video=video, vae=VAE, latent_values=each) for each in ("raw", "normalised")
    )
    decodes = [node("TiledTemporalDecode", samples=each, vae=VAE) for each in (raw, normalised)]
    expected, found, text = server.values(*decodes, decodes[1][1])
    assert distance(found, expected) < 1e-4 and "Warning" not in text
    (path,) = server.files(server.run(node("TiledDecodeToVideo", samples=raw, vae=VAE).nodes))
    with av.open(str(path)) as container:
        assert container.streams.video[0].average_rate == 12
