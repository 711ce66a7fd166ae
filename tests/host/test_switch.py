"""Tile Every Video VAE, through the API."""

import json
import re
import uuid

import pytest
import torch

from support.comfyui import NEWER
from support.models import distance
from support.server import Failed, Rejected, node, prompt_for

SETTING = "/settings/TiledVideoVAE.TileEveryRun"


def switch(**inputs):
    return {"switch": {"class_type": "TileEveryVideoVAE", "inputs": inputs}}


def titled(link, title):
    link.nodes[link.key]["_meta"] = {"title": title}
    return link


class Job:
    """Eleven frames through the stock encode and decode, with a VAE that no earlier test has left in the cache."""

    def __init__(self, server, vae=None, frames=11):
        self.server, self.name = server, uuid.uuid4().hex
        self.vae = vae or node("ProbeCheckpointVAE", name="ltx-quiet.safetensors")
        pixels = server.given(torch.rand(frames, 64, 64, 3))
        self.encode = titled(node("VAEEncode", pixels=pixels, vae=self.vae), "Into the latent")
        self.decode = node("VAEDecode", samples=node("ProbeSlowAsync", value=self.encode), vae=self.vae)
        self.save = node("ProbeSave", value=self.decode, name=self.name)
        self.prompt = prompt_for(self.save)

    def run(self, more=None, **posted):
        job = self.server.queue(self.prompt | (more or {}), **posted)
        self.outputs = self.server.wait(job)
        self.history = self.server.request(f"/history/{job}")[job]
        self.cached = set(dict(self.history["status"]["messages"])["execution_cached"]["nodes"])
        return torch.load(self.server.base / f"{self.name}.pt")

    def summary(self, key="switch"):
        return self.outputs[key]["text"][0].splitlines()


def test_one_entry_tiles_the_stock_nodes_and_sums_up_with_warnings_first(server):
    if server.version < NEWER:
        pytest.skip("this ComfyUI's own encode refuses frames that it would have to drop")
    job = Job(server)
    stock = job.run()
    assert job.outputs == {} and job.history["prompt"][2].keys() == job.prompt.keys()
    tiled = job.run(switch(tile_frames=1))
    assert 0 < distance(tiled, stock) < 5e-4
    warning, encode, decode = job.summary()
    assert warning.startswith(f"Warning: Into the latent (#{job.encode.key}): Dropped the last 2 of 11 frames")
    assert re.fullmatch(r"Into the latent \(#\w+\): encode, exact, [\d.]+ GiB of RAM, [\d.]+ s", encode)
    assert re.fullmatch(r"VAE Decode \(#\w+\): decode, exact, [\d.]+ GiB of RAM, [\d.]+ s", decode)

    job.run(switch(tile_frames=1))
    assert job.cached >= job.prompt.keys()
    assert job.summary() == [warning, f"{encode}, in an earlier run", f"{decode}, in an earlier run"]
    job.prompt[job.decode.key]["inputs"]["samples"] = [job.encode.key, 0]
    job.run(switch(tile_frames=1))
    assert job.cached >= {job.vae.key, job.encode.key} and "earlier run" not in job.summary()[2]

    job.prompt = {key: entry for key, entry in job.history["prompt"][2].items() if key != "switch"}
    assert torch.equal(job.run(), stock) and job.outputs == {}


def test_a_setting_further_down_wins_and_the_rest_come_from_the_switch(server):
    vae = node("TiledVideoVAELoader", vae_name="wan2.1.safetensors")
    samples = server.given({"samples": torch.zeros(1, 16, 4, 4, 4)})
    decodes = [
        node("TiledTemporalDecode", samples=samples, vae=vae),
        node("TiledTemporalDecode", samples=samples, vae=node("VideoVAETiling", vae=vae, tile_frames=3)),
        node("TiledTemporalDecode", samples=samples, vae=vae, tile_size=24),
    ]
    previews = (node("PreviewAny", source=decode[1]) for decode in decodes)
    outputs = server.run(prompt_for(*previews) | switch(tile_frames=2, tile_size=16))
    tiles = [re.search(r"\d latent frames x \d+", outputs[decode.key]["text"][0])[0] for decode in decodes]
    assert tiles == ["2 latent frames x 16", "3 latent frames x 16", "2 latent frames x 24"]


def test_an_image_vae_passes_untouched_and_without_a_word(server):
    name = uuid.uuid4().hex
    seen = node("ProbeSave", value=node("ProbeClassName", vae=node("ProbeOtherVAE", kind="image")), name=name)
    outputs = server.run(prompt_for(seen) | switch(when_not_tiled="stop"))
    assert torch.load(server.base / f"{name}.pt") == "VAE"
    assert outputs["switch"]["text"] == ["No video VAE was used in this run."]


@pytest.mark.parametrize("kind", ["unknown", "another pack's"])
def test_a_video_vae_that_cannot_be_tiled_warns_or_stops_the_run(server, kind):
    job = Job(server, titled(node("ProbeOtherVAE", kind=kind), "Odd VAE"), frames=2)
    stock = job.run()
    assert torch.equal(job.run(switch()), stock)
    summary = "\n".join(job.summary())
    if kind == "unknown":
        assert re.search(r"VAE Decode \(#\w+\): decode, handed over because it is not a VAE that .* GiB .* s", summary)
    else:
        assert re.match(r"Warning: Odd VAE .*another pack's CustomVAE.*Load Tiled Video VAE", summary)
    with pytest.raises(Failed, match="cannot be tiled.*set when_not_tiled to warn"):
        job.run(switch(when_not_tiled="stop"))


@pytest.mark.parametrize(
    ("name", "frames", "side"),
    [
        ("CogVideoX's VAE", 5, 32),
        ("the Cosmos tokenizer", 9, 32),
        ("Mochi's VAE", 7, 16),
        ("SeedVR2's VAE", 5, 32),
        ("Stable Video Diffusion's VAE", 2, 32),
        ("HunyuanVideo 1.0's VAE", 5, 32),
        ("MiniMax H3's VAE", 5, 32),
    ],
)
def test_a_video_vae_that_stays_out_gives_stocks_result_and_is_named(server, name, frames, side):
    if server.version < (0, 32) and name.startswith(("CogVideoX", "SeedVR2", "MiniMax")):
        pytest.skip("this ComfyUI may lack that model")
    pixels = server.given(torch.rand(frames, side, side, 3))
    vae, saved = node("ProbeNarrowVAE", name=name), uuid.uuid4().hex
    decode = node("VAEDecode", samples=node("VAEEncode", pixels=pixels, vae=vae), vae=vae)
    results = []
    for more in {}, switch():
        outputs = server.run(prompt_for(node("ProbeSave", value=decode, name=saved)) | more)
        results.append(torch.load(server.base / f"{saved}.pt"))
    assert results[0].std() > 0.01 and torch.equal(*results)
    reason = "which cuts its own tiles" if "MiniMax" in name else "whose group norms"
    *_, encoded, decoded = outputs["switch"]["text"][0].splitlines()
    assert f"encode, handed over because it is {name}, {reason}" in encoded
    assert f"decode, handed over because it is {name}, {reason}" in decoded


@pytest.mark.parametrize(
    "check", ["every_vae_that_is_not_for_video_passes_the_switch_untouched", "the_refiner_vae_keeps_stocks_result"]
)
def test_the_other_vaes_of_comfyui(server, check):
    if server.version < (0, 32):
        pytest.skip("the checks list the VAEs of ComfyUI 0.32")
    server.check(check)


@pytest.mark.parametrize(
    ("check", "arguments"),
    [
        ("a_tiny_vae_behind_the_switch_gives_stocks_result", ["tiny-float16.safetensors", "HunyuanVideo 1.0"]),
        ("a_tiny_vae_behind_the_switch_gives_stocks_result", ["lighttaehy1_5.safetensors", "HunyuanVideo 1.5"]),
        ("compare_has_a_stock_plain_decode_of_lighttaehy", ["lighttaehy1_5.safetensors"]),
        ("latent_scaling_takes_a_float16_tiny_vae_for_wans", ["tiny-float16.safetensors"]),
        ("the_gradients_of_a_leaky_tiny_vae_are_autograds", ["lighttaehy1_5.safetensors"]),
    ],
)
def test_hunyuan_videos_tiny_vaes(server, check, arguments):
    if server.version < NEWER:
        pytest.skip("this ComfyUI has no tiny video VAEs")
    server.check(check, *arguments)


def test_a_job_that_comfyui_would_refuse_is_refused_in_the_same_words(server):
    job = Job(server, node("VAELoader", vae_name="absent.safetensors"))
    refusals = []
    for prompt in job.prompt, job.prompt | switch(), switch():
        with pytest.raises(Rejected) as refusal:
            server.request("/prompt", {"prompt": prompt})
        refusals.append(json.loads(str(refusal.value)))
    assert refusals[0] == refusals[1] and refusals[2]["error"]["type"] == "prompt_no_outputs"


def test_a_run_of_selected_outputs_is_summed_up_too(server):
    job, other = Job(server, frames=9), Job(server, frames=9)
    job.run(other.prompt | switch(), partial_execution_targets=[job.save.key])
    assert len(job.summary()) == 2 and not (server.base / f"{other.name}.pt").exists()


def test_the_setting_does_the_same_for_every_job(server):
    job = Job(server, frames=9)
    server.request(SETTING, True)
    try:
        job.run()
    finally:
        server.request(SETTING, False)
    assert [line.count("exact") for line in job.summary("tiled_video_vae")] == [1, 1]
    job.run()
    assert job.outputs == {}


def test_behind_video_vae_tiling_the_history_tells_of_the_stock_nodes(server):
    job = Job(server, node("VideoVAETiling", vae=node("ProbeCheckpointVAE", name="ltx-quiet.safetensors")))
    job.run()
    warning, _, decode = job.summary("tiled_video_vae")
    assert "Dropped the last 2" in warning and "decode, exact" in decode


def test_a_vae_that_passes_through_other_nodes_is_tiled(server):
    if server.version < NEWER:
        pytest.skip("this ComfyUI has no Switch node")
    wan, image = node("VAELoader", vae_name="wan2.1.safetensors"), node("ProbeOtherVAE", kind="image")
    job = Job(server, node("ComfySwitchNode", switch=True, on_true=wan, on_false=image), frames=5)
    job.run(switch())
    assert [line.count("exact") for line in job.summary()] == [1, 1]


def test_a_failed_rewrite(server):
    server.check("a_failed_rewrite_leaves_the_job_as_posted")
