"""Images with foreground masks: ImageNet-Segmentation, PASCAL VOC 2012, folders such as ECSSD, generated shapes."""

import hashlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from uvit.data.bundled import draw_shapes
from uvit.data.digests import image_digest
from uvit.data.images import decode, images_among, walk
from uvit.data.text import read_characters
from uvit.system.errors import MissingData, UvitError, require

MASK_SETS = {"imagenet_seg": "ImageNet-Segmentation", "voc": "VOC 2012", "ecssd": "ECSSD", "shapes": "Shapes"}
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


def _images_by_stem(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for parent, files in walk(folder):
        for path in (Path(parent, file) for file in images_among(files, parent)):
            first = found.setdefault(str(path.relative_to(folder).with_suffix("")), path)
            require(first == path, f"{first} and {path.name} differ only in their endings. Keep one.")
    return found


def _foreground(path: Path) -> Tensor:
    """The bright part of a mask, or the opaque part of one whose opacity varies. Soft edges are cut halfway."""
    try:
        image = ImageOps.exif_transpose(Image.open(path))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UvitError(f"{path} cannot be read: {error}") from error
    values = np.asarray(image)
    is_grey = True
    if image.mode not in ("L", "I", "I;16", "F") or image.has_transparency_data:
        colours = np.asarray(image.convert("RGBA"))
        opacity = colours[..., 3]
        is_grey = np.ptp(opacity) > 0 or not np.ptp(colours[..., :3], axis=2).any()
        values = opacity if np.ptp(opacity) else colours[..., :3].max(2)
    levels = np.unique(values)
    if levels.tolist() in ([0, 1, VOID], [1, VOID]):
        return torch.from_numpy(values.astype(np.uint8))
    brightness = values / (levels[-1] or 1)
    has_soft_edges = is_grey and levels[-1] > 127 and (abs(brightness - 0.5) < 0.25).mean() < 0.25
    require(
        has_soft_edges or len(levels) == 1 or (len(levels) == 2 and brightness.min() <= 0.5),
        f"{path} is not a mask of one foreground on a dark background: it has {len(levels)} different values",
    )
    return torch.from_numpy(brightness > 0.5).to(torch.uint8)


def _folders(root: Path) -> Pairs:
    """`images/NAME.jpg` with `masks/NAME.png`, whatever their endings."""
    images, masks = (_images_by_stem(root / name) for name in ("images", "masks"))
    require(images, f"There are no images in {root / 'images'}")
    alone = [str((images | masks)[stem].relative_to(root)) for stem in sorted(images.keys() ^ masks.keys())]
    require(not alone, f"Each image in {root} needs a mask of its name. {len(alone)} are alone: {', '.join(alone[:3])}")
    for stem in sorted(images):
        image, mask = decode(images[stem], str(images[stem])), _foreground(masks[stem])
        require(
            math.isclose(image.shape[1] / image.shape[2], mask.shape[0] / mask.shape[1], rel_tol=0.02),
            f"{masks[stem]} is {mask.shape[1]} × {mask.shape[0]} px, but its image {image.shape[2]} × {image.shape[1]}",
        )
        yield image, mask


class Masks:
    """(image, mask) pairs, read one at a time. Void pixels are 255."""

    def __init__(self, name: str, data_dir: Path) -> None:
        self.pairs = _reader(name, data_dir)
        digests = [image_digest(image) + image_digest(mask[None]) for image, mask in self.pairs()]
        self.order = sorted(range(len(digests)), key=digests.__getitem__)  # of their content, whatever their names
        identity = {"name": name, "fingerprint": hashlib.sha256(b"".join(sorted(digests))).hexdigest()}
        self.facts = {**identity, "layout": "files", "official": name == "shapes", "eval_images": len(digests)}


def _reader(name: str, data_dir: Path) -> Callable[[], Pairs]:
    if name == "shapes":
        pixels, _, masks = map(torch.from_numpy, draw_shapes(first=1000, count=100))
        return partial(zip, pixels, masks)
    if name not in ("voc", "imagenet_seg"):
        root = data_dir / name
        if not ((root / "images").is_dir() and (root / "masks").is_dir()):
            raise MissingData(
                f"The mask set {name!r} was not found. Looked in {root} for the folders images and masks. The names "
                f"known are {', '.join(MASK_SETS)}. --data-dir or UVIT_DATA_DIR names another data folder."
            )
        return partial(_folders, root)
    target = "VOCdevkit/VOC2012/ImageSets/Segmentation/val.txt" if name == "voc" else "gtsegs_ijcv.mat"
    path = next((folder / target for folder in (data_dir / name, data_dir) if (folder / target).is_file()), None)
    if path is None:
        source = "VOCtrainval_11-May-2012.tar" if name == "voc" else "Guillaumin, Küttel and Ferrari's gtsegs_ijcv.mat"
        raise MissingData(
            f"{MASK_SETS[name]} was not found. Looked for {target} in {data_dir / name} and {data_dir}. "
            f"Put {source} there, unpacked. --data-dir or UVIT_DATA_DIR names another data folder."
        )
    if name == "voc":
        return partial(_voc, path.parents[2], read_characters(path).split())
    return partial(_imagenet_seg, path)
