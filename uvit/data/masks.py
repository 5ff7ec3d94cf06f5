"""Images with foreground masks: ImageNet-Segmentation, PASCAL VOC 2012 and the generated shapes."""

import hashlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import charset_normalizer
import h5py
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from uvit.data.bundled import draw_shapes
from uvit.data.digests import image_digest
from uvit.data.images import decode
from uvit.system.errors import MissingData, UvitError, require, require_choice

MASK_SETS = {"imagenet_seg": "ImageNet-Segmentation", "voc": "VOC 2012", "shapes": "Shapes"}
VOID = 255
Pairs = Iterator[tuple[Tensor, Tensor]]


def _imagenet_seg(path: Path) -> Pairs:
    try:
        with h5py.File(path) as file:
            for index in range(len(file["value/img"])):
                image = file[file["value/img"][index, 0]][()]
                mask = file[file[file["value/gt"][index, 0]][0, 0]][()]
                image = image if image.ndim == 3 else np.stack([image] * 3)
                # MATLAB stores width before height.
                yield torch.from_numpy(image).mT, torch.from_numpy(mask.T > 0).to(torch.uint8)
    except (OSError, KeyError) as error:
        raise UvitError(f"{path} is damaged or is not ImageNet-Segmentation ({error}). Fetch it again.") from error


def _voc(root: Path, ids: list[str]) -> Pairs:
    """The validation images whose mask holds exactly one object class."""
    for name in ids:
        mask_path = root / f"SegmentationClass/{name}.png"
        image_path = root / f"JPEGImages/{name}.jpg"
        try:
            mask = torch.from_numpy(np.array(Image.open(mask_path)))
        except OSError as error:
            raise UvitError(f"{mask_path} cannot be read: {error}") from error
        require(mask.ndim == 2, f"{mask_path} is not a palette image, as VOC's masks are")
        if len(set(mask.unique().tolist()) - {0, VOID}) == 1:
            yield decode(image_path, str(image_path), upright=False), torch.where(mask == VOID, mask, mask > 0)


class Masks:
    """(image, mask) pairs, read one at a time. Void pixels are 255."""

    def __init__(self, name: str, data_dir: Path) -> None:
        require_choice("dataset", name, MASK_SETS)
        self.pairs = _reader(name, data_dir)
        digests = []
        for image, mask in self.pairs():
            digests.append(image_digest(image) + image_digest(mask[None]))
        identity = {"name": name, "fingerprint": hashlib.sha256(b"".join(sorted(digests))).hexdigest()}
        self.facts = {**identity, "layout": "files", "official": name == "shapes", "eval_images": len(digests)}


def _reader(name: str, data_dir: Path) -> Callable[[], Pairs]:
    if name == "shapes":
        pixels, _, masks = map(torch.from_numpy, draw_shapes(first=1000, count=100))
        return partial(zip, pixels, masks)
    target = "VOCdevkit/VOC2012/ImageSets/Segmentation/val.txt" if name == "voc" else "gtsegs_ijcv.mat"
    path = next((folder / target for folder in (data_dir / name, data_dir) if (folder / target).is_file()), None)
    if path is None:
        source = "VOCtrainval_11-May-2012.tar" if name == "voc" else "Guillaumin, Küttel and Ferrari's gtsegs_ijcv.mat"
        raise MissingData(
            f"{MASK_SETS[name]} was not found. Looked for {target} in {data_dir / name} and {data_dir}. "
            f"Put {source} there, unpacked. --data-dir or UVIT_DATA_DIR names another data folder."
        )
    if name == "voc":
        return partial(_voc, path.parents[2], str(charset_normalizer.from_path(path).best() or "").split())
    return partial(_imagenet_seg, path)
