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

_WRAPPERS = ("state_dict", "model_state", "model", "module")
_DAMAGED = "is cut short or damaged ({}). Download it again."


@dataclass(frozen=True)
class Checkpoint:
    form: str
    shapes: Mapping[str, tuple[int, ...]]  # by stored name
    read: Callable[[str], Tensor]
    config: Mapping[str, Any] | None = None  # the VAE's part of the file's metadata

    @staticmethod
    def of_tensors(form: str, tensors: Mapping[str, Tensor], config: Mapping[str, Any] | None = None) -> "Checkpoint":
        return Checkpoint(form, {name: tuple(t.shape) for name, t in tensors.items()}, tensors.__getitem__, config)


@contextmanager
def open_checkpoint(path: Path) -> Iterator[Checkpoint]:
    """The form is told from the first bytes, never from the name. Errors are phrased to follow the file's name."""
    try:
        with path.open("rb") as file:
            start = file.read(512)
    except OSError as error:
        raise FileError(f"cannot be read ({error.strerror}). Check the path and its permissions.") from error
    _refuse_placeholders(start)
    if start.startswith(b"GGUF"):
        yield _open_gguf(path)
    elif start[8:9] == b"{":
        _check_name(path)
        try:
            opened = safe_open(path, framework="pt")
        except (SafetensorError, OSError) as error:
            raise FileError(_DAMAGED.format(error)) from error
        with opened as file:
            names = file.keys()
            shapes = {name: tuple(file.get_slice(name).get_shape()) for name in names}
            yield Checkpoint("safetensors", shapes, file.get_tensor, _embedded((file.metadata() or {}).get("config")))
    elif start.startswith((b"PK", b"\x80")):
        _check_name(path)
        yield _open_pickle(path)
    else:
        raise FileError("is not a safetensors, GGUF or PyTorch file, or is cut short. Download the VAE again.")


def _check_name(path: Path) -> None:
    try:
        str(path).encode()
    except UnicodeEncodeError:
        raise FileError(
            "has a path that is not UTF-8, which its reader cannot open. Rename it or its folder."
        ) from None


def _refuse_placeholders(start: bytes) -> None:
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not start:
        raise FileError("is empty. Download it again.")
    if text.startswith(b"version https://git-lfs"):
        raise FileError("is a Git LFS pointer, not the weights. Run `git lfs pull`, or download the file itself.")
    if text.startswith((b"<!doctype", b"<html", b"<?xml", b"<head", b"<!--")):
        raise FileError("is a saved web page, not the weights. Use the page's download button to get the file itself.")


def _embedded(text: str | None) -> Mapping[str, Any] | None:
    if not text:
        return None
    try:
        config = json.loads(text.removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise FileError(f"has a config in its metadata that is not JSON ({error}). Download it again.") from error
    config = config.get("vae", config) if isinstance(config, dict) else None
    return config if isinstance(config, dict) else None


def _open_pickle(path: Path) -> Checkpoint:
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise FileError(
            "is damaged, or holds Python objects besides weights; those could run code, so it was not opened. "
            "Use the safetensors release."
        ) from error
    except Exception as error:  # torch raises many types for a broken archive
        raise FileError(_DAMAGED.format(str(error).split(". ")[0] or type(error).__name__)) from error
    while isinstance(stored, Mapping) and (inner := [key for key in _WRAPPERS if isinstance(stored.get(key), Mapping)]):
        stored = stored[inner[0]]
    items = stored.items() if isinstance(stored, Mapping) else ()
    return Checkpoint.of_tensors("PyTorch", {str(name): value for name, value in items if isinstance(value, Tensor)})


def _open_gguf(path: Path) -> Checkpoint:
    try:
        import gguf  # ComfyUI does not bring it, and the other forms work without
    except ImportError as error:
        raise FileError(
            "is a GGUF file, and the gguf package is missing. Install this pack's requirements.txt."
        ) from error
    try:
        reader = gguf.GGUFReader(path)
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        raise FileError(_DAMAGED.format(error)) from error
    tensors = {tensor.name: tensor for tensor in reader.tensors}

    def shape(name: str) -> tuple[int, ...]:
        field = reader.get_field(f"comfy.gguf.orig_shape.{name}")
        return tuple(int(length) for length in (field.contents() if field else tensors[name].shape[::-1]))

    def read(name: str) -> Tensor:
        values, kind = tensors[name].data, tensors[name].tensor_type
        try:
            # As one row, because gguf takes sixteen at a time, and a filter's rows hold three values.
            plain = values if values.dtype.kind == "f" else gguf.dequantize(values.reshape(1, -1), kind)
        except NotImplementedError as error:
            raise FileError(f"stores {name} as {kind.name}, which gguf cannot read. Use an F16 file.") from error
        return torch.tensor(plain).reshape(shape(name))

    config = reader.get_field("config")
    return Checkpoint("GGUF", {name: shape(name) for name in tensors}, read, _embedded(config and config.contents()))
