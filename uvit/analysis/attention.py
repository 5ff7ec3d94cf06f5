"""Reading attention weights out of a timm ViT, whose fused kernel never stores them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from timm.layers import Attention
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor

from uvit.errors import require


class LayerTrace(NamedTuple):
    attn: Attention
    normed: Tensor  # what the attention module was given
    output: Tensor  # the residual stream after the layer


@torch.no_grad()
def trace_layers(model: VisionTransformer, images: Tensor, layers: Sequence[int]) -> list[LayerTrace]:
    """Run `images` through `model` in evaluation mode, keeping what the given layers saw and produced."""
    require(images.ndim == 4, f"images must be (B, C, H, W), not {tuple(images.shape)}")
    blocks = [model.blocks[layer] for layer in layers]
    require(all(hasattr(getattr(block, "attn", None), "qkv") for block in blocks), "Each block needs an `attn.qkv`")
    inputs: list[Tensor] = []
    outputs: list[Tensor] = []
    hooks = [block.attn.register_forward_pre_hook(lambda _, args: inputs.append(args[0])) for block in blocks]
    hooks += [block.register_forward_hook(lambda _, args, output: outputs.append(output)) for block in blocks]
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval().forward_features(images.to(model.patch_embed.proj.weight))
    finally:
        for hook in hooks:
            hook.remove()
        for module, training in modes.items():
            module.training = training
    return [LayerTrace(block.attn, *seen) for block, *seen in zip(blocks, inputs, outputs, strict=True)]


@torch.no_grad()
def weights_and_values(trace: LayerTrace) -> tuple[Tensor, Tensor]:
    """Attention weights (B, heads, T, T), and the values before any activation (B, heads, T, head width)."""
    attn = trace.attn
    q, k, v = attn.qkv(trace.normed).unflatten(-1, (3, attn.num_heads, -1)).permute(2, 0, 3, 1, 4)
    if hasattr(attn, "q_norm"):
        q, k = attn.q_norm(q), attn.k_norm(k)
    return (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1), v


def cls_attention(model: VisionTransformer, images: Tensor) -> Tensor:
    """The attention of [CLS] to each patch in the last layer, averaged over heads: (B, rows, cols)."""
    require(getattr(model, "cls_token", None) is not None, "The model has no [CLS] token")
    weights, _ = weights_and_values(trace_layers(model, images, [-1])[0])
    grid = model.patch_embed.dynamic_feat_size(images.shape[-2:])
    return weights[:, :, 0, model.num_prefix_tokens :].mean(1).unflatten(-1, grid)
