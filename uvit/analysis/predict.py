"""Using a trained model: its guesses for images, and its scores on a labelled set."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2 import functional as TF

from uvit.analysis.attention import cls_attention, evaluating
from uvit.analysis.segmentation import scale_maps
from uvit.data.feed import normalise
from uvit.data.images import centre_square, decode, from_pil
from uvit.models.architectures import require_vision_transformer
from uvit.system.errors import require

OVERLAY_SIDE = 224
BATCH_TOKENS = 4096
Key = TypeVar("Key")
Source = str | Path | Image.Image


class _Best(NamedTuple):
    label: str
    probability: float
    overlay: Image.Image  # the image, bright where [CLS] attends


class Prediction(_Best):
    """Unpacks as (label, probability, overlay)."""

    top5: dict[str, float]  # the five most probable labels, best first


def class_names(model: Any) -> list[str]:
    """In the order of the model's outputs."""
    require_vision_transformer(model)
    require(model.num_classes, "This model has no classifier. Fine-tune it first.")
    names = model.pretrained_cfg.get("label_names") or ()
    return list(names if len(names) == model.num_classes else map(str, range(model.num_classes)))


def _square(model: Any, image: Tensor, side: int) -> Tensor:
    config = model.pretrained_cfg
    return centre_square(image, side, config.get("crop_pct", 1.0), config.get("interpolation", "bilinear"))


def batches(model: Any, images: Iterable[tuple[Key, Tensor]]) -> Iterator[tuple[Sequence[Key], Tensor, Tensor]]:
    """The keys, inputs and logits of (key, image) pairs, in the model's own preprocessing, a batch at a time."""
    config = model.pretrained_cfg
    weight = next(model.parameters())
    squares = ((key, _square(model, image, model.patch_embed.img_size[0])) for key, image in images)
    while batch := list(islice(squares, max(1, BATCH_TOKENS // model.patch_embed.num_patches))):
        keys, pixels = zip(*batch, strict=True)
        inputs = normalise(torch.stack(pixels).to(weight.device), (config["mean"], config["std"])).to(weight.dtype)
        with evaluating(model):
            logits = model(inputs).float().cpu()
        yield keys, inputs, logits


def classify(model: Any, photograph: Source | Iterable[Source], layer: int = -1) -> Any:
    """Classify an image file or a PIL image, and lay the attention of `layer` over it. A list gives a list."""
    if isinstance(photograph, Source):
        return classify(model, [photograph], layer)[0]
    names = class_names(model)
    images = (
        from_pil(each) if isinstance(each, Image.Image) else decode(Path(each).expanduser(), str(each))
        for each in photograph
    )
    predictions = []
    for views, inputs, logits in batches(model, ((_square(model, image, OVERLAY_SIDE), image) for image in images)):
        brightness = 0.25 + 0.75 * scale_maps(cls_attention(model, inputs, layer).cpu(), (OVERLAY_SIDE, OVERLAY_SIDE))
        best = logits.softmax(1).topk(min(5, len(names)))
        for view, light, probabilities, indices in zip(
            views, brightness, best.values.tolist(), best.indices, strict=True
        ):
            overlay = TF.to_pil_image((view * light).to(torch.uint8))
            predictions.append(prediction := Prediction(names[indices[0]], probabilities[0], overlay))
            prediction.top5 = {}
            for index, probability in zip(indices, probabilities, strict=True):  # ImageNet has two "crane"s
                prediction.top5.setdefault(names[index], probability)
    return predictions


def accuracy_and_loss(model: Any, images: Iterable[tuple[int, Tensor]], classes: list[str]) -> dict[str, float]:
    """Of (label, image) pairs. A label is an index into `classes`, which are matched to the model's by name."""
    names = class_names(model)
    counts = Counter(names)
    unknown = [name for name in classes if counts[name] != 1]
    require(
        not unknown,
        f"{len(unknown)} of the data's {len(classes)} classes are not the model's, such as "
        f"{', '.join(map(repr, unknown[:3]))}. The model's are {', '.join(map(repr, names[:3]))} and so on. "
        "Classes are matched by name: rename them, or fine-tune the model with uvit/transfer.py.",
    )
    output_of = {name: index for index, name in enumerate(names)}
    totals = torch.zeros(4, dtype=torch.float64)
    for labels, _, logits in batches(model, images):
        targets = torch.tensor([output_of[classes[label]] for label in labels])
        hits = logits.topk(min(5, len(names))).indices == targets[:, None]
        loss = F.cross_entropy(logits, targets, reduction="sum")
        totals += torch.tensor([len(targets), hits[:, 0].sum(), hits.sum(), loss])
    count, top1, top5, summed_loss = totals.tolist()
    return {"top1": 100 * top1 / count, "top5": 100 * top5 / count, "loss": summed_loss / count}
