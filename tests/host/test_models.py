"""Against ComfyUI's own models, and the contract of its VAE object. The checks are in probe/."""

import pytest

from support.models import FAMILIES


@pytest.mark.parametrize("family", [*(family for family in FAMILIES if "diffusion" not in family), "ltx-slim"])
def test_exact_against_the_hosts_model(server, family):
    if family.startswith("wan"):
        server.check("exact_wan", family)
    elif family.startswith("qwen"):
        server.check("exact_qwen_image_21" if family == "qwen-image-2.1" else "exact_2d_conversion")
    elif family == "hunyuan1.5":
        server.check("exact_hunyuan")
    elif "tae" in family:
        server.check("exact_tiny", family)
    else:
        server.check("exact_ltx", f"{family}.safetensors")


@pytest.mark.parametrize(
    ("check", "files"),
    [
        ("contract", ["wan2.1-wide"]),
        ("contract", ["ltx-slim"]),
        ("statistics", ["ltx-slim", "taeltx"]),
        ("settings_of_other_packs", ["ltx-slim"]),
        ("stock_nodes_stay_within_the_budget", ["wan2.1"]),
        ("memory_requests", []),
        ("the_stock_model_is_copied_once_unloaded_and_let_go", ["ltx-slim"]),
        ("prepared_weights_go_when_the_host_asks_for_memory", ["ltx-quiet"]),
        ("little_host_memory_is_no_reason_to_refuse", ["wan2.1"]),
        ("a_true_shortage_is_one_that_comfyui_knows", ["wan2.1"]),
        ("features_of_newer_hosts", ["wan2.1"]),
        ("what_is_no_vae", []),
        ("cancel", ["wan2.1"]),
        ("padded_stills_come_back_at_their_size_and_can_be_compared", ["qwen-image-2.1"]),
        ("padded_stills_come_back_at_their_size_and_can_be_compared", ["qwen-image-2d"]),
    ],
)
def test_the_vae_object(server, check, files):
    server.check(check, *(f"{name}.safetensors" for name in files))


@pytest.mark.parametrize(
    "check",
    [
        "the_stock_diffusion_decoder_is_adopted_and_matched",
        "ltx_25_encodes_sides_that_are_no_multiple_of_32",
        "select_vae_device_moves_only_its_own_branch",
    ],
)
def test_what_comfyui_0_32_brought(server, check):
    if server.version < (0, 32):
        pytest.skip("this ComfyUI has no LTX-2.5 diffusion decoder and no Select VAE Device")
    server.check(check)


def test_a_nested_audio_and_video_latent(server):
    server.check("nested_latent", "ltx2.safetensors")
