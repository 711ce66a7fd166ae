"""What stock completes, we complete, with stock's picture. The checks are in probe/use_checks.py."""

import matplotlib.cbook
import pytest
from PIL import Image


@pytest.mark.parametrize(
    ("check", "name"),
    [
        ("the_table_covers_the_stock_nodes", None),
        ("every_use_gives_the_stock_result", "wan2.1"),
        ("every_use_gives_the_stock_result", "ltx-quiet"),
        ("every_use_is_served_under_the_switch", "wan2.1"),
        ("every_use_is_served_under_the_switch", "ltx-quiet"),
        ("a_precision_that_is_set_on_the_patcher_is_used", "wan2.1"),
        ("every_change_is_honoured", "wan2.1"),
        ("a_patch_on_another_branch_does_not_reach_ours", "ltx-quiet"),
        ("a_patched_class_and_a_subclass_run_their_own_code", "ltx-quiet"),
        ("uncropped_pixels_and_gradients_go_to_stock", "wan2.1"),
        ("a_second_wrapper_has_its_own_dtype", "wan2.1"),
        ("the_networks_decode_obeys_the_budget_and_cancel", "wan2.1"),
        ("changes_to_our_loaders_vae_are_never_lost_in_silence", "ltx-quiet"),
        ("a_handed_over_decode_keeps_its_timestep_and_seed", "ltx-slim"),
        ("nothing_is_pinned_where_the_host_forbids_it", "wan2.1"),
        ("other_families_run_their_own_code", None),
    ],
)
def test_uses(server, check, name):
    server.check(check, *[f"{name}.safetensors"] * bool(name))


def test_image_to_video_conditioning(server):
    photograph = Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg"))
    photograph.save(server.base / "input" / "photograph.png")
    server.check("wan_conditioning_is_stocks_at_a_third_of_the_work", "wan2.1.safetensors")


def test_changes_to_an_ltx_vae(server):
    labels = "not_video", "circular", "an object patch", "another activation"
    server.check("every_change_is_honoured", "ltx-quiet.safetensors", *labels)


@pytest.mark.parametrize(
    ("check", "name"),
    [
        ("a_previewer_takes_the_tiny_vae_for_the_stock_one", "taeltx"),
        ("a_2x_head_gives_stock_nodes_its_12_channels", "wan2.1-2x"),
    ],
)
def test_uses_of_other_models(server, check, name):
    server.check(check, f"{name}.safetensors")
