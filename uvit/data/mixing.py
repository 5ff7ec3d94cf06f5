"""MixUp and CutMix. Each global batch gets one of them; positions 2k and 2k + 1 of the batch are partners."""

import math

import torch
from scipy.special import betaincinv
from torch import Tensor

from uvit.data.augment import Augmentation
from uvit.data.randomness import Stream, uniforms


def mix(images: Tensor, labels: Tensor, settings: Augmentation, seed: int, step: int) -> tuple[Tensor, Tensor, float]:
    """Mix a part of a batch that starts at an even position.

    Returns the images, the partners' labels, and the share of each image that is its own.
    """
    if not (settings.mixup or settings.cutmix):
        return images, labels, 1.0
    switch, quantile, centre_y, centre_x = uniforms(seed, Stream.MIX, step, count=4)[0]
    cut = settings.cutmix and (switch < 0.5 or not settings.mixup)
    alpha = settings.cutmix if cut else settings.mixup
    own = float(betaincinv(alpha, alpha, quantile))
    # The last image of an odd batch is its own partner.
    partners = (torch.arange(len(images), device=images.device) ^ 1).clamp(max=len(images) - 1)
    if not cut:
        return torch.lerp(images[partners], images, own), labels[partners], own
    size = images.shape[-1]
    half = int(0.5 * math.sqrt(1 - own) * size)
    rows, columns = (slice(max(int(at * size) - half, 0), int(at * size) + half) for at in (centre_y, centre_x))
    patch = images[:, :, rows, columns][partners]
    images = images.clone()
    images[:, :, rows, columns] = patch
    return images, labels[partners], 1 - patch.shape[-2] * patch.shape[-1] / size**2
