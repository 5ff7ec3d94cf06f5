"""The Gated Attention Unit (Hua et al., arXiv:2202.10447): a gated FFN whose values pass through one attention head."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    """Values twice as wide as the stream; queries and keys that are two affine views of one narrow projection; and a
    squared ReLU in place of the softmax.

    The original's attention starts at nearly zero and has a relative position bias to open it. Here positions are
    absolute, as for every block, so the views start as the identity and the logits are scaled as the softmax's are.
    """

    cuda_graph_safe = True

    def __init__(self, dim: int, proj_drop: float = 0.0) -> None:
        super().__init__()
        keys = dim // 2
        self.norm = nn.LayerNorm(dim, eps=1e-6)
        self.u, self.v, self.z = nn.Linear(dim, 2 * dim), nn.Linear(dim, 2 * dim), nn.Linear(dim, keys)
        self.q_scale, self.k_scale = nn.Parameter(torch.ones(keys)), nn.Parameter(torch.ones(keys))
        self.q_shift, self.k_shift = nn.Parameter(torch.zeros(keys)), nn.Parameter(torch.zeros(keys))
        self.proj = nn.Linear(2 * dim, dim)
        self.drop = nn.Dropout(proj_drop)

    def forward(self, x: Tensor, is_causal: bool = False) -> Tensor:
        normed = self.norm(x)
        u, v, z = F.silu(self.u(normed)), F.silu(self.v(normed)), F.silu(self.z(normed))
        q, k = z * self.q_scale + self.q_shift, z * self.k_scale + self.k_shift
        weights = F.relu(q @ k.mT).square() / (z.shape[-1] * x.shape[1])
        return x + self.drop(self.proj(u * ((weights.tril() if is_causal else weights) @ v)))
