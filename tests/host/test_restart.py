"""What a restart of ComfyUI must not change."""

import time

import torch

from support.files import record_frames
from support.server import node, prompt_for, running
from tiled_video_vae.demo import DEMO_VAE


def test_a_killed_decode_behind_an_encode_resumes_in_another_process(server, tmp_path):
    """The encode is large enough to be planned with measured speeds, and parts serve only the very same latent."""
    stripes = torch.rand(133, 1, 256, 3, generator=torch.Generator().manual_seed(0))
    record_frames(server.base / "input" / "long.mp4", stripes.expand(-1, 192, -1, -1))
    vae = node("TiledVideoVAELoader", vae_name=DEMO_VAE.name)
    encode = node("TiledEncodeVideo", video=node("LoadVideo", file="long.mp4"), vae=vae)
    decode = node("TiledDecodeToVideo", samples=encode, vae=vae, tile_frames=1, crop_width=16, crop_height=16)
    for name in "input", "output":
        (server.base / name).mkdir(exist_ok=True)
        (tmp_path / name).symlink_to(server.base / name)

    with running(server.folder, tmp_path, probe=False, torch_home=server.base / "torch") as killed:
        job = killed.queue(prompt_for(decode))
        while not any(tmp_path.glob("output/.*.parts/*/000001.part")):
            assert not killed.request(f"/history/{job}")
            time.sleep(0.01)
    outputs = server.run(prompt_for(decode))
    assert "measured speeds" in outputs[encode.key]["text"][0] and "Resumed" in outputs[decode.key]["text"][0]
