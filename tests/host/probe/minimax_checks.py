"""Checks of MiniMax H3 against ComfyUI's own class, made narrow, with seeded weights."""

import copy
import json
import random
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import comfy.model_management as management
import comfy.sd
import folder_paths
import torch
from comfy.model_patcher import ModelPatcher
from comfy.nested_tensor import NestedTensor

from support.models import distance
from tiled_video_vae import InputError, PrecisionError, Tiling
from tiled_video_vae.media.reading.video_reader import VideoReader
from tiled_video_vae.nodes.decode import TiledTemporalDecode
from tiled_video_vae.nodes.encode import TiledEncodeVideo, TiledSpatialEncode
from tiled_video_vae.nodes.host.reporting import progress
from tiled_video_vae.nodes.host.vaes import adoption
from tiled_video_vae.nodes.to_video import TiledDecodeToVideo

from .checks import CPU, raises, switched_on
from .stock_vaes import narrow_classes, narrow_vae

NAME = "MiniMax H3's VAE"


def h3_latent(frames, height=1, width=2, batch=1):
    return torch.randn(batch, 24, frames, height, width, generator=torch.Generator().manual_seed(frames))


@contextmanager
def counted_chunks(vae):
    """Yield a list that gets an entry for each call of the decoder, which at these sizes is one chunk."""
    calls = []
    hook = vae.first_stage_model.post_quant_conv.register_forward_hook(lambda *_: calls.append(None))
    try:
        yield calls
    finally:
        hook.remove()


def saved_frames(video):
    with VideoReader(Path(video.path)) as reader:
        return torch.stack([*reader.pictures()])


def h3_decodes_and_ranges_equal_the_hosts():
    vae, rng = narrow_vae(NAME), random.Random(0)
    for length in *range(1, 15), 22, 25:
        z = h3_latent(length, batch=2 if length == 9 else 1)
        with counted_chunks(vae) as by_the_host:
            whole = vae.decode(z[:1])
        whole = torch.cat([whole, *(vae.decode(item[None]) for item in z[1:])])
        with counted_chunks(vae) as by_us:
            images, text = TiledTemporalDecode.execute({"samples": z}, vae).args
        assert whole.std() > 0.05 and torch.equal(images, whole.flatten(0, 1)), length
        assert len(by_us) == len(z) * len(by_the_host) and "Warning" not in text and "Its own result" in text
        for _ in range(3):
            first = rng.randrange(whole.shape[1])
            count = rng.randint(1, whole.shape[1] - first)
            part = {"first_frame": first, "frame_count": count, "crop_x": 3, "crop_height": 9}
            images, _ = TiledTemporalDecode.execute({"samples": z}, vae, **part).args
            assert torch.equal(images, whole[:, first : first + count, :9, 3:].flatten(0, 1)), (length, part)

    z = h3_latent(22)
    for first, count, chunks in (-1, 1, 1), (22, 12, 1), (17, 1, 2), (30, 10, 2):
        with counted_chunks(vae) as calls:
            TiledTemporalDecode.execute({"samples": z}, vae, first_frame=first, frame_count=count)
        assert len(calls) == chunks, (first, count)
    wide = h3_latent(12, 1, 18)  # more than one of its own tiles
    assert torch.equal(TiledTemporalDecode.execute({"samples": wide}, vae).args[0], vae.decode(wide)[0])


def h3_streams_to_a_file_and_resumes():
    vae = narrow_vae(NAME)
    z = h3_latent(48)
    samples = {"samples": NestedTensor([z, torch.zeros(1, 32, 2, 270)])}
    whole = vae.decode(z)[0]

    def fail_late(bar, done, total):
        if done > 0.75 * total:
            raise RuntimeError("a crash")

    with mock.patch.object(progress.Bar, "__call__", fail_late), raises(RuntimeError, "(?s)latent is saved.*a crash"):
        TiledDecodeToVideo.execute(samples, vae, format="ffv1", frame_rate=0)
    decode = vae.first_stage_model._adaptive_decode
    with mock.patch.object(type(vae.first_stage_model), "_adaptive_decode", side_effect=decode) as chunks:
        video, last, text = TiledDecodeToVideo.execute(samples, vae, format="ffv1", frame_rate=0, last_frames=3).args
    assert "Resumed" in text and "Warning" not in text and chunks.call_count <= 5
    assert "The latent's sound was left out" in text
    assert distance(saved_frames(video), whole) <= 1 / 65535 and torch.equal(last, whole[-3:])
    assert video.encoding.rate == 24 and not any(Path(folder_paths.get_output_directory()).glob(".*"))

    more = {"samples": h3_latent(7)}
    film = TiledDecodeToVideo.execute(more, vae, earlier_video=video, repeated_frames=1, format="ffv1", frame_rate=0)
    expected = torch.cat([whole, vae.decode(more["samples"])[0, 1:]])
    assert distance(saved_frames(film.args[0]), expected) <= 1 / 65535

    with mock.patch.object(progress.Bar, "__call__", fail_late), raises(RuntimeError, "a crash"):
        TiledDecodeToVideo.execute(samples, vae, format="ffv1")
    weight = next(vae.first_stage_model.decoder.parameters()).data
    original = weight.clone()
    weight[0] += 1
    assert "Resumed" not in TiledDecodeToVideo.execute(samples, vae, format="ffv1").args[2]
    weight.copy_(original)
    assert "Resumed" in TiledDecodeToVideo.execute(samples, vae, format="ffv1").args[2]
    assert not any(Path(folder_paths.get_output_directory()).glob(".*"))


def h3_encodes_equal_the_hosts():
    vae = narrow_vae(NAME)
    for frames, kept in (1, 1), (3, 3), (5, 5), (17, 5), (18, 18), (22, 22), (30, 22), (35, 35):
        pixels = torch.rand(frames, 35, 32, 3)
        latent, text = TiledSpatialEncode.execute(pixels, vae).args
        assert torch.equal(latent["samples"], vae.encode(pixels)) and "Cropped from 32 x 35" in text, frames
        assert (f"Dropped the last {frames - kept} of {frames} frames: this VAE takes 17n" in text) == (kept < frames)
        assert TiledTemporalDecode.execute(latent, vae).args[0].shape == (kept, 32, 32, 3)

        latent, text = TiledSpatialEncode.execute(pixels, vae, extra_frames="pad", extra_pixels="pad").args
        length = next(each for each in (1, 5, 22, 39) if each >= frames)
        padded = pixels[torch.arange(length).clamp(max=frames - 1)][:, torch.arange(48).clamp(max=34)]
        assert torch.equal(latent["samples"], vae.encode(padded)) and "Warning" not in text
        assert TiledTemporalDecode.execute(latent, vae).args[0].shape == pixels.shape
    with raises(InputError, r"takes 17n \+ 5. Give it 22 or 39"):
        TiledSpatialEncode.execute(torch.rand(30, 32, 32, 3), vae, extra_frames="error")

    padded, _ = TiledSpatialEncode.execute(torch.rand(7, 32, 32, 3), vae, extra_frames="pad").args
    assert "Warning" not in TiledDecodeToVideo.execute(padded, vae, frame_rate=30).args[2]
    assert "24 is assumed" in TiledDecodeToVideo.execute(padded, vae, frame_rate=0).args[2]
    handed_over = copy.copy(vae)
    handed_over.decode = lambda latent: vae.decode(latent)  # as another pack may
    assert len(TiledTemporalDecode.execute(padded, handed_over).args[0]) == 7

    video, *_ = TiledDecodeToVideo.execute({"samples": h3_latent(13, 2, 2)}, vae, format="ffv1").args
    frames = saved_frames(video)
    with mock.patch("tiled_video_vae.media.reading.footage.Footage.frames", autospec=True) as read:
        read.side_effect = lambda _, lo, hi: 2 * frames[lo:hi] - 1
        TiledEncodeVideo.execute(video, vae)
    assert max(hi - lo for _, lo, hi in (call.args for call in read.call_args_list)) == 17
    latent, _, rate, _ = TiledEncodeVideo.execute(video, vae).args
    assert distance(latent["samples"], vae.encode(frames)) < 1e-4 and rate == 24


def h3_under_the_switch_and_through_video_vae_tiling():
    vae = narrow_vae(NAME)
    z, pixels = h3_latent(13, 2, 2), torch.rand(22, 32, 32, 3)
    decoded, encoded = vae.decode(z), vae.encode(pixels)
    with switched_on(), mock.patch("tiled_video_vae.tiling.device.mapped.empty", side_effect=AssertionError):
        assert torch.equal(vae.decode(z), decoded) and torch.equal(vae.decode_tiled(z, 1, 1, 0), decoded)
        assert torch.equal(vae.encode(pixels), encoded) and torch.equal(vae.encode_tiled(pixels), encoded)
    limited = adoption.with_settings(vae, Tiling(host_gib=1e-4), "auto", "auto")
    assert not adoption.described(limited).warnings and torch.equal(limited.decode(z), decoded)
    images, text = TiledTemporalDecode.execute({"samples": z}, limited).args
    assert "frames in a temporary file" in text and torch.equal(images, decoded[0])
    with mock.patch("tiled_video_vae.nodes.host.vaes.chunked_decoding.free_host_bytes", return_value=2**19):
        assert "temporary file" in TiledTemporalDecode.execute({"samples": z}, vae).args[1]
    with switched_on(), raises(InputError, "(?s)latent is saved.*16 channels, but this VAE \\(MiniMax H3\\) takes 24"):
        vae.decode(torch.zeros(1, 16, 2, 2, 2))

    vae.decode = lambda latent: decoded / 2  # as another pack may
    images, text = TiledTemporalDecode.execute({"samples": z}, vae).args
    assert torch.equal(images, decoded[0] / 2) and "another node replaced its decode" in text


def h3_makes_room_when_the_gpu_is_full():
    vae, z = narrow_vae(NAME), h3_latent(17)
    expected = vae.decode(z)[0]
    other = ModelPatcher(torch.nn.Linear(4, 4), CPU, CPU)
    management.load_models_gpu([other])
    calls = []

    def is_other_loaded():
        return other in management.loaded_models()

    def full_while(is_full):
        def hook(*_):
            calls.append(None)
            if is_full():
                raise torch.OutOfMemoryError("CUDA out of memory.")

        return vae.first_stage_model.post_quant_conv.register_forward_hook(hook)

    hook = full_while(lambda: len(calls) > 1 and is_other_loaded())
    images, text = TiledTemporalDecode.execute({"samples": z}, vae).args
    assert torch.equal(images, expected) and "other models were unloaded" in text and not is_other_loaded()
    assert len(calls) <= 3 + 2  # the chunks before are not decoded again, except the one that the next blends with
    hook.remove()
    full_while(lambda: True)
    with raises(torch.OutOfMemoryError, "(?s)latent is saved.*with all other models unloaded"):
        TiledTemporalDecode.execute({"samples": z}, vae)


def h3_does_not_pass_on_its_own_nan():
    vae = narrow_vae(NAME)
    for network in vae.first_stage_model.encoder, vae.first_stage_model.decoder:
        network.register_forward_hook(lambda _, inputs, output: output * float("nan"))
    with raises(PrecisionError, "(?s)latent is saved.*made NaN"):
        TiledTemporalDecode.execute({"samples": h3_latent(2)}, vae)
    with raises(PrecisionError, "made NaN"):
        TiledSpatialEncode.execute(torch.rand(1, 32, 32, 3), vae)


def h3_in_int8():
    tensors = dict(narrow_vae(NAME).get_sd())
    settings = torch.tensor(list(json.dumps({"format": "int8_tensorwise"}).encode()), dtype=torch.uint8)
    for name, weight in list(tensors.items()):
        if name.startswith("decoder.transformer_blocks") and weight.ndim == 2:
            scale = weight.abs().max() / 127
            layer = name.removesuffix("weight")
            tensors |= {name: (weight / scale).round().to(torch.int8), f"{name}_scale": scale}
            tensors[f"{layer}comfy_quant"] = settings
    with narrow_classes(NAME):
        vae = comfy.sd.VAE(sd=tensors, dtype=torch.float32)
    assert torch.int8 in {tensor.dtype for tensor in vae.get_sd().values()}
    samples = {"samples": h3_latent(42)}
    whole = vae.decode(samples["samples"])[0]
    assert whole.std() > 0.05 and torch.equal(TiledTemporalDecode.execute(samples, vae).args[0], whole)

    def fail_late(bar, done, total):
        if done > 0.75 * total:
            raise RuntimeError("a crash")

    with mock.patch.object(progress.Bar, "__call__", fail_late), raises(RuntimeError, "a crash"):
        TiledDecodeToVideo.execute(samples, vae, format="ffv1")
    video, _, text = TiledDecodeToVideo.execute(samples, vae, format="ffv1").args
    assert "Resumed" in text and distance(saved_frames(video), whole) <= 1 / 65535
