"""The ranks that share a decode, on torch.distributed. They need no common disk."""

import datetime
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from ..errors import TiledVAEError
from ..media.atomic import replacing

_PIECE_BYTES = 2**25
_LONGEST_WAIT = datetime.timedelta(days=7)  # a share may take hours
RANK_LOST = "Another rank has failed or was stopped. See its message, and run the same command again to resume."


class Ranks:
    """By itself, one process."""

    def __init__(self, rank: int = 0, size: int = 1, group: Any = None) -> None:
        self.rank, self.size, self.group = rank, size, group

    def gather(self, value: Any) -> list[Any]:
        """Every rank's, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            with _naming_a_loss():
                distributed.all_gather_object(values, value, self.group)
        return values

    def collect(self, paths: Sequence[Path]) -> None:
        """Bring each file to rank 0, from the first rank that has it."""
        self.gather(None)  # on a common disk, rank 0 then sees them all
        for path, holders in zip(paths, zip(*self.gather([path.exists() for path in paths]), strict=True), strict=True):
            if True not in holders:
                raise TiledVAEError(f"The part {path} has gone. Is another decode writing the same output? Run again.")
            if sender := holders.index(True):
                self._send(path, sender)

    def _send(self, path: Path, sender: int) -> None:
        """In pieces: a part in a lossless format can take gigabytes."""
        with ExitStack() as stack:
            source = stack.enter_context(path.open("rb")) if self.rank == sender else None
            target = stack.enter_context(stack.enter_context(replacing(path)).open("wb")) if self.rank == 0 else None
            while True:
                piece = [source.read(_PIECE_BYTES) if source else b""]
                with _naming_a_loss():
                    distributed.broadcast_object_list(piece, sender, self.group)
                if not piece[0]:
                    return
                if target:
                    target.write(piece[0])


def local_rank() -> int | None:
    """Which GPU of this machine a rank takes. None without a launcher."""
    rank = distributed.get_node_local_rank(fallback_rank=-1) if distributed.is_available() else -1
    return None if rank < 0 else rank


def is_first_rank() -> bool:
    """For work that is not shared."""
    with joined(torch.device("cpu")) as ranks:
        return ranks.rank == 0


@contextmanager
def joined(device: torch.device) -> Iterator[Ranks]:
    """The ranks of a launcher, or this process alone.

    Only host objects travel, so they use gloo on every device. With NCCL, a rank that fails could not leave its
    group until all others had finished. With gloo it leaves at once, and their next exchange fails.
    """
    if local_rank() is None:
        yield Ranks()
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    with _naming_a_loss():
        if distributed.is_initialized():  # by the caller's own program
            ranks = Ranks(group=distributed.new_group(backend="gloo", timeout=_LONGEST_WAIT))
        else:
            distributed.init_process_group("gloo", timeout=_LONGEST_WAIT)
            ranks = Ranks()
    ranks.rank, ranks.size = distributed.get_rank(), distributed.get_world_size()
    try:
        yield ranks
    finally:
        distributed.destroy_process_group(ranks.group)
        ranks.group = None  # its connections close only once nothing refers to it


@contextmanager
def _naming_a_loss() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise TiledVAEError(f"{RANK_LOST} ({str(error).splitlines()[0][:200]})") from error
