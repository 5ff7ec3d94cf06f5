"""Every trick that speeds up training on a CPU. They are applied to a plain model, and keep its mathematics."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from timm.layers import Attention
from timm.models import checkpoint_seq
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from uvit.models.architectures import Transformer
from uvit.models.attenfeed import AttenFeed, AttenFeedAfter, UnifiedBlock

LEVELS = 2**16


def speed_up(model: nn.Module, cpu_name: str) -> nn.Module:
    """Switch `model`'s layers in place, and return the module to train it through."""
    for layer in model.modules():
        if type(layer) is nn.Dropout and 0 < layer.p < 1:
            layer.__class__ = CheapDropout
    # torch's default, MKL, runs AMD's AVX-512 CPUs at half their speed. With only AVX2 it is at least as fast.
    if "AMD" in cpu_name and torch.backends.cpu.get_cpu_capability() == "AVX512" and hasattr(model, "blocks"):
        use_onednn(model.get_submodule("blocks"))
    known = isinstance(model, Transformer) and model.global_pool == "token" and _is_stock(model.blocks[-1])
    return ClsOnly(model) if known else model


@torch.library.custom_op("uvit::kept_units", mutates_args=())
def _kept_units(seed: Tensor, count: int, dropped: int) -> Tensor:
    """Ones and zeros. As an operator it survives torch.compile, whose own random numbers are slow on a CPU."""
    bits = np.random.SFC64(int(seed)).random_raw(count // 4 + 1).view(np.uint16)[:count]
    return torch.from_numpy((bits >= dropped).view(np.uint8))


_kept_units.register_fake(lambda seed, count, dropped: seed.new_empty(count, dtype=torch.uint8))


class CheapDropout(nn.Dropout):
    """Dropout from 16 random bits a unit, so the rate is rounded to a multiple of 1/65536."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return input
        dropped = min(round(self.p * LEVELS), LEVELS - 1)
        # Seeding from torch's generator keeps manual_seed and gradient checkpointing in force.
        kept = _kept_units(torch.randint(2**62, ()), input.numel(), dropped)
        return input * kept.to(input.dtype).mul_(LEVELS / (LEVELS - dropped)).view(input.shape)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _OneDnnProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight.contiguous(), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        rows = gradient.flatten(0, -2).contiguous()
        inputs = x.flatten(0, -2).contiguous()
        return _product(rows, weight.T).view(x.shape), _product(inputs.T, rows.T).T, rows.sum(0)


def _linear(layer: nn.Linear, x: Tensor, rows: slice = slice(None)) -> Tensor:
    """The outputs `rows` of a layer that has a bias."""
    weight, bias = (layer.weight, layer.bias) if rows == slice(None) else (layer.weight[rows], layer.bias[rows])
    plain_fp32 = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if isinstance(layer, OneDnnLinear) and layer.training and plain_fp32 and not torch.compiler.is_compiling():
        return _OneDnnProduct.apply(x, weight, bias)
    return F.linear(x, weight, bias)


class OneDnnLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return _linear(self, input)


def use_onednn(module: nn.Module) -> None:
    if hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        for layer in module.modules():
            if type(layer) is nn.Linear and layer.bias is not None:
                layer.__class__ = OneDnnLinear


def _is_stock(block: Block) -> bool:
    """Whether we know what `block` computes: a subclass or an adapter on qkv could do anything."""
    stock = type(block) in (Block, UnifiedBlock) and type(block.attn) in (Attention, AttenFeed, AttenFeedAfter)
    return stock and type(block.attn.qkv) in (nn.Linear, OneDnnLinear) and block.attn.qkv.bias is not None


class ClsOnly(nn.Module):
    """The model's logits, with one query row in its last layer: the head reads only [CLS]."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        model = self.model
        *blocks, last = model.blocks
        x = model.norm_pre(model.patch_drop(model._pos_embed(model.patch_embed(images))))
        for block in blocks:
            x = checkpoint_seq([block], x) if model.grad_checkpointing else block(x)
        attn = last.attn
        normed = last.norm1(x)
        dim = x.shape[-1]
        q = _linear(attn.qkv, normed[:, :1], slice(dim))
        k, v = _linear(attn.qkv, normed, slice(dim, None)).chunk(2, dim=-1)
        mixed = AttenFeed.attend(attn, q, k, attn.act(v) if type(attn) is AttenFeed else v)
        mixed = attn.act(mixed) if type(attn) is AttenFeedAfter else mixed
        x = x[:, :1] + last.drop_path1(last.ls1(attn.proj_drop(attn.proj(attn.norm(mixed)))))
        if type(last) is Block:
            x = x + last.drop_path2(last.ls2(last.mlp(last.norm2(x))))
        return model.forward_head(model.norm(x))
