"""What `uvit compare` and the compare notebook both show."""

import re

import pandas as pd

from uvit.models.matching import MATCH_TOLERANCE
from uvit.report import footnotes
from uvit.report.formats import Table
from uvit.report.intervals import mean_and_interval
from uvit.report.tables import HEADINGS, make_table, paired_leads, results_table
from uvit.runs.job import digest


def metric_of(runs: pd.DataFrame) -> str:
    return "loss" if runs.context.notna().any() else "top1"


def file_stem(runs: pd.DataFrame) -> str:
    """Such as compare_cifar100_demo_muon_1a2b3c4d5e. Other models, settings, seeds or images give another."""
    first = runs.iloc[0]
    words = re.sub(r"[^a-z0-9]+", "_", f"{first.dataset[:40]} {first.budget} {first.optimizer}".lower())
    return f"compare_{words}_{digest({'jobs': list(runs.id), 'copies': sorted(runs['copy'].dropna().unique())})}"


def blocks_table(runs: pd.DataFrame, baseline: str) -> Table:
    table = results_table("Each block at its own best learning rate.", runs, [metric_of(runs)], baseline, flops=True)
    if "Parameters" in table.cells:
        sizes = table.cells.groupby("Model", sort=False).Parameters.first()
        for model, excess in (sizes / sizes[baseline] - 1).items():
            if abs(excess) > MATCH_TOLERANCE:
                table.notes.append(
                    f"{model} has {abs(excess):.1%} {'more' if excess > 0 else 'fewer'} parameters than {baseline}: "
                    f"no width that it can take comes within {MATCH_TOLERANCE:.0%}."
                )
    table.in_every_row = {"Settings": footnotes.all_settings(runs)}
    return table


def leads_table(runs: pd.DataFrame) -> Table:
    """Each model's lead over each of those before it."""
    models, metric = list(runs.model.unique()), metric_of(runs)
    heading, decimals = HEADINGS[metric]
    later = [
        paired_leads(runs[runs.model.isin(models[index:])], each, metric).assign(over=each)
        for index, each in enumerate(models)
    ]
    leads = mean_and_interval(pd.concat(later).set_index(["data", "method", "model", "over", "seed"]).lead)
    numbers = {"mean": "Lead", "low": "95% low", "high": "95% high"}
    cells = leads[leads.seeds > 0].reset_index().rename(columns=lambda name: numbers.get(name, name.capitalize()))
    formats = dict.fromkeys(numbers.values(), f"+.{decimals}f") | {"Seeds": ".0f"}
    table = make_table(f"Paired leads in {heading.lower()}.", cells, formats, runs)
    table.in_every_row = {"Settings": footnotes.all_settings(runs)}
    return table
