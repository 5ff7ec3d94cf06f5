"""Decoding any ordinary image file to RGB."""

import io
import os
import struct
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from PIL.JpegImagePlugin import JpegImageFile
from torch import Tensor
from torchvision.transforms.v2 import functional as TF

from uvit.system.errors import BadImage, UvitError, require

MAX_PIXELS = 100_000_000
EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".png", ".bmp", ".gif", ".webp", ".avif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".tga"),
)
BASELINE_FRAME = b"\xff\xc0\x00\x11\x08"  # how an ordinary colour JPEG's frame header starts
UNREADABLE = (".heic", ".heif", ".jxl", ".svg", ".exr", ".hdr", ".dcm", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raw")


class Crop(NamedTuple):
    box: Callable[[int, int], tuple[int, int, int, int]]  # from a height and width to (top, left, height, width)
    side: int  # that it will be resized to


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def is_image(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS) and not is_hidden(name)


def images_among(names: list[str], folder: str | Path) -> list[str]:
    """The image files, sorted. One that we cannot read is refused, since leaving it out would change the data."""
    lost = sorted(name for name in names if name.lower().endswith(UNREADABLE) and not is_hidden(name))
    require(not lost, f"{folder} holds images that cannot be read. Export them as JPEG or PNG: {', '.join(lost[:3])}")
    return sorted(filter(is_image, names))


def _refuse(problem: str) -> None:
    raise UvitError(problem)


def walk(top: Path, on_error: Callable[[str], None] = _refuse) -> Iterator[tuple[str, list[str]]]:
    """Each visible folder in `top` with its files, in sorted order, through links.

    os.walk alone would pass an unreadable folder in silence, and list the images of a circular link forty times.
    """

    def unreadable(error: OSError) -> None:
        on_error(f"{error.filename} cannot be read: {error.strerror}")

    for parent, children, files in os.walk(top, onerror=unreadable, followlinks=True):
        if parent != str(top) and os.path.islink(parent) and any(map(Path(parent).samefile, Path(parent).parents)):
            on_error(f"{parent} is a link to a folder that holds it")
            children.clear()
            continue
        children[:] = sorted(child for child in children if not is_hidden(child))
        yield parent, files


def decode(source: Path | bytes, name: str, crop: Crop | None = None, upright: bool = True) -> Tensor:
    """A (3, H, W) uint8 tensor, whatever the extension says. `upright` applies a camera's orientation tag."""
    try:
        content = source.read_bytes() if isinstance(source, Path) else source
    except OSError as error:  # the disk's fault, which may pass: the image is not known to be corrupt
        raise UvitError(f"{name} cannot be read: {error.strerror}") from error
    try:
        with warnings.catch_warnings(action="ignore"):  # Pillow's own size warning, and odd EXIF blocks
            image: Image.Image = Image.open(io.BytesIO(content))
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            is_turned = upright and image.getexif().get(ExifTags.Base.Orientation, 1) != 1
            if crop and image.format == "JPEG" and not is_turned:
                image = _jpeg_part(image, content, crop)
            else:
                image = ImageOps.exif_transpose(image) if is_turned else image
                image = TF.crop(image, *crop.box(image.height, image.width)) if crop else image
            image = _to_rgb(image)
        return torch.from_numpy(np.array(image)).permute(2, 0, 1)
    except Image.DecompressionBombError as error:
        raise BadImage(f"{name} has more than the limit of {MAX_PIXELS:,} pixels") from error
    except Image.UnidentifiedImageError as error:
        raise BadImage(f"{name} is not an image in any known format") from error
    except (OSError, RuntimeError, SyntaxError, ValueError, EOFError) as error:
        raise BadImage(f"{name} cannot be read: {str(error).splitlines()[0]}") from error


def from_pil(image: Image.Image) -> Tensor:
    """What `decode` would make of its file."""
    return torch.from_numpy(np.array(_to_rgb(ImageOps.exif_transpose(image)))).permute(2, 0, 1)


def _jpeg_part(image: Any, content: bytes, crop: Crop) -> Image.Image:
    """Decodes no more than a crop needs: no rows below it, and no more detail than its final size can hold."""
    top, left, height, width = crop.box(image.height, image.width)
    columns = image.width
    # A decoder stops at the height in the frame header. Two more rows leave the last one's colours as they would be.
    if (needed := top + height + 2) < image.height:
        whole, shortened = (BASELINE_FRAME + struct.pack(">HH", rows, columns) for rows in (image.height, needed))
        image = JpegImageFile(io.BytesIO(content.replace(whole, shortened, 1)))
    image.decodermaxblock = len(content)
    spare = max(1, min(height, width) // crop.side)
    image.draft(None, (image.width // spare, image.height // spare))
    scale = round(columns / image.width)
    return image.crop((left // scale, top // scale, (left + width) // scale, (top + height) // scale))


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):  # Pillow would clip these to 0..255
        values = np.asarray(image)
        white = 1 if image.mode == "F" else 65535
        if not (values.min() >= 0 and values.max() <= white) or (image.mode, image.format) == ("I", "TIFF"):
            raise ValueError("only 8 bits, 16 bits, or floats from 0 to 1 have a known white")
        image = Image.fromarray(((values * 255).round() if image.mode == "F" else values >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def centre_square(image: Tensor, size: int, crop_pct: float = 1.0, interpolation: str = "bilinear") -> Tensor:
    """Resize the short side to size / crop_pct and take the central size × size."""
    if crop_pct == 1 and image.shape[-2:] == (size, size):
        return image
    return TF.center_crop(TF.resize(image, [int(size / crop_pct)], TF.InterpolationMode(interpolation)), [size])
