"""Nothing of the user's is destroyed, and nothing of ours is left behind."""

import io
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from support import ROOT
from support.files import read_video, save_yuv
from tiled_video_vae.conversions.latents import read_latent
from tiled_video_vae.demo import DEMO_VAE
from tiled_video_vae.media.atomic import replacing
from tiled_video_vae.media.latent_file import write_slabs

COMMAND = [sys.executable, "-c", "import sys, support, tiled_video_vae.cli as cli; sys.exit(cli.main())"]
LINES = {"encode": "encode clip.mkv --vae DEMO", "decode": "decode z.latent --vae DEMO"}


@pytest.fixture(autouse=True)
def inputs(run):
    save_yuv(Path("clip.mkv"), torch.ones(5, 16, 16, 3))
    save_latent("z.latent", 2)


def save_latent(name, frames):
    write_slabs(Path(name), (1, 16, frames, 2, 2), [torch.zeros(1, 16, frames, 2, 2)])


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def is_whole(command, path):
    return len(read_video(path)) == 5 if command == "decode" else read_latent(Path(path))[0].shape[2] == 2


@pytest.mark.parametrize(
    ("line", "source", "name"),
    [
        (LINES["encode"], "video.mp4", "b.mp4"),
        (LINES["encode"], "clip.mkv", "b.latent"),
        (LINES["encode"], DEMO_VAE, "other.safetensors"),
        (LINES["encode"], ROOT / "README.md", "notes"),
        (LINES["decode"], "z.latent", "b.mp4"),
        ("demo --frames 1", DEMO_VAE, "other.safetensors"),
    ],
)
@pytest.mark.parametrize("linked", [False, True])
def test_a_file_of_another_kind_is_not_replaced(run, line, source, name, linked):
    save_yuv(Path("video.mp4"), torch.ones(1, 16, 16, 3), codec="h264")
    shutil.copy(source, name)
    if linked:
        target, name = name, "link.mp4" if "decode" in line else "link.latent"
        Path(name).symlink_to(target)
    before = contents()
    assert "would be lost" in run(f"{line} -o {name}", status=1) and contents() == before


@pytest.mark.parametrize(("command", "suffix"), [("encode", ".latent"), ("decode", ".mp4")])
def test_links_pipes_and_protected_files(run, command, suffix):
    line, (link, real, pipe) = LINES[command], (Path(name + suffix) for name in ("link", "elsewhere/real", "pipe"))
    link.symlink_to(real)
    run(f"{line} -o {link}")
    real.chmod(0o640)
    run(f"{line} -o {link}")
    assert link.is_symlink() and is_whole(command, real) and real.stat().st_mode & 0o777 == 0o640

    real.chmod(0o444)
    before = contents()
    assert "write-protected" in run(f"{line} -o {link}", status=1) and contents() == before

    os.mkfifo(pipe)
    with ThreadPoolExecutor() as pool:
        received = pool.submit(pipe.read_bytes)
        run(f"{line} -o {pipe}")
    assert pipe.is_fifo() and received.result() == real.read_bytes()


@pytest.mark.parametrize("name", ["x" * 300, "new/deeper/" + "x" * 300, "z.latent/inside", "loop", "loop/inside"])
@pytest.mark.parametrize("command", LINES)
def test_an_impossible_name_gets_one_line_and_leaves_no_folder(run, command, name):
    Path("loop").symlink_to("loop")
    Path("loop.mp4").symlink_to("loop.mp4")
    before = contents()
    assert "cannot be written" in run(f"{LINES[command]} -o {name}.mp4", status=1).splitlines()[-1]
    assert contents() == before


def test_a_folder_that_cannot_be_entered(run, monkeypatch):
    """Simulated, because root enters any."""
    stat = os.stat

    def guarded(path, **options):
        if "locked" in str(path):
            raise PermissionError(13, "Permission denied")
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", guarded)
    lines = "decode locked/z --vae DEMO", "encode locked/a --vae DEMO", f"{LINES['decode']} -o locked/a.mp4"
    for line in *lines, "inspect locked/vae":
        assert "Permission denied" in run(line, status=1)


def test_any_name_on_any_console(run, monkeypatch):
    console = io.TextIOWrapper(io.BytesIO(), "cp1252")
    monkeypatch.setattr(sys, "stdout", console)
    for name in "動画", os.fsdecode(b"caf\xe9"):
        run(f"encode clip.mkv --vae DEMO -o {name}/{name}.latent")
        run(f"decode {name}/{name}.latent --vae DEMO -o {name}/{name}.mp4")
        assert is_whole("decode", Path(f"{name}/{name}.mp4").rename("plain.mp4"))
    console.flush()
    assert console.buffer.getvalue().count(b"Wrote") == 4


def start(*arguments, **options):
    command = [*COMMAND, "decode", *arguments, "--vae", DEMO_VAE, "--tile-frames", "1", "--device", "cpu"]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, **options)


def wait_until_writing(process, folder):
    while not list(Path(folder).glob(".*.parts/*/.*.partial")):
        assert process.poll() is None
        time.sleep(0.02)


def test_signals(run):
    """They come before any part is closed."""
    write_slabs(Path("long.latent"), (1, 16, 1000, 16, 16), [torch.zeros(1, 16, 1000, 16, 16)])
    numbers = signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGKILL

    def as_in_a_terminal():
        for number in numbers[:3]:
            signal.signal(number, signal.SIG_DFL)

    processes = {n: start("long.latent", "-o", f"{n.name}/a.mp4", preexec_fn=as_in_a_terminal) for n in numbers}
    try:
        for number, process in processes.items():
            wait_until_writing(process, number.name)
            process.send_signal(number)
            process.communicate(timeout=60)
            assert number == signal.SIGKILL or (process.returncode == 128 + number and not Path(number.name).exists())
    finally:
        for process in processes.values():
            process.kill()
    run(f"{LINES['decode']} -o SIGKILL/b.mp4")
    (parts,) = Path("SIGKILL").glob(".*")  # which a run to a.mp4 would use
    for path in parts, *parts.iterdir():
        os.utime(path, (0, time.time() - 8 * 24 * 3600))
    run(f"{LINES['decode']} -o SIGKILL/b.mp4")
    assert os.listdir("SIGKILL") == ["b.mp4"]


def test_a_running_write_is_not_swept_away():
    with replacing(Path("first")) as first:
        first.write_bytes(b"1")
        with replacing(Path("second")):
            pass
    assert Path("first").read_bytes() == b"1"


def test_a_decode_outlives_its_latent_and_nohup_and_writes_to_the_standard_output():
    save_latent("long.latent", 60)
    scratch = Path("scratch").absolute()
    scratch.mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", str(scratch))
        process = start(
            "long.latent", "-o", "/dev/stdout", preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)
        )
    wait_until_writing(process, scratch)
    Path("long.latent").write_bytes(b"")
    process.send_signal(signal.SIGHUP)
    Path("piped.mp4").write_bytes(process.communicate(timeout=120)[0])
    assert process.returncode == 0 and len(read_video("piped.mp4")) == 237 and not list(scratch.glob(".*"))
