"""Train the demo VAE: the Wan 2.1 layout at a twelfth of its width, on generated moving shapes.

python scripts/train_demo_vae.py --minutes 30
"""

import argparse
import itertools
import re
import sys
import time
from pathlib import Path

import torch
from diffusers import AutoencoderKLWan
from safetensors.torch import save_file

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import support  # noqa: F401
from tiled_video_vae.demo import DEMO_VAE
from tiled_video_vae.demo.shapes import moving_shapes, psnr_db
from tiled_video_vae.vae.files.naming import vae_names

HELD_OUT_SEEDS = range(8)  # training clips start after these
CLIP_SIZES = [(6, 5, 32, 32), (4, 9, 32, 32), (3, 5, 48, 48), (2, 13, 32, 40)]  # batch, frames, height, width


def reconstruct(model: AutoencoderKLWan, clips: torch.Tensor) -> torch.Tensor:
    return model.decode(model.encode(clips).latent_dist.mode()).sample


@torch.no_grad()
def start_near_linear(model: AutoencoderKLWan) -> None:
    """Start each layer as a rotation of channels. Random kernels scramble the picture, and training then stalls."""
    for name, parameter in model.named_parameters():
        if name.endswith(("bias", "conv2.weight", "proj.weight")):
            parameter.zero_()
        elif name.endswith("weight") and not re.search(r"\.(conv1|to_qkv)\.", name):
            parameter.mul_(0.2)
            centre = parameter[..., parameter.shape[-2] // 2, parameter.shape[-1] // 2]
            now = centre[..., -1] if centre.ndim == 3 else centre
            rotation = torch.nn.init.orthogonal_(torch.empty(now.shape))
            now += torch.eye(now.shape[1]).repeat(len(now) // now.shape[1], 1) if "time_conv" in name else rotation
    # Something constant for the two heads' norms to divide by, or they would erase brightness.
    model.encoder.conv_in.bias.normal_(0, 0.3)
    model.decoder.conv_in.bias.normal_(0, 0.3)
    model.decoder.conv_out.weight.mul_(0.3)


def train(model: AutoencoderKLWan, seconds: float) -> None:
    # Muon takes matrices, so it is given flat views that share the kernels' storage.
    kernels = [p for name, p in model.named_parameters() if name.endswith("weight")]
    flat = [torch.nn.Parameter(p.data.view(len(p), -1)) for p in kernels]
    others = [p for name, p in model.named_parameters() if not name.endswith("weight")]
    optimisers = [torch.optim.Muon(flat, weight_decay=0.01), torch.optim.Adam(others)]
    seeds = itertools.count(len(HELD_OUT_SEEDS))
    start = time.monotonic()
    for step, (batch, *size) in enumerate(itertools.cycle(CLIP_SIZES)):
        remaining = 1 - (time.monotonic() - start) / seconds
        if remaining <= 0:
            return
        clips = torch.stack([moving_shapes(*size, next(seeds)) for _ in range(batch)])
        error = reconstruct(model, clips) - clips
        model.zero_grad()
        (error.square().mean() + 0.1 * error.abs().mean()).backward()
        for view, kernel in zip(flat, kernels, strict=True):
            view.grad = kernel.grad.reshape(view.shape)
        for optimiser, peak_rate in zip(optimisers, (0.008, 0.003), strict=True):
            optimiser.param_groups[0]["lr"] = peak_rate * min((step + 1) / 30, remaining)
            optimiser.step()
        if step % 100 == 0:
            print(f"step {step}: {psnr_db(error):.1f} dB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--output", default=str(DEMO_VAE))
    args = parser.parse_args()

    torch.manual_seed(0)
    model = AutoencoderKLWan(base_dim=8)
    start_near_linear(model)
    train(model, args.minutes * 60)
    state = model.state_dict()
    save_file({original: state[stored].half() for original, stored in vae_names(state).items()}, args.output)
    with torch.no_grad():
        clips = torch.stack([moving_shapes(17, 128, 192, seed) for seed in HELD_OUT_SEEDS])
        print(f"held-out PSNR: {psnr_db(reconstruct(model, clips) - clips):.1f} dB")


if __name__ == "__main__":
    main()
