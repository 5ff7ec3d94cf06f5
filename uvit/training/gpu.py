"""What speeds up a small model on CUDA, whose kernels take less time to run than to launch."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import flex_attention

from uvit.data.feed import Batch

# Larger tiles save a quarter of the kernel's time at 577 tokens, but need shared memory that a consumer GPU may lack.
TILES: Any = {"FORCE_USE_FLEX_ATTENTION": True, "BLOCK_M": 32, "BLOCK_N": 16, "num_warps": 1, "num_stages": 2}
TILES |= {"BLOCK_M1": 16, "BLOCK_N1": 32, "BLOCK_M2": 32, "BLOCK_N2": 16}  # of the backward pass
WARM_UP_PASSES = 3


def has_tiles() -> bool:
    """Older versions refuse our options, and head widths that are no power of two."""
    return torch.__version__ >= "2.7.1"


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **others: Any,
) -> Any:
    """In place of torch's fp32 kernel, which would take most of a compiled step's time."""
    is_plain = attn_mask is None and not (dropout_p or is_causal or others) and value.dtype == torch.float32
    widths = key.shape[-1], value.shape[-1]
    if is_plain and query.ndim == 4 and query.shape == key.shape and all(16 <= width <= 64 for width in widths):
        return flex_attention(query, key, value, kernel_options=TILES)
    return F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **others)


def kernels() -> dict[Any, Any]:
    """For a compiled model."""
    return {F.scaled_dot_product_attention: attention} if has_tiles() else {}


def is_ours(model: nn.Module) -> bool:
    return all(type(layer).__module__.startswith(("torch.", "timm.", "uvit.")) for layer in model.modules())


def can_replay(model: nn.Module) -> bool:
    """A user's block may decide things in Python, which a replay would skip, so it must say that it does not."""
    blocks = getattr(model, "blocks", [model])
    is_safe = all(is_ours(block) or getattr(block, "cuda_graph_safe", False) for block in blocks)
    return is_safe and not list(model.buffers())  # warming up would move one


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
