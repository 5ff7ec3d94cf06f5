"""`uvit compare`"""

from pathlib import Path
from typing import Any, Literal

import tyro

from uvit.cli.flags import TrainingOptions
from uvit.cli.planning import Plan, Schedule
from uvit.experiments.paper import entries
from uvit.experiments.presets import BUDGETS, BudgetName, Scale, default_budget
from uvit.experiments.selection import Selection
from uvit.models.matching import MATCH_TOLERANCE, MEASURES, mismatch, mismatch_in_words
from uvit.runs.comparison import Entry
from uvit.runs.workspace import Workspace
from uvit.system import paths
from uvit.system.errors import require


def compare(
    archs: tyro.conf.Positional[tuple[str, ...]],
    for_every_model: TrainingOptions,
    schedule: Schedule,
    dataset: str | None = None,
    budget: BudgetName | None = None,
    scale: tuple[Scale, ...] = (),
    seeds: tuple[int, ...] = (),
    optimizer: tuple[Literal["adamw", "muon"], ...] = (),
    tune: tuple[str, ...] = (),
    trials: int | None = None,
    match: Literal["parameters", "flops"] = "parameters",
    out: Path | None = None,
) -> None:
    """Compare architectures fairly: matched parameters, the same sweep, then each seed at its model's best rate.

    Args:
        archs: Such as vit, uvit, vit-ffn2, "module:Block(expand=2)" or "My name=module:Block". The first sets the size.
        dataset: A known data set, or a folder of your own. Default: CIFAR-100, or the digits at the demo budget.
        budget: Default: laptop, or demo for a bundled data set.
        scale: The table has a section for each size.
        optimizer: The table has a section for each. Default: adamw.
        tune: What to search: lr, weight-decay, dropout, or a setting with values, as in mixup=0,0.5,1. Default: lr.
        trials: For each model. Default: the starting values and 2 more for each setting; for lr alone, up to a peak.
        match: What is made equal, by the choice of width.
        out: The folder for the tables and the plot. Default: paper_figures/local/.
    """
    require(archs, "Name the architectures to compare, such as `uvit compare vit uvit`")
    workspace = schedule.workspace()
    chosen = Selection(
        BUDGETS[budget or default_budget(dataset)],
        workspace,
        scales=tuple(dict.fromkeys(scale)),
        datasets=(dataset,) if dataset else (),
        seeds=tuple(dict.fromkeys(seeds)),
        archs=archs,
        changes=for_every_model.settings(),
        optimizers=tuple(dict.fromkeys(optimizer)),
        tune=tune,
        trials=trials,
        match=match,
    )
    listed = entries("compare", chosen)
    folder = out.expanduser() if out else paths.figures_dir(defaults=False)
    require(not folder.is_file(), f"--out names a folder, and {folder} is a file")
    here = None if schedule.dry_run else workspace.facts(listed[0].job)
    _print_mismatches(listed, workspace)
    plan = Plan({"compare": listed}, workspace)
    plan.print_hours(schedule)
    if not schedule.dry_run and plan.carry_out(schedule):
        _show(chosen, here, folder)


def _print_mismatches(listed: list[Entry], workspace: Workspace) -> None:
    """Where the models are too narrow for any width to match them closely."""
    firsts: dict[str, Any] = {}
    lines = []
    for entry in listed:
        first = firsts.setdefault(entry.group, entry)
        classes, _ = workspace.describe(first.job.dataset, first.job.folder)
        assert entry.job.model
        if abs(gap := mismatch(entry.job.model, first.job.model, classes, MEASURES[entry.matched])) > MATCH_TOLERANCE:
            lines.append(mismatch_in_words(entry.model, f"{first.model} at the {entry.group} size", gap, entry.matched))
    for line in dict.fromkeys(lines):
        print(line)


def _show(chosen: Selection, here: Any, folder: Path) -> None:
    # Slow to import.
    from uvit.report.collect import collect
    from uvit.report.comparison import write_files

    stem, blocks, leads = write_files(*collect("compare", chosen, [here]), folder)
    print("", blocks, *blocks.background, *blocks.in_every_row.values(), "", leads, sep="\n")
    print(f"These tables, and a plot of the search, are in {paths.shown(stem)}*")
