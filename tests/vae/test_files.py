"""Every file form gives the plain file's result, and every wrong file is named."""

import json
import os
import random

import pytest
import torch
from diffusers import AutoencoderKL, AutoencoderKLLTX2Audio
from safetensors.torch import save_file

import tiled_video_vae as tvv
from support import CONFIGS
from support.files import save, save_gguf
from support.models import FAMILIES, METADATA, clip, distance, latent, released_config, small_vae
from support.references import REFERENCES, from_tensors, reference
from support.system import NOT_UNICODE, needs_any_name
from tiled_video_vae.vae.files import checkpoint


def load(path, **options):
    return tvv.load(path, "cpu", torch.float32, **options)


def tensors_of(family):
    return small_vae(family, torch.float32, shallow=False).weights.plain_tensors()


def assert_same(a, b):
    """Equal layouts and equal weights make equal networks."""
    assert {**vars(a.layout), "assumptions": (), "guess": ""} == {**vars(b.layout), "assumptions": (), "guess": ""}
    torch.testing.assert_close(a.weights.plain_tensors(), b.weights.plain_tensors(), rtol=0, atol=0)


def prefixed(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_file_forms(tmp_path, family):
    stem = family if "tae" in family else "plain"  # only a tiny VAE needs its name
    tensors, config = tensors_of(family), released_config(family) if family in METADATA else None
    made = small_vae(family, torch.float32, shallow=False)
    plain = load(save(tmp_path / f"{stem}.safetensors", tensors, config))
    z, x = latent(plain, 2, 2, 2), clip(plain, 2, 2, 2)
    assert torch.equal(plain.decode(z), made.decode(z)) and torch.equal(plain.encode(x), made.encode(x))

    others = {"model.diffusion_model.x.weight": torch.ones(2), "audio_vae.decoder.conv_in.conv.weight": torch.ones(2)}
    assert_same(load(save(tmp_path / f"{stem} Stripped Métadata.SFT", tensors)), plain)
    for prefix in "vae.", "first_stage_model.":
        assert_same(
            load(save(tmp_path / f"{stem} full.safetensors", prefixed(prefix, tensors) | others, config)), plain
        )
    for stored, options in (
        (tensors, {}),
        ({"model_state": prefixed("model.", tensors)}, {"_use_new_zipfile_serialization": False}),
    ):
        torch.save(stored, tmp_path / f"{stem}.pth", **options)
        assert_same(load(tmp_path / f"{stem}.pth"), plain)
    for dtype in torch.bfloat16, torch.float8_e4m3fn:
        narrow = {name: tensor.to(dtype) if tensor.ndim else tensor for name, tensor in tensors.items()}
        assert_same(load(save(tmp_path / f"{stem} narrow.safetensors", narrow)), from_tensors(narrow, name=stem))
    for kind, options in (
        ("F32", {}),
        ("F16", {"merge": True}),
        ("BF16", {}),
        ("Q8_0", {"merge": True}),
        ("Q4_0", {"note_shapes": True}),
    ):
        held = save_gguf(
            tmp_path / f"{stem}-{kind}.gguf", prefixed("vae." * ("merge" in options), tensors), kind, **options
        )
        assert_same(load(tmp_path / f"{stem}-{kind}.gguf"), from_tensors(held, name=stem))


@pytest.mark.parametrize("family", REFERENCES)
def test_diffusers_forms(tmp_path, family):
    theirs = reference(family)
    theirs.model.save_pretrained(tmp_path / "pipeline" / "vae")
    plain = load(save(tmp_path / "plain.safetensors", theirs.original_tensors))
    save_gguf(tmp_path / "diffusers.gguf", theirs.tensors, merge=True)
    save(tmp_path / "renamed.safetensors", theirs.tensors)
    for path in (
        "pipeline",
        "pipeline/vae",
        "pipeline/vae/diffusion_pytorch_model.safetensors",
        "renamed.safetensors",
        "diffusers.gguf",
    ):
        assert_same(load(tmp_path / path), plain)


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r"), ("cp1252", "\r\n")]
)
def test_a_config_from_a_windows_editor(tmp_path, encoding, newline):
    theirs = reference("ltx2")
    config = {**theirs.config, "decoder_spatial_padding_mode": "zeros", "_name_or_path": "C:\\Modèles"}
    save(tmp_path / "VAE" / "Diffusion_Pytorch_Model.safetensors", theirs.tensors)
    text = json.dumps(dict(reversed(config.items())), indent="\t", ensure_ascii=False).replace("\n", newline)
    (tmp_path / "VAE" / "Config.JSON").write_bytes(text.encode(encoding))
    assert load(tmp_path).layout.decoder_padding == "zeros"
    assert_same(load(tmp_path), from_tensors(theirs.tensors, config))


def test_a_stray_config_is_not_applied_to_other_files(tmp_path):
    (tmp_path / "config.json").write_text("{broken")
    assert load(save(tmp_path / "ltx.safetensors", tensors_of("ltx2"))).name == "LTX-2"
    with pytest.raises(tvv.FileError, match=r"config\.json beside it that cannot be read"):
        load(tmp_path)


def test_only_the_vaes_tensors_are_read(tmp_path, monkeypatch):
    stored, read = prefixed("vae.", tensors_of("ltx2.3")), []
    path = save(tmp_path / "full.safetensors", stored | {"model.diffusion_model.big": torch.ones(9)})
    real = checkpoint.Checkpoint

    def watched(form, shapes, get, config):
        return real(form, shapes, lambda name: read.append(name) or get(name), config)

    monkeypatch.setattr(checkpoint, "Checkpoint", watched)
    vae = load(path)
    assert sorted(read) == sorted(stored)
    assert vae.name.startswith("LTX-2.3") and "No config" in str(vae.plan_decode((1, 128, 2, 2, 2)))


@pytest.mark.parametrize("family", ["wan2.1", "ltx2.3-pruned", "taeltx"])
def test_a_decoder_alone(family):
    whole = from_tensors(tensors_of(family))
    half = from_tensors({name: t for name, t in tensors_of(family).items() if not name.startswith("encoder.")})
    assert torch.equal(half.decode(latent(half, 2, 2, 2)), whole.decode(latent(half, 2, 2, 2)))
    with pytest.raises(tvv.InputError, match="only the decoder"):
        half.encode(clip(half, 1, 1, 1))


@pytest.mark.parametrize("family", ["taew2_1", "taew2_2"])
def test_a_tiny_vaes_latent_scaling(tmp_path, family):
    normalised = load(save(tmp_path / f"{family}.safetensors", tensors_of(family)))
    light = save(tmp_path / "Light TAÉw2 (1).safetensors", tensors_of(family))
    raw, z = load(light), latent(normalised, 2, 2, 2)
    published = raw.layout.latent_format
    mean, deviation = (torch.tensor(values).view(-1, 1, 1, 1) for values in (published.means, published.deviations))
    assert distance(normalised.decode(z * deviation + mean), raw.decode(z)) < 1e-5
    assert distance(normalised.encode(clip(raw, 2, 2, 2)), raw.encode(clip(raw, 2, 2, 2)) * deviation + mean) < 1e-5
    assert "raw (assumed from the file's name" in str(raw.plan_decode(z.shape))
    assert torch.equal(load(light, latent_scaling="normalised").decode(z), normalised.decode(z))


@pytest.mark.parametrize(
    ("file_name", "family"),
    [
        ("TAEHV (1)", "taehv"),
        ("hunyuan_video_tiny", "taehv"),
        ("taehv_taew2_1", "taew2_1"),
        ("preview", "taew2_1"),
        ("Copy of TAEHV-1.5", "taehv1_5"),
        ("lighttae_hy1_5", "lighttaehy1_5"),
        ("LightTAEhv1_5", "lighttaehy1_5"),
    ],
)
def test_tiny_vaes_of_the_same_shapes_are_told_apart_by_name(tmp_path, file_name, family):
    assert_same(load(save(tmp_path / f"{file_name}.safetensors", tensors_of(family))), small_vae(family, torch.float32))


def test_a_tiny_vae_of_32_channels_with_no_telling_name_says_what_it_is_taken_for(tmp_path):
    vae = load(save(tmp_path / "preview.safetensors", tensors_of("lighttaehy1_5")))
    assert_same(vae, small_vae("lighttaehy1_5", torch.float32).with_scaling("normalised"))
    assert "If it is taehv1_5, give it that name" in str(vae.plan_decode((1, 32, 2, 2, 2)))


def test_latent_scaling_leaves_a_file_named_taehv_to_hunyuan_video(tmp_path):
    path = save(tmp_path / "taehv.safetensors", tensors_of("taehv"))
    normalised, raw = load(path, latent_scaling="normalised"), load(path, latent_scaling="raw")
    z = latent(raw, 2, 2, 2)
    assert distance(normalised.decode(z), raw.decode(z * 0.476986)) < 1e-5


@pytest.mark.parametrize("name", ["taecvx", "taeos1_3"])
def test_another_models_tiny_vae_is_not_taken_for_wans(tmp_path, name):
    with pytest.raises(tvv.FileError, match=f"{name}.safetensors is, by its name, the tiny VAE of CogVideoX or Open"):
        load(save(tmp_path / f"{name}.safetensors", tensors_of("taew2_1")))


def test_the_tiny_ltx_vae_has_the_true_ratios():
    vae = from_tensors(tensors_of("taeltx"))
    assert (vae.time_ratio, vae.space_ratio) == (8, 32)
    assert vae.encode(torch.zeros(1, 3, 1, 512, 512)).shape == (1, 128, 1, 16, 16)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_missing_or_misshapen_tensor_is_named(family):
    tensors = tensors_of(family)
    for name in random.Random(family).sample([name for name in tensors if "multiplier" not in name], 12):
        with pytest.raises(tvv.FileError, match=f"lacks the tensor {name}"):
            from_tensors({other: tensor for other, tensor in tensors.items() if other != name})
        with pytest.raises(tvv.FileError, match=name.removesuffix("weight").removesuffix("bias")):
            from_tensors({**tensors, name: torch.cat([tensors[name], tensors[name][:1]])})


def wrong_files():
    with torch.device("meta"):
        image, audio = AutoencoderKL().state_dict(), AutoencoderKLLTX2Audio().state_dict()
    image, audio = ({name: torch.zeros([1] * t.ndim) for name, t in tensors.items()} for tensors in (image, audio))
    wan, tiny, one = tensors_of("wan2.2"), tensors_of("taew2_1"), torch.zeros(1, 1)
    encoder = {name: t for name, t in tensors_of("ltx2.3").items() if not name.startswith("decoder.")}
    return [
        (image, "image VAE.*stock"),
        (audio, "audio VAE.*LTX23_video_vae"),
        (prefixed("audio_vae.", audio), "audio VAE.*LTX23_video_vae"),
        ({"patch_embedding.weight": one, "blocks.0.self_attn.q.weight": one}, "diffusion model.*wan_2.1_vae"),
        ({"conv_in_x_t.weight": one}, "diffusion decoder without its statistics"),
        (encoder, "no decoder"),
        ({**wan, "decoder.head.2.weight": wan["decoder.head.2.weight"][:, :, :1]}, "misshapen.*head.2.weight"),
        ({**wan, "decoder.conv1.scale_weight": one}, "also holds decoder.conv1.scale_weight"),
        ({**wan, "conv2.weight": wan["conv2.weight"].to(torch.int8)}, "not as floats"),
        ({**tiny, "decoder.1.weight": tiny["decoder.1.weight"].repeat(1, 4, 1, 1)}, "64 latent channels"),
        ({"shared.weight": one}, "not a VAE that this pack knows. It knows Wan 2.1"),
    ]


def test_other_models_are_told_apart(tmp_path):
    for tensors, message in wrong_files():
        with pytest.raises(tvv.FileError, match=rf"^some file\.safetensors .*{message}"):
            load(save(tmp_path / "some file.safetensors", tensors))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "saved web page"),
        (b"Entry not found", "not a safetensors, GGUF or PyTorch file"),
        (None, "cannot be read"),
    ],
)
def test_files_that_are_no_weights(tmp_path, content, message):
    if content is not None:
        (tmp_path / "vae.safetensors").write_bytes(content)
    with pytest.raises(tvv.FileError, match=rf"^vae\.safetensors .*{message}"):
        load(tmp_path / "vae.safetensors")


@pytest.mark.parametrize("write", [save, save_gguf, lambda path, tensors: torch.save(tensors, path)])
def test_a_file_that_is_cut_short(tmp_path, write):
    write(tmp_path / "whole", tensors_of("wan2.1"))
    data = (tmp_path / "whole").read_bytes()
    for length in 6, 30, 3000, len(data) // 2, len(data) - 100:
        (tmp_path / "cut").write_bytes(data[:length])
        with pytest.raises(tvv.FileError, match=r"^cut .*cut short.*again"):
            load(tmp_path / "cut")


def test_a_pickle_never_runs_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"decoder.conv1.weight": MakesAFolder()}, tmp_path / "vae.pth")
    with pytest.raises(tvv.FileError, match="could run code"):
        load(tmp_path / "vae.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"norm_layer": "group_norm"}, "group_norm.*cannot tile exactly"),
        ({"spatial_padding_mode": "circular"}, "circular.*cannot tile exactly"),
        ({"decoder_blocks": [["attn_res_x", {}]]}, "attn_res_x.*cannot tile exactly"),
        ({"timestep_conditioning": True}, "does not match its config: timestep_conditioning"),
        (released_config("ltx2"), "does not match its config: the number of decoder blocks"),
        ({"decoder_blocks": 7}, "cannot be understood"),
        ({"decoder_blocks": [["res_x"]]}, "cannot be understood"),
        (json.loads((CONFIGS / "ltx-2.5-diffusion.metadata.json").read_text("utf-8"))["vae"], "diffusion decoder"),
    ],
)
def test_a_config_is_checked(tmp_path, change, message):
    with pytest.raises(tvv.FileError, match=message):
        load(save(tmp_path / "vae.safetensors", tensors_of("ltx2.3"), {**released_config("ltx2.3"), **change}))


@pytest.mark.parametrize(
    ("stray", "missing"),
    [
        ("decoder.up_blocks.1000000000.conv.weight", r"decoder.up_blocks.9.\*"),
        (f"encoder.down_blocks.{'9' * 5000}.conv.weight", r"encoder.down_blocks.9.\*"),
        ("decoder.up_blocks.0.res_blocks.1000000000.conv1.conv.bias", r"decoder.up_blocks.0.res_blocks.2.\*"),
    ],
    ids=["block", "long number", "res block"],
)
def test_a_stray_number_is_refused_at_the_first_gap(stray, missing):
    with pytest.raises(tvv.FileError, match=f"lacks the tensor {missing}"):
        from_tensors(tensors_of("ltx2.3") | {stray: torch.zeros(1)})


@pytest.mark.parametrize("key", ["decode_timestep", "latent_channels", "decoder_blocks", "spatial_padding_mode"])
@pytest.mark.parametrize("value", ["[" * 5000 + "]" * 5000, "[" * 500 + "]" * 500, "9" * 400, "9" * 5000], ids=len)
def test_an_absurd_config_gets_one_clear_line(tmp_path, key, value):
    text = json.dumps(released_config("ltx0.9.5") | {key: "HERE"}).replace('"HERE"', value)
    save_file(tensors_of("ltx0.9.5"), tmp_path / "vae.safetensors", {"config": text})
    save(tmp_path / "folder" / "vae.safetensors", tensors_of("ltx0.9.5")).with_name("config.json").write_text(text)
    for path in tmp_path / "vae.safetensors", tmp_path / "folder":
        with pytest.raises(tvv.FileError, match=r"^.{0,200}config.{0,300}$"):
            load(path)


@pytest.mark.parametrize("write", [save, save_gguf, lambda path, tensors: torch.save(tensors, path)])
@needs_any_name
def test_a_path_that_is_not_utf_8_opens_or_is_named_as_the_cause(tmp_path, write):
    write(tmp_path / "vae", tensors_of("taew2_1"))
    try:
        assert load((tmp_path / "vae").rename(tmp_path / NOT_UNICODE)).latent_channels == 16
    except tvv.FileError as error:
        assert "not UTF-8" in str(error)
