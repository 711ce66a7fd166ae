"""A result for which RAM is short lies in a file, and is otherwise like any other."""

import gc
import shutil
from types import SimpleNamespace

import psutil
import pytest
import torch

from support.models import distance, latent, small_vae
from tiled_video_vae import BudgetError, Tiling
from tiled_video_vae.tiling.device import mapped
from tiled_video_vae.tiling.device.memory import GIB, Memory
from tiled_video_vae.vae.families.registry import RELEASED
from tiled_video_vae.vae.jobs.memory_provider import MemoryProvider
from tiled_video_vae.vae.sources.latents import Latents
from tiled_video_vae.vae.sources.source import Sink
from tiled_video_vae.vae.synthetic import random_vae


@pytest.fixture
def mounts(monkeypatch, tmp_path):
    """Whatever holds the tests' own folder, "disk" in it is a disk and "ram" is RAM."""
    kinds = {tmp_path: "ext4", tmp_path / "ram": "tmpfs"}
    found = [SimpleNamespace(mountpoint=str(path), fstype=kind, device="", opts="") for path, kind in kinds.items()]
    monkeypatch.setattr(psutil, "disk_partitions", lambda **_: found)
    return tmp_path / "ram" / "temp", tmp_path / "disk"


def job_on_a_card(folders, free_host_gib, frames, tiling=None):
    """Wan 2.1 at 1080p, where each frame takes 0.023 GiB."""
    vae = random_vae(RELEASED["wan2.1"], "meta", torch.bfloat16)
    provider = MemoryProvider(vae.device)
    provider.offer = lambda: Memory(20 * GIB, free_host_gib * GIB)
    z = torch.zeros(()).expand(1, 16, frames // 4 + 1, 135, 240)
    return vae.job(Latents(vae.layout, z, vae.conditioning()), Sink(folders=folders), tiling, provider)


@pytest.mark.parametrize(
    ("free_gib", "host_gib", "is_in_a_file"), [(16, None, False), (4, None, True), (5, None, True), (16, 4, True)]
)
def test_only_frames_that_crowd_the_ram_go_to_a_disk(mounts, monkeypatch, free_gib, host_gib, is_in_a_file):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100 * GIB))
    job = job_on_a_card(mounts, free_gib, 201, Tiling(host_gib=host_gib))  # they take 4.7 GiB
    assert job.result_folder == (mounts[1] if is_in_a_file else None)
    assert ("temporary file" in str(job.plan)) == is_in_a_file and not job.plan.overdrawn
    assert job.plan.host_bytes <= (host_gib or free_gib) * GIB


def test_a_disk_that_is_too_small_is_refused_before_the_decode(mounts, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=GIB))
    with pytest.raises(BudgetError, match=r"temp is itself in RAM and the disk of .* has only 1\.00 GiB free. Free"):
        job_on_a_card(mounts, 4, 201)
    assert job_on_a_card(mounts, 6.5, 201).result_folder is None  # they do fit, if only just


@pytest.mark.parametrize("cause", ["host_gib", "a refused allocation"])
def test_the_frames_are_the_same(mounts, monkeypatch, cause):
    vae = small_vae("wan2.1", torch.float32)
    z = latent(vae, 30, 8, 8)
    expected = vae.decode(z).movedim(1, 4)
    tiling = Tiling(host_gib=expected.nbytes / GIB if cause == "host_gib" else None)
    job = vae.job(Latents(vae.layout, z, vae.conditioning()), Sink(folders=mounts), tiling)
    allocate = torch.empty

    def refusing(*shape, **options):
        if shape == (expected.shape,):
            raise MemoryError
        return allocate(*shape, **options)

    monkeypatch.setattr(torch, "empty", refusing)
    assert distance(job.run(), expected) < 1e-4 and "temporary file" in str(job.plan)


def test_the_file_goes_with_the_last_view_of_its_tensor(tmp_path):
    def is_held():
        gc.collect()
        process = psutil.Process()
        names = [each.path for each in getattr(process, "memory_maps", list)()]
        return any(tmp_path.iterdir()) or any(str(tmp_path) in name for name in names)

    tensor = mapped.empty((4, 1024), torch.float32, tmp_path).fill_(3)
    row = tensor[1]
    del tensor
    assert is_held() and row.sum() == 3072
    del row
    assert not is_held()
