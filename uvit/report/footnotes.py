"""What a table or a figure says of its runs, since it travels without its records."""

from typing import Any

import pandas as pd

from uvit.experiments.presets import BUDGETS
from uvit.runs.frame import METRICS, setting_columns
from uvit.runs.job import describe

# Named in a table's rows, or no concern of a reader's.
NOT_LISTED = ("kind", "dataset", "seed", "revision", "arch", "depth", "heads", "dim", "lr", "mlp_ratio", "source")


def _either(values: Any, style: str = "") -> str:
    return " or ".join(dict.fromkeys(format(value, style) for value in values if not pd.isna(value)))


def budgets(runs: pd.DataFrame) -> str:
    return " ".join(BUDGETS[name].notice for name in runs.budget.unique())


def data_sets(runs: pd.DataFrame) -> list[str]:
    return [f"{label}: {about}." for label, about in dict.fromkeys(zip(runs.data, runs.about, strict=True)) if about]


def all_settings(runs: pd.DataFrame) -> str:
    """Every setting of these runs that is switched on, by its column's name in `uvit.records()`."""
    jobs = pd.DataFrame([setting_columns(describe(job)) for job in runs.job], dtype=object)
    names = [name for name in jobs if name not in NOT_LISTED and "pretrain" not in name and jobs[name].dropna().any()]
    return "Settings: " + ", ".join(f"{name} {_either(jobs[name].dropna())}" for name in names) + "."


def what_was_run(runs: pd.DataFrame) -> list[str]:
    """A sentence for each data set that has a finished run."""
    sentences = []
    for label, rows in runs[runs.status != "not run"].groupby("data", sort=False):
        words = [rows.about.iloc[0]]
        if len(trained := rows.dropna(subset="parameters")):
            optimisers = trained.optimizer.replace({"adamw": "AdamW", "muon": "Muon"})
            sizes = dict.fromkeys(f"{size:,.0f}" for size in trained.parameters.agg(["min", "max"]))
            view = f"{_either(trained.img_size, '.0f')} px in patches of {_either(trained.patch_size, '.0f')}"
            words += [
                f"{' to '.join(sizes)} parameters",
                f"a context of {_either(trained.context, '.0f')}" if trained.context.notna().any() else view,
                f"{_either(trained.epochs, '.0f')} epochs of {_either(optimisers)}",
                f"batches of {_either(trained.batch_size, '.0f')}",
            ]
        seeds = sorted(rows.seed.unique())
        sentences.append(f"{label}: {'; '.join(words)}; seed{'s' * (len(seeds) > 1)} {', '.join(map(str, seeds))}.")
    return sentences


def name_runs(runs: pd.DataFrame) -> str:
    """Each with its first score, if it has one."""
    names = []
    for run in runs.itertuples():
        scores = [f": {run.record.metrics[name]:.4g}" for name in METRICS if run.record.metrics.get(name) is not None]
        names.append(f"{run.model} {run.shape} on {run.data}, seed {run.seed}{''.join(scores[:1])}")
    return "; ".join(names)


def cautions(runs: pd.DataFrame) -> list[str]:
    """What sets some of these runs apart."""
    notes = [
        f"{label} also has runs on another copy, which the parameter `copy` can name: {', '.join(others)}."
        for label, others in dict.fromkeys(zip(runs.data, runs.other_copies, strict=True))
        if others
    ]
    if len(failed := runs[runs.failed & (runs.stage == "final")]):
        notes.append(f"Failed to train, and left out of every mean and lead: {name_runs(failed)}.")
    for precision, rows in runs[runs.precision.isin(["bf16", "fp16"])].groupby("precision"):
        names = dict.fromkeys(f"{run.model} {run.shape} on {run.data}" for run in rows.itertuples())
        notes.append(f"Trained in {precision} mixed precision: {'; '.join(names)}.")
    return notes
