"""What outlasts a restart of ComfyUI. One earlier process leaves it all behind, and the tests' server takes over."""

import time
from types import SimpleNamespace

import pytest
import torch

from support.editor import open_prompt, run_in_editor, text_on
from support.files import record_frames
from support.server import Failed, link_folder, node, prompt_for, running
from tiled_video_vae.demo import DEMO_VAE


@pytest.fixture(scope="module")
def left_behind(server, tmp_path_factory):
    """The earlier process fails to decode one latent twice, and is then killed in the middle of a long decode."""
    base = tmp_path_factory.mktemp("earlier")
    for name in "input", "output":
        (server.base / name).mkdir(exist_ok=True)
        link_folder(base / name, server.base / name)
    stripes = torch.rand(133, 1, 256, 3, generator=torch.Generator().manual_seed(0))
    record_frames(server.base / "input" / "long.mp4", stripes.expand(-1, 192, -1, -1))
    vae = node("TiledVideoVAELoader", vae_name=DEMO_VAE.name)
    encode = node("TiledEncodeVideo", video=node("LoadVideo", file="long.mp4"), vae=vae)
    decode = node("TiledDecodeToVideo", samples=encode, vae=vae, tile_frames=1, crop_width=16, crop_height=16)

    before = set(server.base.glob("output/latents/*"))
    with running(server.folder, base, torch_home=server.base / "torch") as earlier:
        samples = earlier.given({"samples": torch.rand(1, 16, 2, 4, 4)})
        for budget in 1e-7, 2e-7:
            with pytest.raises(Failed, match="Load Video Latent"):
                earlier.values(node("TiledTemporalDecode", samples=samples, vae=vae, memory_gib=budget))
        job = earlier.queue(prompt_for(decode))
        while not any(base.glob("output/.*.parts/000001.part")):
            assert not earlier.request(f"/history/{job}")
            time.sleep(0.01)
    return SimpleNamespace(encode=encode, decode=decode, latents=set(server.base.glob("output/latents/*")) - before)


def test_a_killed_decode_behind_an_encode_resumes_in_another_process(server, left_behind):
    """The encode is large enough to be planned with measured speeds, and parts serve only the very same latent."""
    prompt = prompt_for(left_behind.decode)
    prompt["another id"] = prompt.pop(left_behind.decode.key)
    outputs = server.run(prompt)
    assert "measured speeds" in outputs[left_behind.encode.key]["text"][0]
    assert "Resumed" in outputs["another id"]["text"][0]


def test_a_rescued_latent_is_one_file_that_opens_in_the_editor_of_another_process(server, page, left_behind):
    (rescued,) = left_behind.latents
    prompt = {
        "2": {"class_type": "TiledVideoVAELoader", "inputs": {"vae_name": DEMO_VAE.name}},
        "4": {"class_type": "LoadVideoLatent", "inputs": {}},
        "5": {"class_type": "TiledTemporalDecode", "inputs": {"samples": ["4", 0], "vae": ["2", 0]}},
        "6": {"class_type": "PreviewAny", "inputs": {"source": ["5", 1]}},
    }
    page.evaluate("app.refreshComboInNodes()")  # as pressing R does
    open_prompt(page, prompt)
    assert run_in_editor(page)[-1]["type"] == "execution_success"
    assert page.evaluate("app.graph.getNodeById(4).widgets[0].value") == f"output/latents/{rescued.name}"
    assert text_on(page, 4, "[1, 16, 2, 4, 4]")
