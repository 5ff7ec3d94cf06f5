"""Decoding any ordinary image file to RGB."""

import io
import warnings
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor
from torchvision.io import decode_jpeg
from torchvision.transforms.v2 import functional as TF

from uvit.errors import BadImage

MAX_PIXELS = 100_000_000
EXTENSIONS = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif")


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def is_image(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS) and not is_hidden(name)


def decode(source: Path | bytes, name: str, upright: bool = True) -> Tensor:
    """A (3, H, W) uint8 tensor, whatever the extension says. `upright` applies a camera's orientation tag."""
    try:
        content = source.read_bytes() if isinstance(source, Path) else source
        with warnings.catch_warnings(action="ignore"):  # Pillow's own size warning, and odd EXIF blocks
            image: Image.Image = Image.open(io.BytesIO(content))
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if upright and image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
                image = ImageOps.exif_transpose(image)
            elif image.format == "JPEG" and image.mode in ("RGB", "L"):
                return decode_jpeg(torch.frombuffer(bytearray(content), dtype=torch.uint8), mode="RGB")
            return torch.from_numpy(np.array(_to_rgb(image))).permute(2, 0, 1)
    except Image.DecompressionBombError as error:
        raise BadImage(f"{name} has more than the limit of {MAX_PIXELS:,} pixels") from error
    except Image.UnidentifiedImageError as error:
        raise BadImage(f"{name} is not an image in any known format") from error
    except (OSError, RuntimeError, SyntaxError, ValueError, EOFError) as error:
        raise BadImage(f"{name} cannot be read: {str(error).splitlines()[0]}") from error


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255
        return Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8)).convert("RGB")
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image.convert("RGB")


def centre_square(image: Tensor, size: int, crop_pct: float = 1.0, interpolation: str = "bilinear") -> Tensor:
    """Resize the short side to size / crop_pct and take the central size × size."""
    if crop_pct == 1 and image.shape[-2:] == (size, size):
        return image
    return TF.center_crop(TF.resize(image, [int(size / crop_pct)], TF.InterpolationMode(interpolation)), [size])
