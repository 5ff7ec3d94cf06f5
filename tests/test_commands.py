"""The commands, and the examples in the docs, in this process."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig

import papermill
import pytest
import tyro
from harness import PHOTOS, ROOT, class_folders, encoded, examples, flags, picture, put, two_ranks

import uvit
from uvit import pretrain, segment, transfer
from uvit.cli import commands as cli
from uvit.cli import launch
from uvit.cli.launch import FLAG_STYLE
from uvit.cli.planning import Plan
from uvit.report import parameters
from uvit.runs.workspace import Workspace

SCRIPTS = {"pretrain": pretrain, "transfer": transfer, "segment": segment}
PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))]


@pytest.fixture
def typed(monkeypatch, capsys):
    """Runs `uvit ...` or a script, and gives its output, or the error that it exits with."""

    def run(program, *arguments):
        monkeypatch.setattr(sys, "argv", [program, *map(str, arguments)])
        try:
            cli.main() if program == "uvit" else launch.run_script(SCRIPTS[program].main)
        except SystemExit as stop:
            return f"{capsys.readouterr().out}exit: {stop.code}"
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("budget", ["demo", "laptop", "paper"])
def test_each_printed_command_asks_for_its_own_job(typed, budget):
    lines, workspace = typed("uvit", "plan", "--budget", budget, "--seeds", 1, "--commands").splitlines(), Workspace()
    jobs = Plan(cli.Choice(budget=budget, seeds=(1,)).entries(workspace), workspace, strict=True).left
    for line, job in list(zip(lines, jobs, strict=True))[::5]:
        launcher, words = shlex.split(line)[:5], shlex.split(line)[5:]
        assert launcher == ["accelerate", "launch", "-m", "uvit.cli", "run"]
        choice = tyro.cli(cli.Choice, args=words, config=FLAG_STYLE)
        assert list(Plan(choice.entries(workspace), workspace, ids=choice.job).known) == [job]


def test_a_printed_command_runs_as_typed_and_on_two_ranks(tmp_path, typed, monkeypatch):
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)  # as an active environment does
    first, second, *_ = typed("uvit", "plan", "table2", "--seeds", 3, "--commands").splitlines()
    stopped = subprocess.run(f"{first} --max-minutes 0", shell=True, capture_output=True, text=True, cwd=ROOT)
    assert "The same command goes on" in stopped.stdout, stopped.stderr
    assert "resuming at step 1" in typed("uvit", *shlex.split(first)[4:])
    two_ranks(tmp_path, *shlex.split(second)[4:], script="uvit.cli")
    records = [Workspace().results.records(line.split()[-1]) for line in (first, second)]
    assert [record.run["processes"] for (record,) in records] == [1, 2]


def test_a_comparison_states_a_mismatch_that_no_width_removes(typed):
    output = typed("uvit", "compare", "uvit", "vit", "xvit", "--budget", "demo", "--scale", "small", "--dry-run")
    assert f"ViT has {1 - 10_538 / 11_126:.1%} fewer parameters than uViT" in output and "xViT has" not in output


def test_the_estimate_is_timed_with_the_users_threads(typed, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert "3 threads each" in typed("uvit", "run", "rates", "--dry-run")


def test_records_of_another_copy_do_not_count_as_done(tmp_path, typed):
    shutil.copytree(ROOT / "results/records", tmp_path / "results/records")
    plan = "uvit", "plan", "table2", "--budget", "laptop", "--datasets", "cifar10"
    assert typed(*plan).endswith("any copy has a record.\n0 of 6 jobs to run.\n")
    class_folders(tmp_path / "other/cifar10")
    assert "6 of 6 jobs to run" in typed(*plan, "--data-dir", tmp_path / "other")
    for folder in ("typo", "other"):
        output = typed("uvit", "run", "table5", "--budget", "laptop", "--data-dir", tmp_path / folder)
        assert "exit: error:" in output and "not found" in output and "top1" not in output


def test_a_run_says_what_its_flags_came_to_before_it_looks_for_data(typed):
    first, *_, last = typed("pretrain", "--dataset", "cifar100", "--scale", "small").splitlines()
    assert re.search(r"uvit 12x8x640 .* 19,8\d\d,\d+ parameters; AdamW at learning rate 0.0005; 200 epochs", first)
    assert last.startswith("exit: error: The data set 'cifar100' was not found")


@pytest.mark.parametrize("experiment", ["table2", "table4", "table5", "figure2", "figure3", "layers", "text"])
def test_an_experiment_refuses_the_other_kind_of_data_before_it_trains(tmp_path, typed, experiment):
    wanted, dataset = ("text", "digits") if experiment == "text" else ("images", "sums")
    output = typed("uvit", "run", experiment, "--datasets", dataset)
    assert output.startswith("exit: error:") and output.endswith(f"needs {wanted}, and found none in {dataset}")
    assert not (tmp_path / "results").exists()


def test_naming_images_for_every_experiment_leaves_out_those_on_text(typed):
    assert "-sums-" in typed("uvit", "plan")
    output = typed("uvit", "plan", "--datasets", "shapes")
    assert "jobs to run" in output and "-sums-" not in output


def test_a_language_model_is_refused_where_images_are_needed(tmp_path, typed):
    typed("pretrain", "--dataset", "sums", "--epochs", 1)
    (weights,) = tmp_path.glob("results/checkpoints/*/model.safetensors")
    refusal = "needs a Vision Transformer, not a LanguageModel"
    assert typed("transfer", "--dataset", "sums").endswith("Transfer needs images, and found none in sums")
    for script in ("transfer", "segment"):
        assert typed(script, "--weights", weights).endswith(refusal)
    with pytest.raises(ValueError, match=refusal):
        uvit.classify(uvit.load_model(weights), put(tmp_path / "photo.png", encoded(picture(0))))


def test_another_precision_is_another_run(typed):
    tiny = "pretrain", "--depth", 1, "--epochs", 1
    outputs = [typed(*tiny), typed(*tiny, "--precision", "fp32"), typed(*tiny, "--precision", "bf16")]
    assert ["already recorded" in output for output in outputs] == [False, True, False]


def test_dry_runs_write_nothing_and_need_no_data(tmp_path, typed):
    class_folders(tmp_path / "data/mine")
    output = typed("pretrain", *flags(depth=1, micro_batch=4, **PHOTOS), "--dry-run")
    assert all(part in output for part in ("3 classes, 24 training and 7", "2 accumulations", "images a second"))
    output = typed("uvit", "run", "table5", "nanogpt", "--budget", "laptop", "--scale", "small", "--dry-run")
    expected = r"table5: about ([\d.]+ hours|[1-9]\d* min)\n  nanogpt: about .*: cifar100, .*shakespeare"
    assert re.search(expected, output, re.DOTALL)
    assert not (tmp_path / "results").exists()


def test_a_time_limit_stops_cleanly_and_the_same_command_goes_on(typed):
    assert typed("pretrain", "--depth", 1, "--epochs", 1, "--max-minutes", 0).endswith("goes on.\nexit: 75")
    assert "resuming at step 1" in typed("pretrain", "--depth", 1, "--epochs", 1)
    assert "Out of time" in typed("uvit", "run", "table2", "--max-minutes", 0) and len(uvit.records()) == 1


@pytest.mark.parametrize(("said", "requeued"), [("The same command goes on.", True), ("top1 50", False)])
def test_the_slurm_script_requeues_only_a_job_that_ran_out_of_time(tmp_path, said, requeued):
    put(tmp_path / "jobs.txt", f"false\necho '{said}'\n")
    put(tmp_path / "scontrol", '#!/bin/sh\necho "$@" > called\n').chmod(0o755)
    environment = {"SLURM_ARRAY_TASK_ID": "2", "SLURM_JOB_ID": "7", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    subprocess.run(["bash", "-c", *examples("docs/training.md", "bash")], cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "called").exists() == requeued


@pytest.fixture
def as_a_reader(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in ("records", "weights"):
        shutil.copytree(ROOT / "results" / name, tmp_path / "results" / name)
    put(tmp_path / "my_module.py", examples("docs/extending.md", "python")[0])
    for name in ("photo.jpg", "photos/photo.jpg"):
        put(tmp_path / name, encoded(picture(0), "JPEG"))
    for name in ("cifar10", "cifar100", "svhn", "stl10", "../data/pets"):
        class_folders(tmp_path / "DIR" / name, train=12, test=3)
    put(tmp_path / "DIR/shakespeare/input.txt", " ".join(map(str, range(1000))))


def test_the_python_examples_run(as_a_reader):
    blocks = [block for page in PAGES for block in examples(page, "python")]
    for block in blocks:
        exec(block, {})
    assert len(blocks) == 6


def test_the_shell_examples_run_up_to_their_first_step(as_a_reader, typed, monkeypatch):
    """Notebooks' parameters are checked. Downloads, the report and timing have tests of their own."""
    monkeypatch.setattr(Plan, "print_hours", lambda *_: None)
    monkeypatch.setattr("uvit.report.reproduce.build_report", lambda *_: None)
    lines = {line for page in PAGES for block in examples(page, "sh") for line in block.splitlines()}
    for line in sorted(lines):
        program, *words = shlex.split(line.partition(" > ")[0], comments=True)
        if program == "papermill":
            given = dict(zip(words[3::3], words[4::3], strict=True))
            assert given.keys() <= papermill.inspect_notebook(str(ROOT / words[0])).keys()
            parameters.selection(given)
        elif words[:1] == ["launch"] and "uvit.cli" in words:
            output = typed("uvit", *words[words.index("uvit.cli") + 1 :], "--max-minutes", 0)
            assert "exit: error" not in output or "'imagenet1k' was not found" in output, output
        elif program == "accelerate":
            script = next(word for word in words if word.endswith(".py"))
            output = typed(script[5:-3], *words[words.index(script) + 1 :], "--max-minutes", 0)
            assert output.endswith("exit: 75") or "'imagenet1k' was not found" in output, output
        elif program == "uvit" and words[0] != "download":
            output = typed(program, *words, *(["--max-minutes", 0] if words[0] in ("run", "compare") else []))
            assert "exit" not in output, output
        else:
            assert program in ("make", "jupyter", "sbatch", "uvit") or "benchmarks/" in line, line


def test_a_reader_that_stops_early_gets_no_traceback():
    command = [sys.executable, "-u", "-m", "uvit.cli", "plan", "table2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b"" and process.wait() == 1
