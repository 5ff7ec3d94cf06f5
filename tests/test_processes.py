"""The scripts as real processes: several ranks, kills, and launches that collide."""

import csv
import json
import re
import signal
import time

import pytest
import torch
from harness import (
    PHOTOS,
    ROOT,
    TINY,
    class_folders,
    examples,
    execute,
    finish,
    flags,
    put,
    start,
    tiny_job,
    two_ranks,
    weights,
)

import uvit
from uvit.runs import run as run_module
from uvit.runs.workspace import Workspace
from uvit.system.errors import UvitError

LAUNCH = ("-m", "accelerate.commands.launch", "--cpu")
KILLED_WHILE_SAVING = """
import os, runpy, signal
saves, fsync = [], os.fsync
def die_at_the_ninth(file):
    saves.append(file)
    if len(saves) == 9:
        os.ftruncate(file, 100)
        os.kill(os.getpid(), signal.SIGKILL)
    fsync(file)
os.fsync = die_at_the_ninth
runpy.run_module("uvit.pretrain", run_name="__main__")
"""


def record_in(folder):
    (path,) = folder.glob("*/*.json")
    return json.loads(path.read_text())


def assert_same_to_rounding(ours, theirs):
    for name in ours:
        if "qkv.bias" not in name:  # the key bias has no gradient but rounding, which Adam magnifies
            torch.testing.assert_close(ours[name], theirs[name], atol=2e-4, rtol=0, msg=name)


def test_the_bare_command_learns_the_digits(tmp_path):
    output = finish(start(*LAUNCH, "uvit/pretrain.py", cwd=ROOT))
    assert record_in(tmp_path / "results")["metrics"]["top1"] >= 90
    assert "accelerate launch -m uvit.pretrain --budget paper" in output


def test_two_ranks_equal_one_and_count_each_image_once(tmp_path):
    class_folders(tmp_path / "data/mine", train=29, test=13)
    options = TINY | PHOTOS | {"lr": 3e-3}
    two_ranks(tmp_path, *flags(**options, micro_batch=2))
    alone, both = execute(tiny_job(**options), tmp_path / "alone"), record_in(tmp_path / "results")
    assert both["run"]["processes"] == 2 and both["metrics"]["evaluated"] == 13 and both["id"] == alone.id
    assert both["metrics"] == pytest.approx(alone.metrics, abs=1e-4)
    assert_same_to_rounding(weights(tmp_path / "results"), weights(tmp_path / "alone"))


def test_kills_and_a_second_launch_leave_the_same_bits(tmp_path, monkeypatch):
    options = TINY | {"dataset": "shapes", "recipe": "toy", "patch_size": 8, "epochs": 12}
    arguments, job = flags(**options, checkpoint_seconds=0), tiny_job(**options)
    folder = Workspace().results.work_folder(job)
    finish(start("-c", KILLED_WHILE_SAVING, *arguments), -signal.SIGKILL)
    assert [path.name for path in folder.glob(".*")] == [".step-000000009.safetensors.partial"]

    second = start("-m", "uvit.pretrain", *arguments)
    while second.poll() is None and not any(path.name > "step-000000014" for path in folder.glob("step-*")):
        time.sleep(0.005)
    second.send_signal(signal.SIGSTOP)
    monkeypatch.setattr(run_module, "LOCK_SECONDS", 0.1)
    try:
        with pytest.raises(UvitError, match="already running in another launch"):
            execute(job)
    finally:
        second.kill()
    assert "resuming at step 8 of 72" in finish(second, -signal.SIGKILL)

    assert re.search(r"resuming at step [1-6]\d of 72", finish(start("-m", "uvit.pretrain", *arguments)))
    execute(job, tmp_path / "whole")
    torch.testing.assert_close(weights(tmp_path / "results"), weights(tmp_path / "whole"), atol=0, rtol=0)


def test_resuming_on_another_number_of_ranks(tmp_path):
    options = TINY | {"epochs": 1, "lr": 1e-3}
    finish(start("-c", KILLED_WHILE_SAVING, *flags(**options, checkpoint_seconds=0)), -signal.SIGKILL)
    assert "resuming at step 8" in two_ranks(tmp_path, *flags(**options))[0]
    execute(tiny_job(**options), tmp_path / "whole")
    assert_same_to_rounding(weights(tmp_path / "results"), weights(tmp_path / "whole"))


def test_divergence_stops_every_rank(tmp_path):
    outputs = two_ranks(tmp_path, *flags(**TINY | {"lr": 1e30, "epochs": 5}), expected=1)
    assert all("diverged" in output and "Traceback" not in output for output in outputs)
    assert record_in(tmp_path / "results")["status"] == "diverged"


def test_transfer_and_segment_scripts(tmp_path):
    execute(tiny_job(dataset="shapes"), tmp_path / "backbone")
    (source,) = tmp_path.glob("backbone/checkpoints/train-*")
    two_ranks(tmp_path, "--dataset", "digits", "--weights", source, script="uvit.transfer")
    assert record_in(tmp_path / "results")["metrics"]["evaluated"] == 359
    assert "miou" in finish(start("uvit/segment.py", "--weights", source, cwd=ROOT))


def test_comparing_the_documented_block_on_ones_own_images(tmp_path):
    put(tmp_path / "my_module.py", examples("docs/extending.md", "python")[0])
    root = class_folders(tmp_path / "elsewhere/pets", train=90, test=30)
    settings = flags(dataset=root, budget="demo", epochs=2, batch_size=32)
    output = finish(start("-m", "uvit.cli", "compare", "vit", "my_module:Block", *settings, cwd=tmp_path))
    assert output.index("FLOPs") < output.index("top1")

    table = min(tmp_path.glob("figures/compare_*.csv"))
    runs, rows = uvit.records(), list(csv.DictReader(table.open()))
    table.unlink()
    finals = runs[runs.holdout.isna()].pivot(index="seed", columns="arch", values="top1")
    for row, arch in zip(rows, ("vit", "my_module:Block"), strict=True):
        scores = runs[(runs.arch == arch) & runs.holdout.notna()].set_index("lr").top1.sort_index()
        assert scores[float(row["Learning rate"])] == scores.max() and row["Top-1"] == f"{finals[arch].mean():.2f}"
        assert scores.max() in (scores.iloc[1:-1].max(), 100) or (scores == scores.max()).sum() > 1
    assert rows[1]["Lead over ViT"] == f"{(finals['my_module:Block'] - finals['vit']).mean():+.2f}" and len(finals) == 2
    gap = 1 - int(rows[1]["Parameters"]) / int(rows[0]["Parameters"])  # four heads leave these narrow models few widths
    assert gap < 0.06 and f"my_module:Block has {gap:.1%} fewer parameters than ViT" in output

    parameters = {"archs": "vit,my_module:Block", "dataset": root, "budget": "demo", "epochs": 2, "batch_size": 32}
    words = [word for name, value in parameters.items() for word in ("-p", name, value)]
    finish(start("-m", "papermill", ROOT / "notebooks/compare.ipynb", "out.ipynb", *words, cwd=tmp_path))
    shown = csv.DictReader(table.open())
    assert {row["Top-1"] for row in shown} == {row["Top-1"] for row in rows} and len(uvit.records()) == len(runs)
