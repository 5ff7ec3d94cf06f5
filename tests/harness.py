"""Small data sets on disk, and ways to run jobs on them in this process or in real ones."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from safetensors.torch import load_file

from uvit import locations
from uvit.jobs.records import Results
from uvit.jobs.runner import Runner
from uvit.paper.experiments import is_published
from uvit.paper.options import PretrainOptions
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


def class_folders(root, train=24, test=7, names=("train", "val"), classes=("blue", "green", "red")):
    """Each class is its own colour."""
    for offset, (split, count) in enumerate(zip(names, (train, test), strict=True)):
        for index in range(count):
            label = index % len(classes)
            put(root / split / classes[label] / f"{index}.png", encoded(picture([offset, index], channel=2 - label)))
    return root


def parquet(path, images, labels, names=None, columns=("image", "label")):
    table = pa.table({columns[0]: [{"bytes": image, "path": None} for image in images], columns[1]: labels})
    if names:
        features = {"info": {"features": {columns[1]: {"names": names}}}}
        table = table.replace_schema_metadata({"huggingface": json.dumps(features)})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)


def tiny_job(**options):
    return PretrainOptions(**{**TINY, **options}).job()


def runner(results=None, data=None, **runtime):
    machine = Machine(Runtime(**runtime))
    return Runner(Results(locations.results_dir(results)), locations.data_dir(data), machine, is_published)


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
