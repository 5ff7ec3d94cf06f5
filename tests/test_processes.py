"""The scripts as real processes: several ranks, kills, and launches that collide."""

import json
import re
import signal
import time

import pytest
import torch
from harness import PHOTOS, ROOT, TINY, class_folders, finish, flags, put, runner, start, tiny_job, two_ranks, weights

from uvit.errors import UvitError
from uvit.jobs import runner as runner_module
from uvit.paper.options import PretrainOptions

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
    assert "accelerate launch uvit/pretrain.py --budget paper" in output


def test_two_ranks_equal_one_and_count_each_image_once(tmp_path):
    class_folders(tmp_path / "data/mine", train=29, test=13)
    options = TINY | PHOTOS | {"lr": 3e-3}
    two_ranks(tmp_path, *flags(**options, micro_batch=2))
    alone, both = runner(tmp_path / "alone").run(tiny_job(**options)), record_in(tmp_path / "results")
    assert both["run"]["processes"] == 2 and both["metrics"]["evaluated"] == 13 and both["id"] == alone.id
    assert both["metrics"] == pytest.approx(alone.metrics, abs=1e-4)
    assert_same_to_rounding(weights(tmp_path / "results"), weights(tmp_path / "alone"))


def test_kills_and_a_second_launch_leave_the_same_bits(tmp_path, monkeypatch):
    options = TINY | {"dataset": "shapes", "recipe": "toy", "patch_size": 8, "epochs": 12}
    arguments, job = flags(**options, checkpoint_seconds=0), tiny_job(**options)
    folder = runner().results.work_folder(job)
    finish(start("-c", KILLED_WHILE_SAVING, *arguments), -signal.SIGKILL)
    assert [path.name for path in folder.glob(".*")] == [".step-000000009.safetensors.partial"]

    second = start("-m", "uvit.pretrain", *arguments)
    while second.poll() is None and not any(path.name > "step-000000014" for path in folder.glob("step-*")):
        time.sleep(0.005)
    second.send_signal(signal.SIGSTOP)
    monkeypatch.setattr(runner_module, "LOCK_SECONDS", 0.1)
    try:
        with pytest.raises(UvitError, match="already running in another launch"):
            runner().run(job)
    finally:
        second.kill()
    assert "resuming at step 8 of 72" in finish(second, -signal.SIGKILL)

    assert re.search(r"resuming at step [1-6]\d of 72", finish(start("-m", "uvit.pretrain", *arguments)))
    runner(tmp_path / "whole").run(job)
    torch.testing.assert_close(weights(tmp_path / "results"), weights(tmp_path / "whole"), atol=0, rtol=0)


def test_resuming_on_another_number_of_ranks(tmp_path):
    options = TINY | {"epochs": 1, "lr": 1e-3}
    finish(start("-c", KILLED_WHILE_SAVING, *flags(**options, checkpoint_seconds=0)), -signal.SIGKILL)
    assert "resuming at step 8" in two_ranks(tmp_path, *flags(**options))[0]
    runner(tmp_path / "whole").run(tiny_job(**options))
    assert_same_to_rounding(weights(tmp_path / "results"), weights(tmp_path / "whole"))


def test_divergence_stops_every_rank(tmp_path):
    outputs = two_ranks(tmp_path, *flags(**TINY | {"lr": 1e30, "epochs": 5}), expected=1)
    assert all("diverged" in output and "Traceback" not in output for output in outputs)
    assert record_in(tmp_path / "results")["status"] == "diverged"


def test_the_documented_block_trains_on_two_ranks_and_joins_the_controls(tmp_path, monkeypatch):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)[1]
    put(tmp_path / "my_module.py", code)
    two_ranks(tmp_path, "--arch", "my_module:Block", cwd=tmp_path)
    theirs = record_in(tmp_path / "results")
    runner().run(PretrainOptions(arch="vit").job())
    # The other controls are left out: reading them is the same, and training them takes a minute.
    script = """
from uvit.report.study import Study
from uvit.report.tables import controls_table
study = Study(budget="demo", seeds=0, variants="my_module:Block")
study.trains = False
print(controls_table(study.runs("controls")).csv())
"""
    (row,) = [line.split(",") for line in finish(start("-c", script, cwd=tmp_path)).splitlines() if "my_module" in line]
    baseline = runner().results.records(PretrainOptions(arch="vit").job())[0]
    assert f"{theirs['metrics']['top1'] - baseline.metrics['top1']:+.2f}" in row
    assert theirs["details"]["parameters"] == pytest.approx(baseline.details["parameters"], rel=0.05)
    put(tmp_path / "my_module.py", code + "\n# edited\n")
    assert theirs["id"] not in finish(
        start("-m", "uvit.pretrain", "--arch", "my_module:Block", "--dry-run", cwd=tmp_path)
    )


def test_transfer_and_segment_scripts(tmp_path):
    run = runner(tmp_path / "backbone")
    source = run.results.weights(run.run(tiny_job(dataset="shapes"))).parent
    two_ranks(tmp_path, "--dataset", "digits", "--weights", source, script="uvit.transfer")
    assert record_in(tmp_path / "results")["metrics"]["evaluated"] == 359
    assert "miou" in finish(start(*LAUNCH, "uvit/segment.py", "--weights", source, cwd=ROOT))


def test_a_missing_data_set_is_one_plain_error():
    output = finish(start("-m", "uvit.pretrain", "--dataset", "svhn"), 1)
    assert output.splitlines()[-1].startswith("error: The data set 'svhn' was not found") and "Traceback" not in output
