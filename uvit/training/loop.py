"""The one training loop: epochs of steps, with evaluation, checkpoints and resume."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from uvit.system.errors import OutOfTime, require
from uvit.training.checkpoints import Checkpoints
from uvit.training.reporting import Reporter
from uvit.training.step import Trainer

# fp16's loss scale may halve some 20 times before it fits; a longer run of skipped steps will not recover.
DIVERGED_AFTER = 30
# Reading a number back makes the host wait for a GPU, so there it is done once in this many steps.
GPU_LOG_STEPS = 50
CPU_LOG_STEPS = 1
Outcomes = list[Tensor]  # of some steps: the loss and the gradient norm, still on the device


@dataclass
class Tally:
    """Sums over some steps. A skipped step, one whose gradient was not finite, adds no loss and no norm."""

    steps: int = 0
    skipped: int = 0
    loss: float = 0.0
    grad_norm: float = 0.0
    seconds: float = 0.0

    def add(self, loss: float, grad_norm: float, seconds: float) -> None:
        self.steps += 1
        self.seconds += seconds
        if math.isfinite(loss + grad_norm):
            self.loss += loss
            self.grad_norm += grad_norm
        else:
            self.skipped += 1

    def summary(self, trainer: Trainer, step: int) -> dict[str, float]:
        counted = (self.steps - self.skipped) or math.nan
        return {
            "lr": trainer.recipe.rate(step - 1, trainer.steps_per_epoch),
            "loss": self.loss / counted,
            "grad_norm": self.grad_norm / counted,
            "loss_scale": trainer.scaler.get_scale(),
            "skipped_steps": self.skipped,
            "images_per_second": self.steps * trainer.batch_size / max(self.seconds, 1e-9),
        }


@dataclass
class Progress:
    """What a checkpoint holds beside the tensors. Random draws are functions of the step, so they need no state."""

    step: int = 0
    seconds: float = 0.0
    epoch: Tally = field(default_factory=Tally)
    history: list[dict[str, Any]] = field(default_factory=list)
    launches: list[dict[str, Any]] = field(default_factory=list)
    skipped_in_a_row: int = 0
    diverged: bool = False

    def add(self, steps: list[list[float]], seconds: float) -> Tally:
        """Count some steps, each a loss and a gradient norm. Returns the tally of these alone."""
        window = Tally()
        for loss, norm in steps:
            for tally in (window, self.epoch):
                tally.add(loss, norm, seconds / len(steps))
            self.skipped_in_a_row = 0 if math.isfinite(loss + norm) else self.skipped_in_a_row + 1
        self.step += len(steps)
        self.seconds += seconds
        self.diverged = self.skipped_in_a_row >= DIVERGED_AFTER
        return window

    def end_epoch(self, scores: dict[str, Any], seconds: float, trainer: Trainer) -> None:
        self.history.append({"epoch": len(self.history) + 1, **self.epoch.summary(trainer, self.step), **scores})
        self.epoch = Tally()
        self.seconds += seconds
        if self.step == trainer.total_steps and not math.isfinite(scores["eval_loss"]):
            self.diverged = True


class Clock:
    def __init__(self) -> None:
        self.last = time.monotonic()

    def lap(self) -> float:
        before, self.last = self.last, time.monotonic()
        return self.last - before


def train(name: str, trainer: Trainer, checkpoints: Checkpoints, evaluate: Callable[[], dict[str, Any]]) -> Progress:
    """Train to the last epoch, from the latest checkpoint if there is one. `evaluate` fills each epoch's history."""
    machine, total = trainer.machine, trainer.total_steps
    progress = _resume(name, trainer, checkpoints)
    clock = Clock()
    with closing(Reporter(name, progress.step, total, machine, checkpoints.log_dir)) as reporter:
        for outcomes in _steps_from(progress.step, trainer):
            steps, save, stop = _share(outcomes, trainer, checkpoints)
            window = progress.add(steps, clock.lap())
            reporter.log(progress.step, window.summary(trainer, progress.step))

            if progress.step % trainer.steps_per_epoch == 0 or progress.diverged:
                scores = evaluate()
                progress.end_epoch(scores, clock.lap(), trainer)
                reporter.log(progress.step, scores)
            if progress.diverged:
                break
            # A run in trouble must not push out its last good checkpoint, so it goes on until it recovers or diverges.
            if progress.skipped_in_a_row:
                continue

            if (save or stop or progress.step == total) and machine.is_main:
                checkpoints.save(trainer.state(), asdict(progress))
            if stop and progress.step < total:
                raise OutOfTime(f"{name}: stopped at step {progress.step} of {total}. The same command goes on.")
    return progress


def _steps_from(first: int, trainer: Trainer) -> Iterator[Outcomes]:
    """Take the steps that are left, a few at a time, and never across the end of an epoch."""
    together = CPU_LOG_STEPS if trainer.machine.device.type == "cpu" else GPU_LOG_STEPS
    length = trainer.steps_per_epoch
    for epoch in range(first // length, trainer.recipe.epochs):
        steps = trainer.steps(max(first, epoch * length), (epoch + 1) * length)
        while outcomes := list(islice(steps, together)):
            yield outcomes


def _resume(name: str, trainer: Trainer, checkpoints: Checkpoints) -> Progress:
    machine = trainer.machine
    progress = Progress()
    if checkpoint := checkpoints.load():
        tensors, saved = checkpoint
        trainer.load_state(tensors)
        progress = Progress(**{**saved, "epoch": Tally(**saved["epoch"])})
        machine.say(f"{name}: resuming at step {progress.step} of {trainer.total_steps}")
    agreed = machine.from_main(progress.step) == progress.step
    require(agreed, f"The processes see different checkpoints in {checkpoints.folder}; it must be a shared folder")
    progress.launches.append({"first_step": progress.step, **machine.provenance(), "precision": trainer.precision})
    return progress


def _share(outcomes: Outcomes, trainer: Trainer, checkpoints: Checkpoints) -> tuple[list[list[float]], bool, bool]:
    """Each step's loss and norm over all ranks; and whether to save and to stop, so that all ranks decide alike."""
    machine = trainer.machine
    flags = [machine.is_main and checkpoints.is_due(), machine.runtime.is_out_of_time()]
    rows = torch.stack(outcomes).cpu() / torch.tensor([1, machine.ranks])
    *steps, (save, stop) = machine.sum(torch.cat([rows, torch.tensor([flags])])).tolist()
    return steps, bool(save), bool(stop)
