"""Progress over a whole job, which never runs backwards."""

from ...tiling.running.executor import Progress


class JobProgress:
    """Reports a job's progress in the tiles of its first attempt.

    A later attempt spreads its own tiles over what is left.
    """

    def __init__(self, progress: Progress | None) -> None:
        self.progress = progress
        self.done = 0
        self.total = 0

    def up_to(self, frames: int, all_frames: int) -> Progress:
        """Return the callback for an attempt that ends when so many of the job's frames are done."""
        start = self.done

        def report(done: int, total: int) -> None:
            if self.total and not done:  # the attempt before has reported this place
                return
            if not self.total:
                self.total = total * all_frames // frames
            end = self.total * frames // all_frames
            self.done = start + (end - start) * done // total
            if self.progress:
                self.progress(self.done, self.total)

        return report
