"""Weight distributions (Figures 3, 5 and 6)."""

from typing import Any

import numpy as np
from timm.models.vision_transformer import Block
from torch import Tensor

BINS = 60


def weight_matrices(block: Block) -> dict[str, Tensor]:
    """W_V, the value third of qkv; W_O; and W_in and W_out where there is an FFN."""
    matrices = {"W_V": block.attn.qkv.weight.chunk(3)[2], "W_O": block.attn.proj.weight}
    if hasattr(block, "mlp"):
        matrices |= {"W_in": block.mlp.fc1.weight, "W_out": block.mlp.fc2.weight}
    return matrices


def histogram(matrix: Tensor) -> dict[str, Any]:
    """Counts in equal bins over the mean ± 5 std. `size` includes the few weights outside that range."""
    weights = matrix.detach().cpu().double().numpy()
    mean, std = float(weights.mean()), float(weights.std())
    counts, edges = np.histogram(weights, BINS, (mean - 5 * std, mean + 5 * std))
    return {"mean": mean, "std": std, "size": weights.size, "range": edges[[0, -1]].tolist(), "counts": counts.tolist()}


def density_line(summary: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """The bins' mid-points, and the density at each."""
    edges = np.linspace(summary["range"][0], summary["range"][1], len(summary["counts"]) + 1)
    return (edges[:-1] + edges[1:]) / 2, np.array(summary["counts"]) / summary["size"] / np.diff(edges)
