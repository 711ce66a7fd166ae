"""The manual's links, and its one description of each input."""

import re

import pytest

from support import ROOT
from tiled_video_vae.cli import parser
from tiled_video_vae.descriptions import INPUTS


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (name, anchor)


def test_help_and_help_pages_say_the_same(capsys):
    with pytest.raises(SystemExit):
        parser().parse_args(["decode", "--help"])
    text, page = " ".join(capsys.readouterr().out.split()), (ROOT / "web/docs/TiledDecodeToVideo.md").read_text("utf-8")
    assert all(INPUTS[name] in text and INPUTS[name] in page for name in ("memory_gib", "frame_rate", "latent_values"))
