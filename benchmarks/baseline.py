"""The training loop that people write by default: timm, per-image torchvision transforms, a DataLoader, eager AdamW."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from timm.layers import Attention
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms as T

NORMALISE = [T.ToTensor(), T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
TOY = T.Compose([T.RandomCrop(32, padding=4), T.RandomHorizontalFlip(), T.RandAugment(), *NORMALISE])
PHOTO = T.Compose([T.RandomResizedCrop(224), T.RandomHorizontalFlip(), T.RandAugment(), *NORMALISE])


class Block(nn.Module):
    def __init__(self, dim: int, num_heads: int, proj_drop: float, act_layer: Any, **_: Any) -> None:
        super().__init__()
        self.norm, self.act = nn.LayerNorm(dim, eps=1e-6), act_layer()
        self.attn = Attention(dim, num_heads, qkv_bias=True, proj_drop=proj_drop)

    def forward(self, x: Tensor) -> Tensor:
        attn = self.attn
        q, k, v = attn.qkv(self.norm(x)).unflatten(-1, (3, attn.num_heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, self.act(v)).transpose(1, 2).flatten(2)
        return x + attn.proj_drop(attn.proj(mixed))


def toy_model(arch: str) -> nn.Module:
    shape = {"img_size": 32, "patch_size": 4, "embed_dim": 128, "depth": 6, "num_heads": 4}
    activation = nn.GELU if arch == "uvit" else nn.Identity
    model = VisionTransformer(**shape, block_fn=Block, act_layer=activation, pos_drop_rate=0.1, proj_drop_rate=0.1)
    model.head = nn.Sequential(nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 10))
    return model


class Arrays(Dataset):
    """As torchvision's CIFAR10 serves its images."""

    def __init__(self, pixels: np.ndarray, labels: list[int]) -> None:
        self.pixels, self.labels = pixels, labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return TOY(Image.fromarray(self.pixels[index])), self.labels[index]


def batches(dataset: Dataset, workers: int, pin: bool = False) -> Iterator[tuple[Tensor, Tensor]]:
    while True:
        yield from DataLoader(dataset, 128, shuffle=True, num_workers=workers, drop_last=True, pin_memory=pin)


def step(model: nn.Module, optimizer: torch.optim.Optimizer, images: Tensor, labels: Tensor) -> None:
    optimizer.zero_grad()
    loss = F.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    loss.item()


def photo_batch(files: list[Path]) -> Tensor:
    return torch.stack([PHOTO(Image.open(file).convert("RGB")) for file in files])
