"""Finding the frames of a clip that equal the one before."""

import math

import torch
from torch import Tensor

_SAMPLES_A_SIDE = 8


def repeated_frames_in(clip: Tensor) -> frozenset[int]:
    """Return the frames of [F, H, W, C] in which every value equals that of the frame before.

    A few pixels of each frame are compared first. They tell most moving frames apart, which are then not read.
    """
    if clip.is_meta:
        return frozenset()
    row_step, column_step = (math.ceil(side / _SAMPLES_A_SIDE) for side in clip.shape[1:3])
    samples = clip[:, row_step // 2 :: row_step, column_step // 2 :: column_step]
    samples_repeat = (samples[1:] == samples[:-1]).flatten(1).all(1)  # for each frame but the first
    candidates = samples_repeat.nonzero().flatten().add(1).tolist()
    return frozenset(frame for frame in candidates if torch.equal(clip[frame], clip[frame - 1]))
