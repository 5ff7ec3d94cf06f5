"""Running the jobs that only look at a model: mask scores, attention maps, histograms and layer statistics."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2 import functional as TF

from uvit.analysis.attention import cls_attention, trace_layers
from uvit.analysis.histograms import histogram, weight_matrices
from uvit.analysis.layers import layer_statistics
from uvit.analysis.segmentation import SegmentationTally, centred_blob
from uvit.data.bundled import photographs
from uvit.data.feed import normalise
from uvit.data.splits import Data
from uvit.jobs.records import Outcome
from uvit.jobs.transfer import feed_for
from uvit.training.machine import Machine

MASK_SIZE = 224
MASK_BATCH = 16
LAYER_IMAGES = 256


def attention_maps(model: Any, images: Iterable[Tensor]) -> Tensor:
    """[CLS] attention for uint8 images, each stretched to the model's input size."""
    batch = torch.stack([TF.resize(image, list(model.patch_embed.img_size)) for image in images])
    config = model.pretrained_cfg
    return cls_attention(model, normalise(batch, (config["mean"], config["std"]))).cpu()


def score_masks(model: Any, pairs: Iterable[tuple[Tensor, Tensor]]) -> Outcome:
    """`model` may also be "background" or "blob", the two maps that ignore the image."""
    tally, pairs = SegmentationTally(), iter(pairs)
    while batch := list(islice(pairs, MASK_BATCH)):
        masks = torch.cat([F.interpolate(mask[None, None], (MASK_SIZE, MASK_SIZE))[0] for _, mask in batch])
        if isinstance(model, str):
            maps = (centred_blob(MASK_SIZE) * (model == "blob")).expand(len(batch), -1, -1)
        else:
            maps = attention_maps(model, [image for image, _ in batch])
        tally.add(maps, masks)
    return Outcome(metrics={**tally.scores(), "evaluated": tally.images})


def map_photographs(model: Any) -> Outcome:
    images = photographs(MASK_SIZE)
    maps = attention_maps(model, images.values()).double().round(decimals=6)
    return Outcome(metrics={"evaluated": len(maps)}, details={"maps": dict(zip(images, maps.tolist(), strict=True))})


def take_histograms(model: Any) -> Outcome:
    layers = [{name: histogram(matrix) for name, matrix in weight_matrices(block).items()} for block in model.blocks]
    return Outcome(metrics={}, details={"layers": layers})


def measure_layers(model: Any, data: Data, dataset: str, machine: Machine) -> Outcome:
    images, _ = next(feed_for(model, data, dataset, machine).plain(data.test, LAYER_IMAGES))
    layers = [layer_statistics(trace) for trace in trace_layers(model, images, range(len(model.blocks)))]
    return Outcome(metrics={"evaluated": len(images)}, details={"layers": layers})
