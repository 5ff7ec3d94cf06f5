"""Attention over a few tokens on CUDA: one Triton kernel forward and one back, each with a whole head in one tile."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _tile(tensor: tl.tensor, strides: tl.tuple, TOKENS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """The addresses of this program's image and head, padded to powers of two, and which of them are real."""
    rows = tl.arange(0, max(16, triton.next_power_of_2(TOKENS)))[:, None]
    columns = tl.arange(0, max(16, triton.next_power_of_2(WIDTH)))[None, :]
    start = tensor + tl.program_id(0).to(tl.int64) * strides[0] + tl.program_id(1) * strides[1]
    return start + rows * strides[2] + columns * strides[3], (rows < TOKENS) & (columns < WIDTH)


@triton.jit
def _load(tensor: tl.tensor, strides: tl.tuple, TOKENS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    addresses, real = _tile(tensor, strides, TOKENS, WIDTH)
    return tl.load(addresses, real, 0.0)


@triton.jit
def _store(tensor: tl.tensor, strides: tl.tuple, tile: tl.tensor, TOKENS: tl.constexpr, WIDTH: tl.constexpr) -> None:
    addresses, real = _tile(tensor, strides, TOKENS, WIDTH)
    tl.store(addresses, tile, real)


@triton.jit
def _weights(q: tl.tensor, k: tl.tensor, TOKENS: tl.constexpr, KEYS: tl.constexpr) -> tl.tensor:
    logits = tl.dot(q, tl.trans(k)) * KEYS**-0.5
    logits = tl.where(tl.arange(0, k.shape[0])[None, :] < TOKENS, logits, -float("inf"))
    weights = tl.exp(logits - tl.max(logits, 1)[:, None])
    return weights / tl.sum(weights, 1)[:, None]


@triton.jit
def _forward(
    tensors: tl.tuple, strides: tl.tuple, TOKENS: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr
) -> None:
    q = _load(tensors[0], strides[0], TOKENS, KEYS)
    k = _load(tensors[1], strides[1], TOKENS, KEYS)
    v = _load(tensors[2], strides[2], TOKENS, VALUES)
    _store(tensors[3], strides[3], tl.dot(_weights(q, k, TOKENS, KEYS), v), TOKENS, VALUES)


@triton.jit
def _backward(
    tensors: tl.tuple, strides: tl.tuple, TOKENS: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr
) -> None:
    q = _load(tensors[0], strides[0], TOKENS, KEYS)
    k = _load(tensors[1], strides[1], TOKENS, KEYS)
    v = _load(tensors[2], strides[2], TOKENS, VALUES)
    gradient = _load(tensors[3], strides[3], TOKENS, VALUES)
    weights = _weights(q, k, TOKENS, KEYS)
    of_weights = tl.dot(gradient, tl.trans(v))
    of_logits = weights * (of_weights - tl.sum(weights * of_weights, 1)[:, None]) * KEYS**-0.5
    _store(tensors[4], strides[4], tl.dot(of_logits, k), TOKENS, KEYS)
    _store(tensors[5], strides[5], tl.dot(tl.trans(of_logits), q), TOKENS, KEYS)
    _store(tensors[6], strides[6], tl.dot(tl.trans(weights), gradient), TOKENS, VALUES)


def _launch(kernel: Any, *tensors: Tensor) -> None:
    images, heads, tokens, keys = tensors[0].shape
    strides = tuple(each.stride() for each in tensors)
    kernel[images, heads](tensors, strides, tokens, keys, tensors[2].shape[-1], num_warps=2 if tokens <= 32 else 8)


def _heads_inside_tokens(like: Tensor) -> Tensor:
    """The layout in which joining the heads needs no copy."""
    images, heads, tokens, width = like.shape
    return like.new_empty(images, tokens, heads, width).transpose(1, 2)


@torch.library.custom_op("uvit::short_attention", mutates_args=())
def short_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    mixed = _heads_inside_tokens(v)
    _launch(_forward, q, k, v, mixed)
    return mixed


@torch.library.custom_op("uvit::short_attention_gradients", mutates_args=())
def _gradients(q: Tensor, k: Tensor, v: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    of_q, of_k, of_v = map(_heads_inside_tokens, (q, k, v))
    _launch(_backward, q, k, v, gradient, of_q, of_k, of_v)
    return of_q, of_k, of_v


short_attention.register_fake(lambda q, k, v: _heads_inside_tokens(v))
_gradients.register_fake(lambda q, k, v, gradient: tuple(map(_heads_inside_tokens, (q, k, v))))
short_attention.register_autograd(
    lambda ctx, gradient: _gradients(*ctx.saved_tensors, gradient),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
