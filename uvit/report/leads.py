"""Paired differences between two models, and sentences about them."""

import numpy as np
import pandas as pd

from uvit.report.verdicts import interval, rank_difference

# Models that agree in these are compared with each other.
SETTING = ["data", "method", "group"]
OF_THE_COPY = ["dataset", "copy", "fingerprint", "tiny"]
UNITS = {"top1": ("points of top-1", 2), "loss": ("nats", 3), "miou": ("mIoU", 3)}


def paired(runs: pd.DataFrame, model: str, baseline: str, metric: str = "top1") -> pd.DataFrame:
    """A row for each setting: by how much `model` is better than `baseline`, seed by seed and on average.

    A rank's differences are in singular values: one for each unit of width before the head, and each class after it.
    """
    rows = []
    for setting, block in runs[runs.model.isin([model, baseline])].groupby(SETTING, sort=False):
        ours, theirs = (block[block.model == name].set_index("seed")[metric] for name in (model, baseline))
        if ours.empty or theirs.empty:
            continue
        by_seed = (theirs - ours if metric == "loss" else ours - theirs).dropna().to_dict()
        if metric.startswith("rank"):
            columns = int(setting[2].split("x")[-1]) if metric == "rank_pre_head" else block.classes.max()
            by_seed = {seed: rank_difference(difference, columns) for seed, difference in by_seed.items()}
        complete = (block.status[block.planned] != "not run").all()
        failed = block.failed[block.seed.isin(ours.index.intersection(theirs.index))].any()
        tuned = (block.rate_from == "sweep").all()
        rows.append([*setting, *block[OF_THE_COPY].iloc[0], by_seed, complete, failed, tuned])
    leads = pd.DataFrame(rows, columns=[*SETTING, *OF_THE_COPY, "by_seed", "complete", "failed", "tuned"])
    return with_statistics(leads.astype(dict.fromkeys(["tiny", "complete", "failed", "tuned"], bool)))


def leads_over(runs: pd.DataFrame, baseline: str, metric: str = "top1") -> pd.DataFrame:
    """Those of every other model, with a column that names it."""
    others = [model for model in runs.model.unique() if model != baseline] or [""]
    return pd.concat(paired(runs, model, baseline, metric).assign(model=model) for model in others)


def with_statistics(leads: pd.DataFrame) -> pd.DataFrame:
    differences = pd.Series([list(each.values()) for each in leads.by_seed], leads.index, object)
    low, high = np.array([interval(each) for each in differences]).reshape(-1, 2).T
    means = np.array([np.mean(each) if each else np.nan for each in differences], float)
    return leads.assign(differences=differences, lead=means, low=low, high=high, seeds=differences.map(len))


def best_copies(leads: pd.DataFrame) -> pd.DataFrame:
    """For each data set, the rows of the best copy on which all are complete, so that no new record erases them."""
    copies = leads.assign(open=~leads.complete).groupby(["dataset", "fingerprint"], sort=False)
    states = copies.agg({"open": "any", "tiny": "any", "failed": "sum", "copy": "min"})
    best = states.sort_values(list(states)).groupby("dataset").head(1).index
    return leads[leads.set_index(best.names).index.isin(best)]


def best_of_each(leads: pd.DataFrame) -> pd.DataFrame:
    """Each comparison on its own best copy."""
    parts = [best_copies(rows) for _, rows in leads.groupby(["dataset", "method", "group"], sort=False)]
    return pd.concat(parts) if parts else leads


def span(leads: pd.DataFrame, decimals: int = 2) -> str:
    return " to ".join(dict.fromkeys(f"{lead:+.{decimals}f}" for lead in (leads.lead.min(), leads.lead.max())))


def evidence(leads: pd.DataFrame, decimals: int = 2, seeds: bool = True) -> str:
    """The size of the leads, in words."""
    count = leads.seeds.min()
    first = leads.iloc[0]
    words = span(leads, decimals)
    if len(leads) > 1:
        ties = f", {(leads.lead == 0).sum()} tied" if (leads.lead == 0).any() else ""
        words = f"{(leads.lead > 0).sum()} for, {(leads.lead < 0).sum()} against{ties}; {words}"
    elif count > 1:
        words += f", 95% interval {first.low:+.{decimals}f} to {first.high:+.{decimals}f}"
    return f"{words}, {'one seed' if count == 1 else f'{count} seeds'}" if seeds else words


def finding(runs: pd.DataFrame, model: str, baseline: str, metric: str = "top1") -> str:
    """A sentence on how `model` fared. Tiny samples and runs that failed to train are left out."""
    leads = best_of_each(paired(runs, model, baseline, metric)).query("not tiny")
    sound = leads.query("seeds > 0 and not failed")
    unit, decimals = UNITS.get(metric, ("singular values", 0))
    if sound.empty:
        words = f"there is no comparison of {model} with {baseline} yet."
    elif len(sound) == 1:
        words = (
            f"the lead of {model} over {baseline} on {sound.data.iloc[0]}, in {unit}, is {evidence(sound, decimals)}."
        )
    else:
        ties = f", and tied in {(sound.lead == 0).sum()}" if (sound.lead == 0).any() else ""
        words = f"{model} is ahead of {baseline} in {(sound.lead > 0).sum()} of {len(sound)} comparisons{ties}."
        words += f" Its lead is {span(sound, decimals)} {unit}."
    if failed := leads.failed.sum():
        words += f" Left out, since a model failed to train: {failed}."
    if len(sound) and (missing := len(leads) - len(sound) - failed):
        words += f" Not run: {missing}."
    return f"At the {runs.attrs['budget']} budget, {words}"
