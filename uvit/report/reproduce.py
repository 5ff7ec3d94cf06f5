"""Running notebooks through papermill."""

import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client.manager import AsyncKernelManager
from jupyter_core.utils import run_sync

from uvit.report.pages import NOTEBOOKS, SOURCE, write_report
from uvit.report.parameters import DEFAULTS
from uvit.system import paths
from uvit.system.errors import require
from uvit.system.resources import available_cores
from uvit.system.storage import write_atomically

MOST_AT_ONCE = 4
# Importing torch takes longer than most notebooks do, so a kernel runs several, and forgets its names in between.
FORGET = "get_ipython().reset(); __spec__ = None"  # multiprocessing reads that name, which the reset deletes
QUIET: dict[str, Any] = {"progress_bar": False, "request_save_on_cell_execute": False}


def _tidy(notebook: Any) -> None:
    """Drop what differs from run to run or names this machine: timings, paths and progress bars."""
    notebook.metadata = {"kernelspec": notebook.metadata.kernelspec, "language_info": {"name": "python"}}
    notebook.cells = [cell for cell in notebook.cells if cell.source != FORGET]
    for cell in notebook.cells:
        cell.metadata = {"tags": cell.metadata.tags} if cell.metadata.get("tags") else {}
    for count, cell in enumerate((cell for cell in notebook.cells if cell.cell_type == "code"), 1):
        cell.outputs = [out for out in cell.outputs if not any("widget" in kind for kind in out.get("data", ()))]
        for numbered in (each for each in (cell, *cell.outputs) if each.get("execution_count")):
            numbered.execution_count = count


def _overrides(name: str, given: dict[str, Any]) -> dict[str, Any]:
    """The parameters whose saved value is not the one asked for. One that is not `given` takes its default."""
    saved = {
        key: found["default"].replace('"', "'")
        for key, found in papermill.inspect_notebook(str(SOURCE / f"{name}.ipynb")).items()
    }
    wanted = {key: given.get(key, DEFAULTS.get(key)) for key in saved}
    return {key: value for key, value in wanted.items() if repr(value) != saved[key]}


def _execute(waiting: Iterator[str], given: dict[str, Any], environment: dict[str, str]) -> dict[str, tuple[Any, str]]:
    """Take notebooks from `waiting`, which other threads share. Gives each executed, with its error if it failed."""
    sockets = tempfile.TemporaryDirectory()
    transport: dict[str, Any] = {"transport": "ipc", "ip": f"{sockets.name}/kernel"} if os.name == "posix" else {}
    kernel = AsyncKernelManager(kernel_name="python3", **transport)
    outcomes = {}
    run_sync(kernel.start_kernel)(env=environment)
    try:
        for name in waiting:
            notebook = nbformat.read(SOURCE / f"{name}.ipynb", 4)
            error = ""
            notebook.cells.insert(0, nbformat.v4.new_code_cell(FORGET))
            with tempfile.TemporaryDirectory() as folder:
                target = Path(folder, "out.ipynb")
                try:
                    papermill.execute_notebook(notebook, target, _overrides(name, given), km=kernel, **QUIET)
                except papermill.PapermillExecutionError as failure:
                    error = f"{failure.ename}: {failure.evalue}"
                except RuntimeError as failure:  # the kernel died
                    error = str(failure)
                    run_sync(kernel.restart_kernel)(now=True)
                _tidy(notebook := nbformat.read(target, 4) if target.exists() else notebook)
            print(f"{name}: {'failed' if error else 'done'}", flush=True)
            outcomes[name] = notebook, error
    finally:
        run_sync(kernel.shutdown_kernel)(now=True)
        sockets.cleanup()
    return outcomes


def build_report(names: tuple[str, ...], given: dict[str, Any], folder: Path, defaults: bool, in_place: bool) -> None:
    """Each notebook gets those of the `given` parameters that it has. The report is written even if some fail."""
    for name in names if in_place else ():
        changed = ", ".join(_overrides(name, {}))
        require(not changed, f"{name}.ipynb is saved with its own {changed}. Restore the default before --in-place.")
    at_once = min(available_cores(), MOST_AT_ONCE, len(names))
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    if not defaults:
        environment["UVIT_FIGURES_DIR"] = str(paths.figures_dir(defaults=False))
    waiting = iter(sorted(names, key=NOTEBOOKS.index))
    with ThreadPoolExecutor(at_once) as pool:
        parts = pool.map(lambda _: _execute(waiting, given, environment), range(at_once))
        outcomes = {name: outcome for part in parts for name, outcome in part.items()}
    write_report(outcomes, given.get("budget", DEFAULTS["budget"]), folder)
    for name, (notebook, error) in outcomes.items():
        if in_place and not error:
            for cell in notebook.cells:
                if "machine-dependent" in cell.metadata.get("tags", ()):
                    cell.outputs = []
            write_atomically(SOURCE / f"{name}.ipynb", (nbformat.writes(notebook) + "\n").encode())
    figures = paths.figures_dir(defaults)
    print(f"Report: {paths.shown(folder / 'index.html')}\nTables and figures: {paths.shown(figures)}")
    failures = [f"{name} failed. {error}" for name, (_, error) in outcomes.items() if error]
    require(not failures, "\n".join(failures))
