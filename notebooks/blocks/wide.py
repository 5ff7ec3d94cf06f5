"""AttenFeed with its widths untied, and a path from each token's own values that bypasses attention."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    """One norm, one module and no FFN.

    `values` and `keys` are widths, as multiples of the stream's. To what attention mixes, each token adds the activated
    values of a `window` around it, with a learned scale for each place and channel: a depthwise convolution. A window
    of 1 is the token alone, and 0 is nothing. The token's own scale starts at `own`, and its neighbours' at zero.
    `gated` multiplies the activated values by a second projection.
    """

    cuda_graph_safe = True

    def __init__(
        self,
        dim: int,
        num_heads: int,
        values: float = 2.5,
        keys: float = 0.5,
        window: int = 1,
        own: float = 1.0,
        gated: bool = False,
        qk_norm: bool = False,
        proj_drop: float = 0.0,
    ) -> None:
        super().__init__()
        key_width, value_width = (max(1, round(share * dim / num_heads)) * num_heads for share in (keys, values))
        self.num_heads = num_heads
        self.window = window
        self.norm = nn.LayerNorm(dim, eps=1e-6)
        self.q, self.k = nn.Linear(dim, key_width), nn.Linear(dim, key_width)
        self.q_norm, self.k_norm = (nn.LayerNorm(key_width // num_heads) if qk_norm else nn.Identity() for _ in "qk")
        self.v = nn.Linear(dim, value_width)
        self.gate = nn.Linear(dim, value_width) if gated else None
        self.proj = nn.Linear(value_width, dim)
        self.proj_drop = nn.Dropout(proj_drop)
        if window:
            self.scales = nn.Parameter(torch.zeros(value_width, 1, window, window))
            self.scales.data[:, 0, window // 2, window // 2] = own

    def nearby(self, v: Tensor, is_causal: bool) -> Tensor:
        """On text, the window holds as many earlier tokens as it would hold neighbours in an image."""
        middle = self.window // 2
        if self.window == 1:
            return v * self.scales.flatten()
        if is_causal:
            scales = self.scales.flatten(2).roll(self.window**2 // 2, dims=2)  # the token's own scale comes last
            return F.conv1d(F.pad(v.mT, (self.window**2 - 1, 0)), scales, groups=len(scales)).mT
        side = math.isqrt(v.shape[1] - 1)
        grid = v[:, 1:].mT.unflatten(2, (side, side))
        patches = F.conv2d(grid, self.scales, padding=middle, groups=len(self.scales)).flatten(2).mT
        return torch.cat([v[:, :1] * self.scales[:, 0, middle, middle], patches], dim=1)

    def forward(self, x: Tensor, is_causal: bool = False) -> Tensor:
        normed = self.norm(x)
        v = F.gelu(self.v(normed))
        if self.gate is not None:
            v = v * self.gate(normed)
        q, k, heads = (
            part.unflatten(-1, (self.num_heads, -1)).transpose(1, 2) for part in (self.q(normed), self.k(normed), v)
        )
        mixed = F.scaled_dot_product_attention(self.q_norm(q), self.k_norm(k), heads, is_causal=is_causal)
        mixed = mixed.transpose(1, 2).flatten(2)
        if self.window:
            mixed = mixed + self.nearby(v, is_causal)
        return x + self.proj_drop(self.proj(mixed))
