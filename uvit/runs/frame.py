"""Records as a pandas DataFrame."""

from pathlib import Path
from typing import Any

from uvit.runs.records import Record, Results, read_record
from uvit.system import paths
from uvit.system.errors import require

METRICS = ("top1", "loss", "rank_pre_head", "rank_post_head", "pixel_acc", "miou", "map")
NUMBERS = ("depth", "heads", "dim", "mlp_ratio", "lr", "epochs", "holdout", "parameters", *METRICS, "seconds")
LABELS = (
    *("id", "name", "kind", "status", "failed", "arch", "qk_norm", "optimizer", "dataset", "copy", "pretrained_on"),
    *("seed", "budget", "precision", "hardware", "commit", "finished"),
)


def parent_of(record: Record, results: Results) -> Record | None:
    """The record of the training that a job built on."""
    if record.parent and record.copies.pretraining:
        for each in results.records(record.parent["id"]):
            if record.parent.get("name") in (None, each.name) and each.is_on(record.copies.pretraining):
                return each
    return None


def row(record: Record, results: Results) -> dict[str, Any]:
    job = record.job
    parent = parent_of(record, results)
    before = job["parent"] if isinstance(job.get("parent"), dict) else {}
    model = job.get("model", before.get("model", before))
    recipe = job.get("recipe", before.get("recipe", {}))
    return {
        "id": record.id,
        "name": record.name,
        "kind": job["kind"],
        "status": record.status,
        "failed": record.failed or bool(parent and parent.failed),
        "arch": model.get("arch"),
        "depth": model.get("depth"),
        "heads": model.get("num_heads"),
        "dim": model.get("embed_dim"),
        "mlp_ratio": model.get("mlp_ratio"),
        "qk_norm": model.get("qk_norm", False),
        "dataset": job.get("dataset"),
        "copy": record.data["fingerprint"][:8],
        "pretrained_on": before.get("dataset"),
        "seed": job["seed"],
        "optimizer": recipe.get("optimizer", "adamw") if recipe else None,
        "lr": recipe.get("lr") if job["kind"] == "train" else record.metrics.get("lr"),
        "epochs": recipe.get("epochs"),
        "holdout": job.get("holdout") if job["kind"] == "train" else None,
        "parameters": (parent or record).details.get("parameters"),
        **{name: record.metrics.get(name) for name in METRICS},
        **{name: record.run.get(name) for name in ("budget", "precision", "seconds", "hardware", "commit", "finished")},
    }


def records(results_dir: str | Path | None = None) -> Any:
    """Every record in a results folder as a DataFrame, with a row for each run.

    Rows with a `holdout` were scored on a validation split, and the others on the test set.
    """
    import pandas as pd  # slow to import

    results = Results(paths.results_dir(results_dir))
    require(results_dir is None or results.root.is_dir(), f"results_dir {results_dir} is no folder")
    rows = [row(read_record(path), results) for path in results.paths()]
    return pd.DataFrame(rows, columns=[*LABELS, *NUMBERS]).astype(dict.fromkeys(NUMBERS, float))
