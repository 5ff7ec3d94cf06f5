"""Quicker ways for a CPU to compute what torch's dropout, linear layers and attention compute."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

LEVELS = 2**16
MOST_TOKENS = 40  # beyond this, torch's fused attention is the quicker


@torch.library.custom_op("uvit::kept_units", mutates_args=())
def _kept_units(seed: Tensor, count: int, dropped: int) -> Tensor:
    """Ones and zeros. As an operator it survives torch.compile, whose own random numbers are slow on a CPU."""
    bits = np.random.SFC64(int(seed)).random_raw(count // 4 + 1).view(np.uint16)[:count]
    return torch.from_numpy((bits >= dropped).view(np.uint8))


_kept_units.register_fake(lambda seed, count, dropped: seed.new_empty(count, dtype=torch.uint8))


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """From 16 random bits a unit, so the rate is rounded to a multiple of 1/65536."""
    if inplace or not training or not 0 < p < 1:
        return F.dropout(input, p, training, inplace)
    dropped = min(round(p * LEVELS), LEVELS - 1)
    # Seeding from torch's generator keeps manual_seed and gradient checkpointing in force.
    kept = _kept_units(torch.randint(2**62, ()), input.numel(), dropped)
    return input * kept.to(input.dtype).mul_(LEVELS / (LEVELS - dropped)).view(input.shape)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight.contiguous(), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        rows = gradient.flatten(0, -2).contiguous()
        inputs = x.flatten(0, -2).contiguous()
        of_bias = rows.sum(0) if ctx.needs_input_grad[2] else None
        return _product(rows, weight.T).view(x.shape), _product(inputs.T, rows.T).T, of_bias


def onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    plain_fp32 = input.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if plain_fp32 and not torch.compiler.is_compiling() and input.ndim >= weight.ndim == 2 and input.numel():
        return _OneDnnLinear.apply(input, weight, bias)
    return F.linear(input, weight, bias)


def prefers_onednn(cpu_name: str) -> bool:
    """torch's default, MKL, runs AMD's AVX-512 CPUs at half their speed. With only AVX2 it is at least as fast."""
    is_there = hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return is_there and "AMD" in cpu_name and torch.backends.cpu.get_cpu_capability() == "AVX512"


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **others: Any,
) -> Tensor:
    """Two products and a softmax, for a short sequence that needs nothing more."""
    if attn_mask is not None or dropout_p or is_causal or others or key.shape[-2] > MOST_TOKENS:
        return F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **others)
    return (query * query.shape[-1] ** -0.5 @ key.mT).softmax(-1) @ value


def kernels(cpu_name: str) -> dict[Any, Any]:
    chosen = {F.dropout: dropout, F.scaled_dot_product_attention: attention}
    return chosen | {F.linear: onednn_linear} if prefers_onednn(cpu_name) else chosen
