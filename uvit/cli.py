"""The `uvit` command."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro
from tqdm import tqdm

from uvit import locations
from uvit.data.official import read_official
from uvit.errors import UvitError, require, require_choice
from uvit.jobs.estimates import flops
from uvit.jobs.kinds import Job
from uvit.jobs.parallel import run_in_parallel
from uvit.jobs.records import Results
from uvit.jobs.runner import summarise
from uvit.paper.budgets import BUDGETS, NOTEBOOK_BUDGET
from uvit.paper.commands import command, folder_flags
from uvit.paper.experiments import EXPERIMENTS, Selection, is_published, jobs
from uvit.paper.launch import FLAG_STYLE, Launch, difference, plain_errors
from uvit.paper.options import Scale

BudgetName = Literal["demo", "laptop", "paper"]


@dataclass(frozen=True)
class Choice:
    experiments: tyro.conf.Positional[tuple[str, ...]] = ()
    """table2 to table6, figure2 to figure6, rates, low_rates, controls, layers. Default: all."""
    budget: BudgetName = "demo"
    scale: tuple[Scale, ...] = ()
    datasets: tuple[str, ...] = ()
    seeds: tuple[int, ...] = ()
    job: tuple[str, ...] = ()
    """Only the jobs whose id holds one of these."""

    def jobs(self, results: Results) -> dict[Job, str]:
        """Each job, with the first experiment that lists it."""
        chosen = Selection(BUDGETS[self.budget], results, self.scale, self.datasets, self.seeds)
        listed: dict[Job, str] = {}
        for name in self.experiments or EXPERIMENTS:
            for job in jobs((name,), chosen):
                if not self.job or any(part in job.id for part in self.job):
                    listed.setdefault(job, name)
        require(listed, f"No job's id holds {' or '.join(self.job)}; `uvit plan` lists them")
        return listed


def plan(choice: Choice, data_dir: Path | None = None, results_dir: Path | None = None, commands: bool = False) -> None:
    """List jobs as done, partial or missing, with their commands and their cost.

    Args:
        commands: Print only the commands of the jobs still to run, one a line.
    """
    results, flags = Results(locations.results_dir(results_dir)), folder_flags(data_dir, results_dir)
    lines = {job: command(job, experiment, flags) for job, experiment in choice.jobs(results).items()}
    states = {job: results.state(job) for job in lines}
    left = [job for job in lines if states[job] in ("partial", "missing")]
    if commands:
        for job in left:
            print(lines[job])
        return
    for job, line in lines.items():
        cost = flops(job)
        print(f"{states[job]:8} {f'{cost:.1e} FLOPs' if cost else 'not costed':>14}  {job.id}\n    {line}")
    total = sum(flops(job) or 0 for job in left)
    effort = f", {total:.1e} FLOPs on the official data" if total else ""
    print(f"{len(left)} of {len(lines)} jobs to run{effort}.")


def run(choice: Choice, launch: Launch, processes: int | None = None) -> None:
    """Run the jobs that have no record, side by side.

    Args:
        processes: How many at once. Default: one for each GPU, or else each core.
    """
    require(processes is None or processes > 0, f"processes must be positive, not {processes}")
    results, data_dir = launch.results(), locations.data_dir(launch.data_dir)
    seen: set[Job] = set()
    errors: dict[str, None] = {}
    while waiting := [job for job in choice.jobs(results) if job not in seen]:
        seen.update(waiting)
        finished = run_in_parallel(waiting, results, data_dir, launch, is_published, processes, launch.rerun)
        for job, outcome in tqdm(finished, total=len(waiting), unit="job", disable=None, smoothing=0):
            if isinstance(outcome, UvitError):
                errors[str(outcome)] = None
                tqdm.write(f"{job.id}: failed")
            else:
                tqdm.write(summarise(outcome) + (f"\n{difference(outcome, results, job)}" if launch.rerun else ""))
    require(not errors, "\n".join(errors))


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
        in_place: Also save the outputs in notebooks/, and the README's table. Only with the default budget and folders.
    """
    # Slow to import, and the other commands do without.
    from uvit.report.headline import update_readme
    from uvit.report.reproduce import NOTEBOOKS, build_report

    for name in names:
        require_choice("The notebook", name, NOTEBOOKS)
    names = tuple(dict.fromkeys(names or NOTEBOOKS))
    given = {name: str(path) for name, path in (("data_dir", data_dir), ("results_dir", results_dir)) if path}
    given |= {"budget": budget} if budget != NOTEBOOK_BUDGET else {}
    defaults = not given and locations.is_default_results(locations.results_dir())
    require(
        not in_place or (defaults and locations.CHECKOUT), "--in-place needs a checkout, its results/ and its budget"
    )
    wanted = (*names, "rates", "low_rates") if "controls" in names else names
    experiments = tuple(name for name in EXPERIMENTS if name in wanted or "claims" in names)
    if experiments and (train or budget == "demo"):
        run(Choice(experiments, budget), Launch(data_dir=data_dir, results_dir=results_dir))
    about = f"Budget: {budget}. {BUDGETS[budget].caveat}"
    build_report(names, given, about, report_dir or locations.home() / "report", defaults, in_place)
    if in_place:
        update_readme(locations.home() / "README.md", Results(locations.results_dir()))
    print(f"Records: {locations.shown(locations.results_dir(results_dir))}")


def download(
    dataset: tyro.conf.Positional[Literal["cifar10", "cifar100", "svhn", "stl10"]], data_dir: Path | None = None
) -> None:
    """Fetch a data set's official files through torchvision."""
    folder = locations.data_dir(data_dir) / dataset
    data = read_official(dataset, folder, download=True)
    assert data is not None
    print(f"{len(data.train):,} training and {len(data.test):,} test images are in {locations.shown(folder)}")


def main() -> None:
    with plain_errors():
        subcommands = {function.__name__: function for function in (plan, run, reproduce, download)}
        tyro.extras.subcommand_cli_from_dict(subcommands, config=FLAG_STYLE)


if __name__ == "__main__":
    main()
