"""The instruments that the other tests and the benchmarks rely on."""

from contextlib import nullcontext

import pytest
import torch
from torch.nn import functional

from tiled_video_vae.measuring.counter import Counter
from tiled_video_vae.measuring.measure import allocator_peak


def test_the_allocators_peak_sees_inside_an_operation():
    x, weight = torch.ones(1, 4, 5, 12, 12, dtype=torch.float64), torch.ones(2, 4, 3, 3, 3, dtype=torch.float64)
    with allocator_peak(x.device) as peak:
        for _ in range(3):
            functional.conv3d(x, weight)  # which copies out 108 values for each of its 300 cells
    assert 300 * (108 + 2) * 8 <= peak.size_bytes < 2 * 300 * 108 * 8


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_the_counter_counts(device, mode):
    with mode():
        kernel, host = torch.ones(4, 2, 3, 3, 3, device=device), torch.zeros(1, 4, 3, 3, 3)
        with Counter(device) as counter:
            for _ in range(2):
                x = torch.ones(1, 2, 5, 5, 5, device=device)
                y = functional.conv3d(x, kernel).relu_()
                host.copy_(y[:])
                del x, y
    assert (counter.peak_bytes, counter.live_bytes) == (4 * (250 + 108), 0)
    assert (counter.flops, counter.launches) == (2 * 2 * 108 * 54, 8)
    assert counter.transferred_bytes == (2 * 4 * 108 if device == "meta" else 0)
    assert len(counter.conv_shapes) == 1
