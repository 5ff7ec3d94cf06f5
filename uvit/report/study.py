"""What a notebook holds: its checked parameters, its runs, and the place for its tables and figures."""

import html
import sys
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
from IPython.display import HTML, Image, display
from matplotlib.figure import Figure

from uvit import locations
from uvit.data.catalogue import CATALOGUE
from uvit.data.masks import MASK_SETS
from uvit.errors import require, require_choice
from uvit.jobs.kinds import Train
from uvit.jobs.records import Results
from uvit.jobs.runner import Runner
from uvit.models.weights import load_model
from uvit.paper.budgets import BUDGETS, NOTEBOOK_BUDGET, SCALES
from uvit.paper.commands import command, folder_flags
from uvit.paper.experiments import Selection, jobs
from uvit.paper.launch import Launch
from uvit.report import parameters
from uvit.report.formats import Table
from uvit.report.runs import collect
from uvit.report.style import render, use_style
from uvit.storage import write_atomically


class Study:
    """Takes all of a notebook's parameters as keywords, and refuses a bad one at once."""

    def __init__(self, **given: Any) -> None:
        parameters.refuse_unknown(given)
        budget = given.get("budget", NOTEBOOK_BUDGET)
        require_choice("budget", budget, BUDGETS)
        self.budget = BUDGETS[budget]
        asked_to_train = parameters.flag("train", given.get("train", False))
        self.trains = asked_to_train or budget == "demo"
        folders = [given.get(name) and str(given[name]) for name in ("data_dir", "results_dir")]
        self.data_dir, self.results = locations.data_dir(folders[0]), Results(locations.results_dir(folders[1]))
        require(self.trains or not folders[1] or self.results.root.is_dir(), f"results_dir {folders[1]} is no folder")
        self.flags = folder_flags(*folders)
        self.layers = parameters.numbers("layers", given.get("layers"))
        scales, variants = (parameters.names(given.get(name)) for name in ("scale", "variants"))
        for scale in scales:
            require_choice("scale", scale, SCALES)
        if variants:
            sys.path.append(str(locations.home()))  # JupyterLab starts its kernels in notebooks/
        datasets, seeds = self._datasets(given.get("datasets")), parameters.numbers("seeds", given.get("seeds"))
        self.chosen = Selection(self.budget, self.results, scales, datasets, seeds, variants)
        changed = any(value is not None for name, value in given.items() if name not in ("budget", "train"))
        elsewhere = not locations.is_default_results(self.results.root)
        self.folder = locations.figures_dir(not (changed or elsewhere or self.trains or budget != NOTEBOOK_BUDGET))
        use_style()

    def _datasets(self, value: Any) -> tuple[str, ...]:
        own = [path.name for path in sorted(self.data_dir.glob("[!.]*")) if path.is_dir()]
        valid = dict.fromkeys([*CATALOGUE, *MASK_SETS, *own])
        names = (value,) if isinstance(value, str) and value in valid else parameters.names(value)
        if not valid.keys() >= set(names):
            valid |= dict.fromkeys(self.results.datasets())
        for name in names:
            require_choice("datasets", name, valid)
        return names

    @cached_property
    def runner(self) -> Runner:
        return Launch(data_dir=self.data_dir, results_dir=self.results.root).runner(self.budget.name)

    def runs(self, experiment: str, budget: str | None = None) -> pd.DataFrame:
        """The runs at the chosen budget, made first if the notebook may train; or those at another, as they stand."""
        chosen = self.chosen
        if budget and budget != self.budget.name:
            chosen = Selection(BUDGETS[budget], self.results, chosen.scales)
            shared = {job.dataset for job in jobs((experiment,), chosen)}
            chosen = replace(chosen, datasets=tuple(name for name in self.chosen.datasets if name in shared))
        elif self.trains:
            for job in jobs((experiment,), chosen):
                if self.budget.name != "demo" or not self.results.records(job):
                    self.runner.run(job)
        return collect(experiment, chosen)

    def pair(self, experiment: str, budget: str | None = None) -> pd.DataFrame:
        """The two runs that a figure shows."""
        counts = map(len, (self.chosen.scales, self.chosen.datasets, self.chosen.seeds))
        require(max(counts) < 2, "A figure shows one pair of models, so scale, datasets and seeds take one value each")
        runs = self.runs(experiment, budget)
        return runs[(runs.data == runs.data.iloc[0]) & (runs.seed == runs.seed.iloc[0])]

    def model(self, job: Train) -> Any:
        """A trained model: from its weights if they are here, otherwise trained, if the notebook may."""
        path = next(filter(None, map(self.results.weights, self.results.records(job))), None)
        require(path or self.trains, f"The weights of {job.id} are not here. `-p train true` trains that model.")
        return load_model(path or self.runner.weights(job))

    def _show_commands(self, runs: pd.DataFrame) -> None:
        """Those that fill the cells marked "not run"."""
        waiting = dict.fromkeys(runs.job[runs.status == "not run"])
        if lines := "\n".join(command(job, runs.attrs["experiment"], self.flags) for job in waiting):
            jobs = "1 job. Its command" if len(waiting) == 1 else f"{len(waiting)} jobs. Their commands"
            summary = f"Not run at the {runs.attrs['budget']} budget: {jobs}:"
            markup = f"<details><summary>{summary}</summary><pre>{html.escape(lines)}</pre></details>"
            display({"text/plain": f"{summary}\n{lines}", "text/html": markup}, raw=True)

    def show(self, name: str, item: Table | Figure, runs: pd.DataFrame | None = None) -> None:
        """Display a table or a figure and write its two files, then the commands for what `runs` lacks."""
        if isinstance(item, Table):
            files = {"tex": item.latex().encode(), "csv": item.csv().encode()}
            display(item)
        else:
            files = {kind: render(item, kind) for kind in ("pdf", "png")}
            display(Image(files["png"], width=round(110 * item.get_figwidth()), alt=name))
        paths: list[Path] = [self.folder / f"{name}.{kind}" for kind in files]
        for path, content in zip(paths, files.values(), strict=True):
            write_atomically(path, content)
        display(HTML(f"<small>Written to {html.escape(locations.shown(paths[0]))} and {paths[1].suffix}</small>"))
        if runs is not None:
            self._show_commands(runs)
