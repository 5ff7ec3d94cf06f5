"""The tables of results. Reported numbers, and those of each budget, never share a column."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from uvit.models.spec import count_macs
from uvit.paper.budgets import BUDGETS, SCALES
from uvit.paper.verdicts import interval_text, span_text
from uvit.report.formats import Table
from uvit.report.runs import SETTING, STALLED, paired, paired_ranks, reported

# Each metric's heading and decimals.
HEADINGS = {
    "top1": ("Top-1", 2),
    "rank_pre_head": ("Pre-head\nrank", 3),
    "rank_post_head": ("Post-head\nrank", 2),
    "pixel_acc": ("Pixel\naccuracy", 3),
    "miou": ("mIoU", 3),
    "map": ("mAP", 3),
}
METHOD_NAMES = {"probe": "Linear probe", "finetune": "Fine-tuning"}


def _mean(rows: pd.DataFrame, metric: str) -> str:
    values, diverged = rows[metric].dropna(), int((rows.status == "diverged").sum())
    if values.empty:
        return "diverged" if diverged else "not run"
    return f"{values.mean():.{HEADINGS[metric][1]}f}" + f" ({diverged} diverged)" * bool(diverged)


def _labels(rows: pd.DataFrame, budget: str) -> dict[str, str]:
    first, finished = rows.iloc[0], int((rows.status != "not run").sum())
    # Only the paper's own models go by its S, B and L.
    suffix = f"-{first.group[0].upper()}" if budget == "paper" and first.group in SCALES else ""
    return {
        "Data": first.data,
        "Method": METHOD_NAMES.get(first.method, first.method),
        "Model": first.model + suffix,
        "Shape": first["shape"],
        "Parameters": "" if pd.isna(first.parameters) else f"{first.parameters:,.0f}",
        "Epochs": "" if pd.isna(first.epochs) else f"{first.epochs:.0f}",
        "Seeds": str(finished) + f" of {len(rows)}" * (0 < finished < len(rows)),
        "Stalled": str(rows.stalled.sum() or ""),
    }


def _rate(rows: pd.DataFrame) -> str:
    picked = [record.metrics for record in rows.record if record and "lr" in record.metrics]
    return ", ".join(dict.fromkeys(f"{each['lr']:g}" + " (edge)" * each["lr_at_edge"] for each in picked))


def measured_rows(
    runs: pd.DataFrame, metrics: Sequence[str], baseline: str, beside_paper: bool = False
) -> pd.DataFrame:
    """A row of text for each model in each setting. The lead over `baseline` is in the first of `metrics`."""
    theirs = (
        reported(runs.attrs["experiment"]).set_index(["dataset", "method", "group", "model"]) if beside_paper else None
    )
    rows, decimals = [], HEADINGS[metrics[0]][1]
    for setting, block in runs.groupby(SETTING, sort=False):
        for model, seeds in block.groupby("model", sort=False):
            row, key = _labels(seeds, runs.attrs["budget"]), (seeds.dataset.iloc[0], *setting[1:], model)
            for metric in metrics:
                heading, places = HEADINGS[metric]
                if theirs is not None:
                    row[f"{heading}\nreported"] = f"{theirs[metric][key]:.{places}f}" if key in theirs.index else ""
                row[f"{heading}\nmeasured" if beside_paper else heading] = _mean(seeds, metric)
                row[f"{heading}\nSD"] = f"{seeds[metric].std():.{places}f}" if seeds[metric].count() > 1 else ""
            leads = [] if model == baseline else paired(block, metrics[0], model, baseline)[setting]
            row[f"Lead over\n{baseline}"] = f"{np.mean(leads):+.{decimals}f}" if leads else ""
            row["95%\ninterval"] = interval_text(leads, decimals)
            rows.append(row | {"Rate": _rate(seeds), "group": setting[2]})
    return pd.DataFrame(rows)


def _precision_notes(runs: pd.DataFrame) -> list[str]:
    """A table travels without its records, so it names the runs that were not in fp32."""
    names: dict[str, list[str]] = {}
    for run in runs.itertuples():
        if run.record and (precision := run.record.run.get("precision", "fp32")) != "fp32":
            names.setdefault(precision, []).append(f"{run.model} {run.shape} on {run.data}")
    return [f"Trained in {precision}: {'; '.join(dict.fromkeys(each))}." for precision, each in names.items()]


def table_of(caption: str, cells: pd.DataFrame, runs: pd.DataFrame) -> Table:
    """`cells` without its empty columns, and with the notes that `runs` call for."""
    budget, cells = BUDGETS[runs.attrs["budget"]], cells.drop(columns="group", errors="ignore")
    cells = cells.loc[:, (cells != "").any()]
    notes = [f"{label}: {about}." for label, about in dict(zip(runs.data, runs.about, strict=True)).items() if about]
    notes += ["Shape is layers x heads x width." + " Top-1 is in percent." * any("Top-1" in name for name in cells)]
    if any(name.startswith("Lead") for name in cells):
        notes[-1] += " A lead is the mean difference between runs of one seed. One seed gets no SD and no t interval."
    notes += _precision_notes(runs) + [STALLED] * ("Stalled" in cells)
    if "Rate" in cells and cells["Rate"].str.contains("edge").any():
        notes += ["(edge): the best held-out rate was at an end of its grid, so a better one may lie beyond."]
    return Table(f"{caption} Budget: {budget.name}. {budget.caveat}", cells, notes)


def budget_table(caption: str, runs: pd.DataFrame, metrics: Sequence[str], baseline: str) -> Table:
    return table_of(caption, measured_rows(runs, metrics, baseline), runs)


def paper_table(caption: str, runs: pd.DataFrame, metrics: Sequence[str], baseline: str) -> Table:
    """What the paper reports, beside what has been measured under its protocol."""
    assert runs.attrs["budget"] == "paper"
    cells = measured_rows(runs, metrics, baseline, beside_paper=True).drop(columns="Parameters")
    return table_of(caption, cells.rename(columns={f"Lead over\n{baseline}": "Lead\nmeasured"}), runs)


def rates_table(runs: pd.DataFrame) -> Table:
    cells = measured_rows(runs, ["top1"], "ViT").drop(columns="Rate")
    cells.insert(1, "Rate", cells.group)
    table = table_of("Accuracy on held-out training data, by peak learning rate.", cells, runs)
    for (data, model), rows in runs.groupby(["data", "model"], sort=False):
        if (rows.status != "not run").all():
            best = rows.group[rows.top1.fillna(0).idxmax()]
            edge = ", at the edge of the grid" * (best in rows.group.iloc[[0, -1]].tolist())
            table.notes.append(f"{model}'s best rate on {data} is {best}{edge}.")
    return table


def controls_table(runs: pd.DataFrame) -> Table:
    cells = measured_rows(runs, ["top1"], "ViT")
    models = runs.groupby(["data", "group", "model"]).agg({"job": "first", "classes": "max"}).fillna({"classes": 0})
    models = models.loc[list(zip(cells.Data, cells.group, cells.Model, strict=True))]
    macs = [f"{count_macs(row.job.model, int(row.classes)) / 1e6:,.2f}" for row in models.itertuples()]
    cells.insert(cells.columns.get_loc("Epochs"), "MMACs", macs)
    cells = cells.assign(Method=cells.group, Rate=[f"{job.recipe.lr:g}" for job in models.job])
    table = table_of("Variants of one parameter count.", cells, runs)
    table.notes.append("The contrast at the best rates is primary. All the others are exploratory.")
    return table


def findings(runs: pd.DataFrame, metric: str, model: str, baseline: str) -> str:
    """A sentence on how `model` fared. Tiny samples are left out."""
    planned, (heading, places) = paired(runs[~runs.tiny], metric, model, baseline), HEADINGS[metric]
    start = f"{heading.replace(chr(10), ' ')} at the {runs.attrs['budget']} budget:"
    found = [leads for leads in planned.values() if leads]
    if not found:
        return f"{start} no comparison of {model} with {baseline} has been run."
    counts = sorted({len(leads) for leads in found})
    seeds = "one seed" if counts == [1] else f"{' or '.join(map(str, counts))} seeds"
    stalled = runs.stalled[~runs.tiny].sum()
    warning = f" Training stalled in {stalled} of the runs." if stalled else ""
    if len(planned) == 1:
        lead = f"{np.mean(found[0]):+.{places}f} {interval_text(found[0], places)}".strip()
        return f"{start} the lead of {model} over {baseline} is {lead}, from {seeds}.{warning}"
    judged = paired_ranks(runs[~runs.tiny], metric, model, baseline) if metric.startswith("rank") else planned
    means = [float(np.mean(leads)) for leads in judged.values() if leads]
    ahead = f"{sum(mean > 0 for mean in means)}" + f", and tied in {means.count(0)}," * (0 in means)
    return (
        f"{start} {model} is ahead of {baseline} in {ahead} of the {len(means)} comparisons "
        f"run ({len(planned)} planned), with {seeds} each. Its lead is {span_text(found, places)}.{warning}"
    )
