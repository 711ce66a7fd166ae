"""Progress over a whole job, which never runs backwards."""

from ..tiling.running.executor import Progress


class JobProgress:
    """Counts in the tiles of the job's first attempt. A later attempt spreads its tiles over what is left."""

    def __init__(self, progress: Progress | None) -> None:
        self.progress = progress
        self.done = 0
        self.total = 0

    def up_to(self, frames: int, all_frames: int) -> Progress:
        """Return the callback for an attempt that ends when so many of the job's frames are done."""
        start = self.done

        def report(done: int, total: int) -> None:
            self.total = self.total or total * all_frames // frames
            self.done = start + (self.total * frames // all_frames - start) * done // total
            if self.progress:
                self.progress(self.done, self.total)

        return report
