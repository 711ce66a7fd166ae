"""The frames of a video file, as a `ChunkedVAE` decodes them."""

import hashlib
from collections.abc import Generator

from torch import Tensor

from ....conversions.frames import Run, StreamedFrames
from ....media.formats import Encoding
from ....media.latent_files.facts import ClipFacts
from ....notices import Notice
from ....tiling.graph.span import Box, size_of
from ....vae.weights import fingerprint
from ..reporting.progress import Bar
from ..vaes.chunked_vae import ChunkedVAE


class ChunkedFrames(StreamedFrames):
    def __init__(
        self, vae: ChunkedVAE, latent: Tensor, box: Box, clip_frames: int, facts: ClipFacts, last_count: int
    ) -> None:
        """Take the part `box` of each clip of a latent [B, C, t, h, w]."""
        super().__init__((len(latent), *size_of(box), 3), last_count)
        self.first_frame = box[0].start
        self.clip_frames = clip_frames
        self.latent_format = vae.latent_format
        self.facts = facts
        self.notices: list[Notice] = []
        self._vae = vae
        self._latent = latent
        self._box = box
        self._bar = Bar()

    def prepare(self, encoding: Encoding, notices: list[Notice]) -> None:
        self.notices = notices

    def key(self) -> str | None:
        if (decoder := self._vae.decoder_key()) is None:
            return None
        values = fingerprint(self._latent.flatten(0, 1))
        return hashlib.sha256(repr((decoder, self._box, self._latent.shape, values)).encode()).hexdigest()

    def _pieces(self, run: Run, done_frames: int, total_frames: int) -> Generator[Tensor, None, None]:
        _, rows, columns = self._box
        frames = slice(self.first_frame + run.frames.start, self.first_frame + run.frames.stop)
        for piece in self._vae.decode(self._latent[run.item], frames):
            done_frames += len(piece)
            self._bar(done_frames, total_frames)
            self._bar.show(lambda piece=piece: 2 * piece[-1] - 1)  # type: ignore[misc]
            yield piece[:, rows, columns].cpu()
