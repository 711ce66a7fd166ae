"""The example workflows, and stand-ins for the files that they name."""

import json

import torch

from support import ROOT
from support.files import write_video
from support.server import Link, node, prompt_for
from tiled_video_vae import write_latent
from tiled_video_vae.demo import DEMO_VAE
from tiled_video_vae.demo.shapes import moving_shapes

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
# By example number:
SMALL_VAES = {
    0: "wan2.2",
    2: "wan2.1",
    3: "wan2.2",
    4: "ltx2.3",
    5: "ltx0.9.5",
    6: "wan2.1",
    8: "ltx2.5-diffusion",
    10: "wan2.2",
    11: "wan2.1",
    12: "wan2.1",
}


def number(name):
    return int(name.split("_")[0])


def workflow(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def api_twin(name):
    return json.loads((FOLDER / "api" / f"{name}.json").read_text())


def add_placeholders(base):
    """Empty model files, and a real picture, video and latent."""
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
    write_latent(base / "input" / "example.latent", torch.zeros(1, 16, 3, 8, 8))
    Image.fromarray((clip[0] * 127.5 + 127.5).to(torch.uint8).contiguous().numpy()).save(base / "input" / "example.png")


def vae_part(server, name):
    """The twin at a small size, with a narrow VAE, and with every sampler passing its latent straight on."""
    prompt, stand_ins = api_twin(name), {}
    small = node("TiledVideoVAELoader", vae_name=f"{SMALL_VAES[number(name)]}.safetensors")
    for key, entry in prompt.items():
        kind, inputs = entry["class_type"], entry["inputs"]
        inputs |= {side: size for side, size in {"width": 64, "height": 64, "length": 9}.items() if inputs.get(side)}
        if "latent_image" in inputs:
            stand_ins[key] = inputs["latent_image"]
        elif kind in ("VAELoader", "TiledVideoVAELoader", "CheckpointLoaderSimple"):
            stand_ins[key] = small
        elif kind == "CLIPTextEncode":
            stand_ins[key] = server.given([[torch.zeros(1, 4, 8), {}]])
        elif kind == "LTXVEmptyLatentAudio":
            stand_ins[key] = server.given({"samples": torch.zeros(1, 8, 9, 16)})
        elif kind == "LTXVAudioVAEDecode":
            stand_ins[key] = server.given({"waveform": torch.zeros(1, 2, 9000), "sample_rate": 24000})
    for entry in prompt.values():
        for input_name, value in entry["inputs"].items():
            while isinstance(value, list) and value[0] in stand_ins:
                value = stand_ins[value[0]]
            entry["inputs"][input_name] = [value.key, 0] if isinstance(value, Link) else value
    return prompt | prompt_for(*(link for link in stand_ins.values() if isinstance(link, Link)))
