"""Writing a file so that a failure leaves neither half of it nor a damaged earlier one."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import FileError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a new file beside `path`, which takes its place if the block ends well and is removed if not."""
    if path.is_dir():
        raise FileError(f"{path} is a folder. Give the name of a file to write.")
    partial = path.absolute().with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.parent.mkdir(parents=True, exist_ok=True)
        partial.touch(exist_ok=False)
        yield partial
        partial.replace(path)
    except OSError as error:  # PyAV's errors of this kind are OSErrors too
        raise FileError(
            f"{path} cannot be written ({error.strerror or error}). Free some disk space, or choose another folder."
        ) from error
    finally:
        if partial.exists():
            partial.unlink()
