"""The marks of tests that need what a system may lack, which is mostly Windows."""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
import torch

ON_WINDOWS = sys.platform == "win32"
NOT_UNICODE = "caf\udce9"  # a name in Latin-1, as Python reads it on Linux


def _makes_symlinks():
    with tempfile.TemporaryDirectory() as folder:
        link = Path(folder, "link")
        with suppress(OSError):
            link.symlink_to("target")
        return link.is_symlink()


def _takes_any_name():
    with tempfile.TemporaryDirectory() as folder, suppress(OSError):
        Path(folder, NOT_UNICODE).touch()
        return True
    return False


def _has_gloo():
    try:
        torch.distributed.ProcessGroupGloo.create_device(hostname="127.0.0.1")
    except (AttributeError, RuntimeError):
        return False
    return True


needs_any_name = pytest.mark.skipif(not _takes_any_name(), reason="this disk takes no name that is not valid Unicode")
needs_gloo = pytest.mark.skipif(not _has_gloo(), reason="this torch has no working gloo, as in some builds for Windows")
only_on_windows = pytest.mark.skipif(not ON_WINDOWS, reason="only Windows refuses to replace an open file")
needs_symlinks = pytest.mark.skipif(not _makes_symlinks(), reason="no symbolic links: Windows needs its Developer Mode")
needs_signals = pytest.mark.skipif(ON_WINDOWS, reason="Windows has no POSIX signals to send to a process")
needs_colons = pytest.mark.skipif(ON_WINDOWS, reason="Windows allows no colon in a file's name")
needs_lost_ranks_noticed = pytest.mark.skipif(ON_WINDOWS, reason="on Windows, gloo does not notice a lost rank")
needs_fifos = pytest.mark.skipif(ON_WINDOWS, reason="Windows has no FIFOs")
needs_size_limit = pytest.mark.skipif(ON_WINDOWS, reason="Windows has no `resource` to limit a file's size")
