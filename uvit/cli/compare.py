"""`uvit compare`"""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import tyro

from uvit.cli.planning import Plan, Schedule
from uvit.data.catalogue import BUNDLED
from uvit.experiments.paper import entries
from uvit.experiments.presets import BUDGETS, BudgetName, Scale
from uvit.experiments.selection import Selection
from uvit.system import paths
from uvit.system.errors import require


@dataclass(frozen=True)
class Changes:
    """To every model's training."""

    epochs: int | None = None
    batch_size: int | None = None
    img_size: int | None = None
    patch_size: int | None = None
    optimizer: Literal["adamw", "muon"] | None = None
    qk_norm: bool = False


def compare(
    archs: tyro.conf.Positional[tuple[str, ...]],
    changes: Changes,
    schedule: Schedule,
    dataset: str | None = None,
    budget: BudgetName | None = None,
    scale: Scale | None = None,
    seeds: tuple[int, ...] = (),
) -> None:
    """Compare architectures fairly: matched parameters, the same sweep, then each seed at its model's best rate.

    Args:
        archs: Such as vit, uvit, xvit, uvit-after, vit-ffn2 or module:Block. The first sets the parameter count.
        dataset: A known data set, or a folder of your own. Default: CIFAR-100, or the digits at the demo budget.
        budget: Default: laptop, or demo for a bundled data set.
    """
    require(archs, "Name the architectures to compare, such as `uvit compare vit uvit`")
    preset = BUDGETS[budget or ("demo" if dataset in BUNDLED else "laptop")]
    workspace = schedule.workspace()
    scales = (scale,) if scale else ()
    datasets = (dataset,) if dataset else ()
    chosen = Selection(preset, workspace, scales, datasets, tuple(dict.fromkeys(seeds)), archs, asdict(changes))
    listed = entries("compare", chosen)
    here = None if schedule.dry_run else workspace.facts(listed[0].job)
    plan = Plan({"compare": listed}, workspace)
    plan.print_hours(schedule)
    if not schedule.dry_run and plan.carry_out(schedule):
        _show(chosen, here)


def _show(chosen: Selection, here: Any) -> None:
    # Slow to import.
    from uvit.report import comparison, style
    from uvit.report.collect import collect
    from uvit.report.training_plots import rate_curves

    runs, sweeps = collect("compare", chosen, [here])
    blocks, leads = comparison.blocks_table(runs, baseline=runs.model.iloc[0]), comparison.leads_table(runs)
    stem = paths.figures_dir(defaults=False) / comparison.file_stem(runs)
    style.use_style()
    style.write(stem, blocks)
    style.write(Path(f"{stem}_leads"), leads)
    style.write(Path(f"{stem}_rates"), rate_curves(sweeps, comparison.metric_of(runs)), sweeps)
    print("", blocks, "", leads, "", *blocks.background, "", sep="\n")
    print(f"These tables, and a plot of the sweeps, are in {paths.shown(stem)}*")
