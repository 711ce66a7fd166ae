"""Progress over a whole job, which never runs backwards."""

from ..tiling.running.executor import Progress


class Meter:
    """In the tiles of the first attempt. A later one spreads its own over what is left of its share."""

    def __init__(self, progress: Progress | None) -> None:
        self.progress, self.done, self.total = progress, 0, 0

    def up_to(self, frames: int, all_frames: int) -> Progress:
        """For an attempt that ends when so many of the job's frames are done."""
        start = self.done

        def report(done: int, total: int) -> None:
            self.total = self.total or total * all_frames // frames
            self.done = start + (self.total * frames // all_frames - start) * done // total
            if self.progress:
                self.progress(self.done, self.total)

        return report
