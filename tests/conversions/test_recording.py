"""A decode to a file: parts of a clip, resuming, following an earlier video, and several ranks."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import av
import pytest
import torch

import tiled_video_vae as tvv
from support import ROOT, python_command
from support.files import beeps, disk_full_after, extend, read_video, record_frames, save, save_frames
from support.models import distance, small_vae
from support.system import needs_gloo, needs_lost_ranks_noticed, needs_size_limit
from tiled_video_vae import FileError, InputError
from tiled_video_vae.conversions.parts import shares_of
from tiled_video_vae.conversions.ranks import is_first_rank, joined_ranks
from tiled_video_vae.demo import DEMO_VAE
from tiled_video_vae.demo.shapes import moving_shapes, psnr_db
from tiled_video_vae.media.latent_files.latent_file import write_slabs
from tiled_video_vae.media.reading.sound import Sound

FRAMES = 257
DECODE = "decode z.latent --vae DEMO --tile-frames 1 --device cpu --kernels plain"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}  # other systems have other names for it


@pytest.fixture(scope="module")
def z():
    return tvv.load(DEMO_VAE, "cpu").encode(moving_shapes(FRAMES, 32, 32, seed=3)[None])


@pytest.fixture
def start(run, z):
    """Starts `python ...` in the scratch folder, which holds z.latent."""
    write_slabs(Path("z.latent"), z.shape, [z])
    started = []

    def process(line, **environment):
        words = [{"DEMO": DEMO_VAE, "PACK": ROOT}.get(word, word) for word in line.split()]
        environment = os.environ | {"OMP_NUM_THREADS": "1"} | LOOPBACK | environment
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        started.append(subprocess.Popen([sys.executable, *words], env=environment, **options))
        return started[-1]

    yield process
    for each in started:
        each.kill()
        each.wait()


def closed_parts():
    return sorted(int(path.stem) for path in Path().glob(".*.parts/*.part"))


def wait_for_part(number, process):
    while number not in closed_parts():
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.002)


def played(path):
    """The time and the pixels of each frame, and the duration."""
    with av.open(str(path)) as container:
        return [frame.time for frame in container.decode(video=0)], read_video(path), container.duration


def assert_plays_as(path, reference):
    """A warm-up has other tiles, which round otherwise, and x264 then chooses otherwise."""
    (times, pixels, duration), expected = played(path), played(reference)
    assert (times, duration) == (expected[0], expected[2]) and len(times) == FRAMES
    assert min(psnr_db((ours - theirs) / 127.5) for ours, theirs in zip(pixels, expected[1], strict=True)) > 36
    assert not list(Path().glob(".*"))


def test_parts_that_another_latent_cannot_use_are_told_of_and_kept(run, start, z):
    process = start(f"PACK {DECODE} -o out.mp4")
    wait_for_part(1, process)
    process.kill()
    process.wait()
    write_slabs(Path("other.latent"), z.shape, [z + 1e-6])  # as from an encode in other tiles
    assert "is not resumed, because its latent" in run(f"{DECODE.replace('z.latent', 'other.latent')} -o other.mp4")
    text = run(f"{DECODE} -o out.mp4")
    assert "Resumed" in text and "not resumed" not in text


def test_a_decode_that_is_killed_again_and_again_carries_on(run, start):
    run(f"{DECODE} -o unbroken.mp4")
    for part, stop in (1, subprocess.Popen.kill), (6, subprocess.Popen.terminate), (11, subprocess.Popen.kill):
        process = start(f"PACK {DECODE} -o out.mp4")
        wait_for_part(part, process)
        stop(process)
        assert ("Resumed" in process.communicate()[0]) == (part > 1) and not Path("out.mp4").exists()
    next(Path().glob(".*.parts/000003.part")).write_bytes(b"\0" * 99)  # as after a power cut
    there = len(closed_parts()) - 1
    text = run(f"{DECODE} -o out.mp4")
    assert f"Resumed: {there} of 16 parts" in text and text.count("Part 4 from the earlier run was damaged") == 1
    assert_plays_as("out.mp4", "unbroken.mp4")


@pytest.mark.parametrize(
    "change",
    ["", "--tile-size 16", "latent", "weights", "--quality low", "--frame-rate 30", "--frames 1:", "--crop 0,0,32,16"],
)
def test_parts_serve_only_the_same_latent_weights_and_settings(run, monkeypatch, change):
    vae, z = small_vae("taew2_1", torch.float32), torch.zeros(1, 16, 34, 4, 4)
    tensors, line = vae.weights.plain_tensors(), "decode z.latent --vae vae.safetensors"
    write_slabs(Path("z.latent"), z.shape, [z]), save(Path("vae.safetensors"), tensors)
    with monkeypatch.context() as patch:
        patch.setattr("tiled_video_vae.conversions.recording.join", lambda *_: signal.raise_signal(signal.SIGTERM))
        run(line, status=128 + signal.SIGTERM)
    z[0, 3, 20, 1, 1] += change == "latent"
    name = next(name for name in tensors if name.startswith("decoder") and name.endswith("bias"))
    write_slabs(Path("z.latent"), z.shape, [z])
    save(Path("vae.safetensors"), tensors | {name: tensors[name] + (change == "weights")})
    text = run(f"{line} {change * change.startswith('--')}")
    assert ("Resumed: 9 of 9" in text) == (change in ("", "--tile-size 16")) == ("Resumed" in text)
    assert len(closed_parts()) == (0 if "Resumed" in text else 9)  # another job's parts stay


def beep(seconds, at, rate=48000):
    waveform = torch.zeros(1, round(seconds * rate))
    waveform[:, round(at * rate) :][:, :2000] = torch.sin(torch.arange(2000) * 0.2) / 2
    return Sound(waveform, rate)


def shapes(frames, seed=0, height=32):
    return moving_shapes(frames, height, 48, seed).movedim(0, 3) / 2 + 0.5


@pytest.mark.parametrize("disk_fills", [False, pytest.param(True, marks=needs_size_limit)])
def test_after_a_crash_or_a_full_disk_only_the_rest_is_made_and_the_file_is_the_same(tmp_path, disk_fills):
    frames, sound, made = shapes(160), beep(9, at=5), []
    whole = record_frames(tmp_path / "whole.mp4", frames, sound=sound)
    with pytest.raises(ZeroDivisionError):
        record_frames(tmp_path / "out.mp4", frames, sound=sound, on_frame=lambda number: 1 / (120 - number))
    if disk_fills:
        with pytest.raises(FileError, match="disk space"), disk_full_after(whole.stat().st_size // 2):
            record_frames(tmp_path / "out.mp4", frames, sound=sound, on_frame=made.append)
    out = record_frames(tmp_path / "out.mp4", frames, sound=sound, on_frame=made.append)
    assert made == [*range(112, 160)] and out.read_bytes() == whole.read_bytes()
    assert beeps(out) == pytest.approx([5], abs=0.003) and {*tmp_path.iterdir()} == {whole, out}
    assert (
        played(out)[0] == pytest.approx([n / 24 for n in range(160)])
        and psnr_db(read_video(out) / 127.5 - 2 * frames) > 28
    )


def packets(path):
    with av.open(str(path)) as container:
        return [bytes(packet) for packet in container.demux(video=0) if packet.size]


@pytest.mark.parametrize("first_quality", ["high", "low", None])
def test_a_video_follows_an_earlier_one(tmp_path, first_quality):
    frames, first = shapes(65), tmp_path / "first.mp4"
    if first_quality:
        record_frames(first, frames[:33], sound=beep(9, at=1, rate=44100), quality=first_quality)
    else:
        save_frames(first, frames[:33], "mpeg4", "yuv420p", rate=24)
    out = tmp_path / "out.mp4"
    _, said = extend(first, out, frames[33:], audio=beep(9, at=0.5))
    times, pixels, duration = played(out)
    assert times == pytest.approx([n / 24 for n in range(65)]) and duration / 1e6 == pytest.approx(65 / 24, abs=0.03)
    assert min(psnr_db(error) for error in pixels / 127.5 - 2 * frames) > 22
    assert beeps(out) == pytest.approx([1, 33 / 24 + 0.5][not first_quality :], abs=0.003)
    assert (packets(out)[:33] == packets(first)) == bool(first_quality) == ("encoded again" not in said)


def test_an_earlier_video_of_another_size_or_rate_is_refused(tmp_path):
    first = record_frames(tmp_path / "first.mp4", shapes(3))
    with pytest.raises(InputError, match="48 x 32 pixels, but the new one is 48 x 16"):
        extend(first, tmp_path / "out.mp4", shapes(3, height=16))
    with pytest.raises(InputError, match="24 frames per second, but the new one 16"):
        extend(first, tmp_path / "out.mp4", shapes(3), frame_rate=16)


def test_frames_and_a_crop_on_the_command_line(run, z):
    write_slabs(Path("z.latent"), z.shape, [z], {"frames": str(FRAMES - 2)})
    assert "Frames 246 to 254 of 255" in run("decode z.latent --vae DEMO --frames=-9: --crop 3,5,21,11 --quality best")
    expected = tvv.load(DEMO_VAE, "cpu").decode(z)[0, :, -11:-2, 5:16, 3:24].movedim(0, 3).clamp(-1, 1)
    assert distance(read_video("z.decoded.mp4") / 127.5 - 1, expected) < 0.15
    assert "255 frames of 32 x 32" in run("decode z.latent --vae DEMO --frames 250:256", status=1)


@pytest.mark.parametrize(
    ("parts", "ranks", "counts"), [(16, 2, [9, 7]), (16, 4, [6, 4, 4, 2]), (2, 3, [2, 0, 0]), (0, 2, [0, 0])]
)
def test_the_rank_that_needs_no_warming_up_takes_more(parts, ranks, counts):
    shares = shares_of([*range(parts)], ranks, lambda numbers: len(numbers) + 2 * (numbers[0] > 0))
    assert [*map(len, shares)] == counts and [number for share in shares for number in share] == [*range(parts)]


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


@needs_lost_ranks_noticed
def test_two_ranks_share_a_decode_and_resume_after_one_dies(run, start):
    run(f"{DECODE} -o unbroken.mp4")
    ranks = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    first, second = (start(f"PACK {DECODE} -o out.mp4", **ranks, RANK=n, LOCAL_RANK=n) for n in "01")
    wait_for_part(10, second)
    second.kill()
    text = first.communicate(timeout=120)[0]
    assert first.returncode == 1 and "error: Another rank has failed" in text and "Traceback" not in text
    assert 15 not in closed_parts() and not Path("out.mp4").exists()

    launcher = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    again = start(f"{launcher} PACK {DECODE} -o out.mp4")
    text = again.communicate(timeout=120)[0]
    assert again.returncode == 0 and text.count("Wrote") == 1 and re.search(r"Resumed: 1\d of 16", text), text
    assert_plays_as("out.mp4", "unbroken.mp4")


@needs_gloo
def test_two_ranks_share_a_folder(start):
    Path("in").mkdir()
    for number in range(3):
        record_frames(Path(f"in/{number}.mp4"), torch.zeros(5, 16, 16, 3))
    Path("in/3.mp4").write_text("no video")
    ranks = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    ranks = [start("PACK encode in --vae DEMO --device cpu", **ranks, RANK=n, LOCAL_RANK=n) for n in "01"]
    first, second = (rank.communicate(timeout=120)[0] for rank in ranks)
    assert [re.findall(r"Wrote in.latents[/\\](\d)", text) for text in (first, second)] == [["0", "2"], ["1"]]
    assert "3 encoded, 0 already done, 1 failed" in first and f"error: {Path('in/3.mp4')}" in first
    assert ranks[0].returncode == 1


FAILING_RANK = """
import sys, time, torch, tiled_video_vae as tvv
from tiled_video_vae.demo import DEMO_VAE
from tiled_video_vae.vae.jobs.job import Job
torch.distributed.init_process_group("gloo")
if torch.distributed.get_rank() == 1:
    Job.stream = lambda *_: 1 / 0
try:
    tvv.decode_file(tvv.load(DEMO_VAE, "cpu"), "z.latent", "out.mp4", frames=40, frame_rate=16, across_ranks=True)
except Exception as error:
    print(repr(error), flush=True)
    torch.distributed.barrier()  # both live on, and the program's own group still works
"""


@needs_lost_ranks_noticed
def test_a_rank_that_raises_ends_the_job_on_every_rank(start):
    Path("failing_rank.py").write_text(python_command(FAILING_RANK)[-1])
    ranks = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    ranks = [start("failing_rank.py", **ranks, RANK=n, LOCAL_RANK=n) for n in "01"]
    first, second = (rank.communicate(timeout=60)[0] for rank in ranks)
    assert "Another rank has failed" in first and "ZeroDivisionError" in second
    assert [rank.returncode for rank in ranks] == [0, 0]


@needs_gloo
def test_ranks_on_gpus_use_gloo(monkeypatch):
    for name, value in {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), **LOOPBACK}.items():
        monkeypatch.setenv(name, str(value))
    for name, value in {"WORLD_SIZE": "1", "RANK": "0", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    with joined_ranks(torch.device("cuda")):
        assert torch.distributed.get_backend() == "gloo"
    assert not torch.distributed.is_initialized()


def test_a_torch_without_gloo_is_not_taken_for_a_failed_rank(monkeypatch):
    def as_torch_2_9_on_windows(*_, **__):
        raise RuntimeError("makeDeviceForHostname(): unsupported gloo device")

    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setattr(torch.distributed, "init_process_group", as_torch_2_9_on_windows)
    with pytest.raises(tvv.TiledVAEError, match="cannot reach each other.*unsupported gloo device"):
        is_first_rank()
