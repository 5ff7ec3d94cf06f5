"""The `uvit` command."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from uvit.cli.compare import compare
from uvit.cli.inference import evaluate, predict
from uvit.cli.launch import FLAG_STYLE, plain_errors
from uvit.cli.planning import Plan, Schedule
from uvit.data.official import read_official
from uvit.experiments.paper import EXPERIMENTS, ON_TEXT, entries
from uvit.experiments.presets import BUDGETS, BudgetName, Scale
from uvit.experiments.selection import Selection
from uvit.runs.comparison import Entry
from uvit.runs.workspace import Workspace
from uvit.system import paths
from uvit.system.errors import require, require_choice

# The experiments that a notebook shows, where they are not just the one of its own name.
SHOWN_BY = {
    "claims": ("table2", "table3", "table4", "table5", "table6", "spread", "controls", "muon", "text"),
    "compare": ("controls",),
    "controls": ("controls", "muon", "qk_norm"),
    "headline": ("headline", "branches", "schedules"),
    "leaderboard": ("stronger", "block_search", "leaderboard", "block_times"),
    "protocol": ("readings",),
    "text": ON_TEXT,
}


@dataclass(frozen=True)
class Choice:
    experiments: Annotated[
        tyro.conf.Positional[tuple[str, ...]], tyro.conf.arg(help=f"Default: all of {', '.join(EXPERIMENTS)}.")
    ] = ()
    budget: BudgetName = "demo"
    scale: tuple[Scale, ...] = ()
    datasets: tuple[str, ...] = ()
    seeds: tuple[int, ...] = ()
    job: tuple[str, ...] = ()
    """Only the jobs whose id holds one of these."""

    def entries(self, workspace: Workspace) -> dict[str, list[Entry]]:
        chosen = Selection(BUDGETS[self.budget], workspace, self.scale, self.datasets, self.seeds)
        every = [name for name in EXPERIMENTS if not (self.datasets and name in ON_TEXT)]
        return {name: entries(name, chosen) for name in self.experiments or every}


def plan(choice: Choice, data_dir: Path | None = None, results_dir: Path | None = None, commands: bool = False) -> None:
    """List jobs as done, partial or missing, with their commands and their cost.

    Args:
        commands: Print only the commands of the jobs that can run now, one a line.
    """
    workspace = Workspace(data_dir, results_dir)
    found = Plan(choice.entries(workspace), workspace, strict=commands or data_dir is not None, ids=choice.job)
    flags = {"scale": choice.scale, "datasets": choice.datasets, "seeds": choice.seeds}
    (found.print_commands if commands else found.print_jobs)(flags | {"data_dir": data_dir, "results_dir": results_dir})


def run(choice: Choice, schedule: Schedule) -> None:
    """Run the jobs that have no record, side by side."""
    workspace = schedule.workspace()
    found = Plan(choice.entries(workspace), workspace, ids=choice.job)
    (found.print_hours if schedule.dry_run else found.carry_out)(schedule)


def reproduce(
    names: tyro.conf.Positional[tuple[str, ...]] = (),
    budget: BudgetName = "laptop",
    train: bool = False,
    data_dir: Path | None = None,
    results_dir: Path | None = None,
    report_dir: Path | None = None,
    in_place: bool = False,
) -> None:
    """Run notebooks, and export them as one linked HTML report.

    Args:
        names: Notebooks, such as table5 or claims. Default: all.
        train: First run the jobs that have no record. The demo budget always does.
        report_dir: Default: report/.
        in_place: Also save the outputs in notebooks/. Only with the defaults.
    """
    # Slow to import, and the other commands do without.
    from uvit.report.reproduce import NOTEBOOKS, build_report

    for name in names:
        require_choice("The notebook", name, NOTEBOOKS)
    names = tuple(dict.fromkeys(names or NOTEBOOKS))
    given = {name: str(path) for name, path in (("data_dir", data_dir), ("results_dir", results_dir)) if path}
    defaults = not given and budget == "laptop" and paths.is_default_results(paths.results_dir())
    require(not in_place or (defaults and paths.CHECKOUT), "--in-place needs a checkout, its results/ and its budget")
    wanted = {each for name in names for each in SHOWN_BY.get(name, [name])}
    if (experiments := tuple(name for name in EXPERIMENTS if name in wanted)) and (train or budget == "demo"):
        run(Choice(experiments, budget), Schedule(data_dir=data_dir, results_dir=results_dir))
    build_report(names, given | {"budget": budget}, report_dir or paths.home() / "report", defaults, in_place)
    print(f"Records: {paths.shown(paths.results_dir(results_dir))}")


def download(
    dataset: tyro.conf.Positional[Literal["cifar10", "cifar100", "svhn", "stl10"]], data_dir: Path | None = None
) -> None:
    """Fetch a data set's official files through torchvision."""
    folder = paths.data_dir(data_dir) / dataset
    data: Any = read_official(dataset, folder, download=True)
    print(f"{len(data.train):,} training and {len(data.test):,} test images are in {paths.shown(folder)}")


COMMANDS = {command.__name__: command for command in (plan, run, compare, reproduce, evaluate, predict, download)}


def main() -> None:
    with plain_errors():
        tyro.extras.subcommand_cli_from_dict(COMMANDS, config=FLAG_STYLE)
