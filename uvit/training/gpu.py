"""What speeds up a small model on CUDA, whose kernels take less time to run than to launch."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention

from uvit.data.feed import Batch

WARM_UP_PASSES = 3
# The fastest of those tried on Hopper GPUs. The names that end in 1 or 2 belong to the backward pass.
TILE_NAMES = ("BLOCK_M", "BLOCK_N", "BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2", "num_warps", "num_stages")
SHORT_TILES, LONG_TILES = (
    {"FORCE_USE_FLEX_ATTENTION": True, **dict(zip(TILE_NAMES, sizes, strict=True))}
    for sizes in [(32, 16, 16, 32, 32, 16, 1, 2), (128, 32, 32, 128, 128, 32, 4, 3)]
)
_flex_attention: Any = torch.compile(flex_attention, dynamic=False)


def _attention(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Any = None, dropout_p: float = 0, is_causal: bool = False
) -> Any:
    if v.dtype != torch.float32 or not 16 <= v.shape[-1] <= 64 or attn_mask is not None or dropout_p or is_causal:
        return scaled_dot_product_attention(q, k, v, attn_mask, dropout_p, is_causal)
    return _flex_attention(q, k, v, kernel_options=SHORT_TILES if v.shape[-2] <= 128 else LONG_TILES)


def tiled_attention() -> AbstractContextManager:
    """In place of torch's fp32 kernel, which ignores TF32, pads 65 tokens to 128, and takes most of a step's time."""
    return patch("torch.nn.functional.scaled_dot_product_attention", _attention)


def can_replay(model: nn.Module) -> bool:
    """A user's block may decide things in Python, which a replay would skip; and warming up would move a buffer."""
    is_stock = all(type(layer).__module__.startswith(("torch.", "timm.", "uvit.")) for layer in model.modules())
    return is_stock and not list(model.buffers())


class Replay:
    """A forward and backward pass, recorded once as a CUDA graph. Dropout still follows the generator's seed."""

    def __init__(self, backward: Callable[[Batch], Tensor], batch: Batch, model: nn.Module) -> None:
        self.batch, self.graph = (batch[0].clone(), batch[1].clone()), torch.cuda.CUDAGraph()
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
