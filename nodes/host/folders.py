"""Names that users type or choose, and the paths in ComfyUI's folders that they stand for."""

import json
import os
from pathlib import Path
from typing import Any

import folder_paths
from comfy.cli_args import args

from ...errors import InputError


def output_stem(prefix: str, width: int = 0, height: int = 0) -> Path:
    """output/PREFIX_00001_, with the next free number."""
    output = folder_paths.get_output_directory()
    try:
        if "\0" in prefix:
            raise ValueError("it holds a null character")
        folder, name, number, _, _ = folder_paths.get_save_image_path(prefix, output, width, height)
        while any(each.startswith(f"{name}_{number:05}_") for each in os.listdir(folder)):
            number += 1
    except Exception as error:  # ComfyUI raises the base class for a path that leads outside
        raise InputError(
            f"filename_prefix is {prefix!r}, which is no name inside the output folder. Give one like video/clip."
        ) from error
    return Path(folder, f"{name}_{number:05}_")


def shown(path: Path) -> str:
    """Of a file under output/."""
    return Path("output", os.path.relpath(path, folder_paths.get_output_directory())).as_posix()


def as_result(path: Path) -> dict[str, str]:
    """The form in which the API's clients fetch a file under output/."""
    return {"filename": path.name, "subfolder": "/".join(shown(path).split("/")[1:-1]), "type": "output"}


def latent_files() -> dict[str, Path]:
    """By the name shown: the rescued ones first, and the newest of those on top."""
    found = {}
    places = {
        "output": (folder_paths.get_output_directory(), (".latent",)),
        "input": (folder_paths.get_input_directory(), (".latent", ".safetensors", ".pt", ".pth")),
    }
    for label, (folder, suffixes) in places.items():
        for name in map(Path, sorted(folder_paths.recursive_search(folder, excluded_dir_names=[".git"])[0])):
            if name.suffix.lower() in suffixes and not any(part.startswith(".") for part in name.parts):
                found[f"{label}/{name.as_posix()}"] = folder / name
    rescued = sorted((name for name in found if name.startswith("output/latents/rescued_")), reverse=True)
    return {name: found[name] for name in (*rescued, *found)}


def workflow_metadata(hidden: Any) -> dict[str, str]:
    """What lets the editor open a saved file as the workflow that made it."""
    found = {"prompt": hidden.prompt, "workflow": (hidden.extra_pnginfo or {}).get("workflow")}
    return {key: json.dumps(value) for key, value in found.items() if value and not args.disable_metadata}
