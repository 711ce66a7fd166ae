"""Nothing of the user's is destroyed, and nothing of ours is left behind."""

import io
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from support import ROOT
from support.files import read_video, save_yuv
from support.system import (
    NOT_UNICODE,
    ON_WINDOWS,
    needs_any_name,
    needs_fifos,
    needs_signals,
    needs_symlinks,
    only_on_windows,
)
from tiled_video_vae import FileError
from tiled_video_vae.conversions.latents import read_latent
from tiled_video_vae.demo import DEMO_VAE
from tiled_video_vae.disk.atomic import replacing
from tiled_video_vae.media.latent_files.latent_file import write_slabs

LINES = {"encode": "encode clip.mkv --vae DEMO", "decode": "decode z.latent --vae DEMO"}
SUFFIXES = {"encode": ".latent", "decode": ".mp4"}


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
@pytest.mark.parametrize("linked", [False, pytest.param(True, marks=needs_symlinks)])
def test_a_file_of_another_kind_is_not_replaced(run, line, source, name, linked):
    save_yuv(Path("video.mp4"), torch.ones(1, 16, 16, 3), codec="h264")
    shutil.copy(source, name)
    if linked:
        target, name = name, "link.mp4" if "decode" in line else "link.latent"
        Path(name).symlink_to(target)
    before = contents()
    assert "would be lost" in run(f"{line} -o {name}", status=1) and contents() == before


@pytest.mark.parametrize("linked", [False, pytest.param(True, marks=needs_symlinks)])
@pytest.mark.parametrize("command", LINES)
def test_a_file_keeps_its_links_and_its_mode_and_a_protected_one_is_refused(run, command, linked):
    real = Path("elsewhere", "real" + SUFFIXES[command])
    output = real
    if linked:
        output = Path("link" + SUFFIXES[command])
        output.symlink_to(real)
    line = f"{LINES[command]} -o {output}"
    run(line)
    real.chmod(0o640)
    mode = real.stat().st_mode
    run(line)
    assert output.is_symlink() == linked and is_whole(command, real) and real.stat().st_mode == mode

    real.chmod(0o444)
    before = contents()
    assert "write-protected" in run(line, status=1) and contents() == before


@needs_fifos
@pytest.mark.parametrize("command", LINES)
def test_a_pipe_is_written_through(run, command):
    file, pipe = (Path(name + SUFFIXES[command]) for name in ("file", "pipe"))
    run(f"{LINES[command]} -o {file}")
    os.mkfifo(pipe)
    with ThreadPoolExecutor() as pool:
        received = pool.submit(pipe.read_bytes)
        run(f"{LINES[command]} -o {pipe}")
    assert pipe.is_fifo() and received.result() == file.read_bytes()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("x" * 300, id="long"),
        pytest.param("new/deeper/" + "x" * 300, id="new/deeper/long"),
        "z.latent/inside",
        pytest.param("loop", marks=needs_symlinks),
        pytest.param("loop/inside", marks=needs_symlinks),
    ],
)
@pytest.mark.parametrize("command", LINES)
def test_an_impossible_name_gets_one_line_and_leaves_no_folder(run, command, name):
    if "loop" in name:
        Path("loop").symlink_to("loop")
        Path("loop.mp4").symlink_to("loop.mp4")
    before = contents()
    message = run(f"{LINES[command]} -o {name}.mp4", status=1).splitlines()[-1]
    assert "cannot be written" in message and ("shorter name" in message) == (len(name) >= 300)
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


@pytest.mark.parametrize("name", ["動画", pytest.param(NOT_UNICODE, marks=needs_any_name)])
def test_any_name_on_any_console(run, monkeypatch, name):
    console = io.TextIOWrapper(io.BytesIO(), "cp1252")
    monkeypatch.setattr(sys, "stdout", console)
    run(f"encode clip.mkv --vae DEMO -o {name}/{name}.latent")
    run(f"decode {name}/{name}.latent --vae DEMO -o {name}/{name}.mp4")
    assert is_whole("decode", Path(f"{name}/{name}.mp4").rename("plain.mp4"))
    console.flush()
    assert console.buffer.getvalue().count(b"Wrote") == 2


def start(*arguments, **options):
    command = [sys.executable, ROOT, "decode", *arguments, "--vae", DEMO_VAE, "--tile-frames", "1", "--device", "cpu"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, **options)


def wait_until_writing(process, folder):
    while not list(Path(folder).glob(".*.parts/.*.partial")):
        assert process.poll() is None
        time.sleep(0.02)


@needs_signals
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
    assert os.listdir("SIGKILL") == ["b.mp4"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_that_lands_in_a_finaliser_still_stops_the_command(run, monkeypatch, number):
    class Signalled:
        def __del__(self):
            signal.raise_signal(number)

    def work(_):
        Signalled()
        for _ in range(500):
            time.sleep(0.01)
        return {}

    monkeypatch.setattr("tiled_video_vae.commands.inspect.run", work)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        assert "Cancelled." in run("inspect DEMO", status=128 + number)
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def test_a_running_write_is_not_swept_away():
    with replacing(Path("first")) as first:
        first.write_bytes(b"1")
        with replacing(Path("second")):
            pass
    assert Path("first").read_bytes() == b"1"


def test_a_finished_file_is_not_swept_away_just_before_it_is_renamed(monkeypatch):
    rename = Path.replace

    def after_another_write(partial, target):
        if target.name == "first":
            with replacing(Path("second")):
                pass
        return rename(partial, target)

    monkeypatch.setattr(Path, "replace", after_another_write)
    with replacing(Path("first")) as first:
        first.write_bytes(b"1")
    assert Path("first").read_bytes() == b"1" and not list(Path().glob(".*"))


def test_what_a_killed_write_has_left_is_swept_away():
    with replacing(Path("first")):
        left = list(Path().glob(".*"))
    for files in left, *([file] for file in left):
        for file in files:
            file.touch()
        with replacing(Path("second")):
            pass
        assert files and not list(Path().glob(".*"))


def test_the_longest_name_that_fits_is_written():
    name = "x" * (259 - len(str(Path.cwd() / "_")) if ON_WINDOWS else 255)
    with replacing(Path(name)) as partial:
        partial.write_bytes(b"1")
    assert Path(name).read_bytes() == b"1"


@only_on_windows
def test_a_file_that_is_held_open_is_waited_for_and_then_named_as_the_cause():
    path = Path("held")
    path.write_bytes(b"earlier")
    with path.open("rb") as held:
        with pytest.raises(FileError, match="Close any program"), replacing(path):
            pass
        assert held.read() == b"earlier" and not list(Path().glob(".*"))
        with replacing(path) as partial:
            partial.write_bytes(b"later")
            threading.Timer(0.2, held.close).start()
    assert path.read_bytes() == b"later"


@needs_signals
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
