"""The tables of results. Reported numbers, and those of each budget, never share a column."""

from collections.abc import Sequence

import pandas as pd

from uvit.experiments.presets import BUDGETS
from uvit.models.spec import count_macs
from uvit.report.formats import Table
from uvit.report.leads import SETTING, leads_over
from uvit.report.runs import reported

# Each metric's heading and decimals.
HEADINGS = {
    "top1": ("Top-1", 2),
    "loss": ("Loss", 3),
    "rank_pre_head": ("Pre-head rank", 3),
    "rank_post_head": ("Post-head rank", 2),
    "pixel_acc": ("Pixel accuracy", 3),
    "miou": ("mIoU", 3),
    "map": ("mAP", 3),
}
METHOD_NAMES = {"probe": "Linear probe", "finetune": "Fine-tuning"}
FORMATS = {"Parameters": ",.0f", "MFLOPs": ",.1f", "Learning rate": "g"} | dict.fromkeys(
    ["Epochs", "Seeds", "Failed"], ".0f"
)
TITLES = {"data": "Data", "method": "Method", "model": "Model", "shape": "Shape", "seeds": "Seeds"}
KEYS = [*SETTING, "model"]
COLUMN_NOTES = {
    "Shape": "Shape is layers x heads x width.",
    "Lead": "A lead is the mean difference between runs of one seed, with its 95% t interval. Positive is better.",
    "Failed": "Failed: runs that diverged or stalled, or that build on one that did. Their numbers show a failure to "
    "train, not what the architecture can do, and count towards no verdict.",
}
RATE_NOTES = {
    "preset": "preset: no sweep on this copy of the data chose the rate.",
    "edge": "edge: the best rate was at an end of its grid, so a better one may lie beyond.",
}


def summarise(runs: pd.DataFrame, metrics: Sequence[str]) -> pd.DataFrame:
    """A row for each model in each setting. Of the lesser copies of the data, only what has been run is kept."""
    at_edge = [bool(record and record.metrics.get("lr_at_edge")) for record in runs.record]
    runs = runs.assign(rate_from=runs.rate_from.mask(at_edge, "edge"), finished=runs.status != "not run")
    models = runs[(runs["copy"] == 0) | runs.groupby(SETTING).finished.transform("any")].groupby(KEYS, sort=False)
    rows = models[["dataset", "shape", "parameters", "epochs", "classes", "job", "rate_from"]].first()
    rows = rows.assign(seeds=models.finished.sum(), failed=models.failed.sum())
    rows["lr"] = models.lr.first().where((models.lr.nunique() == 1) & (rows.rate_from != "pending"))
    absent = rows.failed.map(lambda count: "diverged" if count else "not run")
    for metric in metrics:
        means = models[metric].mean().astype(object)
        rows[metric] = means.where(means.notna(), absent)
        rows[f"{metric} SD"] = models[metric].std()
    return rows.reset_index()


def results_table(
    caption: str,
    runs: pd.DataFrame,
    metrics: Sequence[str],
    baseline: str,
    beside_paper: bool = False,
    flops: bool = False,
) -> Table:
    """The lead over `baseline` is in the first of `metrics`. `beside_paper` adds what the paper reports."""
    rows = summarise(runs, metrics)
    formats = dict(FORMATS)
    cells = rows[["data", "method", "model", "shape"]].replace({"method": METHOD_NAMES}).rename(columns=TITLES)
    if runs.attrs["budget"] == "paper":  # only the paper's own models go by its S, B and L
        cells["Model"] += rows.group.map({"small": "-S", "base": "-B", "large": "-L"}).fillna("")
    if not beside_paper:
        cells["Parameters"] = rows.parameters
    if flops:
        sizes = zip(rows.job, rows.classes.fillna(10).astype(int), strict=True)
        cells["MFLOPs"] = [2e-6 * count_macs(job.spec, classes) for job, classes in sizes]
    cells = cells.assign(Epochs=rows.epochs, Seeds=rows.seeds, Failed=rows.failed.where(rows.failed > 0))
    if (rows.rate_from != "").any() or any(job.rates for job in rows.job):
        cells["Learning rate"] = rows.lr
        cells["Rate from"] = rows.rate_from.replace({"pending": ""})
    for metric in metrics:
        heading, decimals = HEADINGS[metric]
        before = len(cells.columns)
        if beside_paper:
            assert runs.attrs["budget"] == "paper"
            keys = ["dataset", "method", "group", "model"]
            cells[f"{heading} reported"] = rows[keys].merge(reported(runs.attrs["experiment"]), "left", keys)[metric]
        cells[f"{heading} measured" if beside_paper else heading] = rows[metric]
        cells[f"{heading} SD"] = rows[f"{metric} SD"]
        formats |= dict.fromkeys(cells.columns[before:], f".{decimals}f")
    leads = rows[KEYS].merge(leads_over(runs, baseline, metrics[0]), "left", KEYS)
    names = [f"Lead over {baseline}", "95% low", "95% high"]
    cells[names] = leads[["lead", "low", "high"]].to_numpy()
    return _with_notes(caption, cells, formats | dict.fromkeys(names, f"+.{HEADINGS[metrics[0]][1]}f"), runs)


def leads_table(runs: pd.DataFrame, metric: str) -> Table:
    """Each model's lead over each of those before it."""
    models = list(runs.model.unique())
    heading, decimals = HEADINGS[metric]
    later = (
        leads_over(runs[runs.model.isin(models[index:])], each, metric).assign(Over=each)
        for index, each in enumerate(models)
    )
    leads = pd.concat(later).query("seeds > 0 and not failed").sort_values("copy", kind="stable", ignore_index=True)
    numbers = {"lead": "Lead", "low": "95% low", "high": "95% high"}
    cells = leads[["data", "model", "Over", "seeds", *numbers]].rename(columns=TITLES | numbers)
    formats = FORMATS | dict.fromkeys(numbers.values(), f"+.{decimals}f")
    return _with_notes(f"Paired leads in {heading.lower()}.", cells, formats, runs)


def sweep_table(sweeps: pd.DataFrame, metric: str = "top1") -> Table:
    """A row for each model, and a column for each learning rate."""
    done = sweeps[sweeps.status != "not run"]
    heading, decimals = HEADINGS[metric]
    keys = ["data", "method", "model", "shape"]
    scores = done.assign(score=done[metric].astype(object).where(done.status == "done", "diverged"))
    grid = scores.pivot(index=keys, columns="lr", values="score").rename(columns="{:g}".format)
    cells = done[keys].drop_duplicates().join(grid, keys).rename(columns=TITLES).reset_index(drop=True)
    caption = f"{heading} on the validation split, by peak learning rate."
    return _with_notes(caption, cells, dict.fromkeys(grid, f".{decimals}f"), sweeps)


def _with_notes(caption: str, cells: pd.DataFrame, formats: dict[str, str], runs: pd.DataFrame) -> Table:
    """A table travels without its records, so it says what they were made on."""
    budget = BUDGETS[runs.attrs["budget"]]
    cells = cells.loc[:, (cells.notna() & (cells != "")).any()]
    notes = [f"{label}: {about}." for label, about in dict(zip(runs.data, runs.about, strict=True)).items() if about]
    notes += [note for column, note in COLUMN_NOTES.items() if any(name.startswith(column) for name in cells)]
    notes += [note for word, note in RATE_NOTES.items() if word in set(cells.get("Rate from", ()))]
    for precision in ("bf16", "fp16"):
        halves = (run for run in runs.itertuples() if run.record and run.record.run["precision"] == precision)
        if names := dict.fromkeys(f"{run.model} {run.shape} on {run.data}" for run in halves):
            notes.append(f"Trained in {precision}: {'; '.join(names)}.")
    return Table(f"{caption} {budget.notice}", cells, notes, formats)
