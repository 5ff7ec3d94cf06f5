"""The README's headline table."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from uvit.jobs.records import Results
from uvit.paper.budgets import BUDGETS
from uvit.paper.experiments import Selection
from uvit.paper.verdicts import interval_text
from uvit.report.runs import collect, paired, reported, title
from uvit.storage import write_atomically

BLOCK = re.compile(r"(?<=<!-- headline -->\n).*?(?=<!-- /headline -->)", re.DOTALL)
# For each table and its baseline: the label of each group's row.
ROWS = {
    ("table5", "ViT"): {
        "small": "uViT, ViT: smallest pair",
        "base": "uViT, ViT: middle pair",
        "large": "uViT, ViT: largest pair",
    },
    ("table2", "xViT"): {"6x4x128": "uViT, xViT (no GELU): 6x4x128"},
}


def _cell(runs: pd.DataFrame, group: str, baseline: str) -> str:
    """For the first copy of the data on which the pair has been run; failing that, one model of it."""
    for (data, _, _), leads in paired(runs[runs.group == group], "top1", "uViT", baseline).items():
        if leads:
            rows = runs[(runs.data == data) & (runs.group == group)]
            means = rows.pivot(index="seed", columns="model", values="top1").dropna().mean()
            text = f"{data}: {means['uViT']:.2f}, {means[baseline]:.2f}; **{np.mean(leads):+.2f}**"
            if "record" not in runs:
                return text
            text += f" {interval_text(leads)}, {len(leads)} seeds" if len(leads) > 1 else ", one seed"
            return text + "".join(f"; **{model} stalled**" for model in rows.model[rows.stalled].unique())
    scored = runs[runs.group == group].dropna(subset="top1")
    if scored.empty:
        return "not run"
    rows = scored[scored.data == scored.data.iloc[0]]
    means = rows.groupby("model").top1.mean()
    scores = [f"{means[model]:.2f}" if model in means else "not run" for model in ("uViT", baseline)]
    return f"{rows.data.iloc[0]}: {', '.join(scores)}; no lead yet"


def headline(results: Results) -> str:
    lines = [
        "| Top-1 (%); lead | Reported | Measured, paper's protocol | Measured, `laptop` budget |",
        "| --- " * 4 + "|",
    ]
    for (table, baseline), labels in ROWS.items():
        first = {name: getattr(BUDGETS[name], table)[:1] for name in ("paper", "laptop")}
        theirs = reported(table)
        theirs = theirs[theirs.dataset.isin(first["paper"])].assign(data=title(first["paper"][0]))
        ours = [collect(table, Selection(BUDGETS[name], results, datasets=sets)) for name, sets in first.items()]
        for group, label in labels.items():
            lines.append(f"| {label} | {' | '.join(_cell(runs, group, baseline) for runs in (theirs, *ours))} |")
    return "\n".join(lines) + "\n"


def update_readme(path: Path, results: Results) -> None:
    write_atomically(path, BLOCK.sub(lambda _: headline(results), path.read_text("utf-8")).encode())
