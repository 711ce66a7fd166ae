"""Latents and frames that arrive in pieces give the result of one call, at once and in bounded memory."""

import gc
import random
import re

import pytest
import torch

from support import ROOT
from support.models import CORE_FAMILIES, clip, distance, latent, small_vae
from support.plans import fail_layers, pretend, smallest_gib
from tiled_video_vae import InputError, TiledVAEWarning, Tiling
from tiled_video_vae.measuring.counter import Counter
from tiled_video_vae.measuring.measure import allocator_peak
from tiled_video_vae.tiling.kernels.base import Kernel
from tiled_video_vae.tiling.planning import policy

pytestmark = pytest.mark.filterwarnings("ignore::tiled_video_vae.TiledVAEWarning")
FAMILIES = [family for family in CORE_FAMILIES if family != "hunyuan1.5"]
GIB = 2**30


def cut(values, rng, longest):
    lengths = []
    while sum(lengths) < values.shape[2]:
        lengths.append(min(rng.randint(0, longest), values.shape[2] - sum(lengths)))
    return values.split(lengths, 2)


def pieces(stream, blocks):
    """Each block is spoilt after its push, as when its maker uses one buffer again."""
    found = []
    with stream:
        for block in blocks:
            own = block.clone()
            found.append(stream.push(own))
            own.fill_(float("nan"))
        return [*found, stream.finish()]


def random_tiling(vae, rng):
    return Tiling(tile_frames=rng.choice([None, 1, 2, 3]), tile_size=rng.choice([None, 2 * vae.space_ratio]))


@pytest.mark.parametrize("family", [*FAMILIES, "ltx0.9.0"])
def test_any_cuts_and_tiles_give_the_whole_decode(family, device):
    vae, rng = small_vae(family, device=device), random.Random(family)
    for frames in 1, rng.randint(2, 4), 15 if "ltx" in family else 7:
        z = latent(vae, frames, 2, 3 if frames < 5 else 2, batch=2 if frames == 1 else 1)
        options = {"seed": 3, "noise_scale": 0.3, "latent_values": rng.choice(["raw", "normalised"])}
        options["crop"] = rng.choice([None, (3, 1, 9, 7)])
        found = pieces(vae.live_decoder(random_tiling(vae, rng), **options), cut(z, rng, 4))
        assert distance(torch.cat(found, 2), vae.decode(z, **options)) < 1e-9


@pytest.mark.parametrize("family", [*FAMILIES, "ltx0.9.0"])
def test_any_cuts_and_tiles_give_the_whole_encode(family, device):
    vae, rng = small_vae(family, device=device), random.Random(family)
    for frames in 1, rng.randint(2, 8), rng.randint(9, 20), 17:
        x = clip(vae, 20, 3, 3, batch=2 if frames == 1 else 1)[:, :, :frames, rng.randrange(3) :, 1:]
        options = {"extra_frames": rng.choice(["trim", "pad"]), "extra_pixels": rng.choice(["crop", "pad"])}
        options["latent_values"] = rng.choice(["raw", "normalised"])
        found = pieces(vae.live_encoder(random_tiling(vae, rng), **options), cut(x, rng, rng.choice([2, 11])))
        assert distance(torch.cat(found, 2), vae.encode(x, **options)) < 1e-9


@pytest.mark.parametrize("family", ["wan2.1", "taew2_2", "ltx2.3", "ltx2.5-diffusion"])
def test_a_frame_comes_out_of_the_first_push_that_determines_it(family):
    vae = small_vae(family)
    decoder = vae.live_decoder()
    ahead = decoder.look_ahead
    z = latent(vae, ahead + 4, 2, 2)
    counts = torch.tensor([piece.shape[2] for piece in pieces(decoder, z.split(1, 2))]).cumsum(0).tolist()
    assert (ahead == 0) == ("ltx" not in family)
    assert counts[ahead + 1] < vae.layout.pixel_frames(3) <= counts[ahead + 2]

    # The first frame that a push has held back does depend on the next latent frame.
    changed = z.clone()
    changed[:, :, -1] = 1e6
    differs = (vae.decode(changed) != vae.decode(z)).flatten(3).any(3).any(1)[0]
    assert int(differs.nonzero()[0]) == counts[-3]


@pytest.mark.parametrize(("family", "ahead"), [("wan2.2", 0), ("ltx2.3", 0), ("taew2_2", 3)])
def test_a_latent_frame_comes_out_with_its_last_frame(family, ahead):
    vae = small_vae(family)
    encoder = vae.live_encoder()
    counts = [piece.shape[2] for piece in pieces(encoder, clip(vae, 3, 2, 2).split(1, 2))[:-1]]
    assert encoder.look_ahead == ahead
    assert counts == [int(frame % vae.time_ratio == ahead) for frame in range(len(counts))]


@pytest.mark.parametrize("family", ["wan2.1", "ltx2.3"])
def test_the_work_is_that_of_one_call_and_it_is_planned_and_prepared_once(family, monkeypatch):
    vae = small_vae(family, torch.float32)
    z = latent(vae, 14, 2, 2)
    pretend(monkeypatch, optional_kernels=False)  # Winograd would save the whole call some multiplies
    with Counter("cpu") as whole:
        vae.decode(z)
    with Counter("cpu") as live, vae.live_decoder() as decoder:
        decoder.push(z[:, :, :2])
        monkeypatch.setattr(policy, "within", pytest.fail)
        for kind in type(Kernel).__subclasses__(Kernel):
            monkeypatch.setattr(kind, "prepare", pytest.fail)
        for block in z[:, :, 2:].split(3, 2):
            decoder.push(block)
        decoder.finish()
    assert 0.9 < live.flops / whole.flops <= 1.1


@pytest.mark.parametrize(
    ("family", "kind"), [("wan2.1", "decoder"), ("ltx0.9.1", "decoder"), ("wan2.2", "encoder"), ("taew2_2", "encoder")]
)
def test_the_smallest_budget_holds_and_leaving_frees_everything(family, kind):
    vae, plans = small_vae(family, torch.float32), []
    values = (latent if kind == "decoder" else clip)(vae, 9, 3, 4)
    blocks = cut(values, random.Random(1), 3 if kind == "decoder" else 11)
    first = next(block for block in blocks if block.shape[2])
    opened = getattr(vae, f"live_{kind}")
    budget_gib = 1.2 * smallest_gib(lambda tiling: opened(tiling).push(first))
    result_bytes = 0
    with allocator_peak(vae.device) as peak, opened(Tiling(budget_gib), on_plan=plans.append) as stream:
        for block in blocks:
            result_bytes = max(result_bytes, stream.push(block).nbytes)
        result_bytes = max(result_bytes, stream.finish().nbytes)
    assert peak.size_bytes - result_bytes <= plans[0].working_bytes <= budget_gib * GIB
    assert "for each step of" in str(plans[0]) and plans[0].tiles < 1000

    gc.collect()
    gc.disable()  # nothing may wait for a collection
    try:
        with Counter("cpu") as counter, opened(Tiling(budget_gib)) as stream:
            stream.push(values)
            held_bytes = counter.live_bytes
        assert counter.live_bytes <= vae.weights.prepared.held_bytes < held_bytes
    finally:
        gc.enable()


def test_memory_does_not_grow_with_the_length():
    vae = small_vae("wan2.1", torch.float32)
    z, held = latent(vae, 3, 1, 1), []
    with Counter("cpu") as counter, vae.live_decoder() as decoder:
        for _ in range(12):
            decoder.push(z)
            held.append(counter.live_bytes)
    assert len(set(held[3:])) == 1


def test_several_are_open_at_once_and_a_bad_block_changes_nothing():
    vae = small_vae("ltx0.9.1")
    z = latent(vae, 4, 2, 2)
    found = [], []
    with vae.live_decoder(seed=1) as first, vae.live_decoder(seed=2) as second:
        for number, block in enumerate(z.split(2, 2)):
            bad = {"NaN": block * float("nan"), "float tensor": block[0], "channels|earlier ones": block[:, :16]}
            for words, refused in (bad | ({"earlier ones were": block[..., :1]} if number else {})).items():
                with pytest.raises(InputError, match=words):
                    first.push(refused)
            with torch.inference_mode(number == 1):
                found[0].append(first.push(block))
            with torch.inference_mode(number == 0):
                found[1].append(second.push(block))
        for seed, stream in (1, first), (2, second):
            assert distance(torch.cat([*found[seed - 1], stream.finish()], 2), vae.decode(z, seed=seed)) < 1e-9
        with pytest.raises(InputError, match="closed, because its clip is finished"):
            first.push(z)


def test_later_blocks_are_checked_like_the_first_and_errors_count_from_the_clips_start():
    vae = small_vae("wan2.1")
    x, z = clip(vae, 2, 1, 1), latent(vae, 2, 2, 2)
    with vae.live_encoder() as encoder, vae.live_decoder() as decoder:
        for stream, block in (encoder, x), (decoder, z):
            stream.push(block)
            spoilt = block.index_fill(2, torch.tensor([1]), float("nan"))
            with pytest.raises(InputError, match=f"frame {block.shape[2] + 1} "):
                stream.push(spoilt)
            with pytest.raises(InputError, match="is on meta, but the earlier ones were on cpu"):
                stream.push(block.to("meta"))
        with pytest.warns(TiledVAEWarning, match="For 0 to 255") as told:
            encoder.push(x * 255)
            encoder.push(x * 200)
        assert len(told) == 1 and told[0].filename == __file__


def test_what_cannot_run_live_is_refused_at_the_start():
    for opened in small_vae("hunyuan1.5").live_decoder, small_vae("hunyuan1.5").live_encoder:
        with pytest.raises(InputError, match="attention spans the whole clip"):
            opened()
    vae = small_vae("wan2.1")
    for options in {"tiling": Tiling(temporal_overlap=1)}, {"latent_values": "other"}, {"seed": -1}:
        with pytest.raises(InputError):
            vae.live_decoder(**options)
    with pytest.raises(InputError, match="no frame has been pushed"):
        vae.live_decoder().finish()


def test_extra_frames_are_told_of_or_refused_at_the_end():
    vae = small_vae("wan2.1")
    x = clip(vae, 3, 1, 1)
    with pytest.warns(TiledVAEWarning, match="Dropped the last 2 of 7 frames"):
        pieces(vae.live_encoder(), [x[:, :, :7]])
    with vae.live_encoder(extra_frames="error") as encoder:
        early = encoder.push(x[:, :, :7])
        with pytest.raises(InputError, match="Give it 5 or 9"):
            encoder.finish()
        assert distance(torch.cat([early, encoder.push(x[:, :, 7:]), encoder.finish()], 2), vae.encode(x)) < 1e-9


def test_memory_that_runs_out_in_the_first_push_gives_a_smaller_plan_and_later_closes_the_stream(monkeypatch):
    vae, plans = small_vae("wan2.1"), []
    z = latent(vae, 4, 8, 8)
    expected = vae.decode(z[:, :, :2])
    failing = {30}
    calls = fail_layers(monkeypatch, failing)
    with vae.live_decoder(on_plan=plans.append) as decoder:
        assert distance(decoder.push(z[:, :, :2]), expected) < 1e-9
        assert len(plans) == 2 and plans[1].working_bytes < plans[0].working_bytes
        failing.add(len(calls) + 5)
        with pytest.raises(torch.OutOfMemoryError):
            decoder.push(z[:, :, 2:])
        with pytest.raises(InputError, match="stopped midway"):
            decoder.push(z[:, :, 2:])


def test_parked_tails_give_the_same_result(monkeypatch):
    vae, plans = small_vae("wan2.1"), []
    z = latent(vae, 5, 6, 6)
    expected = vae.decode(z)
    pretend(monkeypatch, separate_memory=True)
    budget_gib = 3 * smallest_gib(lambda tiling: vae.live_decoder(tiling).push(z[:, :, :2]))
    found = pieces(vae.live_decoder(Tiling(budget_gib), on_plan=plans.append), z.split(2, 2))
    assert plans[0].parked_bytes and distance(torch.cat(found, 2), expected) < 1e-9


def test_the_manuals_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text("utf-8"), re.DOTALL)
    (example,) = (block for block in blocks if "live_decoder" in block)
    exec(example, {})
    assert capsys.readouterr().out.split() == ["9", "12", "12", "0"]
