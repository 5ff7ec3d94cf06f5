"""Figures that look inside trained models: attention maps and weight densities."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor

from uvit.analysis.histograms import WEAK, density_line
from uvit.analysis.segmentation import scale_maps
from uvit.data import bundled
from uvit.data.images import centre_square, decode, images_among
from uvit.report.parameters import numbers
from uvit.report.style import COLOURS, TEXT_WIDTH, plain
from uvit.system.errors import require

# The two halves of Figures 3, 5 and 6: model, matrix and line style.
CURVES = {
    "a": [("ViT", "W_V", "-"), ("ViT", "W_in", "--"), ("uViT", "W_V", "-")],
    "b": [("ViT", "W_O", "-"), ("ViT", "W_out", "--"), ("uViT", "W_O", "-")],
}
MAX_PHOTOS = 24


def details(pair: pd.DataFrame, key: str) -> dict[str, Any]:
    """One part of each finished model's record."""
    return {run.model: run.record.details[key] for run in pair.itertuples() if run.record}


def load_photos(folder: str | Path | None = None, size: int = 224) -> dict[str, Tensor]:
    """The central square of each image in `folder`, by file name; or else of the bundled photographs."""
    if not folder:
        return bundled.sample_images(size)
    folder = Path(str(folder)).expanduser()
    require(folder.is_dir(), f"images is {str(folder)!r}, which is no folder (from {Path.cwd()})")
    files = images_among([path.name for path in folder.iterdir() if path.is_file()], folder)
    require(0 < len(files) <= MAX_PHOTOS, f"{folder} holds {len(files)} images; a figure takes from 1 to {MAX_PHOTOS}")
    return {name: centre_square(decode(folder / name, str(folder / name)), size) for name in files}


def _title(pair: pd.DataFrame) -> str:
    return " and ".join(
        f"{run.model} {run.shape}" + ("" if run.status == "done" else f" ({run.status})") for run in pair.itertuples()
    )


def attention_grid(pair: pd.DataFrame, images: Mapping[str, Tensor], maps: Mapping[str, Mapping[str, Any]]) -> Figure:
    """Each image beside each model's map. More than three images stand two to a row."""
    across = 2 if len(images) > 3 else 1
    rows = math.ceil(len(images) / across)
    side = TEXT_WIDTH / (3 * across) if across > 1 else 1.6
    figure = Figure((TEXT_WIDTH, rows * side + 0.8))
    figure.set_label(f"Photographs beside the attention maps of {_title(pair)}")
    grid = figure.subplots(rows, 3 * across, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    if (pair.budget != "paper").any():
        figure.suptitle("Illustrative: small models and coarse grids", fontsize=8)
    strips = grid.reshape(-1, 3)
    for index, ((name, image), strip) in enumerate(zip(images.items(), strips, strict=False)):
        strip[0].imshow(image.permute(1, 2, 0).numpy())
        strip[0].set_ylabel(plain(name if len(name) < 20 else f"{name[:18]}…"), fontsize=7)
        for axes, run in zip(strip[1:], pair.itertuples(), strict=True):
            if run.model in maps:
                scaled = scale_maps(torch.as_tensor(maps[run.model][name])[None], image.shape[1:])[0]
                axes.imshow(scaled.numpy(), cmap="viridis", vmin=0, vmax=1)
            axes.set_title(f"{run.model} {run.shape}" if index < across else "")
        strip[0].set_title("Image" if index < across else "")
    for axes in strips[len(images) :].flat:
        axes.set_axis_off()
    for axes in grid.flat:
        axes.spines[:].set_visible(False)
    return figure


def weight_densities(pair: pd.DataFrame, layers: Any = None) -> Figure:
    """`layers` count from 1. Default: each model's first, middle and last."""
    found = details(pair, "layers")
    depths = {run.model: run.job.spec.depth for run in pair.itertuples()}
    layers = numbers("layers", layers)
    least = min(depths.values())
    require(all(1 <= layer <= least for layer in layers), f"layers is {layers}; the valid values are 1 to {least}")
    chosen = {model: layers or (1, (depth + 1) // 2, depth) for model, depth in depths.items()}
    figure = Figure((TEXT_WIDTH, 4.8))
    figure.set_label(f"Densities of the weights of {_title(pair)}, in several layers")
    grid = figure.subplots(2, len(chosen["ViT"]), squeeze=False)
    for (half, curves), row in zip(CURVES.items(), grid, strict=True):
        for column, axes in enumerate(row):
            for model, matrix, line in curves:
                if model in found:
                    summary = found[model][chosen[model][column] - 1][matrix]
                    label = f"{model} $W_{{{matrix[2:]}}}$: {summary['mean']:+.4f}, {summary['std']:.4f}"
                    axes.plot(*density_line(summary), line, color=COLOURS[model], label=label)
            named = " / ".join(dict.fromkeys(str(each[column]) for each in chosen.values()))
            axes.set(title=f"({half}) Layer {named}", xlabel="Weight", ylabel="" if column else "Density")
            if found:
                axes.set_ylim(0, 1.55 * axes.get_ylim()[1])
                axes.legend(title="mean, std", fontsize=6, title_fontsize=6, loc="upper right")
    rates = [f"{rate:g}" for rate in pair.lr.unique()]
    noun = "learning rates" if len(rates) > 1 else "learning rate"
    figure.suptitle(f"{_title(pair)}, at {noun} {' and '.join(rates)}", fontsize=9)
    return figure


def weight_stds(pair: pd.DataFrame) -> pd.DataFrame:
    """The standard deviation of each matrix, with a row for each layer."""
    spreads = {
        f"{model} {matrix}": pd.Series([layer[matrix]["std"] for layer in layers], range(1, len(layers) + 1))
        for model, layers in details(pair, "layers").items()
        for matrix in layers[0]
    }
    return pd.DataFrame(spreads).rename_axis("Layer")


def weight_findings(pair: pd.DataFrame) -> list[str]:
    if (pair.status != "done").any() or pair.failed.any():
        return ["One of the two models has not been run, or failed to train, so this figure is no evidence."]
    std = weight_stds(pair).mean()
    sentences = [
        f"uViT's {own} has a standard deviation of {std[f'uViT {own}']:.3f} on average over its layers, against "
        f"{std[f'ViT {own}']:.3f} for ViT's {own} and {std[f'ViT {ffn}']:.3f} for its {ffn}."
        for own, ffn in (("W_V", "W_in"), ("W_O", "W_out"))
    ]
    if len(rates := pair.lr.unique()) > 1:
        sentences.append(
            f"Weights grow with the learning rate, and ViT's is {rates[0] / rates[1]:g} times uViT's, so these two "
            "cannot decide the claim. The claims notebook judges it on pairs that share a rate."
        )
    shares = [layer["W_in"].get("weak_units") for layer in details(pair, "layers")["ViT"]]
    if None not in shares:
        sentences.append(
            f"A spike at zero in ViT's FFN is its weak units, whose weights are under {WEAK:.0%} of the strongest "
            f"unit's. Layer by layer, they are {', '.join(f'{share:.0%}' for share in shares)} of all."
        )
    return sentences
