"""What saved workflows rely on. Only additions, optional and at the end, may ever be made to these lists."""

import re

from support.help_pages import our_nodes, page_for, path_of

TILING = "memory_gib=0 tile_frames=0 tile_size=0"
PART = "host_gib=0 first_frame=0 frame_count=0 crop_x=0 crop_y=0 crop_width=0 crop_height=0"
RAW = "latent_values=raw"
# node id: its inputs in order, with the defaults of the optional ones; its outputs
RELEASED = {
    "TiledVideoVAELoader": ("vae_name precision=auto device=auto latent_scaling=auto kernels=auto", "VAE"),
    "VideoVAETiling": (f"vae {TILING} latent_scaling=auto kernels=auto host_gib=0", "VAE"),
    "TiledTemporalDecode": (f"samples vae {TILING} temporal_overlap=-1 {PART} {RAW}", "IMAGE STRING"),
    "TiledSpatialEncode": (
        f"pixels vae {TILING} extra_frames=trim host_gib=0 extra_pixels=crop {RAW} images_are=clip",
        "LATENT STRING",
    ),
    "TimestepConditionedDecode": (
        f"samples vae decode_timestep=0.05 decode_noise_scale=0.025 seed=0 {TILING} temporal_overlap=-1 {PART} " + RAW,
        "IMAGE STRING",
    ),
    "TiledDecodeToVideo": (
        f"samples vae audio=None frame_rate=0 quality=high {TILING} temporal_overlap=-1 {PART} "
        f"last_frames=1 earlier_video=None repeated_frames=0 {RAW} format=h264 filename_prefix=video/ComfyUI "
        "first_number=1 audio_starts_with=auto",
        "VIDEO IMAGE STRING",
    ),
    "CompareVideoVAEDecode": (
        "samples vae stock_tile_size=512 stock_overlap=64 stock_temporal_size=64 stock_temporal_overlap=8 "
        f"include_plain=False {TILING} host_gib=0 {RAW}",
        "IMAGE STRING",
    ),
    "VideoVAEDemoClip": ("frames width height", "IMAGE"),
    "TiledEncodeVideo": (
        "video vae first_frame=0 frame_count=0 width=0 height=0 frame_rate=0 extra_frames=trim extra_pixels=crop "
        f"{RAW} {TILING} host_gib=0 colour_matrix=auto colour_range=auto",
        "LATENT AUDIO FLOAT STRING",
    ),
    "SaveVideoLatent": ("samples filename_prefix", ""),
    "LoadVideoLatent": ("latent key=", "LATENT FLOAT"),
    "TileEveryVideoVAE": (f"{TILING} host_gib=0 kernels=auto when_not_tiled=warn", ""),
}
CHOICES = {
    "precision": "auto bfloat16 float16 float32",
    "device": "auto gpu cpu",
    "latent_scaling": "auto raw normalised",
    "kernels": "auto plain",
    "when_not_tiled": "warn stop",
    "extra_frames": "trim pad error",
    "audio_starts_with": "auto new_frames earlier_video",
    "quality": "best high medium low",
    "extra_pixels": "crop pad",
    "images_are": "clip stills",
    "latent_values": "raw normalised",
    "format": "h264 h265 prores ffv1 png exr",
}


def test_node_ids_inputs_and_outputs(server):
    found = our_nodes(server)
    assert found.keys() == RELEASED.keys()
    for key, info in found.items():
        required, optional = info["input"]["required"], info["input"].get("optional", {})
        inputs = [*required, *(f"{name}={spec[1].get('default')}" for name, spec in optional.items())]
        assert (" ".join(inputs), " ".join(info["output"])) == RELEASED[key]
        assert path_of(key).read_text() == page_for(key, info), "run scripts/refresh_examples.py"
        for name, (_, options) in (required | optional).items():
            assert name not in CHOICES or options["options"] == CHOICES[name].split()


def test_every_tooltip_is_whole_sentences_in_the_editors_words(server):
    for key, info in our_nodes(server).items():
        inputs = info["input"]["required"] | info["input"].get("optional", {})
        for tooltip in [*(options["tooltip"] for _, options in inputs.values()), *info["output_tooltips"]]:
            assert re.fullmatch(r"[A-Z].*\.", tooltip), (key, tooltip)
            assert not re.search(r"^(Of|For|The \w+\.$)|--[a-z]|Python|\b0: ", tooltip), (key, tooltip)
        assert "\n|" not in path_of(key).read_text(), "the editor cuts a table off"


def test_an_older_host_gets_one_line_in_its_log_and_no_nodes(server):
    server.check("older_host")
