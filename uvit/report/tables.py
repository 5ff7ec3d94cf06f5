"""The tables of results. Reported numbers, and those of each budget, never share a column."""

from collections.abc import Sequence

import pandas as pd

from uvit.experiments.presets import SCALES
from uvit.models.spec import count_macs, count_parameters
from uvit.report import footnotes
from uvit.report.collect import reported
from uvit.report.formats import Table
from uvit.report.intervals import mean_and_interval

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
FORMATS = {"Parameters": ",.0f", "MFLOPs": ",.1f", "Learning rate": "g", "Epochs": ".0f", "Seeds": ".0f"}
SETTING = ["data", "method", "scale"]  # models that agree in these are compared with each other
KEYS = [*SETTING, "model"]


def paired_leads(runs: pd.DataFrame, baseline: str, metric: str) -> pd.DataFrame:
    """Each run beside the baseline's of its seed. `lead` is positive where it is the better of the two."""
    theirs = runs.loc[runs.model == baseline, [*SETTING, "seed", metric]].rename(columns={metric: "baseline_score"})
    runs = runs.merge(theirs, "left", [*SETTING, "seed"])
    lead = (runs[metric] - runs.baseline_score) * (-1 if metric == "loss" else 1)
    return runs.assign(lead=lead.where(runs.model != baseline))


def _labels(rows: pd.DataFrame) -> pd.DataFrame:
    """The columns that name a row. Tables 2 and 6 have shapes in place of scales."""
    scales = rows.scale.astype(str)
    return pd.DataFrame(
        {
            "Data": rows.data,
            "Method": rows.method.replace({"probe": "Linear probe", "finetune": "Fine-tuning"}),
            "Scale": scales.where(scales.isin(SCALES), "") if scales.nunique() > 1 else "",
            "Model": rows.model,
            "Shape": rows["shape"],
        }
    )


def results_table(
    caption: str,
    runs: pd.DataFrame,
    metrics: Sequence[str],
    baseline: str,
    beside_paper: bool = False,
    flops: bool = False,
) -> Table:
    """A row for each model: its means over seeds, and its lead over `baseline` in the first of `metrics`."""
    runs = paired_leads(runs, baseline, metrics[0])
    # A mean covers the same seeds as its lead, so that a lead is the difference of two means.
    has_lead = runs.lead.notna()
    is_paired = has_lead.groupby([runs[key] for key in (*SETTING, "seed")], observed=True).transform("any")
    is_paired = is_paired.where(runs.model == baseline, has_lead)
    unpaired = ~is_paired & is_paired.groupby([runs[key] for key in KEYS], observed=True).transform("any")
    left_out = runs[unpaired & runs[metrics[0]].notna()]
    runs.loc[unpaired, list(metrics)] = float("nan")

    models = runs.groupby(KEYS, sort=False, observed=True)
    rows = models[["dataset", "shape", "parameters", "flops", "epochs", "classes", "job", "rate_from"]].first()
    results = pd.DataFrame(index=rows.index)
    formats = dict(FORMATS)
    absent = models.failed.any().map({True: "failed", False: "not run"})
    for metric in metrics:
        heading, decimals = HEADINGS[metric]
        if beside_paper:
            assert (runs.budget == "paper").all(), "Only runs of the paper's protocol stand beside its numbers"
            keys = ["dataset", "method", "scale", "model"]
            theirs = rows.reset_index()[keys].merge(reported(runs.experiment.iloc[0]), "left", keys)
            results[f"{heading} reported"] = theirs[metric].to_numpy()
        means = models[metric].mean().astype(object)
        results[f"{heading} measured" if beside_paper else heading] = means.where(means.notna(), absent)
        if metric == metrics[0]:
            leads = mean_and_interval(runs.set_index([*KEYS, "seed"]).lead)
            names = [f"Lead over {baseline}", "95% low", "95% high"]
            results[names] = leads[["mean", "low", "high"]].to_numpy()
            formats |= dict.fromkeys(names, f"+.{decimals}f")
            # With three models or more, one may have only some of the baseline's seeds.
            in_all = (runs.model == baseline) & runs[metric].notna()
            runs["most"] = in_all.groupby([runs[key] for key in SETTING], observed=True).transform("sum")
            shared = runs.assign(score=runs.baseline_score.where(has_lead)).groupby(KEYS, sort=False, observed=True)
            results[f"{baseline} on these seeds"] = shared.score.mean().where(shared.score.count() < shared.most.max())
        results[f"{heading} SD"] = models[metric].std()
        formats = dict.fromkeys(results, f".{decimals}f") | formats

    rows = rows.assign(seeds=models[metrics[0]].count(), lr=models.lr.first().where(models.lr.nunique() == 1))
    rows = rows.reset_index()
    cells = _labels(rows).join(results.reset_index(drop=True))
    # A run that is missing has no record to give its size.
    sizes = [row if row.job.training and row.classes > 0 else None for row in rows.itertuples()]
    if not beside_paper:
        cells["Parameters"] = [
            row and (row.parameters if row.parameters > 0 else count_parameters(row.job.spec, int(row.classes)))
            for row in sizes
        ]
    if flops:
        cells["MFLOPs"] = [
            row and (row.flops if row.flops > 0 else 2 * count_macs(row.job.spec, int(row.classes))) / 1e6
            for row in sizes
        ]
    cells = cells.assign(Epochs=rows.epochs, Seeds=rows.seeds)
    if (rows.rate_from != "").any() or any(job.rates for job in rows.job):
        cells["Learning rate"] = rows.lr
        cells["Rate from"] = rows.rate_from.replace({"pending": ""})

    table = make_table(caption, cells, formats, runs)
    if len(left_out):
        table.notes.append(f"Left out, since the other model lacks that seed: {footnotes.name_runs(left_out)}.")
    if (rows.rate_from == "edge").any():
        table.notes.append("edge: the best rate was at an end of its sweep, so a better one may lie beyond.")
    return table


def sweep_table(sweeps: pd.DataFrame, metric: str = "top1") -> Table:
    """A row for each model, and a column for each learning rate."""
    done = sweeps[sweeps.status != "not run"]
    heading, decimals = HEADINGS[metric]
    scores = [
        "diverged" if run.status != "done" else f"{score:.{decimals}f}*" if run.failed else score
        for run, score in zip(done.itertuples(), done[metric], strict=True)
    ]
    grid = done.assign(score=scores).pivot(index=KEYS, columns="lr", values="score").rename(columns="{:g}".format)
    rows = done.drop_duplicates(KEYS)[[*KEYS, "shape"]].join(grid, KEYS)
    caption = f"{heading} on the validation split, by peak learning rate."
    table = make_table(caption, _labels(rows).join(rows[grid.columns]), dict.fromkeys(grid, f".{decimals}f"), sweeps)
    table.notes.append("An empty cell was not tried." + " * The run stalled." * bool(done.failed.any()))
    return table


def make_table(caption: str, cells: pd.DataFrame, formats: dict[str, str], runs: pd.DataFrame) -> Table:
    """Without its empty columns, and with the notes on `runs`."""
    cells = cells.loc[:, (cells.notna() & (cells != "")).any()]
    background = footnotes.data_sets(runs) + [footnotes.all_settings(runs)] * bool(len(runs))
    if "Shape" in cells:
        background.append("Shape is layers x heads x width.")
    if any(name.startswith("Lead") for name in cells):
        background.append("A lead is the mean difference between runs of one seed. Positive is better.")
    return Table(f"{caption} {footnotes.budgets(runs)}", cells, footnotes.cautions(runs), formats, background)
