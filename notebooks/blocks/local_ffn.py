"""A Transformer layer with a 3 × 3 depthwise convolution in its FFN, as in LocalViT (Li et al., arXiv:2104.05707).

It is the control for any block that looks at a patch's neighbours.
"""

import math

import torch
import torch.nn.functional as F
from timm.layers import Attention
from torch import Tensor, nn


class Block(nn.Module):
    """The convolution follows the GELU and starts as the identity, as the one in wide.py does.

    `ratio` is the FFN's width, as a multiple of the stream's.
    """

    cuda_graph_safe = True

    def __init__(self, dim: int, num_heads: int, ratio: float = 4.0, proj_drop: float = 0.0) -> None:
        super().__init__()
        hidden = round(ratio * dim)
        self.norm1, self.norm2 = nn.LayerNorm(dim, eps=1e-6), nn.LayerNorm(dim, eps=1e-6)
        self.attn = Attention(dim, num_heads, qkv_bias=True)
        self.up, self.down = nn.Linear(dim, hidden), nn.Linear(hidden, dim)
        self.scales = nn.Parameter(F.pad(torch.ones(hidden, 1, 1, 1), (1, 1, 1, 1)))
        self.drop = nn.Dropout(proj_drop)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.drop(self.attn(self.norm1(x)))
        hidden = F.gelu(self.up(self.norm2(x)))
        side = math.isqrt(x.shape[1] - 1)
        grid = hidden[:, 1:].mT.unflatten(2, (side, side))
        patches = F.conv2d(grid, self.scales, padding=1, groups=len(self.scales)).flatten(2).mT
        return x + self.drop(self.down(torch.cat([hidden[:, :1], patches], dim=1)))
