"""Blocks for test_fairness.py, each with one habit that people's blocks have."""

import torch
import torch.nn.functional as F
from timm.layers import Mlp
from timm.models.vision_transformer import Block
from torch import nn


class Plain(nn.Module):
    """uViT's layer. It takes few keywords, and no **kwargs."""

    def __init__(self, dim, num_heads, qk_norm=False, proj_drop=0.0):
        super().__init__()
        self.num_heads = num_heads
        self.norm = nn.LayerNorm(dim, eps=1e-6)
        self.into = nn.Linear(dim, 3 * dim)
        self.key_norm = nn.LayerNorm(dim // num_heads) if qk_norm else nn.Identity()
        self.out = nn.Linear(dim, dim)
        self.noise = nn.Dropout(proj_drop)

    def update(self, x, is_causal):
        parts = self.into(self.norm(x)).chunk(3, 2)
        q, k, v = (part.unflatten(2, (self.num_heads, -1)).transpose(1, 2) for part in parts)
        heads = F.scaled_dot_product_attention(q, self.key_norm(k), F.gelu(v), is_causal=is_causal)
        return self.noise(self.out(heads.transpose(1, 2).reshape(x.shape)))

    def forward(self, x, is_causal=False):
        return x + self.update(x, is_causal)


class OwnStart(Plain):
    def __init__(self, dim, how, **others):
        super().__init__(dim, **others)
        self.how = how
        if how == "init":
            nn.init.zeros_(self.out.weight)
        elif how == "data":
            self.out.weight.data.mul_(0)
        elif how == "replaced":
            self.out.weight = nn.Parameter(torch.zeros(dim, dim))
        self.into.bias.data[:dim] = 3

    def init_weights(self):
        if self.how == "method":
            nn.init.zeros_(self.out.weight)


class TorchsOwn(nn.Module):
    def __init__(self, dim, num_heads):
        super().__init__()
        self.attention = nn.MultiheadAttention(dim, num_heads, batch_first=True)

    def forward(self, x):
        return x + self.attention(x, x, x)[0]


class WithFfn(Plain):
    def __init__(self, dim, proj_drop, **others):
        super().__init__(dim, proj_drop=proj_drop, **others)
        self.ffn = Mlp(dim, drop=proj_drop)

    def forward(self, x):
        return super().forward(x) + self.ffn(x)


class DeadWeight(Plain):
    def __init__(self, dim, **others):
        super().__init__(dim, **others)
        self.unused = nn.Linear(dim, 5 * dim)
        self.frozen = nn.Parameter(torch.ones(dim), requires_grad=False)

    def forward(self, x):
        return super().forward(x) * self.frozen


class InThrees(Plain):
    """Its head width must be a multiple of three, and it finds that out only when it runs."""

    def forward(self, x):
        return super().forward(x).unflatten(2, (self.num_heads, 3, -1)).flatten(2)


class Expert(Plain):
    """Two of the tokens, chosen by their values, go through one more layer."""

    def __init__(self, dim, **others):
        super().__init__(dim, **others)
        self.expert = nn.Linear(dim, dim)

    def forward(self, x):
        chosen = x[..., 1] >= x[..., 1].topk(2).values[:, 1:]
        return super().forward(x).index_put((chosen,), self.expert(x[chosen]), accumulate=True)


class Peeks(Plain):
    """One position reads the next, through a gate that is shut until training opens it."""

    def __init__(self, dim, at, **others):
        super().__init__(dim, **others)
        self.at = at
        self.gate = nn.Parameter(torch.zeros(dim))

    def forward(self, x, is_causal=False):
        is_there = (torch.arange(x.shape[1]) == self.at)[:, None]
        return super().forward(x, is_causal) + is_there * self.gate * x.roll(-1, 1)


class Placed(Plain):
    def __init__(self, dim, layer_index, num_layers, gain=1, tags=(), **others):
        super().__init__(dim, **others)
        self.told = layer_index, num_layers, gain, tags


class Wrapper(nn.Module):
    def __init__(self, **timms):
        super().__init__()
        self.inner = Block(**timms)

    def forward(self, x):
        return self.inner(x)


class Swallows(nn.Module):
    def __init__(self, dim, **unused):
        super().__init__()
        self.layer = nn.Linear(dim, dim)

    def forward(self, x):
        return x + self.layer(x)


class Narrows(Plain):
    def forward(self, x):
        return super().forward(x)[..., 1:]


class ReturnsTwo(Plain):
    def forward(self, x):
        return super().forward(x), None


class OtherNames(nn.Linear):
    def __init__(self, d_model):
        super().__init__(d_model, d_model)


class Misspells(Plain):
    def forward(self, x):
        return self.nrom(x)
