"""The example workflows, and stand-ins for the files that they name."""

import json

import torch

from support import ROOT
from tiled_video_vae.demo import DEMO_VAE
from tiled_video_vae.demo.shapes import moving_shapes
from tiled_video_vae.media.video_writer import write_video

FOLDER = ROOT / "example_workflows"
EXAMPLES = sorted(path.stem for path in FOLDER.glob("api/*.json"))
MODEL_FOLDERS = {
    "unet_name": "diffusion_models",
    "clip_name": "text_encoders",
    "text_encoder": "text_encoders",
    "ckpt_name": "checkpoints",
    "lora_name": "loras",
    "vae_name": "vae",
}


def workflow(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def api_twin(name):
    return json.loads((FOLDER / "api" / f"{name}.json").read_text())


def add_placeholders(base):
    """Empty model files, and a real picture and video."""
    from PIL import Image

    for name in EXAMPLES:
        for entry in api_twin(name).values():
            for key in entry["inputs"].keys() & MODEL_FOLDERS.keys():
                path = base / "models" / MODEL_FOLDERS[key] / entry["inputs"][key]
                if path.name != DEMO_VAE.name:
                    path.parent.mkdir(exist_ok=True)
                    path.touch()
    clip = moving_shapes(14, 96, 128, seed=7).movedim(0, 3)
    write_video(base / "input" / "clip.mp4", [clip], 16)
    Image.fromarray((clip[0] * 127.5 + 127.5).to(torch.uint8).contiguous().numpy()).save(base / "input" / "example.png")
