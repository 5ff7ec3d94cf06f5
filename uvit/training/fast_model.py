"""A twin of a plain model that shares its weights and computes the same, by the fast paths of its device."""

import copy
import os
import shutil
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import Attention
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from uvit.models.architectures import Transformer
from uvit.models.attenfeed import AttenFeed, AttenFeedAfter, UnifiedBlock
from uvit.system.errors import require
from uvit.training import cpu, gpu
from uvit.training.machine import Machine

COMPILED_SHAPES = 1024  # torch stops compiling after eight, and one process trains many models
Kernels = dict[Any, Any]  # functions of torch, and ours to call in their place


class Replacing(TorchFunctionMode):
    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.kernels.get(func, func)(*args, **(kwargs or {}))


class WithKernels(nn.Module):
    """A layer that runs on `kernels`, also when gradient checkpointing runs it again."""

    def __init__(self, layer: nn.Module, kernels: Kernels) -> None:
        super().__init__()
        self.layer = layer
        self.kernels = kernels

    def forward(self, x: Tensor, **keywords: Any) -> Tensor:
        with Replacing(self.kernels):
            return self.layer(x, **keywords)


@dataclass
class _Backend:
    """For torch.compile: puts `kernels` into the traced graph, then compiles that."""

    kernels: Kernels

    def __call__(self, traced: torch.fx.GraphModule, inputs: Any) -> Any:
        for node in traced.graph.nodes:
            node.target = self.kernels.get(node.target, node.target)
        module = torch.fx.GraphModule(traced, traced.graph)
        # Bare, torch would pass `module` by as its own code, and would unwrap `compiled`.
        compiled = torch.compile(lambda *arguments: module(*arguments), dynamic=False)
        return lambda *arguments: compiled(*arguments)


class ClsOnly(nn.Module):
    """A model's last block for [CLS] alone, which is all that the head reads."""

    def __init__(self, block: Block) -> None:
        super().__init__()
        self.block = block

    def forward(self, x: Tensor) -> Tensor:
        block = self.block
        attn = block.attn
        normed = block.norm1(x)
        dim = x.shape[-1]
        q = F.linear(normed[:, :1], attn.qkv.weight[:dim], attn.qkv.bias[:dim])
        k, v = F.linear(normed, attn.qkv.weight[dim:], attn.qkv.bias[dim:]).chunk(2, dim=-1)
        mixed = AttenFeed.attend(attn, q, k, attn.act(v) if type(attn) is AttenFeed else v)
        mixed = attn.act(mixed) if type(attn) is AttenFeedAfter else mixed
        x = x[:, :1] + block.drop_path1(block.ls1(attn.proj_drop(attn.proj(attn.norm(mixed)))))
        if type(block) is Block:
            x = x + block.drop_path2(block.ls2(block.mlp(block.norm2(x))))
        return x


def _needs_only_cls(model: Any) -> bool:
    """Whether we know what the last block computes: a subclass or an adapter on qkv could do anything."""
    last = model.blocks[-1]
    known = type(last) in (Block, UnifiedBlock) and type(last.attn) in (Attention, AttenFeed, AttenFeedAfter)
    known = known and type(last.attn.qkv) is nn.Linear and last.attn.qkv.bias is not None
    return known and isinstance(model, Transformer) and model.global_pool == "token"


def _compiled(blocks: list[Any], kernels: Kernels) -> list[Any]:
    """Block by block: all layers, and later models of the same shape, then share one compilation."""
    compilers = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
    require(any(map(shutil.which, compilers)), "--compile needs a C++ compiler. Install g++, or name yours in CXX.")
    torch._dynamo.config.cache_size_limit = torch._dynamo.config.accumulated_cache_size_limit = COMPILED_SHAPES
    return [torch.compile(block, backend=_Backend(kernels), dynamic=False) for block in blocks]


def fast_model(model: Any, machine: Machine) -> nn.Module:
    if not hasattr(model, "blocks"):  # a linear probe
        return model
    blocks = list(model.blocks)
    kernels: Kernels = {}
    if machine.device.type == "cpu":
        cpu.keep_freed_memory()
        kernels = cpu.kernels(machine.hardware)
        if _needs_only_cls(model):
            blocks[-1] = ClsOnly(blocks[-1])
    elif machine.device.type == "cuda" and machine.runtime.compile:
        kernels = gpu.kernels()
    blocks = _compiled(blocks, kernels) if machine.runtime.compile else [WithKernels(each, kernels) for each in blocks]
    twin = copy.copy(model)
    twin._modules = dict(model._modules)
    twin.pos_drop = WithKernels(model.pos_drop, kernels)
    twin.blocks = nn.Sequential(*blocks)
    return twin
