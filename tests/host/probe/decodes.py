"""Ways in which other packs' nodes decode a latent. Each gives [B, F, H, W, C]."""

import copy
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import comfy.sd
import torch


def plainly(vae, z):
    return vae.decode(z)


def through_the_network(vae, z):
    return vae.process_output(vae.first_stage_model.decode(z)).movedim(1, -1)


def in_a_thread(vae, z):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(torch.inference_mode()(vae.decode), z).result()


def as_a_subclass(vae, z):
    class Brighter(comfy.sd.VAE):
        def decode(self, samples):
            return super().decode(samples) + 1

    vae = copy.copy(vae)
    vae.__class__ = Brighter
    return vae.decode(z)


def in_halves(vae, z):
    return torch.cat([vae.decode(half.clone()) for half in z.chunk(2, dim=4)], dim=3)


def in_halves_through_the_network(vae, z):
    return torch.cat([through_the_network(vae, half) for half in z.chunk(2, dim=3)], dim=2)


def through_the_layers(vae, z):
    network = vae.first_stage_model
    return torch.cat(network.decoder(network.conv2(z[:, :, :1])), dim=2).movedim(1, -1)


def as_a_preview(vae, z):
    """At each of five steps, of a sampler that has gone wrong."""
    for step in range(5):
        with suppress(Exception):
            vae.decode((z + step).index_fill(4, torch.tensor(0), torch.nan))
    return torch.zeros(1, 1, 8, 8, 3)
