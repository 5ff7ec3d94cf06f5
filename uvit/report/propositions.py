"""The paper's propositions as actual weights. Matrices act from the right, as in the paper: x @ W."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uvit.models.attenfeed import AttenFeed
from uvit.system.errors import require

LAMBDA = 1.702  # GELU(z) is close to SiLU(λz) / λ


def relative_error(found: Tensor, wanted: Tensor) -> float:
    return float((found - wanted).detach().norm() / wanted.detach().norm())


def head(w_q: Tensor, w_k: Tensor, w_v: Tensor, w_o: Tensor, act_layer: type[nn.Module] = nn.GELU) -> AttenFeed:
    """One float64 head without biases, from four square matrices."""
    layer = AttenFeed(len(w_v), 1, act_layer, qkv_bias=False, proj_bias=False).double().requires_grad_(False)
    layer.qkv.weight.copy_(torch.cat([w_q, w_k, w_v], dim=1).T)
    layer.proj.weight.copy_(w_o.T)
    return layer


def self_focused_head(w_v: Tensor, w_o: Tensor, sharpness: float) -> AttenFeed:
    """4.1. With W_Q = sharpness × I and W_K = I, each of some distinct tokens of one length scores itself highest."""
    identity = torch.eye(len(w_v)).to(w_v)
    return head(sharpness * identity, identity, w_v, w_o)


def masked_heads(x: Tensor, w_in: Tensor, w_out: Tensor, zero_token: bool = True) -> Tensor:
    """4.3. The sum of one-dimensional attention heads, one for each column w of `w_in`, for x (T, D).

    A token's query is 1, and its key and value are x·w. The mask lets it see itself and, with `zero_token`, one token
    that is zero. Its weight on itself is then sigmoid(x·w), so the head computes SiLU(x·w).
    """
    tokens = torch.cat([x, torch.zeros_like(x[:1])])
    values = (tokens @ w_in).T[..., None]
    mask = torch.eye(len(tokens), dtype=torch.bool)
    mask[:, -1] |= zero_token
    return F.scaled_dot_product_attention(torch.ones_like(values), values, values, mask)[:, :-1, 0].T @ w_out


def to_attenfeed(attention: Any, shift: float) -> AttenFeed:
    """A timm Attention as an AttenFeed of the same size. GELU leaves the shifted values alone, and because a row of
    attention weights sums to one, the output bias can take the shift away again."""
    require(attention.qkv.bias is not None and attention.proj.bias is not None, "The layer needs its biases")
    dim = attention.qkv.in_features
    layer = AttenFeed(dim, attention.num_heads).to(attention.qkv.weight)
    layer.load_state_dict(attention.state_dict())
    with torch.no_grad():
        layer.qkv.bias[2 * dim :] += shift
        layer.proj.bias -= shift * layer.proj.weight.sum(1)
    return layer
