"""Tile Every Video VAE, through the API."""

import json
import re
import uuid

import pytest
import torch
from PIL import Image

from support import ROOT
from support.models import distance
from support.server import Failed, Link, Rejected, node, prompt_for

STORED_JOB = ROOT / "tests" / "released" / "1.2.0" / "saved" / "job_with_the_switch.json"
SETTING = "/settings/TiledVideoVAE.TileEveryRun"


def switch(**inputs):
    return {"switch": {"class_type": "TileEveryVideoVAE", "inputs": inputs}}


def titled(link, title):
    link.nodes[link.key]["_meta"] = {"title": title}
    return link


def wan():
    return node("VAELoader", vae_name="wan2.1.safetensors")


def noise(server, *shape):
    return server.given({"samples": torch.randn(shape)})


class Job:
    """Eleven frames through the stock encode, a sampler and the stock decode. Nothing of it is in the cache yet."""

    def __init__(self, server, vae=None, frames=11):
        self.server = server
        self.vae = vae or node("ProbeCheckpointVAE", name="ltx-quiet.safetensors")
        pixels = server.given(torch.rand(frames, 64, 64, 3))
        self.encode = titled(node("VAEEncode", pixels=pixels, vae=self.vae), "Into the latent")
        self.sampler = node("ProbeSampler", latent=self.encode, seed=1, steps=1)
        self.decode = node("VAEDecode", samples=node("ProbeSlowAsync", value=self.sampler), vae=self.vae)
        self.show(self.decode)

    def show(self, link):
        self.name = uuid.uuid4().hex
        self.save = node("ProbeSave", value=link, name=self.name)
        self.prompt = prompt_for(self.save)
        return self

    def run(self, more=None, **posted):
        job = self.server.queue(self.prompt | (more or {}), **posted)
        try:
            self.server.wait(job)
        finally:
            self.history = self.server.request(f"/history/{job}")[job]
            self.outputs = self.history["outputs"]
            self.cached = set(dict(self.history["status"]["messages"])["execution_cached"]["nodes"])
        return torch.load(self.server.base / f"{self.name}.pt")

    def summary(self, key="switch"):
        return self.outputs[key]["text"][0].splitlines()


def showing(server, link):
    return Job(server, frames=1).show(link)


def test_one_entry_tiles_the_stock_nodes_and_sums_up_with_warnings_first(server):
    job = Job(server)
    tiled = job.run(switch(tile_frames=1))
    assert job.history["prompt"][2] == job.prompt | switch(tile_frames=1)
    warning, encode, decode = job.summary()
    assert warning.startswith(f"Warning: Into the latent (#{job.encode.key}): Dropped the last 2 of 11 frames")
    assert re.fullmatch(r"Into the latent \(#\w+\): encode, exact, [\d.]+ GiB of RAM, [\d.]+ s", encode)
    assert re.fullmatch(r"VAE Decode \(#\w+\): decode, exact, [\d.]+ GiB of RAM, [\d.]+ s", decode)

    job.run(switch(tile_frames=1))
    assert job.cached >= job.prompt.keys()
    assert job.summary() == [warning, f"{encode}, in an earlier run", f"{decode}, in an earlier run"]
    stock = job.run()
    assert 0 < distance(tiled, stock) < 5e-4 and job.outputs == {}


def test_adding_changing_or_removing_the_switch_runs_only_the_decode_again(server):
    job = Job(server)
    stock = job.run()
    for more in switch(tile_frames=1), switch(memory_gib=1), None:
        if more is None:
            job.prompt[job.decode.key]["inputs"]["again"] = 1  # the first run's result may still be in the cache
        pictures = job.run(more)
        assert job.prompt.keys() - job.cached == {job.decode.key, job.save.key}
        if more:
            encode, decode = job.summary()
            assert "not run again" in encode and "exact" not in encode and "decode, exact" in decode
            assert 0 < distance(pictures, stock) < 5e-4
    assert torch.equal(pictures, stock)


def test_a_decode_that_feeds_a_sampler_runs_again_and_the_sampler_does_not(server):
    job = Job(server, frames=9)
    second = node("ProbeSampler", latent=node("VAEEncode", pixels=job.decode, vae=job.vae), seed=2, steps=1)
    job.show(node("ImageBatch", image1=job.decode, image2=node("VAEDecode", samples=second, vae=job.vae))).run()
    job.run(switch())
    assert {job.sampler.key, second.key} <= job.cached
    assert sum(line.count("decode, exact") for line in job.summary()) == 2


def test_a_job_between_two_that_have_the_switch_runs_the_hosts_own_code(server):
    z = torch.randn(1, 16, 3, 4, 4)
    jobs = [showing(server, node("VAEDecode", samples=server.given({"samples": z}), vae=wan())) for _ in range(4)]
    stock = jobs[0].run()
    queued = [server.queue(job.prompt | more) for job, more in zip(jobs[1:], (switch(), {}, switch()), strict=True)]
    assert [bool(server.wait(each)) for each in queued] == [True, False, True]
    assert [torch.equal(torch.load(server.base / f"{job.name}.pt"), stock) for job in jobs[1:]] == [False, True, False]


def test_a_saved_picture_holds_the_job_as_it_was_posted(server):
    decode = node("VAEDecode", samples=noise(server, 1, 16, 1, 2, 2), vae=wan())
    prompt = prompt_for(node("SaveImage", images=decode, filename_prefix="posted")) | switch(memory_gib=1)
    (picture,) = server.files(server.run(prompt))
    assert json.loads(Image.open(picture).info["prompt"]) == prompt


def test_a_job_that_release_1_2_stored_with_its_hidden_nodes_still_runs(server):
    outputs = server.run(json.loads(STORED_JOB.read_text()))
    assert outputs["7"]["text"][0].count("exact") == 2


def test_the_switch_takes_a_linked_value_before_any_other_node_runs(server):
    frames = node("PrimitiveInt", value=3)
    for _ in range(4):
        frames = node("ProbeSlowAsync", value=frames)
    decode = node("TiledTemporalDecode", samples=noise(server, 1, 16, 4, 4, 4), vae=wan())
    outputs = server.run(prompt_for(node("PreviewAny", source=decode[1]), frames) | switch(tile_frames=[frames.key, 0]))
    assert "tiles of 3 latent frames" in outputs[decode.key]["text"][0]


@pytest.mark.parametrize("way", ["pipe", "expansion", "through_the_network", "in_a_thread", "as_a_subclass"])
def test_a_vae_is_reached_however_it_travels(server, way):
    samples = noise(server, 1, 16, 3, 4, 4)
    if way == "pipe":
        decode = node("ProbePipeDecode", pipe=node("ProbePipe", vae=wan(), samples=samples), way="plainly")
    elif way == "expansion":
        decode = node("ProbeExpandingDecode", samples=samples, name="wan2.1.safetensors")
    else:
        decode = node("ProbeDecode", vae=wan(), samples=samples, way=way)
    job = showing(server, decode)
    stock = job.run()
    assert 0 < distance(job.run(switch(tile_frames=1, when_not_tiled="stop")), stock) < 5e-4
    (line,) = job.summary()
    assert f"(#{decode.key}): decode, exact" in line


@pytest.mark.parametrize(
    ("way", "words"),
    [
        ("in_halves", "decode, in pieces because its node cuts the clip"),
        ("in_halves_through_the_network", "decode, in pieces because its node cuts the clip"),
        ("through_the_layers", "decode, handed over because its node decodes with code that this pack does not know"),
    ],
)
def test_a_decode_that_was_not_served_whole_is_named_and_stops_the_run(server, way, words):
    job = showing(server, node("ProbeDecode", vae=wan(), samples=noise(server, 1, 16, 2, 4, 4), way=way))
    job.run(switch())
    warning, line = job.summary()
    assert words in line and "exact" not in warning + line and re.search("use VAE Decode", warning)
    with pytest.raises(Failed, match="cannot be tiled"):
        job.run(switch(when_not_tiled="stop"))
    assert dict(job.history["status"]["messages"])["execution_error"]["node_type"] == "ProbeDecode"


def test_pieces_are_not_exact_behind_our_loader_either(server):
    vae = node("TiledVideoVAELoader", vae_name="wan2.1.safetensors")
    job = showing(server, node("ProbeDecode", vae=vae, samples=noise(server, 1, 16, 2, 4, 4), way="in_halves"))
    job.run()
    assert "in pieces" in job.summary("tiled_video_vae")[1]


def test_a_preview_that_swallows_its_errors_saves_one_latent_and_names_the_cause(server):
    before = set(server.base.glob("output/latents/*"))
    job = showing(server, node("ProbeDecode", vae=wan(), samples=noise(server, 1, 16, 2, 4, 4), way="as_a_preview"))
    job.run(switch())
    assert len(set(server.base.glob("output/latents/*")) - before) == 1
    assert ["holds NaN" in line for line in job.summary() if "Warning" in line] == [True, False]


def test_a_branch_that_is_not_taken_is_not_summed_up(server):
    first, second = (Job(server, frames=9) for _ in range(2))
    for taken in True, False:
        job = showing(server, node("ComfySwitchNode", switch=taken, on_true=first.decode, on_false=second.decode))
        job.run(switch())
        assert len(job.summary()) == 2 and (first if taken else second).decode.key in job.summary()[1]


def test_like_ids_and_a_long_chain_run_as_they_do_without_the_switch(server):
    samples = noise(server, 1, 16, 1, 2, 2)
    for _ in range(500):
        samples = node("LatentMultiply", samples=samples, multiplier=1.0)
    loaders = {"a:1": "wan2.1.safetensors", "a.1": "wan2.1-2x.safetensors"}
    vaes = [
        Link(key, {key: {"class_type": "VAELoader", "inputs": {"vae_name": name}}}) for key, name in loaders.items()
    ]
    decodes = [node("VAEDecode", samples=samples, vae=vae) for vae in vaes]
    saves = [node("ProbeSave", value=decode, name=f"chain{n}") for n, decode in enumerate(decodes)]
    assert server.run(prompt_for(*saves) | switch())["switch"]["text"][0].count("decode, exact") == 2
    assert [torch.load(server.base / f"chain{n}.pt").shape[3] for n in range(2)] == [3, 12]


@pytest.mark.parametrize("decoder", ["VAEDecode", "TiledTemporalDecode"])
def test_frames_that_do_not_fit_in_ram_lie_in_a_file(server, decoder):
    decode = node(decoder, samples=noise(server, 1, 16, 30, 12, 12), vae=wan())  # they take 0.012 GiB
    job = showing(server, decode)
    in_ram = job.run(switch())
    assert "temporary file" not in job.summary()[-1]
    assert distance(job.run(switch(host_gib=0.012)), in_ram) < 1e-4
    assert "0.0121 GiB of frames in a temporary file" in job.summary()[-1]
    with server.changed("the_disks_are_full"), pytest.raises(Failed, match=r"^Your latent is saved.* has only .* free"):
        job.run(switch(host_gib=0.0119))
    assert "The decode failed. The frames do not fit in RAM" in job.summary()[0]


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
    job = Job(server, node("ProbeOtherVAE", kind="image"), frames=1)
    job.run(switch(when_not_tiled="stop"))
    assert job.summary() == ["No video VAE was used in this run."]


@pytest.mark.parametrize("kind", ["unknown", "another pack's"])
def test_a_video_vae_that_cannot_be_tiled_warns_or_stops_the_run(server, kind):
    job = Job(server, node("ProbeOtherVAE", kind=kind), frames=2)
    stock = job.run()
    assert torch.equal(job.run(switch()), stock)
    summary = "\n".join(job.summary())
    assert re.search(r"VAE Decode \(#\w+\): decode, handed over because it is not a VAE that .* GiB .* s", summary)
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
    ],
)
def test_a_video_vae_that_stays_out_gives_stocks_result_and_is_named(server, name, frames, side):
    if server.version < (0, 32) and name.startswith(("CogVideoX", "SeedVR2")):
        pytest.skip("this ComfyUI may lack that model")
    pixels = server.given(torch.rand(frames, side, side, 3))
    vae, saved = node("ProbeNarrowVAE", name=name), uuid.uuid4().hex
    decode = node("VAEDecode", samples=node("VAEEncode", pixels=pixels, vae=vae), vae=vae)
    results = []
    for more in switch(), {}:
        outputs = server.run(prompt_for(node("ProbeSave", value=decode, name=saved)) | more)
        results.append(torch.load(server.base / f"{saved}.pt"))
        decode.nodes[decode.nodes[decode.key]["inputs"]["samples"][0]]["inputs"]["again"] = 1  # the encode too
        if more:
            summary = outputs["switch"]["text"][0].splitlines()
    assert results[0].std() > 0.01 and torch.equal(*results)
    *_, encoded, decoded = summary
    assert f"encode, handed over because it is {name}, whose group norms" in encoded
    assert f"decode, handed over because it is {name}, whose group norms" in decoded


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
    server.check(check, *arguments)


def test_a_job_that_comfyui_would_refuse_is_refused_in_the_same_words(server):
    job = Job(server, node("VAELoader", vae_name="absent.safetensors"))
    refusals = []
    for prompt in job.prompt, job.prompt | switch(), Job(server).prompt | switch(memory_gib=-1):
        with pytest.raises(Rejected) as refusal:
            server.request("/prompt", {"prompt": prompt})
        refusals.append(json.loads(str(refusal.value)))
    assert refusals[0] == refusals[1] and list(refusals[2]["node_errors"]) == ["switch"]


def test_a_run_of_selected_outputs_is_summed_up_too(server):
    job, other = Job(server, frames=9), Job(server, frames=9)
    job.run(other.prompt | switch(), partial_execution_targets=[job.save.key])
    assert len(job.summary()) == 2 and not (server.base / f"{other.name}.pt").exists()


def test_the_switchs_own_play_button_says_that_it_is_on(server):
    outputs = server.wait(server.queue(Job(server).prompt | switch(), partial_execution_targets=["switch"]))
    assert outputs["switch"]["text"][0].startswith("It is on.")


def test_a_job_that_is_posted_twice_under_one_id_keeps_its_switchs_inputs(server):
    job_id = str(uuid.uuid4())
    for _ in range(2):
        server.request("/history", {"delete": [job_id]})
        job = showing(server, node("ProbeDecode", vae=wan(), samples=noise(server, 1, 16, 1, 2, 2), way="in_halves"))
        with pytest.raises(Failed, match="cannot be tiled"):
            job.run(switch(when_not_tiled="stop"), prompt_id=job_id)


def test_the_tiny_ltx_vae_encodes_under_the_switch(server):
    job = Job(server, node("VAELoader", vae_name="taeltx.safetensors"), frames=9)
    job.run(switch(when_not_tiled="stop"))
    assert sum(", exact" in line for line in job.summary()) == 2


def test_the_setting_does_the_same_for_every_job(server):
    """It applies as it was when the job was posted."""
    job = Job(server, frames=9)
    server.request(SETTING, True)
    try:
        server.queue(Job(server, frames=1).prompt)
        waiting = server.queue(job.prompt)
    finally:
        server.request(SETTING, False)
    assert server.wait(waiting)["tiled_video_vae"]["text"][0].count("exact") == 2
    job.run()
    assert job.outputs == {} and job.prompt.keys() - job.cached == {job.decode.key, job.save.key}


def test_behind_video_vae_tiling_the_history_tells_of_the_stock_nodes(server):
    job = Job(server, node("VideoVAETiling", vae=node("ProbeCheckpointVAE", name="ltx-quiet.safetensors")))
    job.run()
    warning, _, decode = job.summary("tiled_video_vae")
    assert "Dropped the last 2" in warning and "decode, exact" in decode


def test_a_vae_that_passes_through_other_nodes_is_tiled(server):
    wan, image = node("VAELoader", vae_name="wan2.1.safetensors"), node("ProbeOtherVAE", kind="image")
    job = Job(server, node("ComfySwitchNode", switch=True, on_true=wan, on_false=image), frames=5)
    job.run(switch())
    assert [line.count("exact") for line in job.summary()] == [1, 1]


def test_a_job_that_is_not_well_formed(server):
    server.check("a_job_that_is_not_well_formed_is_left_to_comfyui")


@pytest.mark.parametrize(
    ("inputs", "name"),
    [({"tile_frames": 2, "temporal_overlap": 2}, "temporal_overlap"), ({"filename_prefix": "../x"}, "filename_prefix")],
)
def test_a_bad_input_gets_one_error(server, inputs, name):
    inputs = {"tile_frames": 0, "temporal_overlap": -1, "filename_prefix": "x"} | inputs
    decode = node("TiledDecodeToVideo", samples=noise(server, 1, 16, 1, 2, 2), vae=wan(), **inputs)
    with pytest.raises(Rejected) as refusal:
        server.queue(decode.nodes)
    answer = json.loads(str(refusal.value))
    assert [each["extra_info"]["input_name"] for each in answer["node_errors"][decode.key]["errors"]] == [name]
    assert len(answer["error"]["details"].splitlines()) == 1
