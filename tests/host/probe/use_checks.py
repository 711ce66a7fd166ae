"""One table of the uses of a VAE, and one of other packs' changes to it: stock, and behind Video VAE Tiling."""

import copy
import functools
import itertools
import re
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import comfy.model_management as management
import comfy.sd
import nodes
import torch
from comfy.cli_args import args
from torch import nn

from support.models import distance, preparing_for_free
from tiled_video_vae import Tiling
from tiled_video_vae.measuring.counter import Counter
from tiled_video_vae.nodes.compare import CompareVideoVAEDecode
from tiled_video_vae.nodes.decode import TiledTemporalDecode, TimestepConditionedDecode
from tiled_video_vae.nodes.encode import TiledSpatialEncode
from tiled_video_vae.nodes.host.reporting import showing
from tiled_video_vae.nodes.host.vaes.memory import FreeMemoryOnly
from tiled_video_vae.nodes.loaders import VideoVAETiling
from tiled_video_vae.nodes.to_video import TiledDecodeToVideo
from tiled_video_vae.tiling.device import abilities
from tiled_video_vae.vae.jobs.job import Job

from . import stock
from .checks import CPU, ours, switched_on


def tiling(vae, **settings):
    return VideoVAETiling.execute(vae, **{"tile_frames": 1} | settings).args[0]


def z_for(vae, frames=2):
    return torch.randn(1, vae.latent_channels, frames, 2, 2, generator=torch.Generator().manual_seed(0))


def x_for(vae, frames=9, channels=3, extra=0):
    side = 2 * vae.spacial_compression_encode() + extra
    return torch.rand(frames, side, side, channels, generator=torch.Generator().manual_seed(0))


@contextmanager
def watching():
    """Yields the plans that the engine ran, and what was said on other nodes."""
    plans, said, run = [], [], Job._slabs

    def spy(job, *arguments):
        plans.append(job.plan)
        return run(job, *arguments)

    with mock.patch.object(Job, "_slabs", spy), mock.patch.object(showing, "tell", said.append):
        yield plans, said


def assert_same(found, expected, label):
    torch.testing.assert_close(found, expected, rtol=0, atol=5e-4, msg=lambda text: f"{label}: {text}")


def by_hand(vae):
    """As packs that write their own decode do it."""
    z = z_for(vae)
    management.load_models_gpu([vae.patcher], vae.memory_used_decode(z.shape, vae.vae_dtype))
    return vae.process_output(vae.first_stage_model.decode(z.to(vae.device, vae.vae_dtype))).to(vae.output_device)


def into_a_buffer(vae):
    model, z = vae.first_stage_model, z_for(vae)
    if getattr(model, "comfy_has_chunked_io", False):
        buffer = torch.zeros(model.decode_output_shape(z.shape))
        model.decode(z, output_buffer=buffer)
        return buffer
    return model.decode(z)


def through_the_statistics(vae):
    found = getattr(vae.first_stage_model, "per_channel_statistics", None)
    return found and (found.normalize(z_for(vae)), found.un_normalize(z_for(vae)))


def ratios(ratio):
    return [ratio[0](frames) for frames in range(1, 20)], ratio[1:]


WHOLE = {"tile_x": 4096, "tile_y": 4096, "overlap": 0}
# By the member that each uses. Those that run the network must run the engine.
RUNNING = {
    "decode": lambda vae: nodes.VAEDecode().decode(vae, {"samples": z_for(vae)})[0],
    "encode": lambda vae: [vae.encode(x_for(vae, *size)) for size in ((9, 3, 5), (1,), (9, 4))],
    "decode_tiled": lambda vae: vae.decode_tiled(z_for(vae), **WHOLE),
    "encode_tiled": lambda vae: vae.encode_tiled(x_for(vae), **WHOLE),
    "process_output": by_hand,
    "process_input": lambda vae: vae.first_stage_model.encode(vae.process_input(x_for(vae).movedim(3, 0)[None])),
    "comfy_has_chunked_io": into_a_buffer,
}
READING = {
    "first_stage_model": through_the_statistics,
    "get_sd": lambda vae: dict(vae.get_sd()),
    "patcher": lambda vae: vae.patcher.model_size(),
    "device": lambda vae: torch.ones(1, device=vae.device),
    "vae_dtype": lambda vae: torch.ones(1, dtype=vae.vae_dtype),
    "downscale_ratio": lambda vae: ratios(vae.downscale_ratio),
    "upscale_ratio": lambda vae: ratios(vae.upscale_ratio),
    "vae_encode_crop_pixels": lambda vae: vae.vae_encode_crop_pixels(x_for(vae, extra=3)),
    **{
        name: lambda vae, name=name: getattr(vae, name)()
        for name in (
            *("spacial_compression_encode", "spacial_compression_decode", "temporal_compression_decode"),
            "throw_exception_if_invalid",
        )
    },
    **{
        name: lambda vae, name=name: getattr(vae, name, None)
        for name in (
            *("latent_channels", "latent_dim", "output_channels", "audio_sample_rate"),
            *("downscale_index_formula", "upscale_index_formula"),
            *("audio_sample_rate_output", "_select_base_device"),
        )
    },
}


def the_table_covers_the_stock_nodes():
    root = Path(nodes.__file__).parent
    files = [root / "nodes.py", root / "comfy" / "controlnet.py", *(root / "comfy_extras").glob("*.py")]
    code = "\n".join(line for file in files for line in file.read_text().splitlines() if " import " not in line)
    used = set(re.findall(r"\bvae\.(\w+)", code)) | set(re.findall(r"attr\(vae, \"(\w+)", code))
    assert len(used) > 8 and used <= {*RUNNING, *READING}, used - {*RUNNING, *READING}


def every_use_gives_the_stock_result(name):
    theirs = stock(name)
    for member, use in (RUNNING | READING).items():
        with watching() as (plans, said):
            assert_same(use(tiling(theirs)), use(theirs), member)
        assert bool(plans) == (member in RUNNING) and not any("Not tiled" in text for text in said), (member, said)
        assert all(plan.segments[0].tile[0] == 1 for plan in plans), member
    assert type(tiling(theirs).first_stage_model).__name__ == type(theirs.first_stage_model).__name__


def every_use_is_served_under_the_switch(name):
    theirs = stock(name)
    for member, use in RUNNING.items():
        expected = use(theirs)
        with switched_on(), watching() as (plans, _):
            assert_same(use(theirs), expected, member)
        assert plans and all(plan.segments[0].tile[0] == 1 for plan in plans), member


def a_precision_that_is_set_on_the_patcher_is_used(name):
    for loaded in stock(name), tiling(stock(name)), ours(name):
        z = z_for(loaded)
        expected = loaded.decode(z)
        vae = setting(patcher=loaded.patcher.clone())(loaded)
        vae.patcher.set_model_compute_dtype(torch.float64)
        vae.decode(z)  # this leaves the patch on the model
        with switched_on(), watching() as (plans, said):
            assert_same(vae.decode(z), expected, "in float64")
            assert_same(loaded.decode(z), expected, "the original")
        assert [plan.dtype for plan in plans] == [torch.float64, torch.float32] and not said, said
        assert all(plan.exact for plan in plans)


def setting(**values):
    def change(vae):
        vae = copy.copy(vae)
        for name, value in values.items():
            setattr(vae, name, value)
        return vae

    return change


def in_place(change):
    return lambda vae: (change(vae.first_stage_model), vae)[1]


def convolutions(model):
    return [layer for layer in model.modules() if isinstance(layer, nn.Conv2d | nn.Conv3d)]


def last_conv(half):
    return [layer for layer in convolutions(half) if layer.kernel_size[-1] == 3][-1]


def make_circular(model):
    for layer in [layer for layer in convolutions(model) if isinstance(layer, nn.Conv2d)] or convolutions(model):
        layer.padding_mode = "circular"


def circular_copy(vae):
    return in_place(make_circular)(copy.deepcopy(vae))


def doubling(holder, method):
    original = getattr(holder, method)
    setattr(holder, method, functools.wraps(original)(lambda *given, **named: original(*given, **named) * 2))


def wrapping_decode(vae):
    vae = copy.copy(vae)
    doubling(vae, "decode")
    return vae


def replacing_and_restoring(model):
    original = model.decode
    doubling(model, "decode")
    model.decode = original


def activation(model):
    return [name for name, layer in model.named_modules() if isinstance(layer, nn.SiLU) and "decoder" in name][-1]


def patching(add):
    """Through the patcher, as Patch Triton VAE and LoRA loaders do."""

    def change(vae):
        vae = setting(patcher=vae.patcher.clone())(vae)
        add(vae.patcher, vae.first_stage_model)
        return vae

    return change


def add_to_a_bias(patcher, model):
    name, bias = [pair for pair in model.named_parameters() if re.match(r"decoder\..*bias", pair[0])][-1]
    assert patcher.add_patches({name: ("diff", (torch.ones_like(bias) / 4,))})


def swap_activation(model):
    parent, _, key = activation(model).rpartition(".")
    setattr(model.get_submodule(parent), key, nn.ReLU())


def merge_after_a_decode(vae):
    vae.decode(z_for(vae))
    last_conv(vae.first_stage_model.decoder).weight.data.mul_(0.5)
    return vae


def edit_one_weight_after_a_decode(vae):
    vae.decode(z_for(vae))
    largest = max(vae.first_stage_model.decoder.parameters(), key=torch.numel)
    largest.data[1, 1, -1, 1, 1] += 30
    return vae


def selecting_a_device(vae):
    """Apply Select VAE Device. On a ComfyUI that lacks it, do what that node does with its default."""
    if "SelectVAEDevice" in nodes.NODE_CLASS_MAPPINGS:
        return nodes.NODE_CLASS_MAPPINGS["SelectVAEDevice"].execute(vae).args[0]
    vae = setting(patcher=vae.patcher.clone())(vae)
    vae.first_stage_model, vae.device = vae.patcher.model, vae.patcher.load_device
    return vae


# Each change, and the words that must explain why the decode and the encode are handed over.
CHANGES = {
    "not_video": (setting(not_video=True), None, None),
    "process_output": (setting(process_output=lambda x: x.add_(1).mul_(3).sub_(2)), None, None),
    "process_input": (setting(process_input=lambda x: x * x), None, None),
    "own cropping": (setting(vae_encode_crop_pixels=lambda x: x.flip(-2)), None, None),
    "an estimate": (setting(memory_used_decode=lambda *_: 1), None, None),
    "a device": (selecting_a_device, None, None),
    "merged weights": (merge_after_a_decode, None, None),
    "one edited weight": (edit_one_weight_after_a_decode, None, None),
    "compiled": (in_place(lambda m: setattr(m, "decoder", torch.compile(m.decoder, disable=True))), None, None),
    "undone": (in_place(replacing_and_restoring), None, None),
    "circular": (in_place(make_circular), "padding", "padding"),
    "circular on a deep copy": (circular_copy, "padding", "padding"),
    "a hook": (in_place(lambda m: last_conv(m.decoder).register_forward_hook(lambda *a: -a[2])), "a hook", None),
    "before": (in_place(lambda m: last_conv(m.encoder).register_forward_pre_hook(lambda _, x: -x[0])), None, "hook"),
    "a forward": (in_place(lambda m: doubling(last_conv(m.decoder), "forward")), "changed forward", None),
    "a _conv_forward": (in_place(lambda m: doubling(last_conv(m.encoder), "_conv_forward")), None, "_conv_forward"),
    "the network's encode": (in_place(lambda m: doubling(m, "encode")), None, "network's encode"),
    "an object patch": (patching(lambda p, m: p.add_object_patch(activation(m), nn.ReLU())), "replaced decoder", None),
    "a weight patch": (patching(add_to_a_bias), "patched decoder", None),
    "another activation": (in_place(swap_activation), "replaced decoder", None),
    "the VAE's decode": (wrapping_decode, "replaced its decode", None),
}


def every_change_is_honoured(name, *labels):
    for label in labels or CHANGES:
        change, *reasons = CHANGES[label]
        reference = change(stock(name))
        z, x = {"samples": z_for(reference)}, x_for(reference, 4 if label == "not_video" else 9)
        expected = nodes.VAEDecode().decode(reference, z)[0], reference.encode(x)
        for order, vae in {"before": tiling(change(stock(name))), "after": change(tiling(stock(name)))}.items():
            with watching() as (_, said):
                assert_same((nodes.VAEDecode().decode(vae, z)[0], vae.encode(x)), expected, f"{label} {order}")
            bypassed = label == "the VAE's decode" or type(vae) is comfy.sd.VAE
            assert bypassed or any("Not tiled" in text for text in said) == any(reasons), label
        images, decoded = TiledTemporalDecode.execute(z, vae).args
        latent, encoded = TiledSpatialEncode.execute(x, vae).args
        assert_same((images, latent["samples"]), expected, f"{label}, on our nodes")
        for text, reason in zip((decoded, encoded), reasons, strict=True):
            told = ("Exact" in text, "Not tiled" in text, (reason or "") in text)
            assert told == (not reason, bool(reason), True), f"{label}: {text}"


def a_patch_on_another_branch_does_not_reach_ours(name):
    theirs = stock(name)
    z, expected = {"samples": z_for(theirs)}, theirs.decode(z_for(theirs))[0]
    for label in "an object patch", "a weight patch":
        patched = CHANGES[label][0](theirs)
        assert distance(patched.decode(z["samples"])[0], expected) > 0.01
        images, text = TiledTemporalDecode.execute(z, theirs).args
        assert distance(images, expected) < 5e-4 and "Exact" in text


def a_patched_class_and_a_subclass_run_their_own_code(name):
    class Brighter(comfy.sd.VAE):
        def decode(self, samples):
            return super().decode(samples) + 1

    theirs = stock(name)
    z, expected, subclassed = {"samples": z_for(theirs)}, theirs.decode(z_for(theirs))[0], copy.copy(theirs)
    subclassed.__class__ = Brighter
    images, text = TiledTemporalDecode.execute(z, tiling(subclassed)).args
    assert torch.equal(images, expected + 1) and "another pack's Brighter" in text
    with mock.patch.object(nn.SiLU, "forward", lambda _, x: x.relu()):
        images, text = TiledTemporalDecode.execute(z, theirs).args
        assert torch.equal(images, theirs.decode(z["samples"])[0]) and "changed forward" in text


def uncropped_pixels_and_gradients_go_to_stock(name):
    theirs = stock(name)
    with watching() as (plans, said):
        uncropped, x = setting(crop_input=False)(theirs), x_for(theirs, extra=2)
        assert torch.equal(tiling(uncropped).encode(x), uncropped.encode(x))
    assert not plans and "how it crops" in said[0]
    with torch.inference_mode(False), torch.enable_grad(), watching() as (plans, said):
        theirs = stock(name)
        z = z_for(theirs).requires_grad_()
        tiling(theirs).first_stage_model.decode(z).square().mean().backward()
        assert z.grad.abs().max() > 0 and "requires a gradient" in said[0] and not plans
        assert not ours(name).decode(z).requires_grad and "none flows" in said[-1]


def a_second_wrapper_has_its_own_dtype(name):
    theirs = stock(name)
    first, z = tiling(theirs), z_for(theirs)
    with watching() as (plans, _):
        first.decode(z)
        tiling(setting(vae_dtype=torch.float64)(theirs)).decode(z)
        setting(vae_dtype=torch.bfloat16)(first).decode(z)
        first.decode(z)
    assert [plan.dtype for plan in plans] == [torch.float32, torch.float64, torch.bfloat16, torch.float32]


def the_networks_decode_obeys_the_budget_and_cancel(name):
    for loaded in stock(name), ours(name):
        vae = tiling(loaded, memory_gib=0.004, tile_frames=0)
        z = torch.zeros(1, 16, 3, 12, 12)
        with watching() as (plans, _), mock.patch.object(management, "load_models_gpu", side_effect=AssertionError):
            vae.first_stage_model.decode(z)
        assert plans[0].tiles > 1 and plans[0].working_bytes <= 0.004 * 2**30
        management.interrupt_current_processing(True)
        try:
            vae.first_stage_model.decode(z)
        except management.InterruptProcessingException:
            continue
        raise AssertionError("it went on")


def a_previewer_takes_the_tiny_vae_for_the_stock_one(name):
    def preview(vae):
        model = vae.first_stage_model.to(CPU)
        frames_first = z_for(vae, 3)[0].movedim(0, 1).to(model.decoder[1].weight.dtype)
        assert type(model).__name__ == "TAEHV"
        return model.decode(frames_first[None]), model.decode(frames_first), model.encode(torch.ones(1, 3, 8, 32, 32))

    theirs = stock(name)
    for vae in ours(name), tiling(theirs):
        assert_same(preview(vae), preview(theirs), "preview")
    assert_same(tiling(theirs).decode(z_for(theirs)), theirs.decode(z_for(theirs)), "unclamped")


def a_2x_head_gives_stock_nodes_its_12_channels(name):
    theirs = stock(name)
    z, picture = z_for(theirs), ours(name).decode(z_for(theirs))[0]
    for decode in tiling(theirs).decode, functools.partial(tiling(theirs).decode_tiled, **WHOLE):
        assert_same(decode(z), theirs.decode(z), "unshuffled")
    assert_same(by_hand(tiling(theirs)), by_hand(theirs), "by hand")
    assert_same(torch.pixel_shuffle(theirs.decode(z)[0].movedim(3, 1), 2).movedim(1, 3), picture, "our loader")
    assert_same(TiledTemporalDecode.execute({"samples": z}, theirs).args[0], picture, "our node")


@preparing_for_free()
def changes_to_our_loaders_vae_are_never_lost_in_silence(name):
    vae = ours(name)
    z = {"samples": z_for(vae)}
    plain, text = TiledTemporalDecode.execute(z, vae).args
    with watching() as (_, said):
        assert "Exact" in text and list(vae.first_stage_model.parameters()) and not said
        assert not convolutions(vae.first_stage_model) and "put it before Video VAE Tiling" in said[0]
    assert "has weights but no layers" in TiledTemporalDecode.execute(z, vae).args[1]
    padded = copy.deepcopy(ours(name))
    with watching() as (_, said):
        padded.first_stage_model.apply(lambda layer: None)
    assert "has weights but no layers" in said[0] and "no layers" in TiledTemporalDecode.execute(z, padded).args[1]
    vae.first_stage_model.decoder.register_forward_hook(lambda *_: None)
    assert "Approximate (another node put a hook on decoder," in TiledTemporalDecode.execute(z, vae).args[1]

    patched = patching(add_to_a_bias)(ours(name))
    expected = patching(add_to_a_bias)(stock(name)).decode(z["samples"])[0]
    assert distance(patched.decode(z["samples"])[0], expected) < 5e-4 < distance(expected, plain)
    merged = ours(name)
    merged.decode(z["samples"])
    assert merged.model.vae.weights.prepared.held_bytes
    theirs = stock(name)
    for each in merged, theirs:
        for key, tensor in each.first_stage_model.state_dict().items():
            tensor.mul_(0.5 if key.endswith("conv1.conv.weight") else 1)
    assert distance(merged.decode(z["samples"]), theirs.decode(z["samples"])) < 5e-4
    assert distance(copy.deepcopy(merged).decode(z["samples"]), theirs.decode(z["samples"])) < 5e-4


def a_handed_over_decode_keeps_its_timestep_and_seed(name):
    theirs = stock(name)
    last_conv(theirs.first_stage_model.decoder).register_forward_hook(lambda *_: None)
    z = {"samples": z_for(theirs)}

    def decode(vae, scale, seed):
        return TimestepConditionedDecode.execute(z, vae, 0.3, scale, seed).args[0]

    assert distance(decode(theirs, 0, 1), decode(ours(name), 0, 1)) < 5e-4
    assert torch.equal(decode(theirs, 0.2, 1), decode(theirs, 0.2, 1))
    assert distance(decode(theirs, 0.2, 1), decode(theirs, 0.2, 2)) > 0.01
    assert getattr(theirs.first_stage_model, "decode_timestep", 0.05) == 0.05


def other_families_run_their_own_code():
    from comfy.taesd.taesd import TAESD

    generator = torch.Generator().manual_seed(0)
    shapes = {name: tensor.shape for name, tensor in TAESD().state_dict().items()}
    image_vae = {name: torch.randn(shape, generator=generator) * 0.03 + (not shape) for name, shape in shapes.items()}
    for vae in comfy.sd.VAE(sd=image_vae), comfy.sd.VAE(sd={"pixel_space_vae": torch.tensor(1.0)}):
        x = torch.rand(3, 32, 32, 3, generator=generator)
        passed = VideoVAETiling.execute(vae, memory_gib=1)
        assert passed.args[0].first_stage_model is vae.first_stage_model and "Not tiled" in passed.ui["text"][0]
        assert torch.equal(passed.args[0].encode(x), vae.encode(x))
        z, text = TiledSpatialEncode.execute(x, vae).args
        assert torch.equal(z["samples"], vae.encode(x)) and "Not tiled" in text
        for node in TiledTemporalDecode, TimestepConditionedDecode:
            images, text = node.execute(z, vae).args
            assert torch.equal(images, vae.decode(z["samples"])) and "Not tiled" in text
        video, last, text = TiledDecodeToVideo.execute(z, vae).args
        assert len(video.get_components().images) == 3 and torch.equal(last, images[-1:]) and "Not tiled" in text
        picture, report = CompareVideoVAEDecode.execute(z, vae).args
        assert torch.equal(picture[:, : images.shape[1], :32], images) and "Not tiled" in report


def wan_conditioning_is_stocks_at_a_third_of_the_work(name):
    from comfy_extras import nodes_wan

    theirs, text = stock(name), [[torch.zeros(1, 1, 8), {}]]
    picture = nodes.LoadImage().load_image("photograph.png")[0]
    ends = {"start_image": picture, "end_image": picture.flip(2)}
    uses = [
        (nodes_wan.WanImageToVideo, {"start_image": picture}, "concat_latent_image", 0.30),
        (nodes_wan.WanFirstLastFrameToVideo, ends, "concat_latent_image", 0.32),
        (
            nodes_wan.WanVaceToVideo,
            {"strength": 1, "control_video": picture, "reference_image": picture},
            "vace_frames",
            0.30,
        ),
    ]
    for node, inputs, key, most in uses:
        found = []
        for vae in theirs, tiling(theirs, tile_frames=0, kernels="plain"):
            with Counter("cpu") as counter:
                positive = node.execute(text, text, vae, 48, 32, 81, 1, **inputs).args[0]
            found.append((positive[0][1][key], counter.flops))
        (expected, their_flops), (result, our_flops) = found
        assert_same(result, expected, node.__name__)
        assert 0.1 * their_flops < our_flops <= most * their_flops, (node.__name__, our_flops / their_flops)


def nothing_is_pinned_where_the_host_forbids_it(name):
    describe, vae = abilities.describe, ours(name)
    with mock.patch.object(abilities, "describe", lambda *given: replace(describe(*given), pinned_copies=True)):
        for forbidden, provider in itertools.product([False, True], [None, FreeMemoryOnly]):
            with mock.patch.object(args, "disable_pinned_memory", forbidden, create=True):
                plan = vae.job(vae.latents(z_for(vae)), Tiling(), provider=provider).plan
            assert plan.machine.pinned_copies != forbidden
