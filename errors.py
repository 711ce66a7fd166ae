"""The errors that this package raises on purpose. Each message names the cause and the remedy."""

import warnings
from collections.abc import Collection, Iterable

from .notices import Audience, Notice, Sentence, warning_texts, worded


class TiledVAEError(ValueError):
    """The base of the errors below. Its first argument is the cause, and any others are the remedy."""

    def __init__(self, cause: str = "", *remedy: Sentence) -> None:
        super().__init__(worded([cause, *remedy], Audience.PYTHON))
        self.cause = cause
        self.remedy = remedy

    def text(self, audience: Audience) -> str:
        return worded([self.cause, *self.remedy], audience)


class InputError(TiledVAEError):
    """A clip, a latent or a setting cannot be used."""


class BudgetError(TiledVAEError):
    """No plan fits in the memory allowed or available."""


class FileError(TiledVAEError):
    """A file cannot be read or written, or is not what it should be."""

    def about(self, file_name: object) -> "FileError":
        """Put the file's name in front of a cause that was written without it, such as "lacks a tensor"."""
        return FileError(f"{file_name} {self.cause}", *self.remedy)


class TiledVAEWarning(UserWarning):
    """Something is lost, or may be a mistake."""


class PrecisionError(TiledVAEError):
    """The network turned finite input into NaN or infinity."""


def check_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise InputError(f"{name} is {value!r}. Use one of {', '.join(choices)}.")


def warn_the_caller(notices: Iterable[Notice]) -> None:
    """Issue the warnings among these notices as Python warnings, against the line that made the public call."""
    for text in warning_texts(notices):
        warnings.warn(text, TiledVAEWarning, stacklevel=3)
