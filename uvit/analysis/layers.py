"""Layer by layer: how like an FFN each head is, and how far the tokens of one image have collapsed."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uvit.analysis.attention import trace_layer
from uvit.analysis.rank import rank_of_spectrum


def nonlinearity(before: Tensor, after: Tensor) -> Tensor:
    """For (..., samples, units): the share of `after`'s variance that each unit's best straight line leaves over."""
    x, y = (part.double() - part.double().mean(-2, keepdim=True) for part in (before, after))
    explained = (x * y).sum(-2).square() / x.square().sum(-2).clamp(min=1e-30)
    return (1 - explained.sum(-1) / y.square().sum((-2, -1)).clamp(min=1e-30)).clamp(min=0)


def token_similarity(tokens: Tensor) -> Tensor:
    """The mean cosine between different tokens of one image, for (B, T, D)."""
    count = tokens.shape[1]
    return (F.normalize(tokens, dim=-1).sum(1).square().sum(-1) - count) / (count * (count - 1))


def layer_statistics(model: Any, images: Tensor, layer: int) -> dict[str, list[float] | float]:
    activation = getattr(getattr(model.blocks[layer], "attn", None), "act", torch.nn.Identity())
    seen = []
    with activation.register_forward_hook(lambda _, args, output: seen.append((args[0], output))):
        weights, output = trace_layer(model, images, layer)
    heads = weights.shape[1]
    patches = output[:, 1:].cpu().double()
    by_head = [part.cpu().flatten(0, 1).unflatten(1, (heads, -1)).transpose(0, 1) for part in (seen or [()])[0]]
    return {
        "diagonal_mass": weights.diagonal(dim1=-2, dim2=-1).mean((0, 2)).tolist(),
        "nonlinearity": nonlinearity(*by_head).tolist() if seen else [0.0] * heads,
        "token_rank": float(rank_of_spectrum(torch.linalg.svdvals(patches)).mean()),
        "token_cosine": float(token_similarity(patches).mean()),
    }
