"""A notebook's parameters. papermill passes `false` and `0,1` as text, and only warns of a misspelt name."""

import ast
import re
from collections.abc import Collection
from typing import Any

from IPython import get_ipython

from uvit.data.catalogue import CATALOGUE, locate
from uvit.data.masks import MASK_SETS
from uvit.experiments.presets import BUDGETS, SCALES
from uvit.experiments.selection import Selection
from uvit.runs.frame import records
from uvit.runs.workspace import Workspace
from uvit.system import paths
from uvit.system.errors import UvitError, require, require_choice

DEFAULTS = {"budget": "laptop", "train": False}  # every other parameter's is None
TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def refuse_unknown(valid: Collection[str]) -> None:
    """Check the names in the cell that papermill injected, if there is one."""
    shell = get_ipython()
    for cell in shell.user_ns.get("In", ()) if shell else ():
        if cell.startswith("# Parameters\n"):
            for line in ast.parse(cell).body:
                name = ast.unparse(line.targets[0]) if isinstance(line, ast.Assign) else None
                known = ", ".join(valid) or "none"
                require(name in (None, *valid), f"There is no parameter {name!r}; the valid ones are {known}")


def names(value: Any) -> tuple[str, ...]:
    """From None, one value, a list, or text such as "a,b" and "['a', 'b']"."""
    if isinstance(value, str):
        value = [part.strip().strip("'\"") for part in re.sub(r"^[\[(](.*)[\])]$", r"\1", value.strip()).split(",")]
    items = value if isinstance(value, list | tuple | range) else [value]
    return tuple(dict.fromkeys(str(item) for item in items if item not in (None, "")))


def numbers(name: str, value: Any) -> tuple[int, ...]:
    words = [word for part in names(value) for word in part.split()]
    if not all(word.isdecimal() for word in words):
        raise UvitError(f"{name} is {value!r}; the valid values are whole numbers, such as 1 or 1,2")
    return tuple(dict.fromkeys(map(int, words)))


def flag(name: str, value: Any) -> bool:
    require_choice(name, str(value).lower(), TRUTH)
    return TRUTH[str(value).lower()]


def trains(given: dict[str, Any]) -> bool:
    return flag("train", given.get("train", False)) or given.get("budget") == "demo"


def are_defaults(given: dict[str, Any]) -> bool:
    unchanged = all(value == DEFAULTS.get(name) for name, value in given.items() if name != "train")
    return unchanged and not trains(given) and paths.is_default_results(paths.results_dir())


def _datasets(value: Any, workspace: Workspace) -> tuple[str, ...]:
    def is_folder(name: str) -> bool:
        name, folder = locate(name, workspace.data_dir)
        return (folder / name).is_dir()

    chosen = (value,) if value and isinstance(value, str) and is_folder(value) else names(value)
    for name in chosen:
        if name not in (*CATALOGUE, *MASK_SETS) and not is_folder(name):
            recorded = records(workspace.results.root).dataset.dropna() if workspace.results.paths() else []
            require_choice("The data set", name, dict.fromkeys([*CATALOGUE, *MASK_SETS, *recorded]))
    return chosen


def selection(given: dict[str, Any]) -> Selection:
    """What a notebook's parameters choose. A bad value is refused."""
    budget = given.get("budget", DEFAULTS["budget"])
    scales = names(given.get("scale"))
    require_choice("budget", budget, BUDGETS)
    for scale in scales:
        require_choice("scale", scale, SCALES)
    data_dir, results_dir = (given.get(name) and str(given[name]) for name in ("data_dir", "results_dir"))
    workspace = Workspace(data_dir, results_dir)
    require(
        trains(given) or not results_dir or workspace.results.root.is_dir(), f"results_dir {results_dir} is no folder"
    )
    changes: dict[str, Any] = {
        name: value for name in ("epochs", "img_size", "batch_size") for value in numbers(name, given.get(name))
    }
    if optimizer := given.get("optimizer"):
        require_choice("optimizer", optimizer, ("adamw", "muon"))
        changes["optimizer"] = optimizer
    if flag("qk_norm", given.get("qk_norm") or False):
        changes["qk_norm"] = True
    datasets = _datasets(given.get("datasets", given.get("dataset")), workspace)
    seeds = numbers("seeds", given.get("seeds"))
    archs = names(given.get("archs", given.get("variants")))
    return Selection(BUDGETS[budget], workspace, scales, datasets, seeds, archs, changes)
