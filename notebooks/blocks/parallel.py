"""Attention and the FFN side by side, after one norm, as in GPT-J and ViT-22B (Dehghani et al., arXiv:2302.05442)."""

from timm.layers import Attention, Mlp
from torch import Tensor, nn


class Block(nn.Module):
    cuda_graph_safe = True

    def __init__(self, dim: int, num_heads: int, qk_norm: bool = False, proj_drop: float = 0.0) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(dim, eps=1e-6)
        self.attn = Attention(dim, num_heads, qkv_bias=True, qk_norm=qk_norm, norm_layer=nn.LayerNorm)
        self.mlp = Mlp(dim, 4 * dim)
        self.drop = nn.Dropout(proj_drop)

    def forward(self, x: Tensor, is_causal: bool = False) -> Tensor:
        normed = self.norm(x)
        return x + self.drop(self.attn(normed, is_causal=is_causal)) + self.drop(self.mlp(normed))
