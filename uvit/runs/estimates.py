"""What a job will cost, before it runs."""

import time
from dataclasses import replace
from itertools import pairwise

import numpy as np

from uvit.data.bundled import sums
from uvit.data.catalogue import CATALOGUE
from uvit.data.splits import ArraySplit, Data
from uvit.data.text import as_text
from uvit.models.spec import count_macs
from uvit.runs.job import Job
from uvit.runs.train import prepare
from uvit.runs.workspace import Workspace
from uvit.training.machine import Machine
from uvit.training.step import Trainer

TIMED_STEPS = 3
TIMED_MICRO_BATCHES = 4
CPU_FLOPS_OF_A_TIMED_STEP = 4e10


def _images(job: Job, workspace: Workspace) -> tuple[int, int]:
    """How many there are to train on and to score: in the copy that is here, or else by the catalogue."""
    if workspace.has_data(job) and (facts := workspace.facts(job)):
        return facts["train_images"], facts["eval_images"]
    known = CATALOGUE.get(str(job.dataset))
    return (known.train_images, known.test_images) if known else (0, 0)


def passes(job: Job, workspace: Workspace) -> float:
    """The examples that a job takes forward and back; one that only goes forward counts a third. Zero if unknown."""
    recipe = job.recipe
    if not (recipe and job.spec):
        return 0
    if recipe.epoch_steps:
        return recipe.epochs * recipe.epoch_steps * recipe.batch_size
    train, test = _images(job, workspace)
    if job.kind == "probe":
        return (train + test) / 3
    held = (job.holdout or 0) * train
    whole = recipe.epochs * (train + test / 3)
    validated = recipe.epochs * (train - held + held / 3)
    if job.rates:
        return whole + validated * len(job.rates) if len(job.rates) > 1 else whole
    return validated if job.holdout else whole


def flops(job: Job, workspace: Workspace) -> float:
    """2 FLOPs a multiply-accumulate, and a backward pass twice a forward one."""
    return 6.0 * count_macs(job.spec, 10) * passes(job, workspace) if job.spec and job.recipe else 0


def seconds_for_an_example(trainer: Trainer) -> float:
    """From a few steps. A whole batch of 4,096 would take a CPU many minutes, so a part of it stands for the rest."""
    share = min(1, TIMED_MICRO_BATCHES / len(trainer.parts))
    trainer.parts = trainer.parts[:TIMED_MICRO_BATCHES]
    times: list[float] = []
    while len(times) <= TIMED_STEPS:
        for loss, _ in trainer.steps(0, min(trainer.steps_per_epoch, TIMED_STEPS + 1)):
            loss.item()
            times.append(time.monotonic())
    return float(np.median([after - before for before, after in pairwise(times)])) / share / trainer.batch_size


class Stopwatch:
    """Times each distinct model once, on stand-in data."""

    def __init__(self, workspace: Workspace, machine: Machine) -> None:
        self.workspace = workspace
        self.machine = machine
        self.speeds: dict[tuple, float] = {}

    def seconds(self, job: Job) -> float:
        spec, recipe = job.spec, job.recipe
        if not (spec and recipe):
            return 0
        key = spec, recipe.optimizer, self.machine.precision(recipe.precision)
        if key not in self.speeds:
            batch = min(recipe.batch_size, 256)
            side = spec.img_size or 1
            if self.machine.device.type == "cpu":
                batch = min(batch, max(2, int(CPU_FLOPS_OF_A_TIMED_STEP / 6 / count_macs(spec, 10))))
            noise = ArraySplit(np.random.default_rng(0).integers(0, 256, (batch, 3, side, side), np.uint8), [0] * batch)
            data = as_text("sums", sums()) if spec.context else Data(list("0123456789"), noise, noise)
            held = replace(
                recipe, batch_size=batch, augmentation=replace(recipe.augmentation, crop="padded", magnitude=0)
            )
            stand_in = Job(kind="train", model=spec, recipe=held)
            self.speeds[key] = seconds_for_an_example(prepare(stand_in, data, self.machine))
        return self.speeds[key] * passes(job, self.workspace)
