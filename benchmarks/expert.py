"""The loop that an expert would write: data on the device, batched augmentation, fused AdamW, and torch.compile with
CUDA graphs. The model is the baseline's. The augmentation is the library's, which is the quickest that we know."""

from collections.abc import Iterator

import baseline
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from uvit.data.augment import DRAWS, augment_chunk
from uvit.data.feed import normalise
from uvit.training.recipes import RECIPES

STATISTICS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def batches(data: baseline.Arrays, device: torch.device, together: int) -> Iterator[tuple[Tensor, Tensor]]:
    """`together` batches are augmented at once."""
    pixels = torch.from_numpy(data.pixels).permute(0, 3, 1, 2).contiguous().to(device)
    labels = torch.tensor(data.labels, device=device)
    while True:
        rows = torch.randperm(len(labels), device=device)[: 128 * together]
        images = augment_chunk(pixels[rows], np.random.rand(len(rows), DRAWS), RECIPES["toy"].augmentation)
        yield from zip(normalise(images, STATISTICS).split(128), labels[rows].split(128), strict=True)


class Training:
    def __init__(self, arch: str, device: torch.device) -> None:
        self.model = baseline.toy_model(arch).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 5e-4, weight_decay=1e-3, fused=True)
        self.loss = torch.compile(self._loss, mode="reduce-overhead" if device.type == "cuda" else "default")

    def _loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.model(images), labels)

    def step(self, images: Tensor, labels: Tensor) -> None:
        torch.compiler.cudagraph_mark_step_begin()
        self.loss(images, labels).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
