"""The command line, as `python -m tiled_video_vae` or as `python path/to/this/folder`."""

import importlib.util
import sys
from pathlib import Path


def _import_this_folder() -> None:
    """Import this folder as `tiled_video_vae`, whatever it is called and whichever copy is installed.

    Python puts a folder that it runs on the path. It is taken off again, because its `nodes`, `media` and so on would
    hide other modules of those names.
    """
    folder = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != folder]
    spec = importlib.util.spec_from_file_location("tiled_video_vae", folder / "__init__.py")
    assert spec and spec.loader
    package = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = package
    spec.loader.exec_module(package)


if __name__ == "__main__":
    if __package__:
        from .cli import main
    else:
        _import_this_folder()
        from tiled_video_vae.cli import main
    raise SystemExit(main())
