"""What a job will cost, before it runs."""

import statistics
import time
from dataclasses import asdict
from itertools import chain, islice, pairwise
from pathlib import Path

from tqdm import tqdm

from uvit.data.catalogue import CATALOGUE
from uvit.jobs.kinds import Job, Train, Transfer
from uvit.jobs.runner import open_for
from uvit.jobs.train import prepare
from uvit.models.spec import count_macs
from uvit.training.machine import Machine

TIMED_MICRO_BATCHES = 8


def flops(job: Job) -> float | None:
    """On the official data: 2 FLOPs a multiply-accumulate, and a backward pass twice a forward one.

    None for a job that trains nothing, or whose data or model we do not know.
    """
    if not (isinstance(job, Train | Transfer) and job.training and job.dataset in CATALOGUE):
        return None
    facts = CATALOGUE[job.dataset]
    forward = 2.0 * count_macs(job.training.model, facts.classes)
    if job.kind == "probe":
        return forward * (facts.train_images + facts.test_images)
    kept = 1 - (job.holdout or 0)
    passes = kept if isinstance(job, Train) else 1 + kept * len(job.rates) * (len(job.rates) > 1)
    return 3 * forward * facts.train_images * job.recipe.epochs * passes


def dry_run(job: Train, data_dir: Path, machine: Machine) -> None:
    """Check the data, say what would be run, and time a few steps. Writes nothing."""
    data, facts = open_for(job, data_dir)
    assert data is not None
    stepper, recipe = prepare(job, data, machine), job.recipe
    for _ in stepper.feed.plain(data.test, stepper.micro_batch, machine.rank, machine.ranks):
        pass  # every evaluation image must decode
    parts, steps = stepper.parts, recipe.epochs * stepper.steps_per_epoch
    rows = {
        "job": job.id,
        "model": f"{job.model.arguments()}, {sum(p.numel() for p in stepper.parameters):,} parameters",
        **{name: value for name, value in asdict(recipe).items() if name != "lr_follows_batch"},
        "precision": stepper.precision,
        "data": f"{len(data.classes):,} classes, {len(data.train):,} training and {len(data.test):,} evaluation images",
        "copy": f"{data.layout}, {'' if data.official else 'not '}official, {facts['fingerprint'][:8]}",
        "batch": f"{recipe.batch_size}: {machine.ranks} ranks × {len(parts)} accumulations × {len(parts[0])} images",
        "steps": f"{steps:,}, of which {recipe.warmup_length(stepper.steps_per_epoch):,} warm up",
    }
    machine.say("\n".join(f"{name:>16}  {value}" for name, value in rows.items()))
    # A whole batch of 4,096 would take a CPU many minutes, so a part of each step stands for the rest.
    stepper.parts = parts[:TIMED_MICRO_BATCHES]
    per_epoch, times = stepper.steps_per_epoch, []
    taken = chain.from_iterable(stepper.steps(first, first + per_epoch) for first in range(0, 4 * per_epoch, per_epoch))
    for loss, _ in islice(taken, 4):
        loss.item()
        times.append(time.monotonic())
    seconds = statistics.median(b - a for a, b in pairwise(times)) * len(parts) / len(stepper.parts)
    total = tqdm.format_interval(seconds * steps)
    machine.say(
        f"{'time':>16}  about {total}, at {recipe.batch_size / seconds:,.1f} images a second, without evaluation"
    )
