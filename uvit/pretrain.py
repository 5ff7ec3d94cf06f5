"""`accelerate launch uvit/pretrain.py`"""

import shlex

from uvit.jobs.estimates import dry_run as estimate
from uvit.paper.budgets import BUDGETS
from uvit.paper.commands import launcher
from uvit.paper.launch import Launch, run_job, run_script
from uvit.paper.options import PretrainOptions


def main(options: PretrainOptions, launch: Launch, dry_run: bool = False) -> None:
    """Train one model from scratch. With no flags, a small uViT on the bundled digits.

    Args:
        dry_run: Check the data, print the resolved recipe and an estimate of the time, and train nothing.
    """
    job = options.job()
    runner = launch.runner(job.budget)
    machine, model, recipe = runner.machine, job.model, job.recipe
    if dry_run:
        estimate(job, runner.data_dir, machine)
        return
    machine.say(
        f"{model.arch} {model.shape} on {job.dataset} at {model.img_size} px: {recipe.epochs} epochs, batch "
        f"{recipe.batch_size}, rate {recipe.lr:g}; {machine.ranks} × {machine.device.type}, {machine.threads} threads"
    )
    run_job(job, runner, launch.rerun)
    if job.budget == "demo":
        real = "--budget paper --arch uvit --scale base --dataset imagenet1k --data-dir DIR"
        machine.say(f"\n{BUDGETS['demo'].caveat} The paper's run is\n  {shlex.join(launcher('pretrain'))} {real}")


if __name__ == "__main__":
    run_script(main)
