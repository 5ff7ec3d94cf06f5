"""The attention weights that a block really computes, read off its calls to torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from uvit.system.errors import require


class AttentionSpy(TorchFunctionMode):
    """Collects the logits of each attention run inside it: a fused call, or a softmax that goes on to mix tokens."""

    def __init__(self, keep: Any = torch.clone) -> None:
        super().__init__()
        self.keep = keep
        self.logits: list[Tensor] = []
        self.softmax: tuple[Any, Any] = (None, None)  # the latest one's input and output

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if func is F.scaled_dot_product_attention:
            self.logits.append(self.keep(_fused_logits(*args, **(kwargs or {}))))
        elif name == "softmax" and torch.equal(result, args[0].softmax(-1, dtype=result.dtype)):
            self.softmax = args[0], result
        elif name in ("matmul", "__matmul__", "bmm", "einsum") and any(arg is self.softmax[1] for arg in args):
            self.logits.append(self.keep(self.softmax[0]))
        return result


def _fused_logits(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], dim=-3)
    logits = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones_like(logits, dtype=torch.bool).tril()
    if attn_mask is None:
        return logits
    return logits.masked_fill(~attn_mask, -torch.inf) if attn_mask.dtype == torch.bool else logits + attn_mask


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


class LayerTrace(NamedTuple):
    weights: Tensor  # (B, heads, T, T)
    output: Tensor  # the residual stream after the layer


def trace_layer(model: Any, images: Tensor, layer: int) -> LayerTrace:
    """Run `images` through `model` in evaluation mode, and then one of its blocks again under the spy."""
    require(images.ndim == 4, f"images must be (B, C, H, W), not {tuple(images.shape)}")
    depth = len(getattr(model, "blocks", ()))
    calls = []
    require(-depth <= layer < depth, f"layer is {layer}, and the model has {depth} blocks, counted from 0")
    block = model.blocks[layer]
    with evaluating(model):
        with block.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True):
            model.forward_features(images.to(next(model.parameters())))
        require(calls, "The model does not call that block as a module")
        with AttentionSpy() as spy:
            output = block.forward(*calls[0][0], **calls[0][1])
    batch, tokens = output.shape[:2]
    shapes = [(logits.shape[0] % batch, *logits.shape[-2:]) for logits in spy.logits]
    require(
        shapes == [(0, tokens, tokens)],
        "A map needs a block that makes one softmax attention over all its tokens, by "
        "F.scaled_dot_product_attention or by a softmax and a matrix product",
    )
    return LayerTrace(spy.logits[0].softmax(-1).reshape(batch, -1, tokens, tokens), output)


def cls_attention(model: Any, images: Tensor, layer: int = -1) -> Tensor:
    """The attention of [CLS] to each patch, averaged over heads: (B, rows, cols). `layer` indexes `model.blocks`."""
    require(getattr(model, "cls_token", None) is not None, "The model has no [CLS] token")
    weights = trace_layer(model, images, layer).weights
    rows, columns = model.patch_embed.dynamic_feat_size(images.shape[-2:])
    require(weights.shape[-1] > rows * columns, "That block does not see the [CLS] token")
    return weights[:, :, 0, -rows * columns :].mean(1).unflatten(-1, (rows, columns))


def largest_logit(model: nn.Module, inputs: Tensor) -> float | None:
    """The largest attention logit of any layer and head, or None for blocks whose attention the spy cannot see."""
    with evaluating(model), AttentionSpy(keep=torch.max) as spy:
        model(inputs)
    return max(map(float, spy.logits), default=None)
