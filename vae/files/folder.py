"""diffusers folders: finding the weights, and the config.json beside them."""

import json
from pathlib import Path
from typing import Any

from ...errors import FileError

_STEM = "diffusion_pytorch_model"
_SUFFIXES = (".safetensors", ".sft", ".gguf", ".pth", ".pt", ".bin", ".ckpt")


def _child(folder: Path, name: str) -> Path | None:
    return next((path for path in sorted(folder.iterdir()) if path.name.casefold() == name), None)


def weight_file(path: Path) -> Path:
    """`path` itself, or the weights inside a VAE's folder or a whole pipeline's."""
    if not path.is_dir():
        return path
    inner = _child(path, "vae")
    folder = inner if inner and inner.is_dir() else path
    files = [file for file in folder.iterdir() if file.suffix.lower() in _SUFFIXES and not file.name.startswith(".")]
    # safetensors before pickles, and the plain name before variants such as .fp16
    standard = [file for file in files if file.name.casefold().startswith(_STEM)]
    standard.sort(key=lambda file: (_SUFFIXES.index(file.suffix.lower()), len(file.name), file.name))
    if not standard and len(files) != 1:
        raise FileError(f"is a folder with {len(files)} weight files and no {_STEM}.safetensors. Name the file itself.")
    return (standard or files)[0]


def config_beside(file: Path, named_by_folder: bool) -> dict[str, Any] | None:
    """A config.json in a folder of assorted VAEs belongs to none but a diffusers one."""
    if not (named_by_folder or file.name.casefold().startswith(_STEM)):
        return None
    path = _child(file.parent, "config.json")
    if path is None:
        return None
    try:
        data = path.read_bytes()
        # json tells UTF-8, -16 and -32 apart, with or without a byte-order mark. Anything else is a Windows code page.
        config = json.loads(data.decode(json.detect_encoding(data), errors="replace"))
    except (OSError, ValueError, RecursionError) as error:
        raise FileError(
            f"has a {path.name} beside it that cannot be read ({error}). Fix it, or download it again."
        ) from error
    if not isinstance(config, dict):
        raise FileError(f"has a {path.name} beside it that is not a JSON object. Download it again.")
    return config["vae"] if isinstance(config.get("vae"), dict) else config
