"""From a data set to batches on the device.

An image's pixels are a function of (seed, epoch, position in the epoch), so they do not depend on the model or on
the numbers of workers, ranks and accumulation steps.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from uvit.data.augment import DRAWS, Augmentation, augment_chunk, to_device
from uvit.data.images import centre_square
from uvit.data.photo_augment import PHOTO_DRAWS, DeitAugment, augment_photo
from uvit.data.randomness import Stream, permutation, uniforms
from uvit.data.splits import Data, Split, require_memory
from uvit.errors import BadImage, UvitError, require

Batch = tuple[Tensor, Tensor]
Statistics = tuple[Sequence[float], Sequence[float]]
CHUNK_PIXELS = 2**22  # augmented at once: 4,096 images of 32 px


def corrupt_limit(images: int) -> int:
    return max(10, images // 1000)


def epoch_order(images: int, batch_size: int, seed: int, epoch: int, repeats: int = 1) -> np.ndarray:
    """The index of the image at each position of an epoch. The few images past the last whole batch sit it out."""
    order = permutation(seed, Stream.ORDER, epoch, size=images)
    steps, distinct = images // batch_size, -(-batch_size // repeats)
    return np.tile(order[: steps * distinct].reshape(steps, distinct), repeats)[:, :batch_size].ravel()


def normalise(images: Tensor, statistics: Statistics) -> Tensor:
    mean, std = to_device(np.array(statistics, np.float32) * 255, images.device)[..., None, None]
    return images.to(torch.float32, memory_format=torch.contiguous_format).sub_(mean).div_(std)


def _readable(split: Split, index: int, corrupt: dict[int, str]) -> tuple[Tensor, int]:
    """The training image at `index`, or the next one that decodes, with its index."""
    limit = corrupt_limit(len(split))
    for candidate in range(index, index + limit + 1):
        try:
            return split.image(candidate % len(split)), candidate % len(split)
        except BadImage as error:
            corrupt[candidate % len(split)] = str(error)
    raise UvitError(f"More than {limit} training images cannot be read. The first: {corrupt[index]}")


class _Decoding(Dataset):
    """One item is one micro-batch. An error is returned, since a DataLoader would bury it in a traceback."""

    def __init__(self, split: Split, settings: Augmentation, size: int, statistics: Statistics) -> None:
        self.split, self.settings, self.size = split, settings, size
        self.deit = DeitAugment(settings, size, *statistics) if settings.crop == "deit" else None

    def __getitem__(self, item: tuple[np.ndarray, np.ndarray | None]) -> Any:
        indices, draws = item
        settings, images, used = self.settings, [], []
        corrupt: dict[int, str] = {}
        try:
            for row, index in enumerate(indices.tolist()):
                if draws is None:
                    image = centre_square(self.split.image(index), self.size, settings.crop_pct, settings.interpolation)
                else:
                    image, index = _readable(self.split, index, corrupt)
                    own = draws[row]
                    image = self.deit(image, own) if self.deit else augment_photo(image, own, settings, self.size)
                images.append(image.permute(1, 2, 0))  # the order they have in memory, so stacking is a plain copy
                used.append(index)
        except UvitError as error:
            return error
        return torch.stack(images), self.split.labels[used], corrupt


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
        self.data, self.settings, self.size, self.device, self.workers = data, settings, size, device, workers
        self.corrupt: dict[int, str] = {}
        self.resident: dict[Split, Batch] = {}
        if settings.crop == "padded":
            side = min(side or size, size)
            needed = (len(data.train) + len(data.test)) * 3 * side**2
            require_memory(needed, f"Holding these images at {side} px", "The large recipe reads them as it goes.")
            self.resident = {split: self._load(split, side) for split in (data.test, data.train)}
        self.statistics = statistics or self._own_statistics()

    def _load(self, split: Split, side: int) -> Batch:
        pixels, used = torch.empty(len(split), 3, side, side, dtype=torch.uint8), list(range(len(split)))
        for index in range(len(split)):
            if split is self.data.train:
                image, used[index] = _readable(split, index, self.corrupt)
            else:
                image = split.image(index)
            pixels[index] = centre_square(image, side)
        return pixels.to(self.device), split.labels[used].to(self.device)

    def _own_statistics(self) -> Statistics:
        require(self.resident, "A data set's own mean and std are known only where it is held in memory")
        pixels = self.resident[self.data.train][0]
        counts = np.stack([pixels[:, channel].flatten().bincount(minlength=256).cpu().numpy() for channel in range(3)])
        shares, levels = counts / counts.sum(1, keepdims=True), np.arange(256) / 255
        mean = shares @ levels
        std = np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(1)).clip(min=1 / 255)
        return mean.round(4).tolist(), std.round(4).tolist()

    def _finish(self, images: Tensor) -> Tensor:
        images = normalise(images, self.statistics) if images.dtype == torch.uint8 else images
        return images if images.shape[-1] == self.size else F.interpolate(images, self.size, mode="bilinear")

    def _decoded(self, split: Split, items: Any) -> Iterator[Batch]:
        loader = DataLoader(
            _Decoding(split, self.settings, self.size, self.statistics),
            batch_size=None,
            sampler=items,
            num_workers=self.workers,
            pin_memory=self.device.type == "cuda",
            generator=torch.Generator(),
        )
        for loaded in loader:
            if isinstance(loaded, UvitError):
                raise loaded
            self.corrupt |= loaded[2]
            images, labels = (tensor.to(self.device, non_blocking=True) for tensor in loaded[:2])
            yield self._finish(images.permute(0, 3, 1, 2)), labels

    def training(self, seed: int, epoch: int, batch_size: int, parts: list[np.ndarray]) -> Iterator[Batch]:
        """One augmented batch for each array of positions in `parts`."""
        split = self.data.train
        order = epoch_order(len(split), batch_size, seed, epoch, self.settings.repeats)
        address = seed, Stream.AUGMENT, epoch
        if not self.resident:
            items = ((order[part], uniforms(*address, part, count=PHOTO_DRAWS)) for part in parts)
            yield from self._decoded(split, items)
            return
        pixels, labels = self.resident[split]
        together = max(1, CHUNK_PIXELS // pixels.shape[-1] ** 2 // len(parts[0]))
        for first in range(0, len(parts), together):
            chunk = parts[first : first + together]
            positions = np.concatenate(chunk)
            indices, draws = to_device(order[positions], self.device), uniforms(*address, positions, count=DRAWS)
            images, targets = augment_chunk(pixels.index_select(0, indices), draws, self.settings), labels[indices]
            for start, end in pairwise([0, *accumulate(map(len, chunk))]):
                yield self._finish(images[start:end]), targets[start:end]

    def plain(self, split: Split, batch_size: int, rank: int = 0, ranks: int = 1) -> Iterator[Batch]:
        """This rank's share of `split`, in order and without augmentation. No image is padded in or left out."""
        share = np.array_split(np.arange(len(split)), ranks)[rank]
        parts = [share[start : start + batch_size] for start in range(0, len(share), batch_size)]
        if not self.resident:
            yield from self._decoded(split, [(part, None) for part in parts])
            return
        pixels, labels = self.resident[split]
        for part in parts:
            yield self._finish(pixels[part[0] : part[-1] + 1]), labels[part[0] : part[-1] + 1]
