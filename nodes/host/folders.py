"""Names that users type or choose, and the paths in ComfyUI's folders that they stand for."""

import json
import os
import re
import sys
from pathlib import Path
from typing import Any

import folder_paths
from comfy.cli_args import args

from ...disk.atomic import explaining_write_errors
from ...disk.locks import is_in_use
from ...errors import InputError

_NO_NAME = "filename_prefix is {!r}, which is no name inside the output folder. Give one like video/clip."
_MAX_NAME_BYTES = 230  # file systems take 255, and the counter and the suffix are added
_WINDOWS_FORBIDS = re.compile(
    r'[<>:"|?*\x00-\x1f]|[. ][\\/]|(^|[\\/])(con|prn|aux|nul|com\d|lpt\d)(\.[^\\/]*)?[\\/]', re.IGNORECASE
)


def checked_prefix(prefix: str, on_windows: bool = sys.platform == "win32") -> str:
    """Return the prefix to save under, or raise if it names no file that this system can make in the output folder."""
    plain = os.path.normpath(prefix)
    if "\0" in prefix or plain.split(os.sep)[0] == os.pardir or not _is_inside_the_output(plain):
        raise InputError(_NO_NAME.format(prefix))
    if any(len(os.fsencode(part)) > _MAX_NAME_BYTES for part in Path(plain).parts):
        raise InputError("A name in filename_prefix is too long for a file.", "Give a shorter one.")
    if on_windows and _WINDOWS_FORBIDS.search(os.path.splitdrive(plain)[1]):
        raise InputError(
            f"filename_prefix is {prefix!r}, which Windows cannot take as a name.",
            "Leave out < > : \" | ? *, and a dot or a space at the end of a folder's name. Only the editor fills in "
            "%date:...%; in an API job, write %year%-%month%-%day%.",
        )
    return "ComfyUI" if plain == os.curdir else prefix  # an empty name would make a hidden file


def _is_inside_the_output(prefix: str) -> bool:
    output = os.path.abspath(folder_paths.get_output_directory())
    return Path(output, prefix).is_relative_to(output)


def output_stem(prefix: str, width: int = 0, height: int = 0, suffix: str = "") -> Path:
    """Return a path of the form output/PREFIX_00001_, with the next free number and without its suffix.

    A number is not free while another ComfyUI with the same output folder is writing that file.
    """
    prefix = checked_prefix(prefix)
    try:
        folder, name, number, _, _ = folder_paths.get_save_image_path(
            prefix, folder_paths.get_output_directory(), width, height
        )
        names = os.listdir(folder)
    except Exception as error:  # ComfyUI raises the base class for a link that leads outside
        raise InputError(_NO_NAME.format(prefix)) from error
    while True:
        stem = f"{name}_{number:05}_"
        with explaining_write_errors(Path(folder, stem + suffix)):
            if not any(each.startswith(stem) for each in names) and not is_in_use(Path(folder, stem + suffix)):
                return Path(folder, stem)
        number += 1


def shown(path: Path) -> str:
    """Return the name that users are shown for a file under output/, such as output/video/clip.mp4."""
    return Path("output", os.path.relpath(path, folder_paths.get_output_directory())).as_posix()


def for_frames() -> tuple[Path, ...]:
    """Return the folders in which frames that do not fit in RAM may lie, the best first."""
    return Path(folder_paths.get_temp_directory()), Path(folder_paths.get_output_directory())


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
