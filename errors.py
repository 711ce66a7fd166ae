"""The errors that this package raises on purpose. Each message names the cause and the remedy."""

from collections.abc import Collection


class TiledVAEError(ValueError):
    """The base of the errors below."""


class InputError(TiledVAEError):
    """A clip, a latent or a setting cannot be used."""


class BudgetError(TiledVAEError):
    """No plan fits in the memory allowed or available."""


class FileError(TiledVAEError):
    """A file cannot be read or written, or is not what it should be."""


class TiledVAEWarning(UserWarning):
    """Something is lost, or may be a mistake."""


class PrecisionError(TiledVAEError):
    """The network turned finite input into NaN or infinity."""


def check_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise InputError(f"{name} is {value!r}. Use one of {', '.join(choices)}.")
