"""What the benchmarks share. Import it first: it makes the checkout and the tests' helpers importable."""

import importlib
import json
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
GIB, MIB = 2**30, 2**20
sys.path.insert(0, str(ROOT / "tests"))
importlib.import_module("support")
hardware = importlib.import_module("tiled_video_vae.tiling.device.hardware")


def import_comfyui(device):
    """Returns its version, or None where there is none or this Python cannot run it."""
    from support.comfyui import installations

    if not installations():
        return None
    sys.path.insert(0, str(installations()[0]))
    try:
        import comfy.cli_args

        comfy.cli_args.args.cpu = device.type in ("cpu", "meta")
        import comfy.sd
        import comfyui_version
    except ImportError:
        return None
    return comfyui_version.__version__


def stock_vae(vae, config):
    """ComfyUI's VAE with the weights of ours. `config` is the file's, for LTX."""
    import comfy.sd

    metadata = {"config": json.dumps({"vae": config})} if config else None
    return comfy.sd.VAE(sd=vae.weights.plain_tensors(), device=vae.device, dtype=vae.dtype, metadata=metadata)


def machine(device):
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{hardware.processor()} with {capability}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print("|" + "---|" * len(cells))
