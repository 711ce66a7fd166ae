"""No route to a file replaces one of another kind or one in use, and no job takes another's finished work."""

import ast
import gc
import os
import random
import shutil
import stat
import subprocess
import sys
import time
from fractions import Fraction
from pathlib import Path

import psutil
import pytest
import torch

import tiled_video_vae as tvv
from support import ROOT
from support.ffmpeg import ffmpeg, needs_ffmpeg, seen
from support.files import record_frames, save
from tiled_video_vae.conversions import parts_folders
from tiled_video_vae.conversions.frames import HeldFrames
from tiled_video_vae.conversions.recording import Listeners, Recording
from tiled_video_vae.demo import DEMO_VAE
from tiled_video_vae.disk import locks
from tiled_video_vae.media.formats import Encoding
from tiled_video_vae.media.reading.sound import Sound
from tiled_video_vae.media.writing.encoded_track import EncodedTrack

pytestmark = [needs_ffmpeg, pytest.mark.filterwarnings("ignore::tiled_video_vae.TiledVAEWarning")]
LATENT = torch.zeros(1, 16, 2, 2, 2)


@pytest.fixture(scope="module")
def vae():
    return tvv.load(DEMO_VAE, "cpu")


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    """One file of each kind, by kind."""
    folder = tmp_path_factory.mktemp("kinds")
    ffmpeg(f"-f lavfi -i testsrc=16x16:5:1 -f lavfi -i sine=d=1 {folder}/mp4.mp4")
    ffmpeg(f"-i {folder}/mp4.mp4 -c copy {folder}/mkv.mkv -frames:v 1 {folder}/picture.png {folder}/sound.wav")
    save(folder / "model.safetensors", {"conv.weight": torch.ones(2, 2), "conv.bias": torch.ones(2)})
    torch.save({"weight": torch.ones(2)}, folder / "pickle.pt")
    tvv.write_latent(folder / "latent.latent", LATENT)
    return {path.stem: path for path in folder.iterdir()}


def routes(vae, kinds):
    """By name: the kind that it writes, a name for its output, and a function of that name."""

    def decode(path):
        tvv.decode_file(vae, kinds["latent"], path)

    return {
        "write_latent": ("latent", "out.latent", lambda path: tvv.write_latent(path, LATENT)),
        "encode_file": ("latent", "out.latent", lambda path: tvv.encode_file(vae, kinds["mp4"], path)),
        "decode to mp4": ("mp4", "out.mp4", decode),
        "decode to mkv": ("mkv", "out.mkv", decode),
        "decode to png": ("picture", "out_%d.png", decode),
    }


def test_no_route_replaces_a_file_of_another_kind(vae, kinds, tmp_path):
    rng = random.Random(0)
    for route, (own_kind, name, write) in routes(vae, kinds).items():
        for kind, source in kinds.items():
            folder = tmp_path / f"{route} over {kind}"
            folder.mkdir()
            # A latent can be given any name, and so that of the file which it would replace.
            output = folder / (source.name if own_kind == "latent" and rng.random() < 0.5 else name)
            file = shutil.copy(source, str(output).replace("%d", str(rng.randint(1, 5))))
            if kind == own_kind:
                write(output)
                continue
            with pytest.raises(tvv.FileError, match="would be lost"):
                write(output)
            assert Path(file).read_bytes() == source.read_bytes() and len(os.listdir(folder)) == 1, (route, kind)


def test_no_route_writes_an_output_that_another_process_is_writing(vae, kinds, tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "_WAIT_SECONDS", 0.01)
    for route, (_, name, write) in routes(vae, kinds).items():
        hold = "import sys, filelock; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); print(flush=True); input()"
        command = [sys.executable, "-c", hold, locks._lock_file_of(tmp_path / name)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
            other.stdout.readline()
            with pytest.raises(tvv.FileError, match="in use by another run"):
                write(tmp_path / name)
            other.kill()
        write(tmp_path / name)
        assert not any(tmp_path.glob(".*")), route


def test_every_write_in_the_source_passes_the_guard():
    unguarded = set()
    for file in (file for folder in ("commands", "conversions", "nodes") for file in (ROOT / folder).rglob("*.py")):
        tree = ast.parse(file.read_bytes())
        called = {getattr(call.func, "id", "") for call in ast.walk(tree) if isinstance(call, ast.Call)}
        if called & {"replacing", "write_slabs", "write_pictures", "unpack"} and "guarded" not in called:
            unguarded.add(file.name)
    assert unguarded == {"parts.py", "ranks.py", "videos.py"}  # these write only in our own hidden or temporary places


def noise(frames, seed=0):
    return torch.rand(frames, 16, 16, 3, generator=torch.Generator().manual_seed(seed))


def test_a_second_decode_to_the_same_output_is_told_and_the_first_finishes(tmp_path):
    def second_decodes(number):
        if number == 100:
            with pytest.raises(tvv.FileError, match="out.mp4 is in use by another run"):
                record_frames(tmp_path / "out.mp4", noise(130), on_frame=pytest.fail)
            record_frames(tmp_path / "twin.mp4", noise(130))  # the same job, to another output

    record_frames(tmp_path / "out.mp4", noise(130), on_frame=second_decodes)
    assert sorted(os.listdir(tmp_path)) == ["out.mp4", "twin.mp4"]
    assert seen(tmp_path / "out.mp4", "nb_read_frames") == seen(tmp_path / "twin.mp4", "nb_read_frames") == "130"


def test_what_can_fail_in_writing_fails_before_the_first_frame(tmp_path, monkeypatch):
    with pytest.raises(tvv.FileError, match="cannot be written"):  # x264 takes no picture so wide
        record_frames(tmp_path / "a.mp4", torch.zeros(1, 2, 20_000, 3), on_frame=pytest.fail)
    frames = HeldFrames(noise(3))
    frames.read = pytest.fail
    with pytest.raises(tvv.FileError, match="cannot be written"):
        Recording(tmp_path / f"{'x' * 251}%04d.png", frames, Encoding(Fraction(24), format="png"), tmp_path).run()
    monkeypatch.setattr(EncodedTrack, "finish", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        record_frames(tmp_path / "a.mp4", noise(3), sound=Sound(torch.zeros(1, 800), 8000), on_frame=pytest.fail)
    assert not os.listdir(tmp_path)


class Stopping(HeldFrames):
    """A job that is known by its seed, and that fails at a frame."""

    def __init__(self, seed, stop_at=None):
        super().__init__(noise(130, seed))
        self.seed, self.stop_at, self.made = seed, stop_at, 0

    def key(self):
        return str(self.seed)

    def read(self, runs):
        for picture in super().read(runs):
            if self.made == self.stop_at:
                raise ZeroDivisionError
            self.made += 1
            yield picture


def attempt(folder, frames, name="out.mkv", **options):
    """Returns what was told."""
    told = []
    recording = Recording(folder / name, frames, Encoding(Fraction(24), format="ffv1"), folder, **options)
    try:
        recording.run(listeners=Listeners(on_notice=lambda notice: told.append(notice.text())))
    except ZeroDivisionError:
        assert frames.stop_at is not None
    return told


def test_parts_belong_to_their_job_whatever_runs_between_and_whatever_its_output(tmp_path):
    rng, finished = random.Random(1), dict.fromkeys(range(3), 0)
    for _ in range(9):
        seed = rng.randrange(3)
        missing = 130 - finished[seed]
        frames = Stopping(seed, rng.choice([None, rng.randrange(missing), rng.randrange(missing)]))
        told = attempt(tmp_path, frames, rng.choice(["a.mkv", "b.mkv"]))
        assert ["is not resumed" in text for text in told] == [True] * (not finished[seed] and any(finished.values()))
        assert frames.made == (missing if frames.stop_at is None else frames.stop_at)
        finished[seed] = 0 if frames.stop_at is None else finished[seed] + frames.made // 16 * 16
        assert len(list(tmp_path.glob(".*/*.part"))) == sum(finished.values()) // 16


def test_stopped_decodes_take_bounded_space_and_each_deletion_is_told(tmp_path, monkeypatch):
    folders = []
    for seed, days in enumerate([8, 2, 1]):
        attempt(tmp_path, Stopping(seed, 40))
        folders.append((*({*tmp_path.glob(".*.parts")} - {folder for folder, _ in folders}), days))
    for folder, days in folders:
        for part in folder.iterdir():
            os.utime(part, (0, time.time() - days * 24 * 3600))
    monkeypatch.setattr(parts_folders, "_KEPT_BYTES", 1)
    too_much, too_old = attempt(tmp_path, Stopping(9))
    assert "Deleted 2 finished parts" in too_old and "7 days old" in too_old and "took more than" in too_much
    assert [folder.exists() for folder, _ in folders] == [False, False, True]


def test_the_command_tells_of_parts_that_an_earlier_release_left_and_that_it_deletes(run):
    old = Path(".tiled-video-vae-0123456789abcdef.parts", "job")
    old.mkdir(parents=True)
    for name in "manifest.json", "000000.part":
        (old / name).write_text("x")
        os.utime(old / name, (0, 0))
    tvv.write_latent("z.latent", LATENT)
    assert run("decode z.latent --vae DEMO").count("Deleted 1 finished parts") == 1 and not old.parent.exists()


def test_a_disk_without_locks_is_written_to_and_no_parts_on_it_are_deleted(tmp_path, monkeypatch):
    def no_locks(_):
        raise NotImplementedError

    running = tmp_path / ".tiled-video-vae-running.parts"
    running.mkdir()
    monkeypatch.setattr(locks, "_acquire", no_locks)
    assert seen(record_frames(tmp_path / "a.mp4", noise(3)), "nb_read_frames") == "3" and running.exists()


def test_pictures_are_made_in_no_private_folder(vae, kinds, tmp_path, monkeypatch):
    """On Windows, a file keeps the permissions of the folder in which it was made."""
    modes, move = set(), shutil.move
    monkeypatch.setattr(shutil, "move", lambda a, b: modes.add(stat.S_IMODE(a.parent.stat().st_mode)) or move(a, b))
    tvv.decode_file(vae, kinds["latent"], tmp_path / "new" / "a_%d.png")
    assert modes == {stat.S_IMODE((tmp_path / "new").stat().st_mode)}


def test_no_thread_outlives_a_decode_that_encodes_sound(vae, kinds, tmp_path):
    """A process that is forked with such threads hangs when it frees their owner."""

    def threads_after_a_decode():
        tvv.decode_file(vae, kinds["latent"], tmp_path / "a.mp4", audio=kinds["sound"])
        return {thread.id for thread in psutil.Process().threads()}

    threads_after_a_decode()  # torch starts its own
    gc.collect()
    gc.disable()
    try:
        before = {thread.id for thread in psutil.Process().threads()}
        assert threads_after_a_decode() <= before
    finally:
        gc.enable()
