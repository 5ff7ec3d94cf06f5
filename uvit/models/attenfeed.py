"""AttenFeed (eq. 4) and the layer made of it (eq. 5)."""

from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import Attention
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from uvit.errors import require


class AttenFeed(Attention):
    """Multi-head self-attention with an activation on the values, before the tokens are mixed.

    Maps (B, T, D) to (B, T, D). `act_after` moves the activation behind the mixing, as a control.
    Other keywords are those of timm's Attention.
    """

    def __init__(
        self, dim: int, num_heads: int, act_layer: type[nn.Module] = nn.GELU, act_after: bool = False, **kwargs: Any
    ) -> None:
        require(num_heads > 0 and dim % num_heads == 0, f"The width {dim} is not a multiple of the {num_heads} heads")
        super().__init__(dim, num_heads=num_heads, **{"qkv_bias": True, **kwargs})
        self.act = act_layer()
        self.act_after = act_after

    def forward(self, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        return attend(self, q, k, v, attn_mask, is_causal)


def attend(
    attn: Attention, q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False
) -> Tensor:
    """All that follows the qkv projection, in an AttenFeed or a plain Attention. `q` may have fewer rows than `k`."""
    if isinstance(attn, AttenFeed) and not attn.act_after:
        v = attn.act(v)
    q, k, v = (part.unflatten(-1, (attn.num_heads, -1)).transpose(1, 2) for part in (q, k, v))
    dropout = attn.attn_drop.p if attn.training else 0.0
    q, k = attn.q_norm(q), attn.k_norm(k)
    if q.is_cpu and q.dtype == torch.bfloat16 and attn_mask is None and not (dropout or is_causal):
        mixed = _unfused_attention(q, k, v)
    else:
        mixed = F.scaled_dot_product_attention(q, k, v, attn_mask, dropout, is_causal)
    mixed = mixed.transpose(1, 2).flatten(2)
    if isinstance(attn, AttenFeed) and attn.act_after:
        mixed = attn.act(mixed)
    return attn.proj_drop(attn.proj(attn.norm(mixed)))


def _unfused_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """In bf16 on a CPU, torch's fused kernel takes several times as long as these three steps."""
    images_and_heads = q.shape[:2]
    q, k, v = (part.flatten(0, 1) for part in (q, k, v))
    scores = torch.baddbmm(q.new_zeros(()), q, k.mT, beta=0, alpha=q.shape[-1] ** -0.5)
    return torch.bmm(scores.softmax(-1), v).unflatten(0, images_and_heads)


class UnifiedBlock(Block):
    """`x + AttenFeed(LN(x))`: timm's Block without its second half. Use it as a VisionTransformer's `block_fn`."""

    def __init__(
        self, dim: int, num_heads: int, act_layer: type[nn.Module] = nn.GELU, act_after: bool = False, **kwargs: Any
    ) -> None:
        kwargs = {"qkv_bias": True, **kwargs, "attn_layer": AttenFeed, "mlp_layer": nn.Identity}
        super().__init__(dim, num_heads, **kwargs)
        del self.norm2, self.mlp, self.ls2, self.drop_path2
        self.attn.act, self.attn.act_after = act_layer(), act_after

    def forward(self, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
        return x + self.drop_path1(self.ls1(self.attn(self.norm1(x), attn_mask, is_causal)))
