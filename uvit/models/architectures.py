"""The architectures: each is timm's VisionTransformer with a choice of layer."""

import importlib
import os
import sys
from functools import partial
from typing import Any

from timm.layers import Attention, LayerNorm, Mlp
from timm.models import checkpoint_seq
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from uvit.errors import UvitError, require
from uvit.models.attenfeed import AttenFeed, UnifiedBlock, attend
from uvit.models.linear import OneDnnLinear, linear

ARCHITECTURES: dict[str, dict[str, Any]] = {
    "uvit": {"block_fn": UnifiedBlock},
    "xvit": {"block_fn": UnifiedBlock, "act_layer": nn.Identity},
    "vit": {},
    "vit-gelu": {"attn_layer": AttenFeed},
    "uvit-after": {"block_fn": partial(UnifiedBlock, act_after=True)},
}


def import_block(arch: str) -> type[nn.Module]:
    """The class that `module:Class` names. The module is installed, or lies in the current folder."""
    module, _, name = arch.partition(":")
    require(module and name, f"arch is {arch!r}; the valid values are {', '.join(ARCHITECTURES)} and module:Class")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        block = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise UvitError(f"Could not import {arch}, installed or from {os.getcwd()}: {error}") from error
    require(isinstance(block, type) and issubclass(block, nn.Module), f"{arch} is not a subclass of torch.nn.Module")
    return block


class Transformer(VisionTransformer):
    """A VisionTransformer of one of our architectures. `pre_logits` gives the toy head and initialisation."""

    def __init__(self, arch: str = "uvit", pre_logits: bool = False, norm_eps: float = 1e-6, **kwargs: Any) -> None:
        layers = ARCHITECTURES[arch] if arch in ARCHITECTURES else {"block_fn": import_block(arch)}
        super().__init__(**{"norm_layer": partial(LayerNorm, eps=norm_eps), **layers, **kwargs})
        self.tanh_head = pre_logits
        if pre_logits:
            self.reset_classifier(self.num_classes)
            _initialise(self.patch_embed)
            nn.init.normal_(self.cls_token, std=0.02)

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        super().reset_classifier(num_classes, global_pool)
        if self.tanh_head and num_classes:
            head = Mlp(self.embed_dim, self.embed_dim, num_classes, act_layer=nn.Tanh)
            self.head = _initialise(head.to(self.patch_embed.proj.weight))

    def forward(self, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
        # In evaluation mode every layer runs whole, so that hooks see every token.
        last = self.blocks[-1]
        reads_cls_only = self.global_pool == "token" and attn_mask is None and not is_causal
        if not (self.training and reads_cls_only and _is_stock(last)):
            return super().forward(x, attn_mask=attn_mask, is_causal=is_causal)
        x = self.norm_pre(self.patch_drop(self._pos_embed(self.patch_embed(x))))
        for block in list(self.blocks)[:-1]:
            x = checkpoint_seq([block], x) if self.grad_checkpointing else block(x)
        return self.forward_head(self.norm(_cls_output(last, x)))


def _initialise(module: nn.Module) -> nn.Module:
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.normal_(layer.weight, std=0.02)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return module


def _is_stock(block: Block) -> bool:
    """Whether we know what `block` computes: a subclass or an adapter on qkv could do anything."""
    stock = type(block) in (Block, UnifiedBlock) and type(block.attn) in (Attention, AttenFeed)
    return stock and type(block.attn.qkv) in (nn.Linear, OneDnnLinear) and block.attn.qkv.bias is not None


def _cls_output(block: Block, x: Tensor) -> Tensor:
    """`block(x)[:, :1]` from one query row: the head reads nothing else."""
    normed, qkv, dim = block.norm1(x), block.attn.qkv, x.shape[-1]
    q = linear(qkv, normed[:, :1], slice(dim))
    k, v = linear(qkv, normed, slice(dim, None)).chunk(2, dim=-1)
    x = x[:, :1] + block.drop_path1(block.ls1(attend(block.attn, q, k, v)))
    if isinstance(block, UnifiedBlock):
        return x
    return x + block.drop_path2(block.ls2(block.mlp(block.norm2(x))))
