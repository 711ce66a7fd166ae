"""One run of one node: what it was given, and whether it gave that to the VAE whole or in pieces."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from .job_graph import Role

_NESTING = 3  # an input is a list of values, a value may be a pipe, and a pipe holds a LATENT
_CROPPED = 8, 32, 32  # at most so many frames, rows and columns are cut off a clip to fit a VAE


class NodeRun:
    def __init__(self, role: Role, inputs: dict[str, list[Any]]) -> None:
        self.role = role
        values = [value for each in inputs.values() for value in _values_in(each, _NESTING)]
        self.latents = [value for value in values if isinstance(value, dict) and _video_size(value.get("samples"))]
        self.has_called_a_vae = False
        self.failures: list[str] = []  # the text of each error that a decode has raised
        clips = [value.shape[:3] for each in inputs.values() for value in each if _is_an_image(value)]
        self._whole_sizes: dict[str, list[Sequence[int]]] = {
            "decode": [_video_size(latent["samples"]) for latent in self.latents] if role is Role.DECODE else [],
            "encode": [[side - cut for side, cut in zip(clip, _CROPPED, strict=True)] for clip in clips],
        }
        self._pieces = collections.Counter[str]()
        self._has_given_the_whole: set[str] = set()

    def _is_a_piece(self, verb: str, size: Sequence[int]) -> bool:
        """Say whether a call's frames, height and width are less than those of all that the node was given."""
        wholes = self._whole_sizes[verb]
        return bool(wholes) and not any(all(a >= b for a, b in zip(size, whole, strict=True)) for whole in wholes)

    def whole_of(self, latent: dict[str, Any]) -> dict[str, Any]:
        """Return the node's own LATENT if the given one is a piece of it, and else the given one."""
        size = _video_size(latent.get("samples"))
        is_a_tile = size and len(self.latents) == 1 and self._is_a_piece("decode", size)
        return self.latents[0] if is_a_tile else latent

    def note_call(self, verb: str, size: Sequence[int]) -> None:
        if self._is_a_piece(verb, size):
            self._pieces[verb] += 1
        else:
            self._has_given_the_whole.add(verb)

    def works_in_pieces(self, verb: str) -> bool:
        """Say whether the node has tiles of its own. One piece alone is a part that it has chosen, not a tile."""
        return self._pieces[verb] > 1 and verb not in self._has_given_the_whole


def _values_in(value: Any, depth: int) -> Iterator[Any]:
    yield value
    if depth and isinstance(value, dict | list | tuple):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _values_in(inner, depth - 1)


def _video_size(samples: Any) -> Sequence[int]:
    """Return the frames, height and width of a video latent, which may hold audio too. Anything else has none."""
    if getattr(samples, "is_nested", False):
        samples = samples.unbind()[0]
    return samples.shape[2:] if isinstance(samples, Tensor) and samples.ndim == 5 else ()


def _is_an_image(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 4
