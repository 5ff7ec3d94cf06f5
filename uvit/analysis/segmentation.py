"""Attention maps scored as foreground masks (section 4.3), by the protocol of Chefer et al."""

import torch
import torch.nn.functional as F
from torch import Tensor

from uvit.system.errors import require

VOID = 255


def scale_maps(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    """Up-sample (B, rows, cols) bilinearly and scale each map to [0, 1]. A constant map becomes zero."""
    varies = (maps.amax((1, 2), keepdim=True) > maps.amin((1, 2), keepdim=True)).float()
    maps = F.interpolate(maps[:, None].float() * varies[:, None], size=size, mode="bilinear")[:, 0]
    low, high = maps.amin((1, 2), keepdim=True), maps.amax((1, 2), keepdim=True)
    return (maps - low) / (high - low).clamp(min=torch.finfo(maps.dtype).tiny)


def centred_blob(size: int) -> Tensor:
    """A map that knows only that photographers centre their subject: a Gaussian, σ a quarter of the side."""
    bell = torch.exp(-0.5 * (torch.linspace(-2, 2, size) ** 2))
    return bell.outer(bell)


class SegmentationTally:
    """Running sums, so that memory does not grow with the number of images."""

    def __init__(self) -> None:
        self.confusion = torch.zeros(2, 2, dtype=torch.long)
        self.precision_sum = 0.0
        self.images = 0

    def add(self, maps: Tensor, masks: Tensor) -> None:
        from sklearn.metrics import average_precision_score  # slow to import, and it brings pandas

        maps, masks = torch.as_tensor(maps).detach().cpu(), torch.as_tensor(masks).cpu().long()
        require(
            maps.ndim == masks.ndim == 3 and len(maps) == len(masks),
            f"maps must be (B, rows, cols) and masks (B, H, W), not {tuple(maps.shape)} and {tuple(masks.shape)}",
        )
        require(maps.isfinite().all(), "maps hold NaN or infinity")
        require(((masks == 0) | (masks == 1) | (masks == VOID)).all(), f"masks may hold only 0, 1 and {VOID} (void)")
        for scaled, mask in zip(scale_maps(maps, masks.shape[1:]), masks, strict=True):
            scores, truth = scaled[mask != VOID], mask[mask != VOID]
            if len(truth):
                self.confusion += torch.bincount(2 * truth + (scores > scaled.mean()), minlength=4).view(2, 2)
                both_channels = torch.cat([1 - truth, truth]).numpy(), torch.cat([1 - scores, scores]).numpy()
                self.precision_sum += float(average_precision_score(*both_channels))
                self.images += 1

    def scores(self) -> dict[str, float]:
        require(self.images, "There is no labelled pixel to score")
        hits = self.confusion.diagonal().double()
        unions = self.confusion.sum(0) + self.confusion.sum(1) - hits
        return {
            "pixel_acc": float(hits.sum() / self.confusion.sum()),
            "miou": float((hits / unions).nanmean()),
            "map": self.precision_sum / self.images,
        }


def segmentation_scores(maps: Tensor, masks: Tensor) -> dict[str, float]:
    """Pixel accuracy, mIoU and mAP of maps (B, rows, cols) against masks (B, H, W) of 0, 1 and 255 (void)."""
    tally = SegmentationTally()
    tally.add(maps, masks)
    return tally.scores()
