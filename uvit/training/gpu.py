"""What speeds up a small model on CUDA, whose kernels take less time to run than to launch."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention

from uvit.data.feed import Batch

WARM_UP_PASSES = 3
# Larger tiles save a quarter of the kernel's time at 577 tokens, but need shared memory that a consumer GPU may lack.
TILES: Any = {"FORCE_USE_FLEX_ATTENTION": True, "BLOCK_M": 32, "BLOCK_N": 16, "num_warps": 1, "num_stages": 2}
TILES |= {"BLOCK_M1": 16, "BLOCK_N1": 32, "BLOCK_M2": 32, "BLOCK_N2": 16}  # of the backward pass


@cache
def _compiled_kernel() -> Any:
    return torch.compile(flex_attention, dynamic=False)


def _attention(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Any = None, dropout_p: float = 0, is_causal: bool = False
) -> Any:
    if v.dtype != torch.float32 or not 16 <= v.shape[-1] <= 64 or attn_mask is not None or dropout_p or is_causal:
        return scaled_dot_product_attention(q, k, v, attn_mask, dropout_p, is_causal)
    kernel = flex_attention if torch.compiler.is_compiling() else _compiled_kernel()  # evaluation is not compiled
    return kernel(q, k, v, kernel_options=TILES)


def tiled_attention() -> AbstractContextManager:
    """In place of torch's fp32 kernel, which would take most of a compiled step's time."""
    return patch("torch.nn.functional.scaled_dot_product_attention", _attention)


def can_replay(model: nn.Module) -> bool:
    """A user's block may decide things in Python, which a replay would skip; and warming up would move a buffer."""
    is_stock = all(type(layer).__module__.startswith(("torch.", "timm.", "uvit.")) for layer in model.modules())
    return is_stock and not list(model.buffers())


class Replay:
    """A forward and backward pass, recorded once as a CUDA graph. Dropout still follows the generator's seed."""

    def __init__(self, backward: Callable[[Batch], Tensor], batch: Batch, model: nn.Module) -> None:
        self.batch = batch[0].clone(), batch[1].clone()
        self.graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(WARM_UP_PASSES):
                backward(self.batch)
                model.zero_grad()
        with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
            self.loss = backward(self.batch)
        self.gradients = [(parameter, parameter.grad) for parameter in model.parameters()]

    def __call__(self, batch: Batch) -> Tensor:
        for recorded, new in zip(self.batch, batch, strict=True):
            recorded.copy_(new)
        self.graph.replay()
        for parameter, gradient in self.gradients:
            parameter.grad = gradient
        return self.loss
