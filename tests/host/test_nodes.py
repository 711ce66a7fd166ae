"""Our nodes, and stock nodes on our VAE, through the API of a real ComfyUI."""

import re
import shutil
import time

import av
import pytest
import torch
from safetensors.torch import load_file

import tiled_video_vae as tvv
from support.files import beeps, read_video
from support.models import FAMILIES, clip, distance, latent, small_vae
from support.server import Failed, Rejected, node, prompt_for
from tiled_video_vae.demo import DEMO_VAE
from tiled_video_vae.demo.shapes import moving_shapes, psnr_db
from tiled_video_vae.media.reading.video_reader import VideoReader

TEXT = [[torch.zeros(1, 4, 8), {}]]


def ours(name):
    return node("TiledVideoVAELoader", vae_name=f"{name}.safetensors")


def stock(name):
    if name in ("ltx-slim", "ltx-quiet", "lighttaehy1_5"):  # Load VAE looks for the last in vae_approx only
        return node("ProbeCheckpointVAE", name=f"{name}.safetensors")
    return node("VAELoader", vae_name=f"{name}.safetensors")


def images(pixels):
    return (pixels.movedim(1, 4).flatten(0, 1) / 2 + 0.5).clamp(0, 1)


def samples_for(server, family, *size, **options):
    return server.given({"samples": latent(small_vae(family), *size, dtype=torch.float32, **options)})


def stock_knows(server, name):
    if name.startswith("qwen"):
        return False
    if name in ("taehv", "taehv1_5"):  # it takes the first for Wan's in float32, and the second for lighttaehy1_5
        return False
    return name not in ("wan2.2", "ltx2.3-pruned", "ltx2.5-diffusion", "hunyuan1.5")


@pytest.mark.parametrize("name", [*FAMILIES, "ltx-slim"])
def test_every_family_through_the_three_nodes(server, name):
    vae = tvv.load(server.base / "models" / "vae" / f"{name}.safetensors", "cpu")
    frames = 2 if vae.layout.has_time_axis else 1
    z, x = latent(vae, frames, 2, 2), clip(vae, frames, 2, 2)
    expected = (
        images(vae.decode(z)),
        images(vae.decode(z, timestep=0.2, noise_scale=0.1, seed=2**64 - 1)),
        vae.encode(x) if vae.layout.latent_format.has_frames else vae.encode(x)[:, :, 0],
    )
    loaders = [ours(name)]
    if stock_knows(server, name):  # that loader cannot tell a tiny VAE's scaling
        scaling = "raw" if name.startswith("light") else "normalised"
        loaders.append(
            node("VideoVAETiling", vae=stock(name), latent_scaling=scaling) if "tae" in name else stock(name)
        )
    samples, pixels = server.given({"samples": z}), server.given(images(x))
    for loader in loaders:
        decode = node("TiledTemporalDecode", samples=samples, vae=loader, tile_frames=1)
        noisy = node(
            "TimestepConditionedDecode",
            samples=samples,
            vae=loader,
            decode_timestep=0.2,
            decode_noise_scale=0.1,
            seed=2**64 - 1,
        )
        encode = node("TiledSpatialEncode", pixels=pixels, vae=loader, tile_size=vae.space_ratio)
        plain, conditioned, encoded, plan, noisy_plan = server.values(decode, noisy, encode, decode[1], noisy[1])
        assert max(map(distance, (plain, conditioned, encoded["samples"]), expected)) < 5e-4
        assert "Exact" in plan and "1 latent frames" in plan
        assert ("were ignored" in noisy_plan) != vae.timestep_conditioned
        assert ("do not apply" in noisy_plan) == (f"Seed {2**64 - 1}." in noisy_plan) == vae.layout.takes_noise


def test_the_loader_lists_gguf_and_vae_approx_and_changes_no_other_list(server):
    listed = server.request("/object_info/TiledVideoVAELoader")["TiledVideoVAELoader"]["input"]["required"]["vae_name"][
        1
    ]
    assert {"wan2.1.GGUF", "Tiny é/lighttaew2_1.safetensors", DEMO_VAE.name} <= set(listed["options"])
    assert "gguf" not in str(server.request("/object_info/VAELoader")).lower()
    samples = samples_for(server, "wan2.1", 2, 2, 2)
    files = "wan2.1.GGUF", "wan2.1.safetensors", "Tiny é/lighttaew2_1.safetensors"
    decodes = [
        node("TiledTemporalDecode", samples=samples, vae=node("TiledVideoVAELoader", vae_name=name)) for name in files
    ]
    gguf, plain, tiny_plan = server.values(decodes[0], decodes[1], decodes[2][1])
    assert torch.equal(gguf, plain) and "Latent scaling: raw" in tiny_plan


def test_a_name_never_leaves_the_model_folders(server):
    shutil.copy(DEMO_VAE, server.base / "models" / "outside.safetensors")
    with pytest.raises(Failed, match="is not in models/vae"):
        server.values(node("TiledVideoVAELoader", vae_name=server.given("../outside.safetensors")))


def stock_graphs(server, family, vae):
    """The outputs of stock nodes that use a VAE inside themselves."""
    text, pixels = server.given(TEXT), server.given(images(moving_shapes(11, 70, 66, seed=2)[None]))
    image, both = (
        server.given(images(moving_shapes(1, 64, 64, seed=3)[None])),
        {"positive": text, "negative": text, "vae": vae},
    )
    if family.startswith("wan"):
        size = {"width": 32, "height": 16, "length": 5, "batch_size": 1}
        return [
            node("WanImageToVideo", **both, **size, start_image=image),
            node("WanFirstLastFrameToVideo", **both, **size, start_image=image, end_image=image),
            node("WanVaceToVideo", **both, **size, strength=1.0, control_video=pixels, reference_image=image),
        ]
    size = {"width": 64, "height": 64, "length": 17, "batch_size": 1}
    # One each, because the in-place node writes into its input.
    empty, another = (server.given({"samples": torch.zeros(1, 128, 3, 2, 2)}) for _ in range(2))
    outputs = [
        node("LTXVImgToVideo", **both, **size, image=image, strength=1.0)[2],
        node("LTXVAddGuide", **both, latent=empty, image=pixels, frame_idx=0, strength=1.0)[2],
    ]
    outputs.append(node("LTXVImgToVideoInplace", vae=vae, image=image, latent=another, strength=1.0, bypass=False))
    return outputs


@pytest.mark.parametrize(("name", "family", "side"), [("wan2.1-wide", "wan2.1", 18), ("ltx-quiet", "ltx2", 100)])
def test_stock_nodes_on_our_vae_match_the_stock_untiled_result(server, name, family, side):
    samples = samples_for(server, family, 3, 2, 3, batch=2 if family == "ltx2" else 1)
    pixels = server.given(images(moving_shapes(17, side, side + 20, seed=4)[None]))
    plain = [node("VAEDecode", samples=samples, vae=stock(name)), node("VAEEncode", pixels=pixels, vae=stock(name))]
    expected = server.values(*plain, *stock_graphs(server, family, stock(name)))
    tiles = {"tile_size": 64, "overlap": 32, "temporal_size": 8, "temporal_overlap": 4}
    for vae in ours(name), node("VideoVAETiling", vae=stock(name), tile_frames=2, memory_gib=0.5):
        tiled = [
            node("VAEDecodeTiled", samples=samples, vae=vae, **tiles),
            node("VAEEncodeTiled", pixels=pixels, vae=vae, **tiles),
        ]
        results = server.values(*tiled, *stock_graphs(server, family, vae))
        torch.testing.assert_close(results, expected, rtol=0, atol=5e-4)
    same = [node("VAEDecode", samples=samples, vae=vae), node("VAEEncode", pixels=pixels, vae=vae)]
    torch.testing.assert_close(server.values(*same), expected[:2], rtol=0, atol=5e-4)


def test_vae_save_writes_the_original_names(server):
    server.run(prompt_for(node("VAESave", vae=ours("ltx2.3"), filename_prefix="saved/ltx")))
    (path,) = (server.base / "output" / "saved").iterdir()
    torch.testing.assert_close(
        load_file(path), load_file(server.base / "models/vae/ltx2.3.safetensors"), rtol=0, atol=0
    )


def test_the_tiny_ltx_vae_in_a_stock_node(server):
    text, image = server.given(TEXT), server.given(torch.rand(1, 512, 512, 3))
    size = {"width": 512, "height": 512, "length": 9, "batch_size": 1}
    (result,) = server.values(
        node("LTXVImgToVideo", positive=text, negative=text, vae=ours("taeltx"), image=image, strength=1.0, **size)[2]
    )
    assert result["samples"].shape == (1, 128, 2, 16, 16) and result["samples"][:, :, 0].std() > 0


def test_a_later_node_overrides_the_tiling_and_the_original_is_unchanged(server):
    original, samples = ours("wan2.1"), samples_for(server, "wan2.1", 4, 4, 4)
    bounded = node("VideoVAETiling", vae=original, tile_frames=2, tile_size=16)
    settings = [{"vae": bounded}, {"vae": bounded, "tile_size": 24}, {"vae": original}]
    plans = server.values(*(node("TiledTemporalDecode", samples=samples, **inputs)[1] for inputs in settings))
    assert (
        "2 latent frames x 16 x 16" in plans[0]
        and "2 latent frames x 24 x 24" in plans[1]
        and "x 16 px" not in plans[2]
    )


@pytest.mark.parametrize("class_type", ["TiledTemporalDecode", "TimestepConditionedDecode", "TiledDecodeToVideo"])
def test_a_bad_overlap_is_refused_when_queued_or_if_linked_when_run(server, class_type):
    shared = {"samples": samples_for(server, "ltx2", 3, 2, 2), "vae": ours("ltx2")}
    plan_slot = 2 if class_type == "TiledDecodeToVideo" else 1
    with pytest.raises(Rejected, match="must be smaller than tile_frames"):
        server.values(node(class_type, **shared, tile_frames=2, temporal_overlap=2))
    with pytest.raises(Failed, match="must be smaller than tile_frames"):
        server.values(node(class_type, **shared, tile_frames=server.given(2), temporal_overlap=2))
    (plan,) = server.values(node(class_type, **shared, tile_frames=server.given(8), temporal_overlap=5)[plan_slot])
    assert "Approximate" in plan


def test_an_overlap_takes_its_tiles_from_the_vae_and_conflicts_with_none_where_it_is_ignored(server):
    def plan(family, tile_frames):
        vae = node("VideoVAETiling", vae=ours(family), tile_frames=tile_frames)
        samples = samples_for(server, family, 18, 2, 2)
        return server.values(node("TiledTemporalDecode", samples=samples, vae=vae, temporal_overlap=8)[1])[0]

    assert all(re.search("Warning: Not exact.*16 latent frames", plan("ltx2", frames), re.DOTALL) for frames in (16, 0))
    assert "temporal_overlap is ignored" in plan("wan2.1", 4)
    with pytest.raises(Failed, match="Set it to -1 for the exact result, or to at most 3, or raise tile_frames to 9"):
        plan("ltx2", 4)


@pytest.mark.parametrize("name", ["ltx-slim", "ltx0.9.1"])
def test_compare_gives_both_sides_the_same_noise(server, name):
    samples = samples_for(server, "ltx2", 2, 2, 2)
    for vae in [ours(name), *[stock(name)] * stock_knows(server, name)]:
        decode = node("TiledTemporalDecode", samples=samples, vae=vae)
        compare = node("CompareVideoVAEDecode", samples=samples, vae=vae)
        picture, report, exact = server.values(compare, compare[1], decode)
        assert "Nothing was tiled" in report and picture[:, :64, 128:].max() < 0.05
        assert name == "ltx0.9.1" or distance(picture[:, :64, :64], exact) < 1e-4
        again = server.values(node("TiledTemporalDecode", samples=samples, vae=vae, tile_frames=1))[0]
        assert distance(again, exact) < 1e-3


def test_extra_frames(server):
    vae, pixels = ours("wan2.1"), server.given(torch.rand(120, 16, 16, 3))
    trimmed, padded = (
        node("TiledSpatialEncode", pixels=pixels, vae=vae, extra_frames=mode) for mode in ("trim", "pad")
    )
    report, frames = server.values(trimmed[1], node("TiledTemporalDecode", samples=padded, vae=vae))
    assert "Dropped the last 3 of 120" in report and len(frames) == 120
    cut = node("TrimVideoLatent", samples=padded, trim_amount=1)
    assert len(server.values(node("TiledTemporalDecode", samples=cut, vae=vae))[0]) == 117


def test_no_real_frame_is_cut_off_as_padding(server):
    vae = ours("wan2.1")
    short, whole = (
        node("TiledSpatialEncode", pixels=server.given(torch.rand(frames, 16, 16, 3)), vae=vae, extra_frames="pad")
        for frames in (10, 13)
    )
    joined = node("LatentBatch", samples1=short, samples2=whole)
    with pytest.raises(Failed, match="smallest that works") as failure:
        server.values(node("TiledTemporalDecode", samples=short, vae=vae, memory_gib=1e-7))
    rescued = server.base / re.search(r"saved as (\S+\.latent)", str(failure.value))[1]
    shutil.copy(rescued, server.base / "input" / "padded.latent")
    counts = [
        (joined, 26),
        (node("LatentBatch", samples1=whole, samples2=short), 26),
        (node("LatentFromBatch", samples=joined, batch_index=1, length=1), 13),
        (node("RepeatLatentBatch", samples=short, amount=2), 20),
        (node("LoadLatent", latent="padded.latent"), 10),
        (whole, 13),
    ]
    decoded = server.values(*(node("TiledTemporalDecode", samples=samples, vae=vae) for samples, _ in counts))
    assert list(map(len, decoded)) == [count for _, count in counts]
    assert len(server.values(node("CompareVideoVAEDecode", samples=short, vae=vae, include_plain=True))[0]) == 10


@pytest.mark.parametrize("class_type", ["TiledTemporalDecode", "TiledDecodeToVideo", "VAEDecode"])
def test_a_failed_decode_saves_the_latent_and_says_where(server, class_type):
    z = latent(small_vae("wan2.1"), 2, 2, 2, dtype=torch.float32)
    with pytest.raises(Failed, match="14B models") as failure:
        server.values(node(class_type, samples=server.given({"samples": z}), vae=ours("wan2.2")))
    saved = server.base / re.search(r"saved as (output/latents/\S+\.latent)", str(failure.value))[1]
    shutil.copy(saved, server.base / "input" / f"{class_type}.latent")
    assert torch.equal(server.values(node("LoadLatent", latent=f"{class_type}.latent"))[0]["samples"], z)


def test_decode_to_video(server):
    vae = tvv.load(DEMO_VAE, "cpu")
    z = vae.encode(torch.stack([moving_shapes(13, 48, 64, seed) for seed in (5, 6)]))
    audio = {"waveform": torch.zeros(1, 2, 96000), "sample_rate": 48000}
    audio["waveform"][..., 24000:30000] = torch.sin(torch.arange(6000) * 0.2) / 2
    inputs = {"samples": server.given({"samples": z}), "audio": server.given(audio), "frame_rate": 26, "tile_frames": 1}
    decode = node(
        "TiledDecodeToVideo", vae=node("TiledVideoVAELoader", vae_name=DEMO_VAE.name), quality="best", **inputs
    )
    path = saved(server, decode)
    expected = images(vae.decode(z))
    assert psnr_db(2 * (read_video(path) / 255 - expected)) > 33
    assert distance(server.values(decode[1])[0], expected[-1:]) < 1e-4
    with av.open(str(path)) as container:
        assert container.streams.video[0].codec_context.colorspace == 6  # BT.601, which survives a loss of the tag
        assert "prompt" in container.metadata
        assert container.duration / av.time_base == pytest.approx(1, abs=0.05)
        loud = next(frame for frame in container.decode(audio=0) if abs(frame.to_ndarray()).max() > 0.2)
        assert loud.time + (abs(loud.to_ndarray()[0]) > 0.2).argmax() / 48000 == pytest.approx(0.5, abs=0.003)


def test_a_part_on_each_decode_node_with_its_sound(server):
    vae, loader = tvv.load(DEMO_VAE, "cpu"), node("TiledVideoVAELoader", vae_name=DEMO_VAE.name)
    pixels = server.given(images(moving_shapes(22, 32, 48, seed=5)[None]))
    samples = node("TiledSpatialEncode", pixels=pixels, vae=loader, extra_frames="pad")
    whole = images(vae.decode(server.values(samples)[0]["samples"], frames=22))
    part = {"samples": samples, "vae": loader, "first_frame": -10, "frame_count": 8, "crop_x": 7, "crop_height": 19}
    audio = {"waveform": torch.zeros(1, 1, 48000), "sample_rate": 48000}
    audio["waveform"][..., 30000:32000] = torch.sin(torch.arange(2000) * 0.2) / 2  # from frame 15
    video = node("TiledDecodeToVideo", **part, audio=server.given(audio), last_frames=99)
    for result in server.values(
        node("TiledTemporalDecode", **part), node("TimestepConditionedDecode", **part), video[1]
    ):
        assert distance(result, whole[12:20, :19, 7:]) < 1e-4
    path = saved(server, video)
    assert read_video(path).shape == (8, 19, 41, 3) and beeps(path) == pytest.approx([3 / 24], abs=0.003)
    with pytest.raises(Failed, match="22 frames of 48 x 32"):
        server.values(node("TiledTemporalDecode", **part | {"frame_count": 11}))


def saved(server, video):
    save = node("SaveVideo", video=video, filename_prefix="clip", format="auto", codec="auto")
    return server.files({save.key: server.run(prompt_for(save))[save.key]})[0]


def test_two_segments_that_share_a_frame(server):
    vae, loader = tvv.load(DEMO_VAE, "cpu"), node("TiledVideoVAELoader", vae_name=DEMO_VAE.name)
    source = moving_shapes(65, 32, 48, seed=6)[None]
    first, second = (server.given({"samples": vae.encode(source[:, :, lo : lo + 33])}) for lo in (0, 32))
    start = node("TiledDecodeToVideo", samples=first, vae=loader)
    in_memory = node("CreateVideo", images=node("TiledTemporalDecode", samples=first, vae=loader), fps=24)
    for earlier in start, in_memory:
        both = node("TiledDecodeToVideo", samples=second, vae=loader, earlier_video=earlier, repeated_frames=1)
        errors = 2 * (read_video(saved(server, both)) / 255 - images(source))
        assert len(errors) == 65 and min(map(psnr_db, errors)) > 20
        assert ("encoded from its uncompressed frames" in server.values(both[2])[0]) == (earlier is in_memory)


def test_a_node_that_failed_carries_on(server):
    server.check("a_failed_decode_to_video_resumes", "wan2.1.safetensors")


def test_stock_nodes_read_our_videos_colours(server):
    vae, red = tvv.load(DEMO_VAE, "cpu"), torch.tensor([0.9, -0.8, -0.8]).view(1, 3, 1, 1, 1).expand(1, 3, 5, 32, 32)
    z, loader = vae.encode(red), node("TiledVideoVAELoader", vae_name=DEMO_VAE.name)
    video = node("TiledDecodeToVideo", samples=server.given({"samples": z}), vae=loader)
    (frames,) = server.values(node("GetVideoComponents", video=video))
    assert distance(frames.mean((0, 1, 2)), images(vae.decode(z)).mean((0, 1, 2))) < 3 / 255


@pytest.mark.parametrize("size", [(832, 480), (720, 1280)])
def test_a_video_that_the_stock_nodes_save_is_read_in_its_colours(server, size):
    colour = torch.tensor([30, 180, 60]) / 255
    video = node("CreateVideo", images=server.given(colour.expand(2, *size, 3)), fps=16)
    save = node("SaveVideo", video=video, filename_prefix="green", format="auto", codec="auto")
    with VideoReader(*server.files(server.run(prompt_for(save))), 2) as reader:
        assert distance((reader.frames(0, 1)[0, 9, 9] + 1) / 2, colour) < 3 / 255


def test_cancel_leaves_no_file(server):
    decode = node(
        "TiledDecodeToVideo", samples=samples_for(server, "wan2.1", 5000, 4, 4), vae=ours("wan2.1"), tile_frames=1
    )
    temp, output = server.base / "temp", server.base / "output"
    before = set(temp.glob("*"))
    job = server.queue(
        prompt_for(node("SaveVideo", video=decode, filename_prefix="never", format="auto", codec="auto"))
    )
    while not any(output.glob(".*.parts/.*.partial")):
        assert not server.request(f"/history/{job}")
        time.sleep(0.05)
    server.request("/interrupt", {})
    with pytest.raises(Failed, match="interrupted"):
        server.wait(job)
    assert set(temp.glob("*")) <= before and not any(output.glob(".*"))


@pytest.mark.parametrize(
    ("name", "family", "size"),
    [("ltx-quiet", "ltx2", (2, 2, 4)), ("taew2_1", "wan2.1", (2, 4, 12)), ("ltx2.5-diffusion", "ltx2", (1, 2, 4))],
)
def test_compare_shows_the_stock_tilers_error(server, name, family, size):
    inputs = {"samples": samples_for(server, family, *size), "vae": ours(name)}
    compare = node("CompareVideoVAEDecode", **inputs, stock_tile_size=64, stock_overlap=0, include_plain=True)
    picture, report, exact = server.values(compare, compare[1], node("TiledTemporalDecode", **inputs))
    left, tiled, heat = picture[:, : exact.shape[1]].chunk(3, dim=2)
    largest = float(re.search(r"Stock tiled: .* difference ([\d.]+)/255", report)[1])
    labels = picture[0, exact.shape[1] :][:16].chunk(3, dim=1)
    assert all(label.max() > 0.5 for label in labels) and "The stock tiles change the picture, most in" in report
    assert torch.equal(left, exact) and largest == pytest.approx(255 * distance(left, tiled), abs=0.1)
    assert largest > 5 and heat.max() == 1 and len(re.findall(r"^ +\d+ +[\d.]+, ", report, re.MULTILINE)) == len(exact)
    if name == "ltx-quiet":
        assert re.search(r"Stock plain: .* difference 0\.0/255", report) and picture.shape[1] > 2 * exact.shape[1]
    else:
        assert "its tiler ran around this pack's network" in report
