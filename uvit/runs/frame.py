"""Records as a pandas DataFrame, with a column for every setting that decides a result."""

from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any

from uvit.data.augment import Augmentation
from uvit.models.spec import ModelSpec
from uvit.runs.job import digest
from uvit.runs.records import Record, Results, read_record
from uvit.system import paths
from uvit.system.errors import require
from uvit.training.recipes import Recipe

METRICS = ("top1", "loss", "rank_pre_head", "rank_post_head", "pixel_acc", "miou", "map")
RENAMED = {"num_heads": "heads", "embed_dim": "dim"}
SETTINGS = tuple(
    RENAMED.get(field.name, field.name)
    for part in (ModelSpec, Recipe, Augmentation)
    for field in fields(part)
    if field.compare and field.name != "augmentation"
)
PROVENANCE = ("budget", "precision", "seconds", "hardware", "commit", "finished")
COLUMNS = (
    *("id", "name", "kind", "status", "failed", "dataset", "copy", "pretrained_on", "group", "seed", "holdout"),
    *(*SETTINGS, "parameters", "flops", *METRICS, *PROVENANCE),
)
NUMBERS = ("depth", "heads", "dim", "mlp_ratio", "lr", "epochs", "holdout", "parameters", "flops", *METRICS, "seconds")


def _flatten(nested: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        if isinstance(value, dict):
            flat |= _flatten(value)
        else:
            flat[RENAMED.get(name, name)] = tuple(value) if isinstance(value, list) else value
    return flat


def settings(job: dict[str, Any]) -> dict[str, Any]:
    """A job's description, flat. Where a job builds on a training, that one's settings begin with `pretrain_`."""
    own = _flatten({name: value for name, value in job.items() if name != "parent"})
    parent = job.get("parent", {})
    if isinstance(parent, str):
        return own | {"baseline": parent}
    if job["kind"] != "train" and "holdout" in own:
        own["search_holdout"] = own.pop("holdout")  # it chose the rate; the score is of the test set
    if "kind" not in parent:  # an untrained model, or someone else's
        return _flatten(parent) | own
    inherited = _flatten(parent["model"]) | ({} if "recipe" in job else _flatten(parent["recipe"]))
    taken = {name: value for name, value in inherited.items() if name not in own}
    rest = {name: value for name, value in settings(parent).items() if name not in (*taken, "kind", "dataset")}
    return taken | own | {"pretrained_on": parent["dataset"]} | {f"pretrain_{name}": rest[name] for name in rest}


def setting_columns(job: dict[str, Any]) -> dict[str, Any]:
    """`settings`, with the two defaults that a description leaves out."""
    found = settings(job)
    return {"qk_norm": False, "optimizer": "adamw" if "epochs" in found else None} | found


def _flops_by_formula(row: dict[str, Any], classes: int | None) -> int | None:
    """For records that hold no count of their own. A user's block is never imported to count it."""
    if not classes or row.get("arch") not in ("vit", "vit-gelu", "uvit", "uvit-after", "xvit"):
        return None
    dim = row["dim"]
    if tokens := row.get("context"):
        ends = tokens * dim * classes
    else:
        tokens = (row["img_size"] // row["patch_size"]) ** 2 + 1
        ends = 3 * row["img_size"] ** 2 * dim + dim * classes + row["pre_logits"] * dim**2
    hidden = int(row["mlp_ratio"] * dim) if row["arch"].startswith("vit") else 0
    return 2 * (ends + row["depth"] * tokens * dim * (4 * dim + 2 * tokens + 2 * hidden))


def _row(record: Record, parent: Record | None) -> dict[str, Any]:
    row = setting_columns(record.job)
    classes = (record.copies.own if "recipe" in record.job else record.copies.pretraining) or {}
    but_for_seeds = {name: value for name, value in row.items() if name not in ("seed", "pretrain_seed")}
    return row | {
        "id": record.id,
        "group": digest(but_for_seeds),
        "name": record.name,
        "status": record.status,
        "failed": record.failed or bool(parent and parent.failed),
        "copy": record.data["fingerprint"][:8],
        "lr": record.metrics.get("lr") if "rates" in row else row.get("lr"),
        "parameters": (parent or record).details.get("parameters"),
        "flops": record.details.get("flops")
        or _flops_by_formula(row, classes.get("classes"))
        or (parent and parent.details.get("flops")),
        **{name: record.metrics.get(name) for name in METRICS},
        **{name: record.run.get(name) for name in PROVENANCE},
    }


def rows_of(found: list[Record]) -> list[dict[str, Any]]:
    by_id: dict[str, list[Record]] = {}
    for record in found:
        by_id.setdefault(record.id, []).append(record)

    def parent_of(record: Record) -> Record | None:
        if record.parent and record.copies.pretraining:
            for each in by_id.get(record.parent["id"], ()):
                if record.parent.get("name") in (None, each.name) and each.is_on(record.copies.pretraining):
                    return each
        return None

    return [_row(record, parent_of(record)) for record in found]


def as_frame(rows: list[dict[str, Any]], more: Iterable[str] = ()) -> Any:
    import pandas as pd  # slow to import

    columns = dict.fromkeys([*COLUMNS, *more, *(name for row in rows for name in row)])
    return pd.DataFrame(rows, columns=list(columns)).astype(dict.fromkeys(NUMBERS, float) | {"failed": bool})


def records(results_dir: str | Path | None = None) -> Any:
    """Every record in a results folder as a DataFrame, with a row for each run.

    Rows with a `holdout` were scored on a validation split, and the others on the test set.
    """
    results = Results(paths.results_dir(results_dir))
    require(results_dir is None or results.root.is_dir(), f"results_dir {results_dir} is no folder")
    return as_frame(rows_of([read_record(path) for path in results.paths()]))
