"""Figures that look inside trained models: attention maps, weight densities and layer statistics."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor

from uvit.analysis.histograms import density_line
from uvit.analysis.segmentation import scale_maps
from uvit.errors import require
from uvit.report.style import COLOURS, MARKERS, TEXT_WIDTH, finish, panels, plain

# The two halves of Figures 3, 5 and 6: model, matrix and line style.
CURVES = {
    "a": [("ViT", "W_V", "-"), ("ViT", "W_in", "--"), ("uViT", "W_V", "-")],
    "b": [("ViT", "W_O", "-"), ("ViT", "W_out", "--"), ("uViT", "W_O", "-")],
}
LAYER_AXES = {
    "diagonal_mass": "Diagonal mass",
    "nonlinearity": "Non-linear share",
    "token_rank": "Token rank (normalised)",
    "token_cosine": "Token cosine",
}


def details(pair: pd.DataFrame, key: str) -> dict[str, Any]:
    """One part of each finished model's record."""
    return {run.model: run.record.details[key] for run in pair.itertuples() if run.record}


def _names(pair: pd.DataFrame) -> str:
    runs = pair.itertuples()
    return " and ".join(f"{run.model} {run.shape}" + f" ({run.status})" * (run.status != "done") for run in runs)


def attention_grid(pair: pd.DataFrame, images: Mapping[str, Tensor], maps: Mapping[str, Mapping[str, Any]]) -> Figure:
    """Each image beside each model's map. More than three images stand two to a row."""
    across = 2 if len(images) > 3 else 1
    rows, side = -(-len(images) // across), TEXT_WIDTH / (3 * across) if across > 1 else 1.6
    figure, grid = panels(rows, 3 * across, rows * side + 0.8, pair, subplot_kw={"xticks": [], "yticks": []})
    if pair.attrs["budget"] != "paper":
        figure.suptitle("Illustrative: small models and coarse grids", fontsize=8)
    strips = grid.reshape(-1, 3)
    for index, ((name, image), strip) in enumerate(zip(images.items(), strips, strict=False)):
        strip[0].imshow(image.permute(1, 2, 0))
        strip[0].set_ylabel(plain(name if len(name) < 20 else f"{name[:18]}…"), fontsize=7)
        for axes, run in zip(strip[1:], pair.itertuples(), strict=True):
            if run.model in maps:
                scaled = scale_maps(torch.as_tensor(maps[run.model][name])[None], image.shape[1:])[0]
                axes.imshow(scaled, cmap="viridis", vmin=0, vmax=1)
            finish(axes, title=f"{run.model} {run.shape}" if index < across else "")
        strip[0].set_title("Image" if index < across else "")
    for axes in grid.flat:
        axes.spines[:].set_visible(False)
    return figure


def weight_densities(pair: pd.DataFrame, layers: Sequence[int] = ()) -> Figure:
    """`layers` count from 1. Default: each model's first, middle and last."""
    found, depths = details(pair, "layers"), {run.model: run.job.subject.model.depth for run in pair.itertuples()}
    least = min(depths.values())
    require(all(1 <= layer <= least for layer in layers), f"layers is {layers}; the valid values are 1 to {least}")
    chosen = {model: layers or (1, (depth + 1) // 2, depth) for model, depth in depths.items()}
    figure, grid = panels(2, len(chosen["ViT"]), 4.8, pair)
    for (half, curves), row in zip(CURVES.items(), grid, strict=True):
        for column, axes in enumerate(row):
            for model, matrix, line in curves:
                if model in found:
                    summary = found[model][chosen[model][column] - 1][matrix]
                    label = f"{model} $W_{{{matrix[2:]}}}$: {summary['mean']:+.4f}, {summary['std']:.4f}"
                    axes.plot(*density_line(summary), line, color=COLOURS[model], label=label)
            numbers = " / ".join(dict.fromkeys(str(each[column]) for each in chosen.values()))
            finish(axes, False, title=f"({half}) Layer {numbers}", xlabel="Weight", ylabel="" if column else "Density")
            if found:
                axes.set_ylim(0, 1.55 * axes.get_ylim()[1])
                axes.legend(title="mean, std", fontsize=6, title_fontsize=6, loc="upper right")
    figure.suptitle(_names(pair), fontsize=9)
    return figure


def layer_profiles(pair: pd.DataFrame) -> Figure:
    """Lines are means over heads; dots are single heads."""
    figure, grid = panels(2, 2, 4.6, pair)
    shapes = [run.record.job["parent"]["model"] for run in pair.itertuples() if run.record]
    for tokens in {(shape["img_size"] // shape["patch_size"]) ** 2 + 1 for shape in shapes}:
        grid[0, 0].axhline(1 / tokens, color="0.6", linewidth=0.8, label=f"Uniform attention (1/{tokens})")
    for (key, label), axes in zip(LAYER_AXES.items(), grid.flat, strict=True):
        for model, layers in details(pair, "layers").items():
            values, numbers = np.array([np.atleast_1d(layer[key]) for layer in layers]), np.arange(len(layers)) + 1
            axes.plot(numbers, values, ".", color=COLOURS[model], alpha=0.35)
            axes.plot(numbers, values.mean(1), color=COLOURS[model], marker=MARKERS[model], label=model)
            axes.set_xticks(numbers)
        # On a tight axis a slight drift would look like collapse.
        finish(axes, xlabel="Layer", ylabel=label, ylim=(min(-0.05, axes.dataLim.y0), 1.05))
    counts = [record.metrics["evaluated"] for record in pair.record[pair.status == "done"]]
    figure.suptitle(_names(pair) + (f", on {counts[0]} evaluation images" if counts else ""), fontsize=9)
    return figure
