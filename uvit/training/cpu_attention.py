"""Attention over few tokens on a CPU, where torch's fused kernel spends its time on setting up each tiny head.

It is written in numpy, which multiplies strided matrices where they lie. torch would copy each of them first.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


def _pair_products(keys: np.ndarray, queries: np.ndarray, scale: float) -> np.ndarray:
    """As (key, batch, head, query): a sum over keys then adds a few long rows, not a short row for each query."""
    batch, heads, count, _ = queries.shape
    products = np.empty((keys.shape[2], batch, heads, count), keys.dtype)
    columns = np.multiply(queries.mT, scale, order="C")  # BLAS multiplies by a small transpose slowly
    np.matmul(keys, columns, out=_by_head(products))
    return products


def _by_head(pairs: np.ndarray) -> np.ndarray:
    """A view as (batch, head, key, query)."""
    return pairs.transpose(1, 2, 0, 3)


def _mix(weights: np.ndarray, vectors: np.ndarray) -> Tensor:
    """`weights @ vectors`, stored with a token's heads side by side, as a linear layer reads and writes them."""
    batch, heads, tokens, _ = weights.shape
    mixed = np.empty((batch, tokens, heads, vectors.shape[-1]), vectors.dtype).swapaxes(1, 2)
    return torch.from_numpy(np.matmul(weights, vectors, out=mixed))


class ShortAttention(torch.autograd.Function):
    """softmax(q kᵀ / √d) v, for tensors of (batch, head, token, width)."""

    @staticmethod
    @np.errstate(all="ignore")  # a step that overflows is the loop's to report
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        q, k, v = query.numpy(), key.numpy(), value.numpy()
        weights = _pair_products(k, q, q.shape[-1] ** -0.5 / math.log(2))
        weights -= weights.max(0)
        shared = torch.from_numpy(weights).exp2_()  # the quickest exponential of either library
        weights *= 1 / weights.sum(0)
        ctx.save_for_backward(query, key, value, shared)
        return _mix(_by_head(weights).mT, v)

    @staticmethod
    @once_differentiable
    @np.errstate(all="ignore")
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:  # type: ignore[override]
        q, k, v, weights, of_output = (each.numpy() for each in (*ctx.saved_tensors, gradient))
        of_value = _mix(_by_head(weights), of_output)
        of_logits = _pair_products(v, of_output, q.shape[-1] ** -0.5)
        of_logits -= np.einsum("k...,k...->...", of_logits, weights)
        of_logits *= weights
        return _mix(_by_head(of_logits).mT, k), _mix(_by_head(of_logits), q), of_value
