"""The ranks that share a decode, on torch.distributed. They need no common disk."""

import datetime
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from ..disk.atomic import replacing
from ..errors import TiledVAEError

_PIECE_BYTES = 2**25
_LONGEST_WAIT = datetime.timedelta(days=7)  # a share may take hours
RANK_LOST = "Another rank has failed or was stopped. See its message, and run the same command again to resume."
_CANNOT_JOIN = (
    "The ranks cannot reach each other. Check their address and port, and that this torch has a working gloo, "
    "which some builds for Windows lack. Or run without a launcher."
)


class Ranks:
    """This process's place among those that share a decode, and their exchanges. By default it is the only one."""

    def __init__(self, rank: int = 0, size: int = 1, group: Any = None) -> None:
        self.rank = rank
        self.size = size
        self.group = group

    def gather(self, value: Any) -> list[Any]:
        """Wait for all ranks, and return the value that each has passed, in the order of the ranks."""
        values = [value] * self.size
        if self.size > 1:
            with _explaining_a_lost_rank():
                distributed.all_gather_object(values, value, self.group)
        return values

    def collect(self, paths: Sequence[Path]) -> None:
        """Bring each file to rank 0, from the first rank that has it."""
        self.gather(None)  # on a common disk, rank 0 then sees them all
        exists_by_rank = self.gather([path.exists() for path in paths])
        exists_by_path = zip(*exists_by_rank, strict=True)
        for path, exists in zip(paths, exists_by_path, strict=True):
            if not any(exists):
                raise TiledVAEError(f"The part {path} has gone. Is another decode writing the same output? Run again.")
            sender = exists.index(True)
            if sender != 0:
                self._send(path, sender)

    def _send(self, path: Path, sender: int) -> None:
        """Copy a file from the rank `sender` to rank 0, in pieces: a part in a lossless format can take gigabytes."""
        with ExitStack() as stack:
            source = stack.enter_context(path.open("rb")) if self.rank == sender else None
            target = None
            if self.rank == 0:
                partial = stack.enter_context(replacing(path))
                target = stack.enter_context(partial.open("wb"))
            while True:
                piece = [source.read(_PIECE_BYTES) if source else b""]
                with _explaining_a_lost_rank():
                    distributed.broadcast_object_list(piece, sender, self.group)
                if not piece[0]:
                    return
                if target:
                    target.write(piece[0])


def local_rank() -> int | None:
    """Return this process's rank on its machine, which says which GPU it takes, or None without a launcher."""
    rank = distributed.get_node_local_rank(fallback_rank=-1) if distributed.is_available() else -1
    return None if rank < 0 else rank


def is_first_rank() -> bool:
    """Say whether this process is rank 0, or alone, and so is the one to do work that is not shared."""
    with joined_ranks(torch.device("cpu")) as ranks:
        return ranks.rank == 0


@contextmanager
def joined_ranks(device: torch.device) -> Iterator[Ranks]:
    """Join the ranks that a launcher has started, for the length of the block. Without one, this process is alone.

    Only host objects travel, so they use gloo on every device. With NCCL, a rank that fails could not leave its
    group until all others had finished. With gloo it leaves at once, and their next exchange fails.
    """
    if local_rank() is None:
        yield Ranks()
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    with _explaining_a_lost_rank(_CANNOT_JOIN):
        if distributed.is_initialized():  # by the caller's own program
            ranks = Ranks(group=distributed.new_group(backend="gloo", timeout=_LONGEST_WAIT))
        else:
            distributed.init_process_group("gloo", timeout=_LONGEST_WAIT)
            ranks = Ranks()
    ranks.rank = distributed.get_rank()
    ranks.size = distributed.get_world_size()
    try:
        yield ranks
    finally:
        distributed.destroy_process_group(ranks.group)
        ranks.group = None  # its connections close only once nothing refers to it


@contextmanager
def _explaining_a_lost_rank(message: str = RANK_LOST) -> Iterator[None]:
    """Turn an error of torch.distributed in the block into one with this message, and torch's own after it."""
    try:
        yield
    except RuntimeError as error:
        raise TiledVAEError(f"{message} ({str(error).splitlines()[0][:200]})") from error
