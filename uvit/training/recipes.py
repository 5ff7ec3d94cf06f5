"""Recipes: everything about training that decides its result."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

from uvit.data.augment import Augmentation
from uvit.errors import require

Precision = Literal["fp32", "fp16", "bf16"]


@dataclass(frozen=True)
class Recipe:
    """AdamW with a linear warm-up and a cosine decay, both stepped at every update."""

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
    # Fields that take no part in comparisons take none in a job's id either.
    precision: Precision = field(default="fp32", compare=False)
    lr_follows_batch: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size", "lr", "schedule_epochs"):
            value = getattr(self, name)
            require(value is None or 0 < value < math.inf, f"{name} must be positive, not {value}")
        for name in ("weight_decay", "warmup_steps"):
            value = getattr(self, name)
            require(value is None or 0 <= value < math.inf, f"{name} must be zero or more, not {value}")
        require(0 <= self.dropout < 1, f"dropout must be at least 0 and below 1, not {self.dropout}")
        if self.schedule_epochs == self.epochs:
            object.__setattr__(self, "schedule_epochs", None)

    def warmup_length(self, steps_per_epoch: int) -> int:
        return round(self.warmup_epochs * steps_per_epoch) if self.warmup_steps is None else self.warmup_steps

    def rate(self, step: int, steps_per_epoch: int) -> float:
        warmup, floor = self.warmup_length(steps_per_epoch), min(self.min_lr, self.lr)
        if step < warmup:
            return self.lr * (self.warmup_start + (1 - self.warmup_start) * step / warmup)
        progress = (step - warmup) / max(1, (self.schedule_epochs or self.epochs) * steps_per_epoch - warmup)
        return floor + (self.lr - floor) * (1 + math.cos(math.pi * min(progress, 1))) / 2

    def with_epochs(self, epochs: int) -> "Recipe":
        """The same schedule, stretched or shrunk."""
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
    "toy": Recipe(
        epochs=100,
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
}
# The paper gives no transfer recipe. The rates here are placeholders for the ones that a search picks.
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


def for_dataset(recipe: Recipe, dataset: str) -> Recipe:
    """Digits must not be mirrored: SVHN gets only a crop (appendix B.1), and the 8 px digits nothing."""
    padding = {"svhn": 2, "digits": 0}.get(dataset)
    if padding is None or not recipe.augmentation.padding:
        return recipe
    return replace(recipe, augmentation=Augmentation(padding=padding))
