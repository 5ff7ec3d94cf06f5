"""Figures of accuracy: learning curves, the lead against size, the grid of rates, and the controls."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullFormatter

from uvit.paper.verdicts import interval
from uvit.report.runs import paired
from uvit.report.style import COLOURS, MARKERS, finish, panels, plain


def learning_curves(runs: pd.DataFrame) -> Figure:
    """For the first pair of `runs` that has a result, on more than a tiny sample if there is one."""
    first = runs.assign(absent=runs.status != "done").sort_values(["absent", "tiny"]).iloc[0]
    runs = runs[(runs.data == first.data) & (runs.group == first.group) & (runs.seed == first.seed)]
    figure, ((loss, accuracy, spectrum),) = panels(1, 3, 2.6, runs)
    for run in runs[runs.status == "done"].itertuples():
        history, look = (
            pd.DataFrame(run.record.history),
            {"color": COLOURS[run.model], "label": f"{run.model} {run.shape}"},
        )
        loss.plot(history.epoch, history.loss, **look)
        accuracy.plot(history.epoch, history.top1, **look)
        energy = np.square(run.record.details["spectra"]["pre_head"]).cumsum()
        spectrum.plot(np.arange(len(energy)) + 1, energy / energy[-1], **look)
        spectrum.axhline(0.95, color="0.6", linewidth=0.6)
    finish(loss, xlabel="Epoch", ylabel="Training loss")
    finish(accuracy, False, xlabel="Epoch", ylabel="Test top-1 (%)")
    finish(spectrum, False, xlabel="Pre-head singular values", ylabel="Share of the squared sum")
    return figure


def _error_bar(leads: list[float]) -> float | None:
    bounds = interval(leads)
    return (bounds[1] - bounds[0]) / 2 if bounds else None


def lead_against_size(runs: pd.DataFrame) -> Figure:
    """A column for each data set: accuracy above, and uViT's lead with its 95% interval below."""
    sets = runs.groupby("data", sort=False)
    figure, grid = panels(2, len(sets), 4.4, runs, sharex="col")
    for (label, rows), (top, bottom) in zip(sets, grid.T, strict=True):
        for model, done in rows[rows.status == "done"].groupby("model", sort=False):
            means = done.groupby("parameters").top1.mean()
            top.plot(means.index, means, color=COLOURS[model], marker=MARKERS[model], label=model)
        stalled = rows[rows.stalled]
        if len(stalled):
            top.plot(stalled.parameters, stalled.top1, "kx", markersize=8, label="training stalled")
        sizes = rows[rows.model == "ViT"].groupby("group").parameters.first()
        for (_, _, scale), leads in paired(rows, "top1", "uViT", "ViT").items():
            if leads:
                bottom.axhline(0, color=COLOURS["ViT"], linewidth=0.8)
                bottom.plot([sizes[scale]] * len(leads), leads, ".", color="0.6")
                bottom.errorbar(
                    sizes[scale], np.mean(leads), _error_bar(leads), fmt="o", color=COLOURS["uViT"], capsize=3
                )
        finish(top, title=plain(label), ylabel="Test top-1 (%)")
        finish(bottom, xlabel="Parameters", ylabel="uViT's lead (points)")
        if top.has_data():
            bottom.set(xscale="log", xticks=sizes.dropna().tolist())
            bottom.xaxis.set(major_formatter=EngFormatter(places=0), minor_formatter=NullFormatter())
    return figure


def rate_curves(runs: pd.DataFrame) -> Figure:
    sets = runs.groupby("data", sort=False)
    figure, (row,) = panels(1, len(sets), 2.8, runs)
    for (label, rows), axes in zip(sets, row, strict=True):
        rates = rows.group.astype(float)
        for model, done in rows[rows.status == "done"].groupby("model", sort=False):
            axes.semilogx(rates[done.index], done.top1, color=COLOURS[model], marker=MARKERS[model], label=model)
        axes.set_xticks(rates.unique(), rows.group.unique())
        axes.minorticks_off()
        finish(axes, title=plain(label), xlabel="Peak learning rate", ylabel="Held-out top-1 (%)")
    return figure


def forest(runs: pd.DataFrame) -> Figure:
    """Each variant's paired difference from the ViT trained in the same way. Grey dots are single seeds."""
    lines = []
    for model in runs.model[runs.model != "ViT"].unique():
        for (data, _, group), leads in paired(runs, "top1", model, "ViT").items():
            words = [model, *[group] * (group != "shared rate"), *[data] * (runs.data.nunique() > 1)]
            lines.append((", ".join(words) + " (primary)" * (group == "best rates"), model, leads))
    lines.sort(key=lambda line: "(primary)" not in line[0])
    figure, ((axes,),) = panels(1, 1, 1.1 + 0.24 * len(lines), runs)
    axes.axvline(0, color=COLOURS["ViT"], linewidth=0.8)
    for height, (_, model, leads) in enumerate(lines):
        if leads:
            colour = next((COLOURS[word] for word in model.replace(",", "").split() if word in COLOURS), "black")
            axes.plot(leads, [height] * len(leads), ".", color="0.6")
            axes.errorbar(np.mean(leads), height, xerr=_error_bar(leads), fmt="o", color=colour, capsize=2)
        else:
            axes.text(0, height, "  not run", va="center", color="0.4")
    axes.set_yticks(range(len(lines)), [plain(label) for label, _, _ in lines])
    axes.set(ylim=(len(lines) - 0.5, -0.5), xlabel="Test top-1 less the paper's ViT (points), with 95% interval")
    return figure
