"""AttenFeed (eq. 4) and the layer made of it (eq. 5)."""

from typing import Any

import torch.nn.functional as F
from timm.layers import Attention, maybe_add_mask, resolve_self_attn_mask
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from uvit.system.errors import require


class AttenFeed(Attention):
    """Multi-head self-attention with an activation on the values, before the tokens are mixed.

    Maps (B, T, D) to (B, T, D). Other keywords are those of timm's Attention.
    """

    def __init__(self, dim: int, num_heads: int, act_layer: type[nn.Module] = nn.GELU, **kwargs: Any) -> None:
        require(num_heads > 0 and dim % num_heads == 0, f"The width {dim} is not a multiple of the {num_heads} heads")
        super().__init__(dim, num_heads=num_heads, **{"qkv_bias": True, **kwargs})
        self.act = act_layer()

    def forward(self, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        v = self.act(v)
        x = self.attend(q, k, v, attn_mask, is_causal)
        return self.proj_drop(self.proj(self.norm(x)))

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False
    ) -> Tensor:
        """softmax(q kᵀ / √d) v for each head: ordinary attention."""
        q, k, v = [part.unflatten(-1, (self.num_heads, -1)).transpose(1, 2) for part in (q, k, v)]
        q, k = self.q_norm(q), self.k_norm(k)
        if self.fused_attn:
            x = F.scaled_dot_product_attention(q, k, v, attn_mask, self.attn_drop.p * float(self.training), is_causal)
        else:  # timm's switch, for tools that read the attention weights
            logits = q * self.scale @ k.transpose(-2, -1)
            logits = maybe_add_mask(logits, resolve_self_attn_mask(k.shape[-2], logits, attn_mask, is_causal))
            x = self.attn_drop(logits.softmax(dim=-1)) @ v
        return x.transpose(1, 2).flatten(2)


class AttenFeedAfter(AttenFeed):
    """A control: the activation comes after the tokens are mixed."""

    def forward(self, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        x = self.act(self.attend(q, k, v, attn_mask, is_causal))
        return self.proj_drop(self.proj(self.norm(x)))


class UnifiedBlock(Block):
    """`x + AttenFeed(LN(x))`: timm's Block without its second half. Use it as a VisionTransformer's `block_fn`."""

    def __init__(self, dim: int, num_heads: int, act_layer: type[nn.Module] = nn.GELU, **kwargs: Any) -> None:
        attn_layer = AttenFeedAfter if kwargs.get("attn_layer") is AttenFeedAfter else AttenFeed
        kwargs = {"qkv_bias": True, **kwargs, "attn_layer": attn_layer, "mlp_layer": nn.Identity}
        super().__init__(dim, num_heads, **kwargs)
        del self.norm2, self.mlp, self.ls2, self.drop_path2
        self.attn.act = act_layer()

    def forward(self, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
        return x + self.drop_path1(self.ls1(self.attn(self.norm1(x), attn_mask, is_causal)))
