"""What the saving nodes leave behind, and what ComfyUI is told of it."""

import json
import uuid

import av
import pytest
import torch
from PIL import Image

from support.files import read_video
from support.server import Rejected, node, prompt_for
from tiled_video_vae.demo import DEMO_VAE

VAE = node("TiledVideoVAELoader", vae_name=DEMO_VAE.name)
WORKFLOW = {"nodes": [], "note": "é"}


def decode(server, **inputs):
    samples = server.given({"samples": torch.rand(1, 16, 2, 4, 8)})
    return node("TiledDecodeToVideo", samples=samples, vae=VAE, **inputs)


def path_of(server, file):
    return server.base / file["type"] / file["subfolder"] / file["filename"]


@pytest.mark.parametrize("format", ["h264", "h265", "prores", "ffv1", "png"])
def test_a_saved_video_can_be_played_and_found_and_holds_its_workflow(server, format):
    saver = decode(server, format=format)
    job = server.queue(prompt_for(saver), extra_data={"extra_pnginfo": {"workflow": WORKFLOW}})
    output = server.wait(job)[saver.key]
    played, saved = path_of(server, output["images"][0]), path_of(server, output["videos"][0])
    assert output["animated"] == [True] and len(read_video(played)) == 5 and (played == saved) == (format == "h264")
    with av.open(str(played)) as container:
        assert container.streams.video[0].codec_context.name == "h264"
    if format == "png":
        tags = Image.open(saved).info
    else:
        with av.open(str(saved)) as container:
            tags = {key.lower(): value for key, value in container.metadata.items()}
    assert json.loads(tags["workflow"]) == WORKFLOW and saver.key in json.loads(tags["prompt"])
    preview = server.request(f"/api/jobs/{job}")["preview_output"]
    assert preview["filename"] == played.name and played.name.startswith(
        (saved.parent if format == "png" else saved).name
    )


def test_a_run_that_promises_a_file_leaves_one(server):
    saver = decode(server)
    connected = prompt_for(node("ProbeSave", value=node("GetVideoComponents", video=saver), name=uuid.uuid4().hex))
    (kept,) = server.files(server.run(connected))  # though nothing after it saves a video
    assert kept.is_relative_to(server.base / "output") and kept.exists()
    (first,) = server.files(server.run(prompt_for(saver)))
    files = set(first.parent.iterdir())
    server.run(prompt_for(saver))
    assert first in files and set(first.parent.iterdir()) == files  # nothing is saved twice
    for _ in range(2):
        first.unlink()
        (first,) = server.files(server.run(prompt_for(saver)))
        assert first.exists()


def test_what_is_remembered_of_saved_files_is_bounded(server):
    server.check("many_saving_nodes_leave_a_bounded_record")


def test_a_saved_latent_that_has_gone_is_saved_again(server):
    saver = node(
        "SaveVideoLatent", samples=server.given({"samples": torch.rand(1, 16, 1, 2, 2)}), filename_prefix="gone"
    )
    for _ in range(2):
        path_of(server, server.run(prompt_for(saver))[saver.key]["latents"][0]).unlink()


def test_names(server):
    (path,) = server.files(server.run(prompt_for(decode(server, filename_prefix=""))))
    assert path.name.startswith("ComfyUI_")
    with pytest.raises(Rejected, match="too long"):
        server.queue(prompt_for(decode(server, filename_prefix="é" * 200)))
    server.check("windows_refuses_the_names_that_it_cannot_take")


def test_the_frame_rate_follows_the_family_unless_a_job_gives_one_or_leaves_it_out(server):
    rates = {}
    for given in {"frame_rate": 0}, {"frame_rate": 30}, {}:
        saver = decode(server, **given)
        outputs = server.run(prompt_for(saver))
        with av.open(str(*server.files(outputs))) as container:
            rates[container.streams.video[0].average_rate] = "16 is assumed" in outputs[saver.key]["text"][0]
    assert rates == {16: True, 30: False, 24: False}
