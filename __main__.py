"""`python -m tiled_video_vae`."""

from .cli import main

if __name__ == "__main__":
    raise SystemExit(main())
