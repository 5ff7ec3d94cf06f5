"""Effective rank (appendix C.1)."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from uvit.system.errors import require

# The Gram matrix of iNaturalist's 10,000 logits would take 800 MB in every process.
MAX_COLUMNS = 2048


def normalized_rank(features: Tensor, threshold: float = 0.95, center: bool = False) -> float:
    """The least number of squared singular values of an (N, d) matrix that reach `threshold` of their sum,
    over min(N, d). The paper does not centre the columns."""
    matrix = torch.as_tensor(features).detach().cpu().double()
    require(matrix.ndim == 2 and matrix.numel(), f"features must be an (N, d) matrix, not {tuple(matrix.shape)}")
    require(matrix.isfinite().all(), "features hold NaN or infinity")
    if center:
        matrix = matrix - matrix.mean(0)
    return float(rank_of_spectrum(torch.linalg.svdvals(matrix), threshold))


def rank_of_spectrum(singular_values: Tensor, threshold: float = 0.95) -> Tensor:
    """The same from singular values, in descending order along the last axis."""
    require(0 < threshold <= 1, f"threshold must be in (0, 1], not {threshold}")
    energy = singular_values.double().square().cumsum(-1)
    total = energy[..., -1:]
    short = (energy < (threshold - 1e-12) * total).sum(-1)  # a share that is exactly the threshold reaches it
    return (short + (total[..., 0] > 0)).double() / energy.shape[-1]


def moments(rows: Tensor) -> Tensor:
    """The Gram matrix of `rows` with a column of ones. It adds up over batches and ranks, whatever their number."""
    extended = torch.nn.functional.pad(rows.double(), (0, 1), value=1.0)
    return extended.T @ extended


@contextmanager
def head_moments(model: Any) -> Iterator[dict[str, Tensor]]:
    """Sums the moments of all that goes into and comes out of the model's head, if it has one."""
    head = getattr(model, "head", None)
    widths = {} if head is None else {"pre_head": model.embed_dim, "post_head": model.num_classes}
    device = next(model.parameters()).device
    device = device if device.type == "cuda" else "cpu"  # not every device has float64
    sums = {
        name: moments(torch.empty(0, width, device=device)) for name, width in widths.items() if width <= MAX_COLUMNS
    }

    def add(_: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        for name in sums:
            sums[name] += moments((inputs[0] if name == "pre_head" else output).to(device))

    with (model if head is None else head).register_forward_hook(add):
        yield sums


def spectrum_from_moments(summed: Tensor, center: bool = False) -> Tensor:
    gram, sums, count = summed[:-1, :-1], summed[-1, :-1], summed[-1, -1]
    if center:
        gram = gram - sums.outer(sums) / count
    return torch.linalg.eigvalsh(gram).flip(0).clamp(min=0).sqrt()[: int(count)]
