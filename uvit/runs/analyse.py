"""Running the jobs that only look at a model: mask scores, attention maps, histograms, layers and branches."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2 import functional as TF

from uvit.analysis.attention import cls_attention
from uvit.analysis.branches import branch_sizes, ffn_ablations
from uvit.analysis.histograms import block_summary
from uvit.analysis.layers import layer_statistics
from uvit.analysis.predict import class_names
from uvit.analysis.segmentation import ImageScore, SegmentationTally, centred_blob
from uvit.data.bundled import sample_images
from uvit.data.feed import normalise
from uvit.data.masks import Masks
from uvit.runs.job import Job
from uvit.runs.transfer import feed_for
from uvit.training.machine import Machine

MASK_SIZE = 224
MASK_BATCH = 16
LAYER_IMAGES = 256


def attention_maps(model: Any, images: Iterable[Tensor]) -> Tensor:
    """[CLS] attention for uint8 images, each stretched to the model's input size."""
    batch = torch.stack([TF.resize(image, list(model.patch_embed.img_size)) for image in images])
    config = model.pretrained_cfg
    return cls_attention(model, normalise(batch, (config["mean"], config["std"]))).cpu()


def _score_masks(model: Any, data: Masks) -> dict[str, Any]:
    """`model` may also be "background" or "blob", the two maps that ignore the image."""
    tally = SegmentationTally()
    pairs = data.pairs()
    while batch := list(islice(pairs, MASK_BATCH)):
        masks = torch.cat([F.interpolate(mask[None, None], MASK_SIZE, mode="nearest-exact")[0] for _, mask in batch])
        if model == "background":
            maps = torch.zeros(masks.shape)
        elif model == "blob":
            maps = centred_blob(MASK_SIZE).expand(masks.shape)
        else:
            maps = attention_maps(model, [image for image, _ in batch])
        tally.add(maps, masks)
    scores = tally.scores()
    # In the order of their content, so that two records on one copy can be compared image by image.
    images = [image._replace(ap=round(image.ap, 5)) for index in data.order if (image := tally.images[index])]
    per_image = {name: [getattr(image, name) for image in images] for name in ImageScore._fields}
    return {"metrics": scores | {"evaluated": len(images)}, "details": {"per_image": per_image}}


def analyse(job: Job, model: Any, data: Any, machine: Machine) -> dict[str, Any]:
    """Returns those parts of a record."""
    model = model if isinstance(model, str) else model.to(machine.device)
    if job.kind == "masks":
        return _score_masks(model, data)
    if job.kind == "maps":
        photos = sample_images(MASK_SIZE)
        maps = attention_maps(model, photos.values()).double().round(decimals=6).tolist()
        return {"metrics": {"evaluated": len(maps)}, "details": {"maps": dict(zip(photos, maps, strict=True))}}
    if job.kind == "histograms":
        return {"details": {"layers": [block_summary(block) for block in model.blocks]}}
    feed = feed_for(model, data, machine)
    images, _ = next(feed.plain(data.test, LAYER_IMAGES))
    if job.kind == "branches":
        # A saved model numbers its classes as the data's files do, which is not the order of training.
        numbers = torch.tensor([class_names(model).index(name) for name in data.classes], device=machine.device)
        batches = [(inputs, numbers[labels]) for inputs, labels in feed.plain(data.test, LAYER_IMAGES)]
        metrics = ffn_ablations(model, images, batches) | {"evaluated": len(data.test)}
        return {"metrics": metrics, "details": {"layers": branch_sizes(model, images)}}
    statistics = [layer_statistics(model, images, layer) for layer in range(len(model.blocks))]
    return {"metrics": {"evaluated": len(images)}, "details": {"layers": statistics}}
