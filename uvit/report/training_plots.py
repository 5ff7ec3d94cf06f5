"""Plots of training that several notebooks share: learning curves, sweeps, and leads with their intervals."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from uvit.report.intervals import mean_and_interval
from uvit.report.style import COLOURS, TEXT_WIDTH, look, plain


def learning_curves(pair: pd.DataFrame) -> Figure:
    figure = Figure()
    figure.set_label("Training loss and test accuracy by epoch, and the spectrum of the features")
    loss, accuracy, spectrum = figure.subplots(1, 3)
    for run in pair[pair.status == "done"].itertuples():
        history = pd.DataFrame(run.record.history)
        line = {"color": COLOURS[run.model], "label": f"{run.model} {run.shape}"}
        loss.plot(history.epoch, history.loss, **line)
        accuracy.plot(history.epoch, history.top1, **line)
        energy = np.square(run.record.details["spectra"]["pre_head"]).cumsum()
        spectrum.plot(np.arange(len(energy)) + 1, energy / energy[-1], **line)
        spectrum.axhline(0.95, color="0.6", linewidth=0.6)
        loss.legend()
    loss.set(xlabel="Epoch", ylabel="Training loss")
    accuracy.set(xlabel="Epoch", ylabel="Test top-1 (%)")
    spectrum.set(xlabel="Pre-head singular values", ylabel="Share of the squared sum")
    return figure


def size_axis(axes: Any, sizes: pd.Series) -> None:
    """A logarithmic x axis with a tick at each of these parameter counts."""
    axes.set_xlabel("Parameters")
    if len(sizes := sizes.dropna()):
        axes.set(xscale="log", xticks=sizes.tolist(), xlim=(sizes.min() / 1.5, sizes.max() * 1.5))
        axes.set_xticks([], minor=True)
        axes.xaxis.set_major_formatter(EngFormatter(places=0 if sizes.max() < 1e6 else 1))


def rate_axis(axes: Any, sweeps: pd.DataFrame) -> None:
    """A tick at each learning rate of `sweeps`, and none between them."""
    rates = sorted(sweeps.lr.dropna().unique())
    axes.set_xticks(rates, [f"{1000 * rate:g}" for rate in rates])
    axes.set_xticks([], minor=True)
    axes.set_xlabel("Peak learning rate × 1,000")


def rate_curves(sweeps: pd.DataFrame, metric: str = "top1") -> Figure:
    """A row for each data set and method, and a column for each scale."""
    lines = list(dict.fromkeys(zip(sweeps.data, sweeps.method, strict=True)))
    scales = list(sweeps.scale.unique())
    figure = Figure((TEXT_WIDTH, 0.6 + 2.2 * (len(lines) or 1)))
    figure.set_label("Each model's score on the validation split against its peak learning rate")
    grid = figure.subplots(len(lines) or 1, len(scales) or 1, squeeze=False, sharey="col")
    for (data, method, scale), rows in sweeps.groupby(["data", "method", "scale"], sort=False, observed=True):
        axes = grid[lines.index((data, method)), scales.index(scale)]
        rows = rows[rows.status != "not run"]
        for model, tried in rows.groupby("model", sort=False):
            axes.semilogx(tried.lr, tried[metric], **look(model))
        if len(failed := rows[rows.failed]):
            axes.plot(failed.lr, failed[metric].fillna(0), "kx", markersize=8, label="failed to train")
        if len(rows):
            axes.legend()
        rate_axis(axes, rows)
        axes.set_title(plain(", ".join(filter(None, [data, method, scale]))))
        axes.set_ylabel("Validation top-1 (%)" if metric == "top1" else "Validation loss (nats)")
    return figure


def draw_leads(axes: Any, differences: pd.Series, line: float = 0) -> None:
    """A row for each setting in the index: the mean with its 95% interval, and the single seeds as grey dots."""
    differences = differences.dropna()
    leads = mean_and_interval(differences)
    settings = differences.index.droplevel("seed")
    for height, (setting, lead) in enumerate(leads.iterrows()):
        seeds = differences[settings == setting]
        axes.plot(seeds, [height] * len(seeds), ".", color="0.6")
        axes.errorbar(lead["mean"], height, xerr=lead["high"] - lead["mean"], fmt="o", color=COLOURS["uViT"])
    axes.axvline(line, color=COLOURS["ViT"], linewidth=0.8)
    labels = [", ".join(filter(None, map(str, names))) for names in leads.index.to_frame().to_numpy()]
    axes.set_yticks(range(len(labels)), map(plain, labels))
    axes.set_ylim(max(1, len(labels)) - 0.5, -0.5)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
