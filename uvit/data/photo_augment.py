"""What a loader worker does to each photograph: the large recipe's random crop, or DeiT's whole pipeline."""

import math
import random
from typing import Any

import numpy as np
import torch
from timm.data import create_transform
from torch import Tensor
from torchvision.transforms.v2 import functional as TF

from uvit.data.augment import Augmentation

CROP_ATTEMPTS = 10
PHOTO_DRAWS = 5 + 2 * CROP_ATTEMPTS  # flip, two operations, top, left, and an area and a shape for each attempt


def crop_box(height: int, width: int, draws: list[float]) -> tuple[int, int, int, int]:
    """RandomResizedCrop's (top, left, height, width): 8% to 100% of the area, sides between 3:4 and 4:3."""
    for area_draw, ratio_draw in zip(draws[2::2], draws[3::2], strict=True):
        area = height * width * (0.08 + 0.92 * area_draw)
        ratio = (4 / 3) ** (2 * ratio_draw - 1)
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < rows <= height and 0 < columns <= width:
            return int(draws[0] * (height - rows + 1)), int(draws[1] * (width - columns + 1)), rows, columns
    rows, columns = min(height, round(width * 4 / 3)), min(width, round(height * 4 / 3))
    return (height - rows) // 2, (width - columns) // 2, rows, columns


class DeitAugment:
    """timm's DeiT pipeline. It erases after normalising, so it returns normalised floats."""

    def __init__(self, settings: Augmentation, size: int, mean: Any, std: Any) -> None:
        self.transform = create_transform(
            size,
            is_training=True,
            auto_augment=f"rand-m{settings.magnitude}-mstd0.5-inc1",
            interpolation=settings.interpolation,
            re_prob=0.25,
            re_mode="pixel",
            mean=mean,
            std=std,
        )

    def __call__(self, image: Tensor, draws: np.ndarray) -> Tensor:
        # timm draws from all three global generators.
        seed = int(draws[0] * 2**32)
        random.seed(seed)
        np.random.seed(seed + 1 & 0xFFFFFFFF)
        torch.default_generator.manual_seed(seed + 2)
        return self.transform(TF.to_pil_image(image))
