"""Checks that need the host's own objects. They run inside ComfyUI, under inference mode, as nodes do."""

import asyncio
import copy
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import TestCase, mock

import comfy.model_management as management
import comfy.sd
import comfy.utils
import folder_paths
import nodes
import torch
from comfy.ldm.lightricks.vae import causal_video_autoencoder as ltx
from comfy.ldm.wan import vae as wan21
from comfy.ldm.wan import vae2_2 as wan22
from comfy.model_patcher import ModelPatcher

from support.models import clip, distance, latent, our_block_noise, small_vae, usual_tilings, with_latent_noise
from tiled_video_vae import BudgetError, FileError, InputError, Tiling, load
from tiled_video_vae.nodes.decode import _to_images
from tiled_video_vae.nodes.host.jobs import running_job, saved_files
from tiled_video_vae.nodes.host.reporting import progress
from tiled_video_vae.nodes.host.reporting.obstacle import Obstacle
from tiled_video_vae.nodes.host.switch import served_calls
from tiled_video_vae.nodes.host.vaes import adoption
from tiled_video_vae.nodes.host.vaes.bounded_vae import BoundedVAE
from tiled_video_vae.nodes.to_video import TiledDecodeToVideo
from tiled_video_vae.vae.families.registry import RELEASED
from tiled_video_vae.vae.synthetic import random_vae

from . import stock

CPU = torch.device("cpu")
raises = TestCase().assertRaisesRegex


def path_of(name):
    return Path(folder_paths.get_full_path_or_raise("vae", name))


def ours(name):
    return adoption.from_file(path_of(name), CPU, None)


@contextmanager
def switched_on(**tiling):
    """As if the running job had a switch, which is set so that a call that is handed over raises an error."""
    served_calls.install()
    job = running_job.WatchedJob(mock.Mock(), {}, [], has_the_setting=True)
    job.switch = running_job.Switch(Tiling(tile_frames=1, **tiling), must_be_tiled=True)
    with running_job.watching(job):
        yield


def live_result(stream, values, rng):
    ends = sorted(rng.randint(0, values.shape[2]) for _ in range(rng.randint(1, 4)))
    with stream:
        return torch.cat([*map(stream.push, values.tensor_split(ends, 2)), stream.finish()], 2)


def assert_exact(vae, decode, encode):
    rng = random.Random(vae.name)
    for frames in 1, 3:
        z, x = latent(vae, frames, 2, 3), clip(vae, frames, 3, 2)
        pixels, encoded = decode(z), encode(x)
        assert min(pixels.std(), encoded.std()) > 0.02
        for tiling in usual_tilings(vae, frames):
            assert distance(vae.decode(z, tiling), pixels) < 5e-4
            assert distance(vae.encode(x, tiling), encoded) < 5e-4
            if frames > 1 and vae.layout.name != RELEASED["hunyuan1.5"].name:
                assert distance(live_result(vae.live_decoder(tiling), z, rng), pixels) < 5e-4
                assert distance(live_result(vae.live_encoder(tiling), x, rng), encoded) < 5e-4


def exact_wan(family):
    vae = small_vae(family, torch.float32, divisor=16)
    shared = {
        "dim": vae.layout.encoder_widths[0],
        "z_dim": vae.latent_channels,
        "temperal_downsample": [False, True, True],
    }
    model = wan22.WanVAE(dec_dim=16, **shared) if family == "wan2.2" else wan21.WanVAE(**shared)
    model.load_state_dict(vae.weights.plain_tensors())
    assert_exact(vae, model.decode, model.encode)
    # The stock loader builds only the released Wan 2.2, of 1.4 GB, so its model is adopted here.
    holder = comfy.sd.VAE(sd={"pixel_space_vae": torch.tensor(1.0)}, device=CPU, dtype=torch.float32)
    holder.first_stage_model, holder.latent_dim = model, 3
    assert adoption.routed(holder, "decode", None)[1] is None and adoption.bounded(holder)[0].layout == vae.layout


def exact_hunyuan():
    """The stock loader builds only the released widths, of 2.5 GB. So it does that with no values, and the numbers are
    from a narrow network of its classes."""
    released = random_vae(RELEASED["hunyuan1.5"], "meta", torch.float32)
    with torch.device("meta"):
        holder = comfy.sd.VAE(sd=released.weights.plain_tensors(), device=CPU, dtype=torch.float32)
    assert adoption.routed(holder, "decode", None)[1] is None and adoption.routed(holder, "encode", None)[1] is None
    assert adoption.bounded(holder)[0].layout == released.layout.as_stock_loads_it(None)

    vae = load(path_of("hunyuan1.5.safetensors"), CPU)
    model = holder.first_stage_model
    config = {"block_out_channels": vae.layout.widths, "num_res_blocks": 2, "z_channels": 32}
    config |= {"in_channels": 3, "out_channels": 3, "ffactor_spatial": 16, "ffactor_temporal": 4}
    model.encoder, model.decoder = type(model.encoder)(**config), type(model.decoder)(**config)
    assert not model.load_state_dict(vae.weights.plain_tensors(), strict=False).unexpected_keys
    holder.patcher = ModelPatcher(model, CPU, CPU)
    assert_exact(replace(vae, layout=vae.layout.as_stock_loads_it(None)), model.decode, model.encode)

    z, pixels = latent(vae, 4, 2, 3), torch.rand(11, 40, 50, 3)
    with switched_on(tile_size=32):
        decoded, encoded = holder.decode(z), holder.encode(pixels)
    assert 0 < distance(decoded, holder.decode(z)) < 5e-4 and 0 < distance(encoded, holder.encode(pixels)) < 5e-4
    assert distance(ours("hunyuan1.5.safetensors").decode(z), holder.decode(z)) > 0.01  # it follows the makers


def exact_ltx(name):
    vae, model = load(path_of(name), CPU), stock(name.replace("-pruned", "")).first_stage_model
    if "pruned" in name:  # ComfyUI has no config for these widths, so put its decoder together from its blocks
        width, blocks = vae.layout.decoder_stem, []
        for block in vae.layout.decoder_blocks:
            if block.kind == "up":
                blocks.append(ltx.DepthToSpaceUpsample(3, width, block.factors, False, width // block.width))
            elif block.kind == "widen":
                blocks.append(ltx.ResnetBlock3D(3, width, block.width, norm_layer="pixel_norm"))
            else:
                blocks.append(ltx.UNetMidBlock3D(3, width, num_layers=block.depth, norm_layer="pixel_norm"))
            width = block.width
        model.decoder.up_blocks = torch.nn.ModuleList(blocks)
        model.decoder.conv_out = ltx.make_conv_nd(3, width, 48, 3, padding=1, causal=True)
        model.load_state_dict(vae.weights.plain_tensors())
    names = {tensor.data_ptr(): key for key, tensor in model.state_dict().items()}
    feed = ltx.ResnetBlock3D._feed_spatial_noise

    def feed_our_noise(block, frames, scale):
        with our_block_noise([names[scale.data_ptr()]], seed=0):
            return feed(block, frames, scale)

    def decode(z):
        with (
            mock.patch("torch.randn_like", lambda like: with_latent_noise(like, 1, seed=0)),
            mock.patch.object(ltx.ResnetBlock3D, "_feed_spatial_noise", feed_our_noise),
        ):
            return model.decode(z)

    assert_exact(vae, decode, model.encode)


def exact_tiny(family):
    """The stock network, with the scaling, the pixel range and the activation that each file's makers give it."""
    import comfy.latent_formats as formats
    from comfy.taesd.taehv import TAEHV

    vae = load(path_of(f"{family}.safetensors"), CPU)
    model = TAEHV(vae.latent_channels)
    model.load_state_dict(vae.weights.plain_tensors())
    if family == "lighttaehy1_5":
        assert_exact(vae, model.decode, model.encode)
        return
    if family == "taehv1_5":  # ComfyUI makes every network of 32 channels leaky, and its layers share one activation
        model.decoder[2].negative_slope = 0.0
    space = {
        "taew2_1": formats.Wan21,
        "taew2_2": formats.Wan22,
        "taeltx": formats.LTXV,
        "taehv": formats.HunyuanVideo,
        "taehv1_5": formats.HunyuanVideo15,
    }[family]()
    assert_exact(
        vae, lambda z: model.decode(space.process_in(z)) * 2 - 1, lambda x: space.process_out(model.encode((x + 1) / 2))
    )


def contract(name):
    mine, theirs = ours(name), stock(name)
    for member in (
        "latent_channels",
        "latent_dim",
        "output_channels",
        "downscale_index_formula",
        "upscale_index_formula",
    ):
        assert getattr(mine, member) == getattr(theirs, member), member
    for member in "spacial_compression_encode", "spacial_compression_decode", "temporal_compression_decode":
        assert getattr(mine, member)() == getattr(theirs, member)(), member
    assert abs(mine.patcher.model_size() / theirs.patcher.model_size() - 1) < 1e-3
    for frames in range(20):
        assert mine.downscale_ratio[0](frames) == theirs.downscale_ratio[0](frames)
        assert mine.upscale_ratio[0](frames) == theirs.upscale_ratio[0](frames)
    z = latent(mine.model.vae, 2, 2, 2)
    mine.first_stage_model.decode_noise_scale = 0
    pixels = mine.decode(z.half().float())
    assert (
        pixels.shape[1:] == (mine.upscale_ratio[0](2), *[2 * mine.upscale_ratio[1]] * 2, 3) and pixels.is_contiguous()
    )
    # As packs that reimplement decode do it.
    assert mine.memory_used_decode(z.shape, mine.vae_dtype) > 0 and mine.memory_used_encode((1, 3, 9, 64, 64), None) > 0
    management.load_models_gpu([mine.patcher])
    assert distance(mine.process_output(mine.first_stage_model.decode(z.half().float())).movedim(1, -1), pixels) < 1e-5
    assert mine.decode(z[:, :, 0]).shape[1] == 1
    assert distance(mine.encode(pixels.repeat(2, 1, 1, 1, 1))[1:], mine.encode(pixels[0])) < 1e-5
    assert type(mine.clone()) is BoundedVAE and mine.first_stage_model.encoder and mine.first_stage_model.decoder
    assert set(mine.get_sd()) == set(mine.first_stage_model.state_dict()) <= set(theirs.get_sd())


def statistics(name, tiny):
    mine, theirs = (vae.first_stage_model.per_channel_statistics for vae in (ours(name), stock(name)))
    z = torch.randn(1, 128, 2, 2, 2, dtype=torch.bfloat16)
    assert torch.equal(mine.normalize(z), theirs.normalize(z)) and torch.equal(
        mine.un_normalize(z), theirs.un_normalize(z)
    )
    with raises(InputError, "upsampler needs the full LTX VAE's statistics"):
        ours(tiny).first_stage_model.per_channel_statistics.un_normalize(z)


def settings_of_other_packs(name):
    """As the Set VAE Decoder Noise node makes them: two on the shared model, and the seed on a shallow copy."""
    engine = load(path_of(name), CPU)
    z = latent(engine, 2, 2, 2)
    expected = (engine.decode(z, timestep=0.3, noise_scale=0.2, seed=9)[0].movedim(0, 3) / 2 + 0.5).clamp(0, 1)
    for vae in ours(name), stock(name):
        adoption.bounded(vae)[0].decode(z)  # the copy exists before the settings do
        changed = copy.copy(vae)
        changed.first_stage_model.decode_timestep, changed.first_stage_model.decode_noise_scale, changed.seed = (
            0.3,
            0.2,
            9,
        )
        assert distance(_to_images({"samples": z}, changed, {}).args[0], expected) < 1e-5


def nested_latent(name):
    from comfy.nested_tensor import NestedTensor

    vae = ours(name)
    video, audio = latent(vae.model.vae, 2, 2, 2), torch.ones(1, 8, 5, 16)
    samples = {"samples": NestedTensor([video.clone(), audio])}
    assert torch.equal(_to_images(samples, vae, {}).args[0], vae.decode(video)[0])
    assert torch.equal(vae.decode_tiled(samples["samples"]), vae.decode(video))
    assert samples["samples"].is_nested and torch.equal(samples["samples"].unbind()[0], video)
    with raises(BudgetError, r"saved as \S+\.latent"):
        _to_images(samples, vae, {"memory_gib": 1e-9})


def features_of_newer_hosts(name):
    vae = ours(name)
    make, arguments = vae.patcher.cached_patcher_init
    second = make(*arguments, disable_dynamic=True)
    assert second.model is not vae.model and second.model_size() == vae.patcher.model_size()
    # Stands in for a managed build's `model_allowed(model_path: str)`, which no installation here has.
    policy = SimpleNamespace(model_allowed=lambda model_path: not model_path.endswith(name))
    with mock.patch.dict("sys.modules", {"app.governance": policy}):
        assert ours("ltx2.safetensors").latent_channels == 128
        with raises(FileError, "allowed models"):
            ours(name)


def what_is_no_vae():
    empty = comfy.sd.VAE(sd={})
    assert adoption.bounded(empty) == (empty, Obstacle("it is not a video VAE"))
    with raises(RuntimeError, r"(?s)VAE is invalid.*The latent was saved"):
        _to_images({"samples": torch.zeros(1, 16, 1, 2, 2)}, empty, {})
    with raises(InputError, "no VAE"):
        adoption.bounded(object())


def many_saving_nodes_leave_a_bounded_record():
    with (
        mock.patch.object(running_job, "node_id", lambda: "1"),
        mock.patch.object(running_job, "signature_of", side_effect=[*range(300), 299, 0]),
    ):
        *first, last_again, first_again = (saved_files.fingerprint() for _ in range(302))
    assert len(saved_files._saved) == 256 and last_again == first[-1] and first_again not in first


def a_failed_decode_to_video_resumes(name):
    vae = ours(name)
    samples = {"samples": latent(vae.model.vae, 40, 2, 2)}

    def fail_late(bar, done, total):
        if done > 0.75 * total:
            raise RuntimeError("a crash")

    whole = TiledDecodeToVideo.execute(samples, vae, last_frames=60).args
    with mock.patch.object(progress.Bar, "__call__", fail_late), raises(RuntimeError, "a crash"):
        TiledDecodeToVideo.execute(samples, vae, tile_frames=1)
    cancel = management.InterruptProcessingException
    with mock.patch.object(progress.Bar, "__call__", side_effect=cancel), raises(cancel, ""):
        TiledDecodeToVideo.execute(samples, vae)
    video, last, text = TiledDecodeToVideo.execute(samples, vae, last_frames=60).args
    assert "Resumed: 7 of 10" in text and distance(last, whole[1]) < 1e-4 and len(video.get_components().images) == 157
    assert not any(Path(folder_paths.get_output_directory()).glob(".*"))


def older_host():
    pack = nodes.NODE_CLASS_MAPPINGS["TiledTemporalDecode"].__module__.removesuffix("decode")
    extension = sys.modules[f"{pack}extension"]
    for version, count in ("0.3.64", 0), ("0.18.0", 0), ("0.18.1", 12), ("1.0.0rc1", 12):
        with (
            mock.patch.object(extension, "host_version", version),
            mock.patch.object(sys.modules[f"{pack}node_list"], "follow_posted_jobs"),
            mock.patch("logging.error") as log,
            ThreadPoolExecutor(1) as thread,  # this one runs ComfyUI's own loop
        ):
            found = thread.submit(asyncio.run, extension.TiledVideoVAEExtension().get_node_list()).result()
        assert (len(found), log.call_count) == (count, count == 0), version
