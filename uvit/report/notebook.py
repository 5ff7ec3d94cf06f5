"""What a notebook calls: its parameters are given once, and then its runs are read and its results saved under them."""

import html
import shlex
import sys
from dataclasses import replace
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from IPython import get_ipython
from IPython.display import Image, display
from matplotlib.figure import Figure

from uvit.experiments.committed import jobs_of, publish
from uvit.experiments.paper import entries
from uvit.experiments.presets import BUDGETS
from uvit.experiments.selection import Selection
from uvit.models.weights import load_model
from uvit.report import footnotes, parameters
from uvit.report.collect import collect
from uvit.report.formats import Table
from uvit.report.style import use_style, write
from uvit.runs.job import Job
from uvit.runs.run import trained
from uvit.runs.scheduler import run_all
from uvit.system import paths
from uvit.system.errors import require
from uvit.training.machine import Machine, Runtime

CHANGED = "The parameters have changed since these runs were read. Run the notebook again from the top."
_given: dict[str, Any] = {}


def setup() -> None:
    """Refuse a misspelt parameter, and set the style of figures."""
    parameters.check_names(parameters.KNOWN, all_needed=False)
    use_style()
    if str(paths.home()) not in sys.path:
        sys.path.append(str(paths.home()))  # for a user's block: JupyterLab starts its kernels in notebooks/


def use_parameters(**given: Any) -> None:
    """Check the notebook's parameters. They apply to all that it then reads and saves."""
    parameters.check_names(given, all_needed=True)
    parameters.copies(given.get("copy"), parameters.selection(given).workspace)
    _given.clear()
    _given.update(given)


def _current() -> dict[str, Any]:
    """The parameters in use, unless the notebook has set others since."""
    parameters.check_names(_given, all_needed=True)
    namespace = shell.user_ns if (shell := get_ipython()) else {}
    changed = [name for name, value in _given.items() if repr(namespace.get(name, value)) != repr(value)]
    require(not changed, f"{CHANGED} (A cell has set {', '.join(changed)}.)")
    return _given


def _collect(
    experiment: str, budget: str | None, copy: str | None, read_only: bool
) -> tuple[pd.DataFrame, pd.DataFrame]:
    given = _current()
    chosen = parameters.selection(given)
    workspace = chosen.workspace
    copies = parameters.copies(copy or given.get("copy"), workspace)
    if budget and budget != chosen.budget.name:
        other = Selection(BUDGETS[budget], workspace, chosen.scales)
        shared = {entry.job.dataset for entry in entries(experiment, other)}
        chosen = replace(other, datasets=tuple(name for name in chosen.datasets if name in shared))
    elif parameters.trains(given) and not read_only:
        listed = entries(experiment, chosen)
        run_all(lambda: jobs_of(listed, workspace), workspace, Runtime())
        # What was just trained is what is shown, though another copy may have more runs.
        jobs = [job for entry in listed for job in (entry.job, entry.job.training) if job and workspace.has_data(job)]
        copies = [*filter(None, map(workspace.facts, jobs)), *copies]
    frames = collect(experiment, chosen, copies)
    for frame in frames:
        frame.attrs["parameters"] = dict(given)
    return frames


def runs(experiment: str, budget: str | None = None, copy: str | None = None, read_only: bool = False) -> pd.DataFrame:
    """A row for each run of an experiment, made first if the notebook may train. Another `budget` is only read."""
    return _collect(experiment, budget, copy, read_only)[0]


def sweeps(experiment: str, budget: str | None = None) -> pd.DataFrame:
    """The runs that chose an experiment's learning rates, scored on the validation split."""
    return _collect(experiment, budget, None, read_only=False)[1]


def pair(experiment: str, budget: str | None = None) -> pd.DataFrame:
    """The two runs that a figure shows."""
    chosen = parameters.selection(_current())
    counts = map(len, (chosen.scales, chosen.datasets, chosen.seeds))
    require(max(counts) < 2, "A figure shows one pair of models, so scale, datasets and seeds take one value each")
    return runs(experiment, budget).query("planned")


def load_trained(job: Job) -> Any:
    """The model of a training: from its weights if they are here, otherwise trained, if the notebook may."""
    workspace = parameters.selection(_current()).workspace
    known = workspace.results.with_weights(job.id)
    may_train = parameters.trains(_given)
    require(known or may_train, f"The weights of {job.id} are not here. `-p train true` trains that model.")
    record = trained(publish(job), workspace, Machine(Runtime())) if may_train else known[-1]
    return load_model(workspace.results.checked_weights(record), record.job["model"]["arch"])


def say(*sentences: str) -> None:
    """Show sentences as paragraphs of plain text."""
    markup = "".join(f"<p>{html.escape(sentence)}</p>" for sentence in sentences)
    markup = f'<div class="tex2jax_ignore mathjax_ignore">{markup}</div>'
    display({"text/plain": "\n".join(sentences), "text/html": markup}, raw=True)


def describe(runs: pd.DataFrame, notice: str = "") -> None:
    """Say what was run, and how to run what is missing. A `notice` stands in place of the budget's."""
    sentences = [notice or footnotes.budgets(runs) or "This budget has no such runs."]
    sentences += footnotes.what_was_run(runs)
    if len(missing := runs[runs.status == "not run"]):
        sentences.append(f"{len(missing)} of {len(runs)} runs are missing. To make them: {_command(missing)}")
    say(*sentences)


def _command(missing: pd.DataFrame) -> str:
    budget = missing.budget.iloc[0]
    if "archs" in _given or _given.get("variants"):
        return "set train = True."
    words = ["uvit", "run", *missing.experiment.unique(), "--budget", budget]
    for name in ("scale", "datasets", "seeds") if budget == _given.get("budget") else ("scale",):
        if values := parameters.names(_given.get(name)):
            words += [f"--{name}", *values]
    for name in ("data_dir", "results_dir"):
        if folder := _given.get(name):
            words += [f"--{name.replace('_', '-')}", str(folder)]
    return shlex.join(words)


def save(name: str, item: Table | Figure, runs: pd.DataFrame | None = None, alt: str = "") -> None:
    """Show a table or a figure, and write its two files. A figure's footer names `runs`, and `alt` describes it."""
    given = _current()
    require(runs is None or runs.attrs.get("parameters", given) == given, CHANGED)
    path = paths.figures_dir(parameters.are_defaults(given)) / name
    files = write(path, item, runs)
    if isinstance(item, Figure):
        plt.close(item)  # or Jupyter would show it a second time
        display(Image(files["png"], width=round(110 * item.get_figwidth()), alt=alt or item.get_label()))
    else:
        display(item)
    written = f"Written to {paths.shown(path)}.{' and .'.join(files)}"
    display({"text/plain": written, "text/html": f"<small>{html.escape(written)}</small>"}, raw=True)
