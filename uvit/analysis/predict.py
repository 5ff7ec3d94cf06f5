"""A trained model on one photograph."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torchvision.transforms.v2 import functional as TF

from uvit.analysis.attention import cls_attention, evaluating
from uvit.analysis.segmentation import scale_maps
from uvit.data.feed import normalise
from uvit.data.images import centre_square, decode
from uvit.models.architectures import require_vision_transformer

OVERLAY_SIDE = 224


class Prediction(NamedTuple):
    label: str
    probability: float
    overlay: Image.Image  # the photograph, bright where [CLS] attends


def classify(model: Any, photograph: str | Path, layer: int = -1) -> Prediction:
    """Classify an image file with the model's own preprocessing, and lay the attention of `layer` over it."""
    require_vision_transformer(model)
    config = model.pretrained_cfg
    image = decode(Path(photograph).expanduser(), str(photograph))
    view = config.get("crop_pct", 1.0), config.get("interpolation", "bilinear")
    inputs = normalise(
        centre_square(image, model.patch_embed.img_size[0], *view)[None], (config["mean"], config["std"])
    )
    with evaluating(model):
        probability, index = model(inputs.to(next(model.parameters())))[0].softmax(0).max(0)
    brightness = 0.25 + 0.75 * scale_maps(cls_attention(model, inputs, layer).cpu(), (OVERLAY_SIDE, OVERLAY_SIDE))
    overlay = TF.to_pil_image((centre_square(image, OVERLAY_SIDE, *view) * brightness).to(torch.uint8))
    names = config.get("label_names")
    return Prediction(names[index] if names else str(int(index)), float(probability), overlay)
