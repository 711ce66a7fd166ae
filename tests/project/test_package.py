"""The public names that programs rely on, and what the registry asks of a pack."""

import inspect
import re
import subprocess

import pytest

import tiled_video_vae as tvv
from support import ROOT, examples, python_command, shipped
from tiled_video_vae.cli import parser

DECODE = "z, tiling=None, *, timestep=None, noise_scale=None, seed=0, frames=None, progress=None, on_plan=None"
DECODE += ", noise=None, crop=None, latent_values='raw'"
ENCODE = "extra_frames='trim', progress=None, on_plan=None, extra_pixels='crop', latent_values='raw'"
# Only additions, optional and at the end, may ever be made to these.
SIGNATURES = {
    tvv.load: "path, device=None, dtype=None, latent_scaling='auto', kernels='auto'",
    tvv.Tiling: "memory_gib=None, tile_frames=None, tile_size=None, temporal_overlap=None, host_gib=None",
    tvv.VideoVAE.encode: f"self, x, tiling=None, *, {ENCODE}, differentiable=False",
    tvv.VideoVAE.encode_stream: f"self, reader, tiling=None, *, {ENCODE}",
    tvv.VideoVAE.decode: f"self, {DECODE}, differentiable=False",
    tvv.VideoVAE.decode_stream: f"self, {DECODE}",
    tvv.VideoVAE.live_decoder: "self, tiling=None, *, timestep=None, noise_scale=None, seed=0, on_plan=None, "
    "crop=None, latent_values='raw'",
    tvv.VideoVAE.live_encoder: "self, tiling=None, *, extra_frames='trim', on_plan=None, extra_pixels='crop', "
    "latent_values='raw'",
    tvv.VideoVAE.plan_decode: "self, shape, tiling=None, *, stream=False, frames=None, crop=None",
    tvv.VideoVAE.plan_encode: "self, shape, tiling=None, *, extra_frames='trim', extra_pixels='crop'",
    tvv.encode_file: "vae, video, output, tiling=None, *, first_frame=0, frame_count=0, width=0, height=0, "
    "frame_rate=0, extra_frames='trim', extra_pixels='crop', latent_values='raw', colour_matrix=None, "
    "colour_range=None, metadata=None, progress=None, on_plan=None",
    tvv.decode_file: "vae, latent, output, tiling=None, *, format=None, quality='high', frame_rate=0, audio=None, "
    "first_number=1, key=None, latent_values=None, rescale=True, timestep=None, noise_scale=None, seed=0, "
    "frames=None, crop=None, across_ranks=False, progress=None, on_plan=None, on_resume=None",
    tvv.read_latent: "path, key=None, rescale=True",
    tvv.write_latent: "path, samples, facts=None, audio=None",
    tvv.for_diffusers: "vae, tiling=None, kernels='auto'",
}
RUNNING = "--memory-gib --tile-frames --tile-size --host-gib --device --precision --kernels --latent-scaling"
FLAGS = {
    "demo": f"--vae --video --frames --output --colour-matrix --colour-range {RUNNING}",
    "encode": f"--vae --output --extra-frames --colour-matrix --colour-range {RUNNING} "
    + "--extra-pixels --latent-values --first-frame --frame-count --width --height --frame-rate",
    "decode": "--vae --output --frame-rate --quality --timestep --noise-scale --seed --temporal-overlap --no-rescale "
    + f"--frames --crop --format --audio --first-number --key --latent-values {RUNNING}",
    "plan": f"--vae --family --frames --height --width --encode --stream --extra-frames --temporal-overlap {RUNNING} "
    + "--extra-pixels",
    "inspect": "--latent-scaling --key",
    "check": "--device --precision --kernels --family",
}


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda function: function.__name__)
def test_signatures(function):
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    assert str(inspect.Signature(parameters)) == f"({SIGNATURES[function]})"


# What the manual shows of each class. Anything else is private.
ATTRIBUTES = {
    tvv.VideoVAE: "name latent_channels time_ratio space_ratio timestep_conditioned",
    tvv.Plan: "working_bytes host_bytes parked_bytes prepared_bytes flops tiles segments kernels stretch_frames "
    "saved_share exact notes warnings",
    tvv.LatentFile: "samples facts audio",
    tvv.FileResult: "path facts latent_shape plan",
    tvv.ClipFacts: "frames width height frame_rate pixel_aspect start_seconds colour_primaries colour_transfer "
    "colour_matrix colour_range family latent_values",
}


def test_attributes():
    for kind, names in ATTRIBUTES.items():
        assert {*dir(kind), *getattr(kind, "__dataclass_fields__", ())} >= set(names.split()), kind
    assert issubclass(tvv.TiledVAEWarning, Warning) and issubclass(tvv.TiledVAEError, ValueError)
    for name in "InputError", "BudgetError", "FileError", "PrecisionError":
        assert issubclass(getattr(tvv, name), tvv.TiledVAEError)


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command, capsys):
    with pytest.raises(SystemExit):
        parser().parse_args([command, "--help"])
    assert set(re.findall(r"^  (?:-o \w+, |-o, )?(--[\w-]+)", capsys.readouterr().out, re.MULTILINE)) == set(
        f"{FLAGS[command]} --json".split()
    )


def test_nothing_shipped_trips_the_registrys_scan():
    flagged = r"\b(eval|exec|__import__|getenv|connect|bind)\(|os\.environ|subprocess|import_module|urllib|socket"
    files = shipped("*.py") + shipped("*.js")
    assert len(files) > 50
    for file in files:
        code = re.sub(r'""".*?"""|# .*?\n', "", file.read_text("utf-8"), flags=re.DOTALL)
        assert not re.search(flagged, code), file


def test_the_wheel_lists_every_package():
    listed = set(
        re.findall(r'^    "(tiled_video_vae[\w.]*)",$', (ROOT / "pyproject.toml").read_text("utf-8"), re.MULTILINE)
    )
    assert listed == {".".join(["tiled_video_vae", *f.parent.relative_to(ROOT).parts]) for f in shipped("__init__.py")}


def test_importing_the_package_loads_nothing_heavy():
    subprocess.run(python_command("import sys, tiled_video_vae; assert 'torch' not in sys.modules"), check=True)


def test_each_example_has_a_note_a_thumbnail_and_a_twin():
    assert len(examples.EXAMPLES) >= 6
    for name in examples.EXAMPLES:
        assert (examples.FOLDER / f"{name}.jpg").read_bytes().startswith(b"\xff\xd8") and examples.api_twin(name)
        assert any(node["type"] == "MarkdownNote" for node in examples.workflow(name)["nodes"])


def test_the_version_flag_gives_the_packages_version(capsys):
    with pytest.raises(SystemExit):
        parser().parse_args(["--version"])
    version = capsys.readouterr().out.split()[1]
    assert f'\nversion = "{version}"\n' in (ROOT / "pyproject.toml").read_text("utf-8")
