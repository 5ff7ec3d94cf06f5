"""`uvit.compare`: the command of that name, from Python."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from types import ModuleType
from typing import Any

import pandas as pd

from uvit.experiments.committed import jobs_of
from uvit.experiments.paper import entries
from uvit.experiments.presets import BUDGETS, default_budget
from uvit.experiments.selection import Selection
from uvit.report import comparison, parameters
from uvit.report.collect import collect
from uvit.runs.scheduler import run_all
from uvit.runs.workspace import Workspace
from uvit.system.errors import OutOfTime, require, require_choice
from uvit.training.machine import Runtime


def compare(
    models: Mapping[str, Any] | Sequence[Any],
    *,
    budget: str | None = None,
    dataset: str | Path | None = None,
    scale: str | Sequence[str] = (),
    seeds: int | Sequence[int] = (),
    optimizer: str | Sequence[str] = (),
    tune: str | Sequence[str] | Mapping[str, Sequence[float] | None] = (),
    trials: int | None = None,
    match: str = "parameters",
    heads: int | None = None,
    out: str | Path | None = None,
    data_dir: str | Path | None = None,
    results_dir: str | Path | None = None,
    processes: int | None = None,
    jobs_per_gpu: int | None = None,
    **settings: Any,
) -> pd.DataFrame:
    """Train what has no record, and give a row for each model under each optimiser and at each size.

    `models` maps your names to architectures: "vit", "my_module:Block(expand=2)", a class, which a notebook's cell
    may define, or a `functools.partial` of one. The first sets the size, and the leads are over it. With `out`, the
    tables and the plot are written to that folder. `settings` are columns of `uvit.records()`, such as `epochs` or
    `depth`, and apply to every model; or they say how to run, such as `cpu` or `max_minutes`.
    """
    dataset = str(dataset) if dataset else None
    require_choice("budget", budget := budget or default_budget(dataset), BUDGETS)
    require(models, 'Name the architectures to compare, such as uvit.compare(["vit", "uvit"])')
    runtime = Runtime(**{each.name: settings.pop(each.name) for each in fields(Runtime) if each.name in settings})
    workspace = Workspace(data_dir, results_dir)
    chosen = Selection(
        BUDGETS[budget],
        workspace,
        scales=parameters.names(scale),
        datasets=(dataset,) if dataset else (),
        seeds=parameters.numbers("seeds", seeds),
        archs=parameters.architectures(models),
        changes=settings | {"num_heads": heads},
        optimizers=parameters.names(optimizer),
        tune=parameters.tuned(tune),
        trials=trials,
        match=match,
    )
    listed = entries("compare", chosen)
    here: Any = workspace.facts(listed[0].job)
    with _hidden_main_module():
        if not run_all(lambda: jobs_of(listed, workspace), workspace, runtime, processes, jobs_per_gpu):
            raise OutOfTime("Out of time. Everything is saved, and the same call goes on.")
    runs, sweeps = collect("compare", chosen, [here])
    if out:
        comparison.write_files(runs, sweeps, Path(out).expanduser())
    return comparison.summary(runs, baseline=runs.model.iloc[0])


@contextmanager
def _hidden_main_module() -> Iterator[None]:
    """A spawned worker first runs its parent's script again. Ours need nothing from it, and it may have no guard."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
