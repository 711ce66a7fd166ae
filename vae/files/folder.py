"""Finding the weights in a diffusers folder, and the config.json beside them."""

import json
from pathlib import Path
from typing import Any

from ...errors import FileError

_DIFFUSERS_STEM = "diffusion_pytorch_model"
_SUFFIXES = (".safetensors", ".sft", ".gguf", ".pth", ".pt", ".bin", ".ckpt")  # in order of preference


def weight_file(path: Path) -> Path:
    """Return the weight file inside a VAE's folder or a whole pipeline's, or `path` itself if it is no folder."""
    if not path.is_dir():
        return path
    inner = _find_ignoring_case(path, "vae")
    folder = inner if inner and inner.is_dir() else path
    files = [file for file in folder.iterdir() if file.suffix.lower() in _SUFFIXES and not file.name.startswith(".")]
    standard = [file for file in files if file.name.casefold().startswith(_DIFFUSERS_STEM)]
    # Prefer safetensors to pickles, and the plain name to variants such as .fp16.
    standard.sort(key=lambda file: (_SUFFIXES.index(file.suffix.lower()), len(file.name), file.name))
    if not standard and len(files) != 1:
        raise FileError(
            f"is a folder with {len(files)} weight files and no {_DIFFUSERS_STEM}.safetensors.", "Name the file itself."
        )
    return standard[0] if standard else files[0]


def config_beside(file: Path, named_by_folder: bool) -> dict[str, Any] | None:
    """Return the VAE's part of the config.json beside a weight file, or None if none belongs to that file.

    A folder may hold assorted VAEs. So its config counts only if the user named the folder, or if the file has
    diffusers' standard name.
    """
    if not (named_by_folder or file.name.casefold().startswith(_DIFFUSERS_STEM)):
        return None
    path = _find_ignoring_case(file.parent, "config.json")
    if path is None:
        return None
    try:
        data = path.read_bytes()
        # json tells UTF-8, -16 and -32 apart, with or without a byte-order mark. Anything else is a Windows code page.
        config = json.loads(data.decode(json.detect_encoding(data), errors="replace"))
    except (OSError, ValueError, RecursionError) as error:
        raise FileError(
            f"has a {path.name} beside it that cannot be read ({error}).", "Fix it, or download it again."
        ) from error
    if not isinstance(config, dict):
        raise FileError(f"has a {path.name} beside it that is not a JSON object.", "Download it again.")
    return config["vae"] if isinstance(config.get("vae"), dict) else config


def _find_ignoring_case(folder: Path, name: str) -> Path | None:
    """Return the folder's entry of this lower-case name, however it is capitalised, or None."""
    return next((path for path in sorted(folder.iterdir()) if path.name.casefold() == name), None)
