"""The result of `for_diffusers`, against the diffusers VAE that it was made from."""

import copy
import inspect
import pickle
import warnings

import diffusers
import numpy as np
import peft
import pytest
import torch
from accelerate import cpu_offload, cpu_offload_with_hook
from PIL import Image
from torch import nn

import tiled_video_vae as tvv
from support.diffusers_vaes import KINDS, STRICT_WARNINGS, TILES, clip, decoded, latent, on_the_engine, small
from support.models import distance, image_to_video
from support.references import diffusers_model, randomise
from tiled_video_vae.measuring.counter import Counter
from tiled_video_vae.measuring.measure import allocator_peak

pytestmark = STRICT_WARNINGS
CPU = torch.device("cpu")


def pair(kind, **changes):
    theirs = small(kind, **changes)
    return theirs, tvv.for_diffusers(theirs, TILES)


def assert_decodes_as(ours, theirs):
    expected = decoded(theirs).detach()
    with on_the_engine(ours):
        assert distance(decoded(ours).detach(), expected) < 1e-4


def relative_distance(found, expected):
    return distance(found, expected) / float(expected.abs().max())


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_of_the_same_class_and_each_method_gives_the_same(kind):
    theirs, ours = pair(kind)
    assert type(ours) is type(theirs) and ours is not theirs and ours.config is theirs.config
    assert inspect.signature(ours.decode) == inspect.signature(theirs.decode)

    x = clip(1 if kind == "qwen" else 5, 32, 32)
    z = latent(theirs)
    more = {"ltx": [torch.tensor([0.2])], "ltx2": [None, True]}.get(kind, [])
    calls = [lambda vae: vae(z, torch.manual_seed(0)).sample]
    if kind != "diffusion":
        calls = [
            lambda vae: vae._encode(x),
            lambda vae: vae.encode(x=x).latent_dist.sample(torch.manual_seed(0)),
            lambda vae: vae.encode(x, return_dict=False)[0].kl().log(),
            lambda vae: vae._decode(z) if kind == "hunyuan" else vae._decode(z, *more).sample,
            lambda vae: vae.decode(z, *more, False)[0],
            lambda vae: vae(x, *more[:1], sample_posterior=True, generator=torch.manual_seed(0)).sample,
        ]
    for call in calls:
        expected = call(theirs)
        with on_the_engine(ours):
            found = call(ours)
        assert distance(found, expected) < 1e-4 and found.is_contiguous()


@pytest.mark.parametrize("family", ["wan2.1-upscale", "wan2.2", "ltx0.9.5", "ltx2.3-pruned"])
def test_the_released_layouts(family):
    theirs = randomise(diffusers_model(family, 16))
    ours = tvv.for_diffusers(theirs)
    x = clip(5, 16, 16) if family.startswith("wan") else clip(9, 64, 64)
    expected = theirs._encode(x)
    z = expected.chunk(2, dim=1)[0]
    with on_the_engine(ours):
        assert distance(ours._encode(x), expected) < 5e-4
        assert distance(decoded(ours, z), decoded(theirs, z)) < 5e-4


@pytest.mark.parametrize(("kind", "size"), [("wan", (7, 36, 44)), ("qwen", (1, 31, 17)), ("ltx", (6, 22, 34))])
def test_a_ragged_clip_gives_diffusers_latent_and_gradient(kind, size):
    theirs, ours = pair(kind)
    x = clip(*size).requires_grad_()
    found = []
    for vae in theirs, ours:
        with on_the_engine(ours):
            moments = vae._encode(x)
            found.append((moments.detach(), *torch.autograd.grad(moments.square().sum(), x)))
    assert distance(found[1][0], found[0][0]) < 1e-4 and relative_distance(found[1][1], found[0][1]) < 1e-4
    assert distance(ours._encode(x.detach()), found[0][0]) < 1e-4


def test_a_clip_that_diffusers_cannot_take_is_cut_with_a_warning():
    theirs, ours = pair("ltx2")
    x = clip(6, 26, 28)
    with pytest.raises(RuntimeError):
        theirs.encode(x)
    with pytest.warns(tvv.TiledVAEWarning, match="from 6 frames of 28 x 26 pixels to 5 of 24 x 24.*Resize or pad"):
        assert distance(ours._encode(x), theirs._encode(x[:, :, :5, 1:25, 2:26])) < 1e-4


def test_a_picture_and_blank_frames_give_diffusers_latent_for_a_third_of_the_work():
    theirs = randomise(diffusers_model("wan2.1", 16))
    x = image_to_video(clip(81, 16, 16))
    found = []
    for vae in theirs, tvv.for_diffusers(theirs, kernels="plain"):
        with torch.no_grad(), Counter("cpu") as counter:
            found.append((vae.encode(x).latent_dist.parameters, counter.flops))
    assert distance(found[1][0], found[0][0]) < 5e-4 and found[1][1] < 0.3 * found[0][1]


def test_diffusers_switches_for_tiling_and_slicing_leave_the_result_exact():
    theirs, ours = pair("ltx")
    ours.enable_tiling(16, 16, 4, 8, 8, 4)
    ours.enable_slicing()
    ours.use_framewise_decoding = True
    z = latent(theirs, batch=3)
    assert distance(decoded(ours, z), decoded(theirs, z)) < 1e-4
    assert ours.use_tiling and not theirs.use_tiling


def test_what_the_first_release_allowed_beyond_diffusers():
    theirs, ours = pair("wan")
    z = latent(theirs)
    assert (ours.tiling, ours.kernels, ours.layout.name) == (TILES, "auto", "Wan 2.1")
    found = ours.decode(z.double(), temb=None, causal=True).sample
    assert found.dtype == torch.float64 and distance(found, decoded(theirs)) < 1e-4

    again = tvv.for_diffusers(ours, tvv.Tiling(memory_gib=1e-9))
    with pytest.raises(tvv.BudgetError):
        again.decode(z)
    again.tiling = TILES
    assert_decodes_as(again, theirs)


def test_the_budget_covers_transposing_the_shared_filters():
    theirs = randomise(diffusers.AutoencoderKLWan(base_dim=64, dim_mult=[1, 1, 2, 2], num_res_blocks=1))
    budget_bytes = 12 * 2**20
    assert sum(weight.nbytes for weight in theirs.decoder.parameters()) > 2 * budget_bytes
    ours = tvv.for_diffusers(theirs, tvv.Tiling(memory_gib=budget_bytes / 2**30), "plain")
    z = latent(theirs)[..., :2, :2]
    with allocator_peak(CPU) as peak:
        found = ours.decode(z).sample
    assert peak.size_bytes <= budget_bytes + found.nbytes and distance(found, decoded(theirs, z)) < 1e-4


def test_bad_input_is_refused():
    with pytest.raises(tvv.InputError, match="got a Linear.*AutoencoderKLQwenImage"):
        tvv.for_diffusers(nn.Linear(1, 1))
    with pytest.raises(tvv.InputError, match="meta device"):
        tvv.for_diffusers(small("wan").to("meta"))
    with pytest.raises(tvv.InputError, match="not built like a released one.*patch_size"):
        tvv.for_diffusers(small("wan", patch_size=2, in_channels=12, out_channels=12))
    with pytest.raises(tvv.InputError, match=r"shape \[3, 5, 24, 24\]"):
        pair("wan")[1].encode(clip()[0])
    with pytest.raises(tvv.InputError, match="5 x 5 pixels"):
        pair("wan")[1].encode(clip(1, 5, 5))
    with pytest.raises(tvv.InputError, match="decode got a list"):
        pair("wan")[1].decode([])


# Weights


def test_the_weights_are_shared_until_the_result_is_cast_or_loaded():
    theirs, ours = pair("wan")
    before = copy.deepcopy(theirs.state_dict())
    assert [each.data_ptr() for each in ours.parameters()] == [each.data_ptr() for each in theirs.parameters()]
    other = small("wan", seed=1)
    decoded(ours)
    ours.decoder.load_state_dict(other.decoder.state_dict())
    ours.post_quant_conv.load_state_dict(other.post_quant_conv.state_dict(), assign=True)
    assert_decodes_as(ours, other)

    assert ours.to(torch.float64) is ours and ours.dtype == torch.float64
    z = latent(ours).double()
    assert distance(decoded(ours, z), decoded(other.double(), z)) < 1e-4
    torch.testing.assert_close(theirs.state_dict(), before, rtol=0, atol=0)
    assert "decode" not in vars(theirs)


@pytest.mark.parametrize("kind", ["wan", "diffusion"])
def test_a_change_in_place_is_seen_by_the_next_call(kind):
    theirs, ours = pair(kind)
    before = decoded(ours)
    for weight in theirs.parameters():
        weight.data.mul_(0.9)  # torch keeps no count of a change through `data`
    assert distance(before, decoded(theirs)) > 0.01
    assert_decodes_as(ours, theirs)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda vae: pickle.loads(pickle.dumps(vae))])
def test_a_copy_runs_on_the_engine_with_its_own_weights(duplicate):
    theirs, ours = pair("wan")
    twin = duplicate(ours)
    other = small("wan", seed=1)
    twin.load_state_dict(other.state_dict())
    assert_decodes_as(twin, other)
    assert_decodes_as(ours, theirs)


def test_saved_and_loaded_again_it_runs_on_the_engine_without_a_gradient(tmp_path):
    theirs, ours = pair("ltx")
    ours.save_pretrained(tmp_path)
    loaded = type(theirs).from_pretrained(tmp_path)
    assert all(weight.requires_grad for weight in loaded.parameters())
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            assert_decodes_as(tvv.for_diffusers(loaded, TILES), theirs)


OFFLOADING = {
    "model": lambda vae, _: cpu_offload_with_hook(vae, CPU),
    "sequential": lambda vae, _: cpu_offload(vae, CPU, offload_buffers=True),
    "leaves": lambda vae, _: vae.enable_group_offload(CPU, offload_type="leaf_level"),
    "disk": lambda vae, path: vae.enable_group_offload(CPU, num_blocks_per_group=1, offload_to_disk_path=str(path)),
    "float8": lambda vae, _: vae.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32),
}


@pytest.mark.parametrize("offloaded_first", [False, True])
@pytest.mark.parametrize("way", OFFLOADING)
def test_offloaded_weights(way, offloaded_first, tmp_path):
    expected = small("wan")
    OFFLOADING[way](expected, tmp_path / "expected")
    ours = expected if offloaded_first else small("wan")
    ours = tvv.for_diffusers(ours)
    if not offloaded_first:
        OFFLOADING[way](ours, tmp_path / "ours")
    assert_decodes_as(ours, expected)

    ours.decoder.register_forward_hook(lambda _, __, result: -result)
    with pytest.warns(tvv.TiledVAEWarning, match="decoder has a hook"):
        assert distance(decoded(ours), -decoded(expected)) < 1e-6


def test_model_offloading_is_undone_for_a_call():
    _, ours = pair("wan")
    _, hook = cpu_offload_with_hook(ours, CPU)
    woken = []
    hook.hook.pre_forward = woken.append
    decoded(ours)
    assert woken == [ours]


def test_torch_compile_changes_nothing():
    theirs = small("wan")
    compiled = small("wan")
    compiled.decode = torch.compile(compiled.decode, backend="eager")
    ours = tvv.for_diffusers(compiled, TILES)
    ours.decoder = torch.compile(ours.decoder, backend="eager")
    ours.decode = torch.compile(ours.decode, backend="eager")
    assert distance(decoded(ours), decoded(theirs)) < 1e-4


def test_a_whole_graph_is_refused_with_the_remedy():
    theirs, ours = pair("wan")
    z = latent(theirs)
    with torch.no_grad():
        assert distance(torch.compile(ours, backend="eager", fullgraph=True).decode(z)[0], decoded(theirs, z)) < 1e-4
        for call, values in (ours.decode, z), (ours, clip(5, 32, 32)):
            torch.compiler.reset()
            with pytest.raises(Exception, match="needs torch.compile's fullgraph=False"):
                torch.compile(call, backend="eager", fullgraph=True)(values)


@pytest.mark.parametrize("wrapped", [True, False])
def test_a_peft_lora_is_tiled_when_it_is_merged_or_off_and_else_the_remedy_is_named(wrapped):
    plain = decoded(small("wan")).detach()
    adapted = small("wan")
    targets = [name for name, layer in adapted.named_modules() if name.endswith(("to_qkv", "proj", "resample.1"))]
    model = peft.get_peft_model(adapted, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    model.requires_grad_(False)
    with_lora = decoded(adapted).detach()
    assert distance(with_lora, plain) > 0.01

    def tiled():
        ours = tvv.for_diffusers(model if wrapped else adapted, TILES)
        assert type(ours) is type(adapted)
        return ours

    with pytest.warns(tvv.TiledVAEWarning, match="LoRA that is not merged .merge_adapter"):
        assert distance(decoded(tiled()), with_lora) < 1e-4
    with model.disable_adapter(), on_the_engine(ours := tiled()):
        assert distance(decoded(ours), plain) < 1e-4
    model.merge_adapter()
    model.requires_grad_(False)
    with on_the_engine(ours := tiled()):
        assert distance(decoded(ours), with_lora) < 1e-4


# Gradients


@pytest.mark.parametrize("kind", ["wan", "ltx"])
def test_a_pixel_loss_beside_a_latent_loss_has_the_true_gradient(kind):
    theirs, ours = pair(kind)
    z = latent(theirs).requires_grad_()
    with on_the_engine(ours):
        losses = [decoded(vae, z).square().sum() + 1e-3 * z.square().sum() for vae in (ours, theirs)]
        found, expected = (torch.autograd.grad(loss, z)[0] for loss in losses)
    assert relative_distance(found, expected) < 1e-4


@pytest.mark.parametrize("training_mode", [True, False])
def test_trained_weights_get_their_gradient_and_leave_the_original_alone(training_mode):
    theirs = small("wan").train(training_mode)
    theirs.decoder.requires_grad_()
    before = copy.deepcopy(theirs.state_dict())
    ours = tvv.for_diffusers(theirs, TILES)
    with on_the_engine(ours):
        ours.encode(clip())
    with pytest.warns(tvv.TiledVAEWarning, match="weights require a gradient") as caught:
        for vae in ours, ours, theirs:
            decoded(vae).sum().backward()
    assert len(caught) == 1 and caught[0].filename == inspect.getfile(decoded)
    for found, expected in zip(ours.decoder.parameters(), theirs.decoder.parameters(), strict=True):
        assert relative_distance(found.grad, 2 * expected.grad) < 1e-4

    torch.optim.SGD(ours.decoder.parameters(), 1e-3).step()
    torch.testing.assert_close(theirs.state_dict(), before, rtol=0, atol=0)
    trained = small("wan")
    trained.load_state_dict(ours.state_dict())
    with torch.no_grad():
        assert_decodes_as(ours, trained)


def test_a_call_that_only_lacks_no_grad_stays_on_the_engine():
    theirs = small("wan").requires_grad_()
    with pytest.warns(tvv.TiledVAEWarning, match="backward pass will run diffusers' own code.*no_grad"):
        assert_decodes_as(tvv.for_diffusers(theirs, TILES), theirs)


def test_the_result_of_such_a_call_is_read_and_saved_without_detach(tmp_path):
    tiled = tvv.for_diffusers(small("wan").requires_grad_(), TILES)
    with pytest.warns(tvv.TiledVAEWarning):
        sample = tiled.decode(torch.ones(1, 16, 2, 2, 2)).sample
    frames = (sample / 2 + 0.5).cpu().movedim(1, 4).float()
    torch.save(frames, tmp_path / "frames.pt")
    for copied in torch.from_numpy(frames.numpy()), torch.load(tmp_path / "frames.pt"), copy.deepcopy(frames):
        assert type(copied) is torch.Tensor and torch.equal(copied, frames)
    frames.sum().backward()
    assert tiled.decoder.conv_in.weight.grad.any()


# What the engine cannot reproduce


class LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base_layer = base
        self.lora_A = randomise(nn.Conv2d(base.in_channels, 2, 1))
        self.lora_B = randomise(nn.Conv2d(2, base.out_channels, 1))

    def forward(self, x):
        return self.base_layer(x) + self.lora_B(self.lora_A(x))


def add_lora(vae):
    attention = vae.decoder.mid_block.attentions[0]
    attention.proj = LoRA(attention.proj)


def replace_forward(vae):
    vae.decoder.norm_out.forward = torch.tanh


def replace_method(vae):
    vae._decode = lambda z: diffusers.models.autoencoders.vae.DecoderOutput(z)


def subclass(vae):
    class Mirrored(diffusers.AutoencoderKLWan):
        def decode(self, z):
            return super().decode(z.flip(4))

    vae.__class__ = Mirrored


CHANGES = {
    "proj has a LoRA": add_lora,
    "norm_out has another forward": replace_forward,
    "_decode has been replaced": replace_method,
    "Mirrored has its own decode": subclass,
    "conv_in has a hook": lambda vae: vae.decoder.conv_in.register_forward_hook(lambda _, __, result: -result),
    "has been replaced by a Tanh": lambda vae: setattr(vae.decoder, "nonlinearity", nn.Tanh()),
    "norm_out has another scale": lambda vae: setattr(vae.decoder.norm_out, "scale", 1.0),
    "circular and zeros padding": lambda vae: setattr(vae.decoder.conv_in, "padding_mode", "circular"),
}


@pytest.mark.parametrize("changed_first", [False, True])
@pytest.mark.parametrize("reason", CHANGES)
def test_a_changed_decoder_runs_diffusers_code_with_one_warning(reason, changed_first):
    theirs = small("wan")
    CHANGES[reason](theirs)
    ours = tvv.for_diffusers(theirs if changed_first else small("wan"))
    if not changed_first:
        CHANGES[reason](ours)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert torch.equal(decoded(ours), decoded(theirs)) and torch.equal(decoded(ours), decoded(theirs))
    assert len(caught) == 1 and reason in str(caught[0].message)
    with on_the_engine(ours):
        assert distance(ours._encode(clip()), theirs._encode(clip())) < 1e-4


def test_arguments_that_only_diffusers_code_can_follow():
    theirs, ours = pair("diffusion")
    z = latent(theirs)
    with pytest.warns(tvv.TiledVAEWarning, match="num_inference_steps is 2"):
        assert torch.equal(*(vae.decode(z, torch.manual_seed(0), 2).sample for vae in (ours, theirs)))

    # FlexAttention has no backward pass on a CPU, so the refusal is all that there is to compare.
    z.requires_grad_()
    with pytest.raises(NotImplementedError, match="FlexAttention"):
        theirs.decode(z)
    with pytest.warns(tvv.TiledVAEWarning, match="diffusion decoder"), pytest.raises(NotImplementedError):
        ours.decode(z)

    theirs, ours = pair("ltx")
    timestep = torch.tensor([0.1], requires_grad=True)
    with pytest.warns(tvv.TiledVAEWarning, match="temb requires a gradient"):
        losses = [vae.decode(latent(vae), timestep).sample.sum() for vae in (ours, theirs)]
    assert torch.equal(*(torch.autograd.grad(loss, timestep)[0] for loss in losses))


# Files


def pictures(folder):
    files = sorted(folder.glob("*.png"))
    return torch.stack([torch.tensor(np.array(Image.open(file))) for file in files]).permute(3, 0, 1, 2) / 127.5 - 1


@pytest.mark.parametrize("kind", ["wan", "ltx2"])
def test_decode_file_takes_it_with_a_tensor_or_a_file(kind, tmp_path):
    theirs, ours = pair(kind)
    theirs.save_pretrained(tmp_path / "vae")
    loaded = tvv.load(tmp_path / "vae", "cpu")
    z = latent(theirs)
    tvv.write_latent(tmp_path / "z.latent", z)
    cases = [
        (ours, z, decoded(theirs)),
        (ours, tmp_path / "z.latent", loaded.decode(z)),
        (loaded, z, loaded.decode(z)),
        (loaded, tvv.read_latent(tmp_path / "z.latent"), loaded.decode(z)),
    ]
    for number, (vae, source, expected) in enumerate(cases):
        folder = tmp_path / str(number)
        folder.mkdir()
        tvv.decode_file(vae, source, folder / "%04d.png", frame_rate=16)
        assert distance(pictures(folder), expected[0].clamp(-1, 1)) < 2 / 255 + 1e-4  # one of 256 levels

    for name, vae in ("ours", ours), ("loaded", loaded):
        tvv.encode_file(vae, folder / "%04d.png", tmp_path / f"{name}.latent", frame_rate=16)
    assert distance(*(tvv.read_latent(tmp_path / f"{name}.latent").samples for name in ("ours", "loaded"))) < 1e-4


def test_decode_file_says_what_it_cannot_take(tmp_path):
    theirs, ours = pair("wan")
    with pytest.raises(tvv.InputError, match="AutoencoderKLWan.*for_diffusers"):
        tvv.decode_file(theirs, latent(theirs), tmp_path / "a.mp4")
    with pytest.raises(tvv.InputError, match="latent is a list"):
        tvv.decode_file(ours, [], tmp_path / "a.mp4")
    add_lora(ours)
    with pytest.raises(tvv.InputError, match="has a LoRA"):
        tvv.decode_file(ours, latent(theirs), tmp_path / "a.mp4")
