"""Figures of accuracy: learning curves, the lead against size, sweeps, and leads side by side."""

import textwrap
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter

from uvit.report.leads import UNITS, leads_over, paired
from uvit.report.style import COLOURS, finish, look, panels, plain

AXIS_LABELS = {"top1": "top-1 (%)", "loss": "loss (nats)"}
MEAN = {"fmt": "o", "color": COLOURS["uViT"], "capsize": 2}  # how a lead and its interval are drawn


def _with_results(runs: pd.DataFrame) -> pd.DataFrame:
    """Without the copies on which nothing has been run, unless nothing has."""
    started = runs[runs.data.isin(runs.data[runs.status != "not run"])]
    return started if len(started) else runs[runs.data.isin(runs.data[:1])]


def learning_curves(runs: pd.DataFrame) -> Figure:
    """For the first pair of `runs` that has a result, on more than a tiny sample if there is one."""
    first = runs.assign(absent=runs.status != "done").sort_values(["absent", "tiny"]).iloc[0]
    runs = runs[(runs.data == first.data) & (runs.group == first.group) & (runs.seed == first.seed)]
    alt = "Training loss and test accuracy by epoch, and the spectrum of the features"
    figure, ((loss, accuracy, spectrum),) = panels(1, 3, 2.6, runs, alt)
    for run in runs[runs.status == "done"].itertuples():
        history = pd.DataFrame(run.record.history)
        line = {"color": COLOURS[run.model], "label": f"{run.model} {run.shape}"}
        loss.plot(history.epoch, history.loss, **line)
        accuracy.plot(history.epoch, history.top1, **line)
        energy = np.square(run.record.details["spectra"]["pre_head"]).cumsum()
        spectrum.plot(np.arange(len(energy)) + 1, energy / energy[-1], **line)
        spectrum.axhline(0.95, color="0.6", linewidth=0.6)
    finish(loss, xlabel="Epoch", ylabel="Training loss")
    finish(accuracy, False, xlabel="Epoch", ylabel="Test top-1 (%)")
    finish(spectrum, False, xlabel="Pre-head singular values", ylabel="Share of the squared sum")
    return figure


def lead_against_size(runs: pd.DataFrame, metric: str = "top1") -> Figure:
    """A column for each copy of the data and method: the scores above, and uViT's lead with its 95% interval below."""
    runs = _with_results(runs)
    sets = runs.groupby(["data", "method"], sort=False)
    sharey = "row" if runs.data.nunique() == 1 else "none"
    alt = "Each model's score, and uViT's lead over ViT, against the number of parameters"
    figure, grid = panels(2, max(1, len(sets)), 4.4, runs, alt, sharex="col", sharey=sharey)
    for (names, rows), (top, bottom) in zip(sets, grid.T, strict=False):
        sizes = rows[rows.model == "ViT"].groupby("group").parameters.first().dropna()  # a pair stands at one place
        for model, done in rows[(rows.status == "done") & ~rows.failed].groupby("model", sort=False):
            means = done.groupby("group", sort=False)[metric].mean()
            top.plot(sizes.reindex(means.index), means, label=model, **look(model))
        if len(failed := rows[rows.failed]):
            top.plot(sizes.reindex(failed.group), failed[metric], "kx", label="failed to train")
        for lead in paired(rows, "uViT", "ViT", metric).query("seeds > 0 and not failed").itertuples():
            bottom.axhline(0, color=COLOURS["ViT"], linewidth=0.8)
            bottom.plot([sizes[lead.group]] * lead.seeds, lead.differences, ".", color="0.6")
            bottom.errorbar(sizes[lead.group], lead.lead, lead.high - lead.lead, **MEAN)
        # The panel that would carry a shared scale may be empty.
        top.tick_params(labelleft=True, labelbottom=not bottom.has_data())
        bottom.tick_params(labelleft=True)
        title = plain(", ".join(filter(None, names)))
        finish(top, top is grid[0, 0] or len(failed) > 0, title=title, ylabel=f"Test {AXIS_LABELS[metric]}")
        finish(bottom, xlabel="Parameters", ylabel=f"uViT's lead ({'points' if metric == 'top1' else 'nats'})")
        if top.has_data() and len(sizes):
            bottom.set(xscale="log", xticks=sizes.tolist(), xlim=(sizes.min() / 1.5, sizes.max() * 1.5))
            bottom.xaxis.set(major_formatter=EngFormatter(places=0), minor_formatter=NullFormatter())
    return figure


def rate_axis(axes: Any, sweeps: pd.DataFrame) -> None:
    """A tick at each learning rate of `sweeps`, and none between them."""
    rates = sorted(sweeps.lr.dropna().unique())
    axes.set_xticks(rates, [f"{1000 * rate:g}" for rate in rates])
    axes.set_xticks([], minor=True)
    axes.set_xlabel("Peak learning rate × 1,000")


def rate_curves(sweeps: pd.DataFrame, metric: str = "top1") -> Figure:
    """A row for each copy of the data and method, and a column for each size."""
    sweeps = _with_results(sweeps)
    lines = list(dict.fromkeys(zip(sweeps.data, sweeps.method, strict=True)))
    sizes = list(sweeps.group.unique())
    alt = "Each model's score on the validation split against its peak learning rate"
    figure, grid = panels(len(lines) or 1, len(sizes) or 1, 0.6 + 2.2 * (len(lines) or 1), sweeps, alt, sharey="col")
    for (label, method, group), rows in sweeps.groupby(["data", "method", "group"], sort=False):
        axes = grid[lines.index((label, method)), sizes.index(group)]
        rows = rows[rows.status != "not run"]
        for model, tried in rows.groupby("model", sort=False):
            axes.semilogx(tried.lr, tried[metric], label=plain(model), **look(model))
        if len(failed := rows[rows.failed]):
            axes.plot(failed.lr, failed[metric].fillna(0), "kx", markersize=8, label="failed to train")
        rate_axis(axes, rows)
        title = plain(", ".join(filter(None, [label, method, group])))
        finish(axes, title=title, ylabel=f"Validation {AXIS_LABELS[metric]}")
    for axes in grid.flat if sweeps.empty else ():
        finish(axes)
    return figure


def draw_leads(axes: Any, leads: pd.DataFrame, labels: list[str]) -> None:
    """A line for each lead, with its 95% interval. Grey dots are single seeds."""
    for height, lead in enumerate(leads.itertuples()):
        axes.axvline(0, color=COLOURS["ViT"], linewidth=0.8)
        axes.plot(lead.differences, [height] * lead.seeds, ".", color="0.6")
        axes.errorbar(lead.lead, height, xerr=lead.high - lead.lead, **MEAN)
    axes.set_yticks(range(len(labels)), map(plain, labels))
    axes.set_ylim(max(1, len(labels)) - 0.5, -0.5)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))


def forest(runs: pd.DataFrame, baseline: str = "ViT", metric: str = "top1") -> Figure:
    """Each model's lead over `baseline`, the best first, on each copy of the data."""
    leads = leads_over(runs, baseline, metric).query("seeds > 0 and not failed")
    leads = leads.sort_values(["copy", "lead"], ascending=[True, False])
    parts = leads[["model", "method", "data"] if leads.data.nunique() > 1 else ["model", "method"]]
    labels = [", ".join(filter(None, words)) for words in parts.to_numpy()]
    alt = f"Each model's lead over {baseline}, with its 95% interval"
    figure, ((axes,),) = panels(1, 1, 1.3 + 0.24 * len(leads), _with_results(runs), alt)
    draw_leads(axes, leads, labels)
    finish(axes, xlabel=plain(f"Lead over {baseline} on the test set ({UNITS[metric][0]}), with 95% interval"))
    return figure


def claim_plot(judged: dict[str, Any], budget: str) -> Figure:
    """A panel for each part of a claim that has evidence: side by side if they hold the same comparisons."""
    parts = {text: each.leads for text, each in judged.items() if len(each.leads)}
    labels = [tuple(leads.data + " " + leads.group) for leads in parts.values()] or [()]
    rows, columns = (1, len(labels)) if len(set(labels)) == 1 else (len(labels), 1)
    heights = [0.5 + 0.16 * len(each) for each in labels[:rows]]
    alt = "The differences behind the claim, each expected to be positive"
    figure, grid = panels(rows, columns, 0.4 + sum(heights), f"Budget: {budget}.", alt, sharey="row")
    for (text, leads), own, axes in zip(parts.items(), labels, grid.flat, strict=False):
        draw_leads(axes, leads, list(own))
        words, bracket, unit = text.partition("(")
        axes.set_xlabel(textwrap.fill(words + bracket + unit.replace(" ", "\N{NBSP}"), 90 // columns), fontsize=7)
        axes.set_xlim(min(axes.get_xlim()[0], -0.1), max(axes.get_xlim()[1], 0.1))
    finish(grid[0, 0])
    return figure
