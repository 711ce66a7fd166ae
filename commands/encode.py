"""Turn a video, numbered pictures, or a folder of them into .latent files."""

import os
import sys
from argparse import ArgumentParser, Namespace
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from ..conversions import folders
from ..conversions.encoding import encode_file
from ..conversions.ranks import is_first_rank, joined
from ..errors import FileError, TiledVAEError
from ..media.footage import Selection
from ..notices import Audience
from ..vae.video_vae import VideoVAE
from . import data, options

_SELECTION = tuple(Selection.__dataclass_fields__)
_FITTING = ("extra_frames", "extra_pixels", "latent_values", *options.COLOUR)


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
    options.add_shared(parser, *_FITTING, *options.RUNNING)


def run(args: Namespace) -> data.Data | None:
    options.tiling_from(args)
    Selection(*(getattr(args, name) for name in _SELECTION))
    if os.path.isdir(args.video):
        return _encode_folder(args, args.output or Path(f"{args.video.resolve().name}.latents"))
    output = args.output or Path(folders.latent_name(args.video))
    with options.writing_to(args, output, args.video):
        return _encode(args, options.vae_from(args), args.video, output, not args.output) if is_first_rank() else None


def _settings(args: Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in (*_SELECTION, *_FITTING)}


def _encode(args: Namespace, vae: VideoVAE, video: Path, output: Path, named_by_us: bool, **more: Any) -> data.Data:
    with (
        folders.keeping_another_sources(output, video) if named_by_us else nullcontext() as kept,
        options.progress_bar("Encoding") as progress,
    ):
        more |= {"progress": progress, "on_plan": options.print_plan}
        result = encode_file(vae, video, output, options.tiling_from(args), **_settings(args), **more)
    told: data.Data = data.of_result(result) | {"source": str(video)}
    if kept:
        told["warnings"].append(f"The earlier {output} was not known to be of this video, and is kept as {kept}.")
        print(told["warnings"][-1])
    print(f"Wrote {output}: {list(result.latent_shape)}", flush=True)
    return told


def _encode_folder(args: Namespace, target: Path) -> data.Data | None:
    if target.exists() and not target.is_dir():
        raise FileError(
            f"{args.video} is a folder, so the output must be one too, and {target} is not. Choose another."
        )
    latents, others = folders.sources_in(args.video, target)
    if not latents:
        raise FileError(f"{args.video} is a folder with no video and no numbered pictures. Name a file itself.")
    vae, results = options.vae_from(args), list[data.Data]()
    settings = folders.fingerprint(vae), _settings(args)
    with joined(vae.device) as ranks:
        for source, output in list(latents.items())[ranks.rank :: ranks.size]:
            result: data.Data = {"source": str(source), "output": str(output), "status": "skipped", "warnings": []}
            try:
                if folders.stored(output, "recipe") != (recipe := folders.recipe_of(source, settings)):
                    result = _encode(args, vae, source, output, True, metadata={"recipe": recipe}) | {
                        "status": "encoded"
                    }
            except TiledVAEError as error:
                result |= {"status": "failed", "error": error.text(Audience.COMMAND_LINE)}
                print(f"{source} failed: {result['error']}", file=sys.stderr)
            results.append(result)
        results = sorted((each for share in ranks.gather(results) for each in share), key=lambda each: each["source"])
    return _summary(results, others, target) if ranks.rank == 0 else None


def _summary(results: list[data.Data], others: list[Path], target: Path) -> data.Data:
    counts = {status: sum(each["status"] == status for each in results) for status in ("encoded", "skipped", "failed")}
    notes = (
        [f"Left out {len(others)} files that are no video and in no sequence, such as {others[0]}."] if others else []
    )
    print(
        *notes,
        f"{target}: {counts['encoded']} encoded, {counts['skipped']} already done, {counts['failed']} failed",
        sep="\n",
    )
    for each in results:
        if each["status"] == "failed":
            print(f"error: {each['source']}: {each['error']}", file=sys.stderr)
    warnings = [f"{each['source']}: {text}" for each in results for text in each["warnings"]]
    return {
        "ok": not counts["failed"],
        "output": str(target),
        **counts,
        "files": results,
        "notes": notes,
        "warnings": warnings,
    }
