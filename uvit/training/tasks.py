"""What differs between the things that the one loop can train: their batches and their loss."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from uvit.data.augment import to_device
from uvit.data.feed import Batch, Feed, epoch_order, share_of
from uvit.data.mixing import mix
from uvit.data.randomness import Stream, uniforms
from uvit.data.text import Text
from uvit.system.errors import require
from uvit.training.recipes import Recipe

MOST_EVALUATION_WINDOWS = 4096


class Task(ABC):
    examples: int  # in an epoch
    evaluated: int  # examples in the evaluation set
    tokens = 1  # in an example

    @abstractmethod
    def training(self, seed: int, epoch: int, batch_size: int, parts: list[np.ndarray]) -> Iterator[Batch]:
        """One batch for each array of positions in the epoch."""

    @abstractmethod
    def evaluation(self, batch_size: int, rank: int = 0, ranks: int = 1) -> Iterator[Batch]:
        """This rank's share of the evaluation set."""

    def even_batch(self, most: int, ranks: int) -> int:
        """The size that cuts the evaluation set most evenly, since each size is compiled anew."""
        share = math.ceil(self.evaluated / ranks)
        return math.ceil(share / math.ceil(share / most))

    def loss(self, model: torch.nn.Module, batch: Batch, seed: int, step: int) -> Tensor:
        """Summed over the batch's examples."""
        inputs, labels = batch
        summed = F.cross_entropy(model(inputs).float().flatten(0, -2), labels.flatten(), reduction="sum")
        return summed / labels[0].numel()


class Images(Task):
    def __init__(self, feed: Feed, recipe: Recipe, tokens: int) -> None:
        self.feed = feed
        self.recipe = recipe
        self.tokens = tokens
        self.examples = len(feed.data.train)
        self.evaluated = len(feed.data.test)

    def training(self, seed: int, epoch: int, batch_size: int, parts: list[np.ndarray]) -> Iterator[Batch]:
        return self.feed.training(seed, epoch, batch_size, parts)

    def evaluation(self, batch_size: int, rank: int = 0, ranks: int = 1) -> Iterator[Batch]:
        return self.feed.plain(self.feed.data.test, batch_size, rank, ranks)

    def loss(self, model: torch.nn.Module, batch: Batch, seed: int, step: int) -> Tensor:
        images, partners, own = mix(*batch, self.recipe.augmentation, seed, step)
        logits = model(images).float()
        against = partial(F.cross_entropy, logits, reduction="sum", label_smoothing=self.recipe.label_smoothing)
        return against(batch[1]) if own == 1 else own * against(batch[1]) + (1 - own) * against(partners)


class Features(Task):
    """Frozen features, standardised so that a linear probe converges in a short schedule whatever their scale."""

    def __init__(self, train: Batch, test: Batch) -> None:
        mean, std = train[0].mean(0), train[0].std(0).nan_to_num() + 1e-6
        self.mean, self.std = mean, std
        self.train, self.test = (((features - mean) / std, labels) for features, labels in (train, test))
        self.examples = len(train[1])
        self.evaluated = len(test[1])

    def training(self, seed: int, epoch: int, batch_size: int, parts: list[np.ndarray]) -> Iterator[Batch]:
        features, labels = self.train
        order = epoch_order(self.examples, batch_size, seed, epoch)
        return ((features[rows], labels[rows]) for rows in (to_device(order[part], labels.device) for part in parts))

    def evaluation(self, batch_size: int, rank: int = 0, ranks: int = 1) -> Iterator[Batch]:
        features, labels = self.test
        return ((features[part], labels[part]) for part in share_of(len(labels), batch_size, rank, ranks))


class Characters(Task):
    """Predict each next character of a window. Training windows lie anywhere; evaluation windows do not overlap."""

    def __init__(self, text: Text, recipe: Recipe, context: int, device: torch.device) -> None:
        require(
            min(len(text.train), len(text.test)) > context, f"Each part of the text needs over {context} characters"
        )
        self.train = text.train.to(device)
        self.test = text.test.to(device)
        self.tokens = context
        self.examples = (recipe.epoch_steps or 1) * recipe.batch_size
        starts = np.arange(0, len(self.test) - context, context)
        self.starts = starts[:: math.ceil(len(starts) / MOST_EVALUATION_WINDOWS)]
        self.evaluated = len(self.starts)

    def _windows(self, text: Tensor, starts: np.ndarray) -> Batch:
        windows = text[to_device(starts[:, None] + np.arange(self.tokens + 1), text.device)].long()
        return windows[:, :-1], windows[:, 1:]

    def training(self, seed: int, epoch: int, batch_size: int, parts: list[np.ndarray]) -> Iterator[Batch]:
        for part in parts:
            draws = uniforms(seed, Stream.ORDER, epoch, part, count=1)[:, 0]
            yield self._windows(self.train, (draws * (len(self.train) - self.tokens)).astype(int))

    def evaluation(self, batch_size: int, rank: int = 0, ranks: int = 1) -> Iterator[Batch]:
        parts = share_of(self.evaluated, batch_size, rank, ranks)
        return (self._windows(self.test, self.starts[part]) for part in parts)
