"""Names that users type or choose, and the paths in ComfyUI's folders that they stand for."""

import json
import os
from pathlib import Path
from typing import Any

import folder_paths
from comfy.cli_args import args

from ...errors import InputError


def output_stem(prefix: str, width: int = 0, height: int = 0) -> Path:
    """Return a path of the form output/PREFIX_00001_, with the next free number and no suffix."""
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
    """Return the name that users are shown for a file under output/, such as output/video/clip.mp4."""
    return Path("output", os.path.relpath(path, folder_paths.get_output_directory())).as_posix()


def as_result(path: Path) -> dict[str, str]:
    """Describe a file under output/ in the form by which the API's clients fetch it."""
    subfolders = shown(path).split("/")[1:-1]
    return {"filename": path.name, "subfolder": "/".join(subfolders), "type": "output"}


def latent_files() -> dict[str, Path]:
    """Return the latent files in output/ and input/ by the name shown. Rescued ones come first, the newest on top."""
    found = {}
    places = {
        "output": (folder_paths.get_output_directory(), (".latent",)),
        "input": (folder_paths.get_input_directory(), (".latent", ".safetensors", ".pt", ".pth")),
    }
    for label, (folder, suffixes) in places.items():
        names, _ = folder_paths.recursive_search(folder, excluded_dir_names=[".git"])
        for name in map(Path, sorted(names)):
            is_hidden = any(part.startswith(".") for part in name.parts)
            if name.suffix.lower() in suffixes and not is_hidden:
                found[f"{label}/{name.as_posix()}"] = folder / name
    rescued = sorted((name for name in found if name.startswith("output/latents/rescued_")), reverse=True)
    return {name: found[name] for name in (*rescued, *found)}


def workflow_metadata(hidden: Any) -> dict[str, str]:
    """Return the metadata that lets the editor open a saved file as the workflow that made it.

    `hidden` holds the node's hidden inputs.
    """
    found = {"prompt": hidden.prompt, "workflow": (hidden.extra_pnginfo or {}).get("workflow")}
    return {key: json.dumps(value) for key, value in found.items() if value and not args.disable_metadata}
