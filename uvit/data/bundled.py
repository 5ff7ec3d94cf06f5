"""Data that needs no download: scikit-learn's digits, generated shapes and sums, and sample images."""

from importlib.resources import files
from pathlib import Path

import numpy as np
from torch import Tensor

from uvit.data.images import centre_square, decode
from uvit.data.randomness import Stream, permutation, uniforms
from uvit.data.splits import ArraySplit, Stored

SHAPES = ["disc", "cross", "ring", "bar"]
SHAPE_SIZE = 32


def _divide(pixels: np.ndarray, labels: np.ndarray, classes: list[str]) -> Stored:
    order = permutation(Stream.HOLDOUT, 0, size=len(labels))
    test, train = (ArraySplit(pixels[part], labels[part]) for part in np.split(order, [len(order) // 5]))
    return Stored(classes, train, test, "bundled", official=True)


def digits() -> Stored:
    """1,797 handwritten digits of 8 × 8 px (Alpaydin and Kaynak, UCI); a fifth are the test set."""
    from sklearn.datasets import load_digits  # slow to import

    loaded = load_digits()
    pixels = (loaded.images * 255 / 16).round().astype(np.uint8)[:, None].repeat(3, axis=1)
    return _divide(pixels, loaded.target, list("0123456789"))


def draw_shapes(first: int, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Pixels, labels and masks of one bright shape on a noisy ground."""
    numbers = np.arange(first, first + count)
    draws = uniforms(Stream.SHAPES, 0, numbers, count=9)[:, :, None, None]
    rows, columns = np.mgrid[:SHAPE_SIZE, :SHAPE_SIZE]
    radius = 9 + 3 * draws[:, 0]
    y, x = abs(rows - 13 - 6 * draws[:, 1]) / radius, abs(columns - 13 - 6 * draws[:, 2]) / radius
    distance = x * x + y * y
    outlines = [distance < 1, (np.minimum(x, y) < 0.25) & (distance < 1), (distance < 1) & (distance > 0.5)]
    labels = numbers % len(SHAPES)
    masks = np.choose(labels[:, None, None], [*outlines, (x < 1) & (y < 0.3)])
    noise = uniforms(Stream.SHAPES, 1, numbers, count=3 * SHAPE_SIZE**2).reshape(count, 3, SHAPE_SIZE, SHAPE_SIZE)
    pixels = np.where(masks[:, None], 150 + 65 * draws[:, 3:6], 40 * draws[:, 6:9]) + 40 * noise
    return pixels.astype(np.uint8), labels, masks.astype(np.uint8)


def shapes() -> Stored:
    pixels, labels, _ = draw_shapes(0, 1000)
    return _divide(pixels, labels, SHAPES)


def sums() -> str:
    """Lines such as "12+7=19"."""
    terms = (50 * uniforms(Stream.SUMS, np.arange(2000), count=2)).astype(int)
    return "".join(f"{first}+{second}={first + second}\n" for first, second in terms)


def sample_images(size: int) -> dict[str, Tensor]:
    """The photographs that ship with scikit-learn and matplotlib, as squares: each whole, then each close up."""
    paths = {
        "temple": files("sklearn") / "datasets/images/china.jpg",
        "flower": files("sklearn") / "datasets/images/flower.jpg",
        "portrait": files("matplotlib") / "mpl-data/sample_data/grace_hopper.jpg",
    }
    images = {name: decode(Path(str(path)), name) for name, path in paths.items()}
    views = {"": 1.0, ", close": 0.6}
    return {name + view: centre_square(images[name], size, crop) for view, crop in views.items() for name in images}
