"""What a notebook holds: its parameters, its runs, and the place for its tables and figures."""

import html
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from IPython.display import Image, display
from matplotlib.figure import Figure

from uvit.experiments.committed import jobs_of, publish
from uvit.experiments.paper import entries
from uvit.experiments.presets import BUDGETS
from uvit.experiments.selection import Selection
from uvit.experiments.shell import command
from uvit.models.weights import load_model
from uvit.report import parameters
from uvit.report.formats import Table
from uvit.report.runs import collect
from uvit.report.style import render, use_style
from uvit.runs.job import Job
from uvit.runs.run import trained
from uvit.runs.scheduler import run_all
from uvit.system import paths
from uvit.system.errors import require
from uvit.system.storage import write_atomically
from uvit.training.machine import Machine, Runtime


def save(path: Path, item: Table | Figure) -> dict[str, bytes]:
    """Write a table as LaTeX and CSV, or a figure as PDF and PNG."""
    if isinstance(item, Table):
        files = {"tex": item.latex().encode(), "csv": item.csv().encode()}
    else:
        files = {kind: render(item, kind) for kind in ("pdf", "png")}
    for kind, content in files.items():
        write_atomically(path.with_suffix(f".{kind}"), content)
    return files


class Study:
    """`names` are the notebook's parameters. They are read from `namespace` at every use, so none can go stale."""

    def __init__(self, namespace: dict[str, Any], names: str = "") -> None:
        parameters.refuse_unknown(names.split())
        self.namespace = namespace
        self.names = names.split()
        self.read_with: dict[str, Any] | None = None
        if str(paths.home()) not in sys.path:
            sys.path.append(str(paths.home()))  # for a user's block: JupyterLab starts its kernels in notebooks/
        parameters.selection(self.given)
        use_style()

    @property
    def given(self) -> dict[str, Any]:
        return {name: self.namespace[name] for name in self.names}

    @property
    def chosen(self) -> Selection:
        return parameters.selection(self.given)

    @property
    def trains(self) -> bool:
        return parameters.trains(self.given)

    def _collect(self, experiment: str, budget: str | None) -> pd.DataFrame:
        chosen = self.chosen
        self.read_with = self.given
        if budget and budget != chosen.budget.name:
            other = Selection(BUDGETS[budget], chosen.workspace, chosen.scales)
            shared = {entry.job.dataset for entry in entries(experiment, other)}
            chosen = replace(other, datasets=tuple(name for name in chosen.datasets if name in shared))
        elif self.trains:
            listed = entries(experiment, chosen)
            run_all(lambda: jobs_of(listed, chosen.workspace), chosen.workspace, Runtime())
        return collect(experiment, chosen)

    def runs(self, experiment: str, budget: str | None = None) -> pd.DataFrame:
        """The runs at the chosen budget, made first if the notebook may train; or those at another, as they stand."""
        return self._collect(experiment, budget).query("stage == 'final'")

    def sweeps(self, experiment: str) -> pd.DataFrame:
        """The runs that chose an experiment's learning rates, scored on the validation split."""
        return self._collect(experiment, None).query("stage == 'sweep'")

    def pair(self, experiment: str, budget: str | None = None) -> pd.DataFrame:
        """The two runs that a figure shows, on the best copy of the data that has the most of them."""
        counts = map(len, (self.chosen.scales, self.chosen.datasets, self.chosen.seeds))
        require(max(counts) < 2, "A figure shows one pair of models, so scale, datasets and seeds take one value each")
        runs = self.runs(experiment, budget).query("planned")
        return runs[runs.data == (runs.status == "done").groupby(runs.data, sort=False).sum().idxmax()]

    def model(self, job: Job) -> Any:
        """A trained model: from its weights if they are here, otherwise trained, if the notebook may."""
        workspace = self.chosen.workspace
        known = workspace.results.with_weights(job.id)
        may_train = self.trains or job.budget == "demo"
        require(known or may_train, f"The weights of {job.id} are not here. `-p train true` trains that model.")
        record = trained(publish(job), workspace, Machine(Runtime())) if may_train else known[-1]
        return load_model(workspace.results.checked_weights(record), record.job["model"]["arch"])

    def say(self, *sentences: str) -> None:
        markup = "".join(f"<p>{html.escape(sentence)}</p>" for sentence in sentences)
        _display("\n".join(sentences), f'<div class="tex2jax_ignore mathjax_ignore">{markup}</div>')

    def show(self, name: str, item: Table | Figure, runs: pd.DataFrame | None = None) -> None:
        """Display a table or a figure and write its two files, then the commands for what `runs` lacks."""
        require(self.read_with in (None, self.given), "The parameters have changed since these runs were read")
        path = paths.figures_dir(parameters.are_defaults(self.given)) / name
        files = save(path, item)
        if isinstance(item, Figure):
            display(Image(files["png"], width=round(110 * item.get_figwidth()), alt=item.get_label()))
        else:
            display(item)
        written = f"Written to {paths.shown(path)}.{' and .'.join(files)}"
        _display(written, f"<small>{html.escape(written)}</small>")
        if runs is not None:
            self._show_commands(runs[(runs.status == "not run") & (runs["copy"] == 0)])

    def _show_commands(self, missing: pd.DataFrame) -> None:
        folders = {name: self.given.get(name) for name in ("data_dir", "results_dir")}
        waiting = missing.rate_from.isin(["preset", "pending"])
        lines = [command(job, missing.attrs["experiment"], folders) for job in missing.job[~waiting]]
        if waiting.any():
            lines.append("# Some wait for a sweep. Set train = True, or give `uvit run` this experiment and budget.")
        if text := "\n".join(lines):
            summary = f"Not run at the {missing.attrs['budget']} budget: {len(missing)}. How to run them:"
            _display(
                f"{summary}\n{text}", f"<details><summary>{summary}</summary><pre>{html.escape(text)}</pre></details>"
            )


def _display(text: str, markup: str) -> None:
    display({"text/plain": text, "text/html": markup}, raw=True)
