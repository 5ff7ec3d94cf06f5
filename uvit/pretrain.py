"""`accelerate launch uvit/pretrain.py`"""

from typing import Any

from tqdm import tqdm

from uvit.cli.flags import PretrainOptions
from uvit.cli.launch import Launch, run_and_tell, run_script
from uvit.experiments.presets import BUDGETS
from uvit.runs.estimates import seconds_for_an_example
from uvit.runs.job import describe
from uvit.runs.summaries import announcement
from uvit.runs.train import prepare
from uvit.runs.workspace import Workspace
from uvit.training.machine import Machine


def main(options: PretrainOptions, launch: Launch, dry_run: bool = False) -> None:
    """Train one model from scratch. With no flags, a small uViT on the bundled digits.

    Args:
        dry_run: Check the data, print the resolved recipe and an estimate of the time, and train nothing.
    """
    workspace = launch.workspace()
    job = options.job(workspace)
    if dry_run:
        print_dry_run(job, workspace, Machine(launch))
        return
    run_and_tell(job, workspace, launch)
    if job.budget == "demo":
        real = "--budget paper --arch uvit --scale base --dataset imagenet1k --data-dir DIR"
        Machine(launch).say(
            f"\n{BUDGETS['demo'].caveat} The paper's run is\n  accelerate launch -m uvit.pretrain {real}"
        )


def print_dry_run(job: Any, workspace: Workspace, machine: Machine) -> None:
    machine.say(announcement(job, workspace))
    data: Any = workspace.open(job)
    data = data.held_out(job.holdout) if job.holdout else data
    trainer = prepare(job, data, machine)
    parts = trainer.parts
    steps = trainer.total_steps
    facts = data.facts
    rows = {
        "job": job.id,
        **describe(job.recipe),
        "precision": trainer.precision,
        "data": f"{len(data.classes):,} classes, {len(data.train):,} training and {len(data.test):,} test examples",
        "copy": f"{facts['layout']}, {'official' if facts['official'] else 'unverified'}, {facts['fingerprint'][:8]}",
        "batch": f"{trainer.batch_size}: {machine.ranks} processes × {len(parts)} accumulations × {len(parts[0])}",
        "steps": f"{steps:,}, of which {job.recipe.warmup_length(trainer.steps_per_epoch):,} warm up",
    }
    machine.say("\n".join(f"{name:>16}  {value}" for name, value in rows.items()))
    seconds = seconds_for_an_example(trainer)
    total = tqdm.format_interval(seconds * steps * trainer.batch_size)
    unit = "windows" if job.model.context else "images"
    machine.say(f"{'time':>16}  about {total}, at {1 / seconds:,.1f} {unit} a second, without evaluation")


if __name__ == "__main__":
    run_script(main)
