"""A change to the weights is used, or is an error, however small it is and however it was made."""

import copy
import random

import pytest
import torch
from torch.autograd import forward_ad

import tiled_video_vae as tvv
from support.models import distance, latent, preparing_for_free, small_vae
from support.references import diffusers_model
from tiled_video_vae.vae.weights import checksum

CHANGES = {
    "one value": lambda weight, rng: weight.data[tuple(map(rng.randrange, weight.shape))].add_(3),
    "in place": lambda weight, _: weight.detach().mul_(0.5),
    "negated": lambda weight, _: weight.data.neg_(),
    "mirrored": lambda weight, _: weight.data.copy_(weight.flip(-1)),
    "through NumPy": lambda weight, _: weight.detach().numpy().fill(0.01),
    "swapped": lambda weight, _: setattr(weight, "data", weight.data * 2),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_the_checksum_sees_any_one_bit_any_swap_and_any_common_factor(dtype):
    rng = random.Random(0)
    for _ in range(40):
        count = rng.choice([2, 7, 1021, 2042, 4084, 50_001])
        values = torch.randn(count + 3).to(dtype)[rng.randrange(4) :][:count]  # at any place in its storage
        before = checksum([values])
        assert checksum([values]) == before
        first, second = rng.sample(range(count), 2)
        for change in "bit", "swap", "negate", "double":
            original = values.clone()
            if change == "bit":
                values.view(torch.uint8)[rng.randrange(values.nbytes)] ^= 1 << rng.randrange(8)
            elif change == "swap":
                values[[first, second]] = values[[second, first]]
            else:
                values.mul_(-1 if change == "negate" else 2)
            assert checksum([values]) != before or (change == "swap" and torch.equal(values, original))
            values.copy_(original)


def filters_of(module, half):
    return [
        weight for name, weight in module.named_parameters() if name.startswith(half) and weight.shape[-3:] == (3, 3, 3)
    ]


@preparing_for_free()
@pytest.mark.parametrize("change", [*CHANGES, "load_state_dict"])
def test_prepared_weights_follow_every_change(change):
    vae, twin = (copy.deepcopy(small_vae("wan2.1", torch.float32, divisor=6)) for _ in range(2))
    z = latent(vae, 3, 4, 4)
    before = vae.decode(z)
    assert vae.weights.prepared.held_bytes
    for each in vae, twin:
        if change == "load_state_dict":
            each.weights.load_state_dict({name: value * 0.9 for name, value in each.weights.state_dict().items()})
        else:
            rng = random.Random(0)
            for weight in filters_of(each.weights, "decoder"):
                CHANGES[change](weight, rng)
    after = vae.decode(z)
    assert torch.equal(after, twin.decode(z)) and distance(after, before) > 1e-3


@pytest.mark.parametrize("route", ["loaded", "diffusers"])
@pytest.mark.parametrize("change", ["one value", "in place", "negated", "through NumPy"])
def test_a_change_before_the_backward_pass_is_autograds_error(route, change):
    vae = copy.deepcopy(small_vae("wan2.1", torch.float32))
    z = latent(vae, 2, 2, 2).requires_grad_()
    module = vae.weights if route == "loaded" else diffusers_model("wan2.1", 16).requires_grad_(False)
    tiled = route == "loaded" or tvv.for_diffusers(module)

    def loss():
        return (vae.decode(z, differentiable=True) if route == "loaded" else tiled.decode(z).sample).square().sum()

    harmless, spoilt, rng = loss(), loss(), random.Random(0)
    CHANGES[change](rng.choice(filters_of(module, "encoder")), rng)  # a decode does not use it
    harmless.backward()
    CHANGES[change](rng.choice(filters_of(module, "decoder")), rng)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        spoilt.backward()
    assert z.grad.abs().max() > 0


def test_forward_mode_is_refused_and_no_tangent_is_lost_in_silence():
    vae = small_vae("wan2.1", torch.float32)
    tiled = tvv.for_diffusers(diffusers_model("wan2.1", 16).requires_grad_(False))
    z = latent(vae, 1, 2, 2)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(z, torch.ones_like(z))
        for call in lambda: vae.decode(dual, differentiable=True), lambda: tiled.decode(dual):
            with pytest.raises(NotImplementedError, match="forward-mode"):
                call()
        with pytest.warns(tvv.TiledVAEWarning, match="none flows"):
            vae.decode(dual)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda values: vae.decode(values, differentiable=True), (z,), (z,))
