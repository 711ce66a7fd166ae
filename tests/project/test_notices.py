"""Each audience is told of its own controls."""

import ast
import pickle
import re

import pytest
import torch

import tiled_video_vae as tvv
from support import ROOT, shipped
from support.models import latent, small_vae
from tiled_video_vae.notices import Audience


def test_a_setting_is_a_flag_only_on_the_command_line(run, tmp_path):
    tvv.write_latent("a.latent", torch.zeros(1, 16, 1, 2, 2))
    assert "is assumed. --frame-rate overrides it." in run("decode a.latent --vae DEMO")
    with pytest.warns(tvv.TiledVAEWarning, match=r"is assumed\. frame_rate overrides it\."):
        plan = tvv.decode_file(small_vae("wan2.1"), "a.latent", "b.mp4").plan
    assert "frame_rate overrides" in plan.text(Audience.EDITOR) and "--" not in plan.text(Audience.EDITOR)


def test_an_error_is_worded_for_each_audience_and_survives_pickling(run, tmp_path):
    torch.save({name: latent(small_vae("wan2.1"), 1, 2, 2) for name in "ab"}, "two.pt")
    assert "Choose one with --key." in run("decode two.pt --vae DEMO", status=1)
    with pytest.raises(tvv.FileError, match=r"Choose one with key\.") as caught:
        tvv.read_latent("two.pt")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert str(copy) == str(caught.value) and copy.text(Audience.EDITOR).endswith("with the key input.")


def test_outside_the_commands_a_flag_stands_only_in_the_command_lines_wording():
    for file in shipped("*.py"):
        if file.relative_to(ROOT).parts[0] in ("commands", "cli.py"):
            continue
        tree = ast.parse(file.read_text("utf-8"))
        allowed = {each.value for each in ast.walk(tree) if isinstance(each, ast.Expr)}  # docstrings
        allowed |= {
            each.value
            for each in ast.walk(tree)
            if getattr(each, "arg", None) == "command_line" and isinstance(each, ast.keyword)
        }
        texts = [each.value for each in ast.walk(tree) if isinstance(each, ast.Constant) and each not in allowed]
        flags = {flag for text in texts for flag in re.findall(r"--[a-z][a-z0-9-]+", str(text))}
        assert flags <= {"--cpu-vae", "--fp32-vae", "--preview-method"}, file  # those are ComfyUI's own
