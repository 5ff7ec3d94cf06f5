"""A stack whose first half is AttenFeed layers, and whose second half is Transformer layers."""

from timm.layers import Attention, Mlp
from torch import Tensor, nn

from uvit import AttenFeed


class Block(nn.Module):
    """`ratio` is the width of the FFNs, as a multiple of the stream's."""

    cuda_graph_safe = True

    def __init__(
        self,
        dim: int,
        num_heads: int,
        layer_index: int,
        num_layers: int,
        ratio: float = 4.0,
        qk_norm: bool = False,
        proj_drop: float = 0.0,
    ) -> None:
        super().__init__()
        is_unified = layer_index < num_layers // 2
        attention = AttenFeed if is_unified else Attention
        self.norm = nn.LayerNorm(dim, eps=1e-6)
        self.attn = attention(dim, num_heads, qkv_bias=True, qk_norm=qk_norm, norm_layer=nn.LayerNorm)
        self.ffn = None if is_unified else nn.Sequential(nn.LayerNorm(dim, eps=1e-6), Mlp(dim, round(ratio * dim)))
        self.drop = nn.Dropout(proj_drop)

    def forward(self, x: Tensor, is_causal: bool = False) -> Tensor:
        x = x + self.drop(self.attn(self.norm(x), is_causal=is_causal))
        return x if self.ffn is None else x + self.drop(self.ffn(x))
