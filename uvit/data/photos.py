"""A user's own photographs, for the figures of attention maps."""

from pathlib import Path

from torch import Tensor

from uvit.data.images import EXTENSIONS, centre_square, decode, is_hidden, is_image
from uvit.errors import require

MAX_PHOTOS = 24


def read_photos(folder: str | Path, size: int) -> dict[str, Tensor]:
    """The central square of each image in `folder`, the right way up, by file name."""
    folder = Path(str(folder)).expanduser()
    require(folder.is_dir(), f"images is {str(folder)!r}, which is no folder (from {Path.cwd()})")
    paths = sorted(path for path in folder.iterdir() if path.is_file() and not is_hidden(path.name))
    phone_only = [path.name for path in paths if path.suffix.lower() in (".heic", ".heif")]
    require(not phone_only, f"{folder} holds HEIC files, which cannot be read. Export them as JPEG: {phone_only[:3]}")
    paths = [path for path in paths if is_image(path.name)]
    require(paths, f"{folder} holds no image ({', '.join(EXTENSIONS)})")
    require(len(paths) <= MAX_PHOTOS, f"{folder} holds {len(paths)} images; one figure takes at most {MAX_PHOTOS}")
    return {path.name: centre_square(decode(path, str(path)), size) for path in paths}
