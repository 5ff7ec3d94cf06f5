"""Padded crop, flip and RandAugment for many images at once, on their device, with parameters drawn per image."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2 import functional as TF


@dataclass(frozen=True)
class Augmentation:
    """`crop` chooses the pipeline: "padded" holds the set in memory; "resized" and "deit" decode as they go."""

    crop: Literal["padded", "resized", "deit"] = "padded"
    padding: int = 0
    flip: bool = False
    magnitude: int = 0  # of RandAugment, on torchvision's scale to 30 ("deit": timm's to 10); 0 turns it off
    mixup: float = 0.0
    cutmix: float = 0.0
    repeats: int = 1
    crop_pct: float = 1.0
    interpolation: str = "bilinear"


def _affine(image: Tensor, translate: tuple[int, int] = (0, 0), shear: tuple[float, float] = (0, 0)) -> Tensor:
    degrees = [math.degrees(math.atan(slope)) for slope in shear]
    return TF.affine(image, 0.0, list(translate), 1.0, degrees, center=[0, 0] if any(shear) else None)


def _shift(image: Tensor, strength: float) -> int:
    return int(strength * 150 / 331 * image.shape[-1])


def _sharpen(images: Tensor, strength: float) -> Tensor:
    """torchvision's adjust_sharpness, without the kernel that it copies to the device at every call."""
    result = images.float()
    inner = result[..., 1:-1, 1:-1]
    if inner.numel():
        rows = result[..., :-2, :] + result[..., 1:-1, :] + result[..., 2:, :]  # avg_pool2d is slow on a CPU
        smooth = (rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:] + 4 * inner).div_(13).round_()
        inner.add_(smooth.sub_(inner), alpha=1 - (1 + 0.9 * strength)).clamp_(0, 255)
    return result.to(torch.uint8)


def _solarize(images: Tensor, strength: float) -> Tensor:
    """torchvision's solarize, without torch.where, which is slow on a CPU's bytes."""
    is_bright = images >= math.ceil(255 * (1 - abs(strength)))
    return images ^ is_bright.view(torch.uint8) * 255


# torchvision's RandAugment, in its order, for square uint8 images. The strength is ± magnitude / 30.
MOVES: dict[str, Callable[[Tensor, float], Tensor]] = {
    "ShearX": lambda image, strength: _affine(image, shear=(0.3 * strength, 0)),
    "ShearY": lambda image, strength: _affine(image, shear=(0, 0.3 * strength)),
    "TranslateX": lambda image, strength: _affine(image, translate=(_shift(image, strength), 0)),
    "TranslateY": lambda image, strength: _affine(image, translate=(0, _shift(image, strength))),
    "Rotate": lambda image, strength: TF.rotate(image, 30 * strength),
}
OPERATIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "Identity": lambda image, _: image,
    **MOVES,
    "Brightness": lambda image, strength: TF.adjust_brightness(image, 1 + 0.9 * strength),
    "Color": lambda image, strength: TF.adjust_saturation(image, 1 + 0.9 * strength),
    "Contrast": lambda image, strength: TF.adjust_contrast(image, 1 + 0.9 * strength),
    "Sharpness": _sharpen,
    "Posterize": lambda image, strength: TF.posterize(image, round(8 - 4 * abs(strength))),
    "Solarize": _solarize,
    "AutoContrast": lambda image, _: TF.autocontrast(image),
    "Equalize": lambda image, _: TF.equalize(image),
}
DRAWS = 5  # for each image: top, left, flip, and two operations with their signs


@cache
def _sources(move: str, strength: float, size: int, device: torch.device) -> Tensor:
    """Which pixel a move brings to each place, counting from 1; 0 is black. Found by moving the pixels' numbers."""
    numbers = torch.arange(1.0, size * size + 1).view(1, size, size)
    return to_device(MOVES[move](numbers, strength).flatten().long().numpy(), device)


def apply_operation(images: Tensor, choice: int, magnitude: int) -> Tensor:
    """`choice` counts operations and signs together, from 0 to 27."""
    name = list(OPERATIONS)[choice // 2]
    strength = magnitude / 30 * (-1) ** choice
    if name not in MOVES:
        return OPERATIONS[name](images, strength)
    sources = _sources(name, strength, images.shape[-1], images.device)
    planes = F.pad(images.flatten(-2), (1, 0))
    return planes.gather(-1, sources.expand(*planes.shape[:-1], -1)).view(images.shape)


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """A copy that does not make the host wait for a GPU."""
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def _pick(windows: Tensor, top: Tensor, left: Tensor) -> Tensor:
    """One window of each image. On a CPU, numpy's indexing copies whole rows where torch's copies single bytes."""
    if windows.is_cpu:
        return torch.from_numpy(windows.numpy()[np.arange(len(windows)), :, top.numpy(), left.numpy()])
    return windows[torch.arange(len(windows), device=windows.device), :, top, left]


def _put(images: Tensor, indices: Tensor, changed: Tensor) -> None:
    if images.is_cpu:
        images.numpy()[indices.numpy()] = changed.numpy()
    else:
        images.index_copy_(0, indices, changed)


def augment_chunk(images: Tensor, draws: np.ndarray, settings: Augmentation) -> Tensor:
    """Augment (N, 3, S, S) uint8. Image i depends on row i of `draws` alone, however the chunk was cut."""
    size = images.shape[-1]
    padding = settings.padding
    device = images.device
    top, left = to_device((draws[:, :2].T * (2 * padding + 1)).astype(np.int64), device)
    windows = TF.pad(images, [padding]).unfold(2, size, 1).unfold(3, size, 1)
    images = _pick(windows, top, left)
    if settings.flip:
        flipped = to_device(np.flatnonzero(draws[:, 2] < 0.5), device)
        _put(images, flipped, images.index_select(0, flipped).flip(-1))
    for choices in (draws[:, 3:].T * 2 * len(OPERATIONS)).astype(int) if settings.magnitude else ():
        for choice in np.unique(choices).tolist():
            group = to_device(np.flatnonzero(choices == choice), device)
            _put(images, group, apply_operation(images.index_select(0, group), choice, settings.magnitude))
    return images
