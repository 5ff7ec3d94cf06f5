"""From a data set to batches on the device.

An image's pixels are a function of (seed, epoch, position in the epoch), so they do not depend on the model or on
the numbers of workers, ranks and accumulation steps.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from uvit.data.augment import DRAWS, Augmentation, augment_chunk, to_device
from uvit.data.images import Crop, centre_square
from uvit.data.photo_augment import PHOTO_DRAWS, DeitAugment, crop_box
from uvit.data.randomness import Stream, permutation, uniforms
from uvit.data.splits import Data, Split, Subset
from uvit.system.errors import UvitError, raising, require
from uvit.system.resources import require_memory, worker_context

Batch = tuple[Tensor, Tensor]
Statistics = tuple[Sequence[float], Sequence[float]]
Item = tuple[str, np.ndarray, np.ndarray | None]  # "train" or "test", some of its images, and their random draws
CHUNK_PIXELS = 2**22  # augmented at once: 4,096 images of 32 px
GPU_CHUNK_PIXELS = 2**25  # a chunk costs a GPU about the same whatever its size


def epoch_order(images: int, batch_size: int, seed: int, epoch: int, repeats: int = 1) -> np.ndarray:
    """The index of the image at each position of an epoch. The few images past the last whole batch sit it out."""
    order = permutation(seed, Stream.ORDER, epoch, size=images)
    steps = images // batch_size
    distinct = math.ceil(batch_size / repeats)
    return np.tile(order[: steps * distinct].reshape(steps, distinct), repeats)[:, :batch_size].ravel()


def share_of(count: int, batch_size: int, rank: int, ranks: int) -> list[slice]:
    """This rank's batches of `count` examples, in order. None is padded in or left out."""
    first, last = (each * (count // ranks) + min(each, count % ranks) for each in (rank, rank + 1))
    return [slice(start, min(start + batch_size, last)) for start in range(first, last, batch_size)]


@cache
def _on_device(numbers: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.from_numpy(np.array(numbers, np.float32) * 255).to(device)[:, None, None]


def normalise(images: Tensor, statistics: Statistics) -> Tensor:
    mean, std = (_on_device(tuple(numbers), images.device) for numbers in statistics)
    return images.to(torch.float32, memory_format=torch.contiguous_format).sub_(mean).div_(std)


@dataclass(frozen=True)
class _Images:
    """A split, equal to any other of the same rows of the same unchanged files."""

    split: Split = field(compare=False)
    content: Any


@lru_cache(maxsize=4)
def _decode_all(images: _Images, side: int, device: torch.device) -> Tensor:
    """Kept, since a process runs many jobs on one data set."""
    pixels = torch.empty(len(images.split), 3, side, side, dtype=torch.uint8)
    for index in range(len(pixels)):
        pixels[index] = centre_square(images.split.image(index), side)
    return pixels.to(device)


def _pixels(split: Split, side: int, device: torch.device) -> Tensor:
    if isinstance(split, Subset) and isinstance(split.whole, Subset):  # a validation split, or the rest
        return _pixels(split.whole, side, device)[split.indices]
    content = (split.whole.state, split.indices.tobytes()) if isinstance(split, Subset) and split.whole.state else split
    return _decode_all(_Images(split, content), side, device)


class _Decoding(Dataset):
    """One item is one micro-batch."""

    def __init__(self, data: Data, settings: Augmentation, size: int, statistics: Statistics) -> None:
        self.splits = {"train": data.train, "test": data.test}
        self.settings = settings
        self.size = size
        self.deit = DeitAugment(settings, size, *statistics) if settings.crop == "deit" else None

    def _image(self, split: Split, index: int, draws: np.ndarray | None) -> Tensor:
        if draws is None:
            return centre_square(split.image(index), self.size, self.settings.crop_pct, self.settings.interpolation)
        if self.deit:
            return self.deit(split.image(index), draws)
        crop = split.image(index, Crop(partial(crop_box, draws=draws[3:].tolist()), self.size))
        crop = crop.permute(1, 2, 0).contiguous()[None].permute(0, 3, 1, 2)  # the layout that torch resizes fastest
        return F.interpolate(crop, self.size, mode="bilinear", antialias=True)[0]

    def __getitem__(self, item: Item) -> Any:
        which, indices, draws = item
        split = self.splits[which]
        rows = [None] * len(indices) if draws is None else draws
        try:
            images = [self._image(split, index, row) for index, row in zip(indices.tolist(), rows, strict=True)]
        except UvitError as error:
            return error
        # Channels last is the order they have in memory, so stacking is a plain copy.
        return torch.stack([image.permute(1, 2, 0) for image in images]), split.labels[indices], draws


class Feed:
    """Normalised batches of `size` px. Small images are held on the device; others are decoded by `workers`.

    Images whose native `side` is below `size` are held and augmented at that side, then enlarged.
    """

    def __init__(
        self,
        data: Data,
        settings: Augmentation,
        size: int,
        statistics: Statistics | None,
        device: torch.device,
        workers: int = 0,
        side: int | None = None,
    ) -> None:
        self.data = data
        self.settings = settings
        self.size = size
        self.device = device
        self.resident: dict[Split, Batch] = {}
        if settings.crop == "padded":
            side = min(side or size, size)
            needed = (len(data.train) + len(data.test)) * 3 * side**2
            require_memory(needed, f"Holding these images at {side} px", "The large recipe reads them as it goes.")
            self.resident = {
                split: (_pixels(split, side, device), split.labels.to(device)) for split in (data.test, data.train)
            }
        self.statistics = statistics or self._own_statistics()
        # One loader, whose workers last as long as the feed, serves every epoch and both splits.
        self.items: list[Item] = []
        parallel = {"persistent_workers": True, "multiprocessing_context": worker_context()} if workers else {}
        self.loader = DataLoader(
            _Decoding(data, settings, size, self.statistics),
            batch_size=None,
            sampler=self.items,
            num_workers=workers,
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),
            **parallel,  # type: ignore[arg-type]
        )

    def _own_statistics(self) -> Statistics:
        require(self.resident, "A data set's own mean and std are known only where it is held in memory")
        pixels = self.resident[self.data.train][0]
        counts = np.stack([pixels[:, channel].flatten().bincount(minlength=256).cpu().numpy() for channel in range(3)])
        shares = counts / counts.sum(1, keepdims=True)
        levels = np.arange(256) / 255
        mean = shares @ levels
        std = np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(1)).clip(min=1 / 255)
        return mean.round(4).tolist(), std.round(4).tolist()

    def _finish(self, images: Tensor) -> Tensor:
        images = normalise(images, self.statistics) if images.dtype == torch.uint8 else images
        return images if images.shape[-1] == self.size else F.interpolate(images, self.size, mode="bilinear")

    def _decoded(self, items: list[Item]) -> Iterator[Batch]:
        self.items[:] = items
        for images, labels, draws in raising(self.loader):
            images = images.to(self.device, non_blocking=True).permute(0, 3, 1, 2)
            if draws is not None and self.settings.crop == "resized":
                after_the_crop = np.pad(draws[:, :3].numpy(), [(0, 0), (2, 0)])  # the worker has cropped: no offsets
                images = augment_chunk(images, after_the_crop, self.settings)
            yield self._finish(images), labels.to(self.device, non_blocking=True)

    def training(self, seed: int, epoch: int, batch_size: int, parts: list[np.ndarray]) -> Iterator[Batch]:
        """One augmented batch for each array of positions in `parts`."""
        split = self.data.train
        order = epoch_order(len(split), batch_size, seed, epoch, self.settings.repeats)
        address = seed, Stream.AUGMENT, epoch
        if not self.resident:
            items: list[Item] = [("train", order[part], uniforms(*address, part, count=PHOTO_DRAWS)) for part in parts]
            yield from self._decoded(items)
            return
        pixels, labels = self.resident[split]
        chunk_pixels = GPU_CHUNK_PIXELS if self.device.type == "cuda" else CHUNK_PIXELS
        together = max(1, chunk_pixels // pixels.shape[-1] ** 2 // len(parts[0]))
        for first in range(0, len(parts), together):
            chunk = parts[first : first + together]
            positions = np.concatenate(chunk)
            indices = to_device(order[positions], self.device)
            draws = uniforms(*address, positions, count=DRAWS)
            images = augment_chunk(pixels.index_select(0, indices), draws, self.settings)
            targets = labels[indices]
            for start, end in pairwise([0, *accumulate(map(len, chunk))]):
                yield self._finish(images[start:end]), targets[start:end]

    def plain(self, split: Split, batch_size: int, rank: int = 0, ranks: int = 1) -> Iterator[Batch]:
        """This rank's share of `split`, without augmentation."""
        parts = share_of(len(split), batch_size, rank, ranks)
        if not self.resident:
            which = "test" if split is self.data.test else "train"
            return self._decoded([(which, np.r_[part], None) for part in parts])
        pixels, labels = self.resident[split]
        return ((self._finish(pixels[part]), labels[part]) for part in parts)
