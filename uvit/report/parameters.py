"""A notebook's parameters. papermill passes `false` and `0,1` as text, and only warns of a misspelt name."""

import ast
import re
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any

from IPython import get_ipython

from uvit.data.catalogue import CATALOGUE, locate
from uvit.data.masks import MASK_SETS
from uvit.experiments.presets import BUDGETS, SCALES
from uvit.experiments.selection import OPTIMIZERS, Selection, named
from uvit.models.cell_blocks import name_of
from uvit.runs.frame import records
from uvit.runs.records import Facts, read_record
from uvit.runs.workspace import Workspace
from uvit.system import paths
from uvit.system.errors import UvitError, require, require_choice

DEFAULTS = {"budget": "laptop", "train": False}  # every other parameter's is None
KNOWN = (
    *(
        "budget",
        "scale",
        "dataset",
        "datasets",
        "seeds",
        "copy",
        "train",
        "data_dir",
        "results_dir",
        "layers",
        "images",
    ),
    *("archs", "variants", "epochs", "img_size", "batch_size", "optimizer", "qk_norm"),
    *("tune", "trials", "match", "depth", "heads"),
)
INJECTED = "# Parameters\n"  # how papermill begins its cell
TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def check_names(valid: Collection[str], all_needed: bool) -> None:
    """Check the latest run of the parameters cell, and the cell that papermill put after it.

    A kernel remembers the value of a name that its cell no longer sets, so only the cell's text shows a misspelling.
    """
    shell = get_ipython()
    cells = [cell for cell in shell.user_ns.get("In", ()) if cell.startswith("# Parameters")] if shell else []
    latest = cells[-2:] if cells and cells[-1].startswith(INJECTED) else cells[-1:]
    nodes = (node for cell in latest for node in ast.walk(ast.parse(cell)))
    assigned = [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    for name in assigned:
        if name not in valid:
            guesses = "".join(f" Did you mean {guess!r}?" for guess in get_close_matches(name, valid, 1))
            listed = f" This notebook has {', '.join(valid) or 'none'}." if all_needed else ""
            raise UvitError(f"There is no parameter {name!r}.{guesses}{listed}")
    for name in valid if all_needed and latest else ():
        require(name in assigned, f"The parameters cell no longer sets {name!r}")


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


def architectures(value: Any) -> dict[str, str]:
    """By their names in tables: from a dict, or a list or text as `names` takes it. A block may be given as a class."""
    if isinstance(value, Mapping):
        return {str(name): name_of(block) for name, block in value.items()}
    if isinstance(value, str):
        words: list[str] = []
        for part in re.sub(r"^[\[(](.*)[\])]$", r"\1", value.strip()).split(","):
            is_an_argument = words and words[-1].count("(") > words[-1].count(")")
            words.append(f"{words.pop()},{part}" if is_an_argument else part)
        value = [word.strip().strip("'\"") for word in words if word.strip()]
    blocks = value if isinstance(value, list | tuple) else [value] * (value is not None)
    return named([each if isinstance(each, str) else _with_its_name(name_of(each)) for each in blocks])


def _with_its_name(arch: str) -> str:
    return f"{arch.partition(':')[2]}={arch}"


def tuned(value: Any) -> tuple[str, ...]:
    """As `--tune` takes it: from a dict of each setting's values, a list, or text such as "lr,dropout=0,0.1"."""
    if isinstance(value, Mapping):
        return tuple(
            name if values is None else f"{name}={','.join(names(list(values)))}" for name, values in value.items()
        )
    return names(re.split(r"[,\s]+(?=[a-z])", value.strip()) if isinstance(value, str) else value)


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


def copies(value: Any, workspace: Workspace) -> list[Facts]:
    """The copies of data sets that have these fingerprints."""
    if not (wanted := names(value)):
        return []
    found = sorted(map(read_record, workspace.results.paths()), key=lambda record: record.format_version)
    known = {facts["fingerprint"][:8]: facts for record in found for facts in record.copies.known}
    # papermill reads a fingerprint that has only digits as a number, which loses its leading zeros.
    wanted = tuple(name.zfill(8)[:8] if name.isdecimal() else name[:8] for name in wanted)
    for name in wanted:
        require_choice("copy", name, known)
    return [known[name] for name in wanted]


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
    whole = {
        "epochs": "epochs",
        "img_size": "img_size",
        "batch_size": "batch_size",
        "depth": "depth",
        "heads": "num_heads",
    }
    changes: dict[str, Any] = {whole[name]: value for name in whole for value in numbers(name, given.get(name))}
    optimizers = names(given.get("optimizer"))
    for optimizer in optimizers:
        require_choice("optimizer", optimizer, OPTIMIZERS)
    if flag("qk_norm", given.get("qk_norm") or False):
        changes["qk_norm"] = True
    datasets = _datasets(given.get("datasets", given.get("dataset")), workspace)
    seeds = numbers("seeds", given.get("seeds"))
    archs = architectures(given.get("archs", given.get("variants")))
    search: dict[str, Any] = {"tune": tuned(given.get("tune")), "match": given.get("match") or "parameters"}
    search["trials"] = next(iter(numbers("trials", given.get("trials"))), None)
    return Selection(BUDGETS[budget], workspace, scales, datasets, seeds, archs, changes, optimizers, **search)
