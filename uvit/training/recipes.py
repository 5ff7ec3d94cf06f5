"""Recipes: everything about training that decides its result."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

from uvit.data.augment import Augmentation
from uvit.system.errors import require, require_within

Precision = Literal["fp32", "fp16", "bf16"]


@dataclass(frozen=True)
class Recipe:
    """AdamW or Muon, with a linear warm-up and a cosine decay, both stepped at every update."""

    epochs: int
    batch_size: int  # global
    lr: float  # the peak
    weight_decay: float
    augmentation: Augmentation = field(default_factory=Augmentation)
    warmup_epochs: float = 0
    warmup_steps: int | None = None  # takes the place of warmup_epochs
    warmup_start: float = 0.0  # as a share of the peak
    min_lr: float = 0.0
    schedule_epochs: float | None = None  # where the cosine ends, if not with training
    decay_all: bool = True  # otherwise biases, norms, tokens and positions are spared
    clip_norm: float | None = None
    dropout: float = 0.0
    drop_path: float = 0.0
    label_smoothing: float = 0.0
    normalisation: Literal["dataset", "imagenet"] = "dataset"
    optimizer: Literal["muon"] | None = None  # None is AdamW
    split_qkv: Literal[True] | None = None  # Muon orthogonalises W_Q, W_K and W_V apart
    epoch_steps: int | None = None  # for text, whose windows are drawn at random
    # Fields that take no part in comparisons take none in a job's id either.
    precision: Precision = field(default="fp32", compare=False)
    lr_follows_batch: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        require_within("epochs", self.epochs, 1, 100_000)
        require_within("batch_size", self.batch_size, 1, 2**20)
        require_within("schedule_epochs", self.schedule_epochs, 0.001, 100_000)
        require_within("warmup_epochs", self.warmup_epochs, 0, 100_000)
        require_within("warmup_steps", self.warmup_steps, 0, 10**9)
        require_within("weight_decay", self.weight_decay, 0, 1000)
        require_within("dropout", self.dropout, 0, 0.99)
        require(0 < self.lr < math.inf, f"lr must be positive, not {self.lr}")
        require(self.optimizer or not self.split_qkv, "split_qkv is a setting of Muon, and the optimiser is AdamW")
        if self.schedule_epochs == self.epochs:
            object.__setattr__(self, "schedule_epochs", None)

    def warmup_length(self, steps_per_epoch: int) -> int:
        return round(self.warmup_epochs * steps_per_epoch) if self.warmup_steps is None else self.warmup_steps

    def rate(self, step: int, steps_per_epoch: int) -> float:
        warmup = self.warmup_length(steps_per_epoch)
        floor = min(self.min_lr, self.lr)
        if step < warmup:
            return self.lr * (self.warmup_start + (1 - self.warmup_start) * step / warmup)
        progress = (step - warmup) / max(1, (self.schedule_epochs or self.epochs) * steps_per_epoch - warmup)
        return floor + (self.lr - floor) * (1 + math.cos(math.pi * min(progress, 1))) / 2

    def with_epochs(self, epochs: int) -> "Recipe":
        """The same schedule, stretched or shrunk."""
        require_within("epochs", epochs, 1, 100_000)
        scale = epochs / self.epochs
        return replace(
            self,
            epochs=epochs,
            warmup_epochs=self.warmup_epochs * scale,
            warmup_steps=self.warmup_steps and round(self.warmup_steps * scale),
            schedule_epochs=self.schedule_epochs and self.schedule_epochs * scale,
        )

    def with_batch_size(self, batch_size: int) -> "Recipe":
        lr = self.lr * batch_size / self.batch_size if self.lr_follows_batch else self.lr
        return replace(self, batch_size=batch_size, lr=lr)


RECIPES = {
    # Appendix B.1 says both 100 epochs and 10 + 190. The paper's scores need the 200.
    "toy": Recipe(
        epochs=200,
        batch_size=128,
        lr=5e-4,
        weight_decay=1e-3,
        augmentation=Augmentation(padding=4, flip=True, magnitude=9),
        warmup_epochs=10,
        warmup_start=0.1,
        min_lr=1e-5,
        dropout=0.1,
    ),
    "large": Recipe(
        epochs=300,
        batch_size=4096,
        lr=3e-3,
        weight_decay=0.3,
        augmentation=Augmentation("resized", flip=True, magnitude=9, mixup=1.0, cutmix=1.0, crop_pct=0.875),
        warmup_steps=10_000,
        clip_norm=1.0,
        normalisation="imagenet",
        precision="fp16",
        lr_follows_batch=True,
    ),
    "deit": Recipe(
        epochs=300,
        batch_size=1024,
        lr=1e-3,
        weight_decay=0.05,
        augmentation=Augmentation(
            "deit", flip=True, magnitude=9, mixup=0.8, cutmix=1.0, repeats=3, crop_pct=0.875, interpolation="bicubic"
        ),
        warmup_epochs=5,
        warmup_start=1e-3,
        min_lr=1e-5,
        decay_all=False,
        drop_path=0.1,
        label_smoothing=0.1,
        normalisation="imagenet",
        precision="fp16",
        lr_follows_batch=True,
    ),
    "demo": Recipe(epochs=12, batch_size=64, lr=4e-3, weight_decay=0.05, warmup_epochs=2, clip_norm=1.0),
    # The schedule of nanoGPT's character-level Shakespeare on a CPU: 2,000 steps of 12 windows.
    "text": Recipe(
        epochs=5,
        epoch_steps=400,
        batch_size=12,
        lr=1e-3,
        weight_decay=0.1,
        warmup_steps=100,
        min_lr=1e-4,
        decay_all=False,
        clip_norm=1.0,
    ),
}
# The paper gives no transfer recipe. The rates here are placeholders for the ones that a sweep picks.
TRANSFER_RECIPES = {
    "probe": Recipe(epochs=50, batch_size=256, lr=1e-2, weight_decay=0.0),
    "finetune": Recipe(
        epochs=20,
        batch_size=128,
        lr=1e-4,
        weight_decay=0.05,
        augmentation=Augmentation(padding=4, flip=True),
        warmup_epochs=2,
        clip_norm=1.0,
    ),
}
