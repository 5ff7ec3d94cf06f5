"""Running notebooks through papermill, and exporting them through nbconvert as one linked report."""

import html
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import nbformat
from nbconvert import HTMLExporter
from papermill import inspect_notebook

from uvit import locations
from uvit.errors import require
from uvit.storage import write_atomically
from uvit.training.machine import available_cores

SOURCE = locations.SOURCES / "notebooks"
NOTEBOOKS = (
    "00_start",
    *(f"{kind}{number}" for kind in ("table", "figure") for number in range(1, 7)),
    *("propositions", "controls", "layers", "claims"),
)
MOST_AT_ONCE = 4
PAGE = """<!DOCTYPE html><html lang="en"><meta charset="utf-8"><title>uvit report</title>
<body style="font: 16px/1.7 sans-serif; max-width: 50em; margin: 2em auto; padding: 0 1em">
<h1>On the Necessity of Attention-FFN Split in Vision Transformers</h1>
<p>An independent reproduction. {}</p><ul>{}</ul></body></html>"""


def _tidy(notebook: Any) -> None:
    """Drop what differs from run to run or names this machine: timings, paths and progress bars."""
    notebook.metadata = {"kernelspec": notebook.metadata.kernelspec, "language_info": {"name": "python"}}
    for cell in notebook.cells:
        cell.metadata = {"tags": cell.metadata.tags} if cell.metadata.get("tags") else {}
        if cell.cell_type == "code":
            cell.outputs = [out for out in cell.outputs if not any("widget" in kind for kind in out.get("data", ()))]


def _execute(name: str, given: dict[str, Any], folder: Path, environment: dict[str, str]) -> tuple[Any, str]:
    """The executed notebook, and its error if it failed."""
    source, target = SOURCE / f"{name}.ipynb", folder / f"{name}.ipynb"
    declared = inspect_notebook(str(source))
    accepted = {key: value for key, value in given.items() if key in declared}
    flags = [
        "--no-progress-bar",
        "--no-request-save-on-cell-execute",
        *(["-y", json.dumps(accepted)] if accepted else []),
    ]
    target.unlink(missing_ok=True)
    done = subprocess.run(
        [sys.executable, "-m", "papermill", source, target, *flags], env=environment, capture_output=True, text=True
    )
    notebook = nbformat.read(target if target.exists() else source, 4)
    _tidy(notebook)
    raised = [out for cell in notebook.cells for out in cell.get("outputs", ()) if out.output_type == "error"]
    error = f"{raised[0].ename}: {raised[0].evalue}" if raised else done.stderr.strip().rpartition("\n")[2]
    print(f"{name}: {'failed' if done.returncode else 'done'}", flush=True)
    return notebook, (error or "papermill failed") if done.returncode else ""


def _export(notebook: Any, name: str, pages: list[str], folder: Path) -> None:
    def link(found: re.Match[str]) -> str:
        return f'href="{found[1]}.html"' if found[1] in pages else 'href="index.html"'

    page = HTMLExporter().from_notebook_node(notebook, {"metadata": {"name": name}})[0]
    links = " · ".join(f'<a href="{each}.html">{each}</a>' for each in ("index", *pages))
    bar = f'<nav class="jp-RenderedHTMLCommon" style="padding: 1em">{links}</nav>'
    page = re.sub(r"<body[^>]*>", lambda body: body[0] + bar, re.sub(r'href="(\w+)\.ipynb"', link, page), count=1)
    write_atomically(folder / f"{name}.html", page.encode())


def build_report(
    names: tuple[str, ...], given: dict[str, Any], about: str, folder: Path, defaults: bool, in_place: bool
) -> None:
    """Each notebook gets those of the `given` parameters that it has. The report is written even if some fail."""
    at_once = min(available_cores(), MOST_AT_ONCE)
    environment = {**os.environ, "OMP_NUM_THREADS": str(available_cores() // at_once)}
    if not defaults:
        environment["UVIT_FIGURES_DIR"] = str(locations.figures_dir(defaults=False))
    write_atomically(folder / "index.html", PAGE.format("The report is being built.", "").encode())
    with ThreadPoolExecutor(at_once) as pool:
        outcomes = dict(
            zip(names, pool.map(lambda name: _execute(name, given, folder, environment), names), strict=True)
        )
    items = []
    for name, (notebook, error) in outcomes.items():
        _export(notebook, name, list(names), folder)
        if in_place and not error:
            write_atomically(SOURCE / f"{name}.ipynb", (nbformat.writes(notebook) + "\n").encode())
        heading = next(cell.source for cell in notebook.cells if cell.source.startswith("# ")).splitlines()[0][2:]
        failure = f" <b>failed:</b> {html.escape(error)}" if error else ""
        items.append(f'<li><a href="{name}.html">{html.escape(heading)}</a>{failure}</li>')
    write_atomically(folder / "index.html", PAGE.format(html.escape(about), "\n".join(items)).encode())
    figures = locations.figures_dir(defaults)
    print(f"Report: {locations.shown(folder / 'index.html')}\nTables and figures: {locations.shown(figures)}")
    failures = [f"{name} failed. {error}" for name, (_, error) in outcomes.items() if error]
    require(not failures, "\n".join(failures))
