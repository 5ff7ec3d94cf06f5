"""Small data sets on disk, and ways to run jobs on them in this process or in real ones."""

import csv
import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image
from safetensors.torch import load_file

from uvit.cli.flags import PretrainOptions
from uvit.data.catalogue import open_data
from uvit.experiments.paper import entries
from uvit.experiments.presets import BUDGETS
from uvit.experiments.selection import Selection
from uvit.report.collect import collect
from uvit.runs.job import describe
from uvit.runs.records import Record
from uvit.runs.run import run
from uvit.runs.sweep import trial_job
from uvit.runs.train import prepare
from uvit.runs.workspace import Workspace
from uvit.training.machine import Machine, Runtime

ROOT = Path(__file__).parents[1]
SAMPLES = ROOT / "tests/samples"
TINY = {"depth": 2, "heads": 2, "dim": 16, "epochs": 2}
PHOTOS = {"dataset": "mine", "recipe": "large", "img_size": 16, "patch_size": 8, "batch_size": 7, "warmup_steps": 1}


def picture(seed, size=(20, 24), channel=None):
    pixels = np.random.default_rng(seed).integers(0, 120, (*size, 3), dtype=np.uint8)
    if channel is not None:
        pixels[..., channel % 3] += 130
    return Image.fromarray(pixels)


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def class_folders(root, train=24, test=7, names=("train", "val"), classes=("blue", "green", "red"), kind="png"):
    """Each class is its own colour."""
    for offset, (split, count) in enumerate(zip(names, (train, test), strict=True)):
        for index in range(count):
            label = index % len(classes)
            put(
                root / split / classes[label] / f"{index}.{kind}",
                encoded(picture([offset, index], channel=2 - label), kind),
            )
    return root


def as_of_long_ago(root):
    for path in root.rglob("*"):
        os.utime(path, (1e9, 1e9))
    return root


def parquet(path, images, labels, names=None, columns=("image", "label")):
    table = pa.table({columns[0]: [{"bytes": image, "path": None} for image in images], columns[1]: labels})
    if names:
        features = {"info": {"features": {columns[1]: {"names": names}}}}
        table = table.replace_schema_metadata({"huggingface": json.dumps(features)})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)


def asked(options=PretrainOptions, **flags):
    return options(**flags).job(Workspace())


def tiny_job(**flags):
    return asked(**TINY | flags)


def execute(job, results=None, data=None, rerun=False, need_weights=False, **runtime):
    return run(job, Workspace(data, results), Machine(Runtime(**runtime)), rerun, need_weights)


def trainer_for(job, **runtime):
    return prepare(job, Workspace().open(job), Machine(Runtime(**runtime)))


def bundled(name):
    return open_data(name, ROOT / "nowhere")


def pixels(split):
    return torch.stack([split.image(index) for index in range(len(split))])


def labels_as_stored(data, split):
    """The labels that a saved model predicts."""
    return torch.tensor(data.class_order)[split.labels]


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def weights(results):
    (path,) = Path(results).glob("checkpoints/*/model.safetensors")
    return load_file(path)


def flags(**options):
    return [str(word) for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)]


def start(*arguments, **options):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


def finish(process, expected=0):
    try:
        output = process.communicate(timeout=600)[0]
    finally:
        process.kill()
    assert process.returncode == expected, output
    return output


RANK = """
import os, runpy, sys, torch.distributed as dist
rendezvous, script = sys.argv.pop(1), sys.argv.pop(1)
dist.init_process_group("gloo", init_method="file://" + rendezvous, rank=int(os.environ["RANK"]), world_size=2)
runpy.run_module(script, run_name="__main__")
"""


def two_ranks(folder, *arguments, script="uvit.pretrain", expected=0, cwd=None):
    """Two real ranks that meet through a file and talk over loopback only."""
    rendezvous = Path(folder) / f"rendezvous-{len(list(Path(folder).glob('*')))}"
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": ""}
    shared |= {"MASTER_ADDR": "127.0.0.1"}
    ranks = [
        start(
            "-c",
            RANK,
            rendezvous,
            script,
            *arguments,
            cwd=cwd,
            env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank},
        )
        for rank in "01"
    ]
    return [finish(rank, expected) for rank in ranks]


SMALL = {"depth": 3, "num_heads": 2, "embed_dim": 16, "img_size": 16, "patch_size": 4, "num_classes": 5}


def scrambled(model):
    """Biases and norms away from their initial values, where they would hide mistakes."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    return model.double()


def invent(scores, experiment="table5", budget="laptop", copy="a", data=None, losses=None, swept=False, **chosen):
    """Made-up records, from {(model, seed): top-1}, for every group of an experiment. None is a diverged run.

    With `swept`, each model also gets a sweep that peaks at its preset rate.
    """
    lr, holdout = chosen.pop("lr", None), chosen.pop("holdout", None)
    workspace, chosen = Workspace(), {"scales": ("small",), "datasets": ("cifar100",)} | chosen

    def write(job, top1, losses=()):
        facts = {"name": job.dataset, "fingerprint": copy * 64, "layout": "Parquet", "official": False}
        facts |= {"classes": 100, "train_images": 100_000, "eval_images": 10_000, **(data or {})}
        name = workspace.results.free_name(job, copy * 8)
        record = Record(
            id=job.id, name=name, job=describe(job), data=facts, run={"finished": name, "precision": "fp32"}
        )
        record.metrics, record.status = ({"top1": top1, "loss": 1 / top1}, "done") if top1 else ({}, "diverged")
        record.history, record.details = [{"loss": loss} for loss in losses], {"parameters": 1000 * job.model.embed_dim}
        workspace.results.write(record, published=False)

    for entry in entries(experiment, Selection(BUDGETS[budget], workspace, **chosen)):
        for (model, seed), top1 in scores.items():
            if model == entry.model:
                job = entry.job.at_rate(lr, holdout) if lr else entry.job
                write(job.with_seed(seed), top1, (losses or {}).get((model, seed), ()))
        for power in range(-4, 5) if swept else ():
            write(trial_job(entry.job, {"lr": entry.job.recipe.lr * 2.0**power}), 20 - abs(power))


def runs_of(experiment="table5", budget="laptop", results=None, **chosen):
    return collect(experiment, Selection(BUDGETS[budget], Workspace(results_dir=results), **chosen))[0]


def code_of(name):
    notebook = json.loads((ROOT / f"notebooks/{name}.ipynb").read_bytes())
    return ["".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code"]


def run_notebook(name, until=None, **parameters):
    """In this process, as far as the cell that holds `until`. Gives the notebook's names."""
    defaults, *cells = code_of(name)
    exec(defaults, names := {})
    names |= parameters
    for cell in cells:
        exec(cell, names)
        if until and until in cell:
            break
    return names


def saved_rows(name, folder=None):
    with Path(folder or os.environ["UVIT_FIGURES_DIR"], f"{name}.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def pair_of(vit, uvit, names=("ViT", "uViT")):
    return {
        (model, seed): top1
        for model, scores in zip(names, (vit, uvit), strict=True)
        for seed, top1 in enumerate(scores)
    }
