"""Attention maps scored as foreground masks (section 4.3), by the protocol of Chefer et al."""

from typing import NamedTuple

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


class ImageScore(NamedTuple):
    """Pixel counts, with the foreground as the positive class, and the average precision."""

    tn: int
    fp: int
    fn: int
    tp: int
    ap: float


class SegmentationTally:
    """Five numbers for each image, from which the scores follow: of all images, or of a bootstrap sample of them."""

    def __init__(self) -> None:
        self.images: list[ImageScore | None] = []  # None where every pixel is void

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
            if not len(truth):
                self.images.append(None)
                continue
            tn, fp, fn, tp = torch.bincount(2 * truth + (scores > scaled.mean()), minlength=4).tolist()
            both_channels = torch.cat([1 - truth, truth]).numpy(), torch.cat([1 - scores, scores]).numpy()
            self.images.append(ImageScore(tn, fp, fn, tp, float(average_precision_score(*both_channels))))

    def scores(self) -> dict[str, float]:
        scored = [image for image in self.images if image]
        require(scored, "There is no labelled pixel to score")
        confusion = torch.tensor([image[:4] for image in scored]).sum(0).view(2, 2)
        hits = confusion.diagonal().double()
        unions = confusion.sum(0) + confusion.sum(1) - hits
        return {
            "pixel_acc": float(hits.sum() / confusion.sum()),
            "miou": float((hits / unions).nanmean()),
            "map": sum(image.ap for image in scored) / len(scored),
        }


def segmentation_scores(maps: Tensor, masks: Tensor) -> dict[str, float]:
    """Pixel accuracy, mIoU and mAP of maps (B, rows, cols) against masks (B, H, W) of 0, 1 and 255 (void)."""
    tally = SegmentationTally()
    tally.add(maps, masks)
    return tally.scores()
