"""The Transformer layer with a SwiGLU FFN (Shazeer, arXiv:2002.05202)."""

import torch.nn.functional as F
from timm.layers import Attention
from torch import Tensor, nn


class Block(nn.Module):
    """Three matrices of 8/3 the width hold as many weights as an ordinary FFN's two of 4 times the width."""

    cuda_graph_safe = True

    def __init__(self, dim: int, num_heads: int, qk_norm: bool = False, proj_drop: float = 0.0) -> None:
        super().__init__()
        hidden = round(8 / 3 * dim)
        self.norm1, self.norm2 = nn.LayerNorm(dim, eps=1e-6), nn.LayerNorm(dim, eps=1e-6)
        self.attn = Attention(dim, num_heads, qkv_bias=True, qk_norm=qk_norm, norm_layer=nn.LayerNorm)
        self.gate, self.up, self.down = nn.Linear(dim, hidden), nn.Linear(dim, hidden), nn.Linear(hidden, dim)
        self.drop = nn.Dropout(proj_drop)

    def forward(self, x: Tensor, is_causal: bool = False) -> Tensor:
        x = x + self.drop(self.attn(self.norm1(x), is_causal=is_causal))
        normed = self.norm2(x)
        return x + self.drop(self.down(F.silu(self.gate(normed)) * self.up(normed)))
