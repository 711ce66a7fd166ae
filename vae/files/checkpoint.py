"""Opening a weight file of any form, without reading its tensors yet."""

import json
import pickle
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...errors import FileError

# Training code often saves the weights under one of these keys, or under several nested ones.
_WRAPPER_KEYS = ("state_dict", "model_state", "model", "module")


@dataclass(frozen=True)
class Checkpoint:
    """The names and shapes of a file's tensors, and a function that reads one of them."""

    form: str  # the container as the user is told it, such as "safetensors" or "GGUF"
    shapes: Mapping[str, tuple[int, ...]]  # by stored name
    read: Callable[[str], Tensor]
    config: Mapping[str, Any] | None = None  # the VAE's part of the file's metadata

    @staticmethod
    def of_tensors(form: str, tensors: Mapping[str, Tensor], config: Mapping[str, Any] | None = None) -> "Checkpoint":
        """Wrap tensors that are already loaded or memory-mapped."""
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        return Checkpoint(form, shapes, tensors.__getitem__, config)


@contextmanager
def open_checkpoint(path: Path) -> Iterator[Checkpoint]:
    """Open a safetensors, GGUF or PyTorch file. Its first bytes decide which it is, and its name never does.

    The causes of the errors are phrased to follow the file's name.
    """
    try:
        with path.open("rb") as file:
            start = file.read(512)
    except OSError as error:
        raise FileError(f"cannot be read ({error.strerror}).", "Check the path and its permissions.") from error
    _refuse_placeholders(start)
    if start.startswith(b"GGUF"):
        yield _open_gguf(path)
    elif start[8:9] == b"{":  # safetensors starts with a length of 8 bytes, and then a JSON header
        _check_path_is_utf8(path)
        with _open_safetensors(path) as checkpoint:
            yield checkpoint
    elif start.startswith((b"PK", b"\x80")):  # torch writes a zip archive, or in its old format a bare pickle
        _check_path_is_utf8(path)
        yield _open_pickle(path)
    else:
        raise FileError("is not a safetensors, GGUF or PyTorch file, or is cut short.", "Download the VAE again.")


def _refuse_placeholders(start: bytes) -> None:
    """Raise an error if a file's first bytes show what a failed download leaves in place of the weights."""
    if not start:
        raise FileError("is empty.", "Download it again.")
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(b"version https://git-lfs"):
        raise FileError("is a Git LFS pointer, not the weights.", "Run `git lfs pull`, or download the file itself.")
    if text.startswith((b"<!doctype", b"<html", b"<?xml", b"<head", b"<!--")):
        raise FileError(
            "is a saved web page, not the weights.", "Use the page's download button to get the file itself."
        )


def _check_path_is_utf8(path: Path) -> None:
    try:
        str(path).encode()
    except UnicodeEncodeError:
        raise FileError(
            "has a path that is not UTF-8, which its reader cannot open.", "Rename it or its folder."
        ) from None


@contextmanager
def _open_safetensors(path: Path) -> Iterator[Checkpoint]:
    try:
        opened = safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise _damaged_error(str(error)) from error
    with opened as file:
        names = file.keys()
        shapes = {name: tuple(file.get_slice(name).get_shape()) for name in names}
        metadata = file.metadata() or {}
        yield Checkpoint("safetensors", shapes, file.get_tensor, _parse_embedded_config(metadata.get("config")))


def _open_pickle(path: Path) -> Checkpoint:
    """Open a PyTorch file without running any code in it, and find its dict of tensors."""
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise FileError(
            "is damaged, or holds Python objects besides weights; those could run code, so it was not opened.",
            "Use the safetensors release.",
        ) from error
    except Exception as error:  # torch raises many types for a broken archive
        first_sentence = str(error).split(". ")[0]
        raise _damaged_error(first_sentence or type(error).__name__) from error
    items = _unwrapped(stored).items() if isinstance(stored, Mapping) else ()
    return Checkpoint.of_tensors("PyTorch", {str(name): value for name, value in items if isinstance(value, Tensor)})


def _unwrapped(stored: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """Follow keys such as "state_dict" down to the innermost dict."""
    while keys := [key for key in _WRAPPER_KEYS if isinstance(stored.get(key), Mapping)]:
        stored = stored[keys[0]]
    return stored


def _open_gguf(path: Path) -> Checkpoint:
    """Open a GGUF file. A quantised tensor is turned into floats when it is read."""
    try:
        import gguf  # ComfyUI does not bring it, and the other forms work without it
    except ImportError as error:
        raise FileError(
            "is a GGUF file, and the gguf package is missing.", "Install this pack's requirements.txt."
        ) from error
    try:
        reader = gguf.GGUFReader(path)
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        raise _damaged_error(str(error)) from error
    tensors = {tensor.name: tensor for tensor in reader.tensors}

    def shape(name: str) -> tuple[int, ...]:
        """Return the shape that a converter recorded, or else GGUF's own, which lists the axes in reverse."""
        recorded = reader.get_field(f"comfy.gguf.orig_shape.{name}")
        lengths = recorded.contents() if recorded else tensors[name].shape[::-1]
        return tuple(int(length) for length in lengths)

    def read(name: str) -> Tensor:
        values = tensors[name].data
        kind = tensors[name].tensor_type
        try:
            # The values go in as one row, because gguf takes sixteen rows at a time, and a filter's hold three values.
            floats = values if values.dtype.kind == "f" else gguf.dequantize(values.reshape(1, -1), kind)
        except NotImplementedError as error:
            raise FileError(f"stores {name} as {kind.name}, which gguf cannot read.", "Use an F16 file.") from error
        return torch.tensor(floats).reshape(shape(name))

    shapes = {name: shape(name) for name in tensors}
    config_field = reader.get_field("config")
    config = _parse_embedded_config(config_field.contents()) if config_field else None
    return Checkpoint("GGUF", shapes, read, config)


def _parse_embedded_config(text: str | None) -> Mapping[str, Any] | None:
    """Return the VAE's part of the JSON config in a file's metadata, or None if there is no such object."""
    if not text:
        return None
    try:
        config = json.loads(text.removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise FileError(f"has a config in its metadata that is not JSON ({error}).", "Download it again.") from error
    if not isinstance(config, dict):
        return None
    vae_config = config.get("vae", config)
    return vae_config if isinstance(vae_config, dict) else None


def _damaged_error(reason: str) -> FileError:
    return FileError(f"is cut short or damaged ({reason}).", "Download it again.")
