"""Turn a video, numbered pictures, or a folder of them into .latent files."""

import os
import sys
from argparse import ArgumentParser, Namespace
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from ..conversions import folders
from ..conversions.encoding import encode_file
from ..conversions.ranks import is_first_rank, joined_ranks
from ..errors import FileError, TiledVAEError
from ..media.reading.footage import Selection
from ..media.sequences import ClipPath, ListedSequence
from ..notices import Audience
from ..vae.video_vae import VideoVAE
from . import data, options

# These flags choose the frames and their size, and say how to convert them. All go to `encode_file` as keywords.
_SELECTION = tuple(Selection.__dataclass_fields__)
_CONVERSION = ("extra_frames", "extra_pixels", "latent_values", *options.COLOUR)
_MAX_NAMED_LATENTS = 12  # in a warning


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("video", type=Path, help="A file, numbered pictures as in shot_%%04d.png, or a folder of both.")
    options.add(parser, "vae", "vae_file", type=Path, required=True)
    parser.add_argument(
        "-o", "--output", type=Path, help="Default: NAME.latent, or for a folder NAME.latents/, in this folder."
    )
    options.add(parser, "first_frame", "source_first_frame", type=int, default=0)
    options.add(parser, "frame_count", "source_frame_count", type=int, default=0)
    options.add(parser, "width", type=int, default=0)
    options.add(parser, "height", type=int, default=0)
    options.add(parser, "frame_rate", "source_frame_rate", type=float, default=0)
    options.add_shared(parser, *_CONVERSION, *options.RUNNING)


def run(args: Namespace) -> data.Data | None:
    # These two are built only to refuse bad flags before the VAE is loaded.
    options.tiling_from(args)
    Selection(*(getattr(args, name) for name in _SELECTION))
    if os.path.isdir(args.video):
        return _encode_folder(args, args.output or Path(f"{args.video.resolve().name}.latents"))
    output = args.output or Path(folders.latent_name(args.video))
    with options.writing_to(args, output, args.video):
        if not is_first_rank():
            return None
        return _encode(args, options.vae_from(args), args.video, output, has_default_name=not args.output)


def _settings(args: Namespace) -> dict[str, Any]:
    """Return the flags that `encode_file` takes as keywords."""
    return {name: getattr(args, name) for name in (*_SELECTION, *_CONVERSION)}


def _encode(
    args: Namespace, vae: VideoVAE, video: ClipPath, output: Path, has_default_name: bool, **keywords: Any
) -> data.Data:
    """Encode one video or sequence into `output`. Further keywords go to `encode_file`.

    If the user did not choose the output's name, an earlier latent of another video is kept under a new name.
    """
    keeping = folders.keeping_foreign_latent(output, Path(video)) if has_default_name else nullcontext()
    with keeping as kept, options.progress_bar("Encoding") as progress:
        keywords |= {"progress": progress, "on_plan": options.print_plan}
        result = encode_file(vae, video, output, options.tiling_from(args), **_settings(args), **keywords)
    report: data.Data = data.of_result(result) | {"source": os.fspath(video)}
    if kept:
        warning = f"The earlier {output} was not known to be of this video, and is kept as {kept}."
        report["warnings"].append(warning)
        print(warning)
    print(f"Wrote {output}: {list(result.latent_shape)}", flush=True)
    return report


def _encode_folder(args: Namespace, target: Path) -> data.Data | None:
    """Encode every video and sequence of a folder into `target`. The ranks share the files, and the first reports."""
    if target.exists() and not target.is_dir():
        raise FileError(
            f"{args.video} is a folder, so the output must be one too, and {target} is not. Choose another."
        )
    latents, others = folders.sources_in(args.video, target)
    if not latents:
        raise FileError(f"{args.video} is a folder with no video and no numbered pictures. Name a file itself.")
    vae = options.vae_from(args)
    settings = folders.vae_digest(vae), _settings(args)
    with joined_ranks(vae.device) as ranks:
        own_files = list(latents.items())[ranks.rank :: ranks.size]
        own_results = [_tell_and_encode(args, vae, source, output, settings) for source, output in own_files]
        results = [result for share in ranks.gather(own_results) for result in share]
    results.sort(key=lambda result: result["source"])
    if ranks.rank != 0:
        return None
    return _summarise(results, others, folders.obsolete_latents(target, latents.values()), target)


def _tell_and_encode(args: Namespace, vae: VideoVAE, source: ClipPath, output: Path, settings: object) -> data.Data:
    """Say how one of a folder's sources was understood, and encode it unless that was done."""
    sequence = None
    ambiguities = []
    understood = "a video"
    if isinstance(source, ListedSequence):
        sequence = data.of_sequence(source)
        understood = f"{sequence['count']} pictures, numbered {sequence['first']} to {sequence['last']}"
        if source.ambiguity:
            ambiguities.append(
                f"These pictures are taken as one clip, but may not be. {source.ambiguity} If they are not, move them "
                f"out of the folder or rename them, and delete {output}."
            )
    options.print_now(f"{Path(source)}: {understood}")
    for ambiguity in ambiguities:
        options.print_now(ambiguity)
    result = _encode_unless_done(args, vae, source, output, settings)
    return result | {"sequence": sequence, "warnings": ambiguities + result["warnings"]}


def _encode_unless_done(args: Namespace, vae: VideoVAE, source: ClipPath, output: Path, settings: object) -> data.Data:
    """Encode one of a folder's sources, unless its latent was already made from the same file with the same settings.

    The result's "status" is "encoded", "skipped" or "failed". A failure is not raised, so that the other files go on.
    """
    skipped: data.Data = {"source": os.fspath(source), "output": str(output), "status": "skipped", "warnings": []}
    try:
        stored_recipe = folders.stored_metadata(output, "recipe")
        recipe = folders.recipe_of(source, settings)
        if stored_recipe == recipe:
            return skipped
        result = _encode(args, vae, source, output, has_default_name=True, metadata={"recipe": recipe})
    except TiledVAEError as error:
        message = error.text(Audience.COMMAND_LINE)
        print(f"{Path(source)} failed: {message}", file=sys.stderr)
        return skipped | {"status": "failed", "error": message}
    return result | {"status": "encoded"}


def _summarise(results: list[data.Data], others: list[Path], obsolete: list[Path], target: Path) -> data.Data:
    """Print how a folder's files fared, and return the command's result. `others` are the files that were left out."""
    counts = {status: sum(each["status"] == status for each in results) for status in ("encoded", "skipped", "failed")}
    notes = []
    if others:
        notes.append(f"Left out {len(others)} files that are no video and in no sequence, such as {others[0]}.")
    folder_warnings = [_obsolete_warning(obsolete)] if obsolete else []
    for text in notes + folder_warnings:
        print(text)
    print(f"{target}: {counts['encoded']} encoded, {counts['skipped']} already done, {counts['failed']} failed")
    for each in results:
        if each["status"] == "failed":
            print(f"error: {each['source']}: {each['error']}", file=sys.stderr)
    warnings = [f"{each['source']}: {text}" for each in results for text in each["warnings"]]
    return {
        "ok": not counts["failed"],
        "output": str(target),
        **counts,
        "files": results,
        "left_out": list(map(str, others)),
        "obsolete": list(map(str, obsolete)),
        "notes": notes,
        "warnings": warnings + folder_warnings,
    }


def _obsolete_warning(obsolete: list[Path]) -> str:
    """Return the warning that names the latents of earlier runs that belong to no source now."""
    names = ", ".join(map(str, obsolete[:_MAX_NAMED_LATENTS]))
    if len(obsolete) > _MAX_NAMED_LATENTS:
        names += f" and {len(obsolete) - _MAX_NAMED_LATENTS} more, which --json lists"
    return f"An earlier run left latents that this one does not use: {names}. Delete them unless you need them."
