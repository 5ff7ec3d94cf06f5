"""The one training loop: epochs of steps, with evaluation, checkpoints and resume."""

import math
import time
import warnings
from contextlib import closing
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from uvit.data.feed import corrupt_limit
from uvit.errors import require
from uvit.training.checkpoints import Checkpoints
from uvit.training.evaluation import evaluate
from uvit.training.reporting import Reporter
from uvit.training.step import Stepper

# fp16's loss scale may halve some 20 times before it fits; a longer run of skipped steps will not recover.
DIVERGED_AFTER = 30
# Reading a number back makes the host wait for a GPU, so there it is done once in this many steps.
GPU_LOG_STEPS = 20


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


@dataclass
class Progress:
    """What a checkpoint holds beside the tensors. Randomness is addressed by the step, so it needs no state."""

    step: int = 0
    seconds: float = 0.0
    epoch: Tally = field(default_factory=Tally)
    history: list[dict[str, float]] = field(default_factory=list)
    corrupt: list[int] = field(default_factory=list)
    skipped_in_a_row: int = 0
    diverged: bool = False


class Training:
    def __init__(self, name: str, stepper: Stepper, checkpoints: Checkpoints) -> None:
        self.name, self.stepper, self.checkpoints, self.machine = name, stepper, checkpoints, stepper.machine
        self.total = stepper.recipe.epochs * stepper.steps_per_epoch
        self.progress = self._resume()
        self.ticked = self.saved = time.monotonic()

    def _resume(self) -> Progress:
        progress = Progress()
        if checkpoint := self.checkpoints.load():
            tensors, saved = checkpoint
            self.stepper.load_state(tensors)
            progress = Progress(**{**saved, "epoch": Tally(**saved["epoch"])})
            self.machine.say(f"{self.name}: resuming at step {progress.step} of {self.total}")
        agreed = self.machine.from_main(progress.step) == progress.step
        require(agreed, f"The ranks see different checkpoints in {self.checkpoints.folder}; it must be a shared folder")
        return progress

    def run(self, log_dir: Path) -> Progress:
        progress, stepper = self.progress, self.stepper
        if progress.step == 0 and not stepper.feed.resident:
            evaluate(stepper)  # a corrupt evaluation image should stop the run now, not an epoch from now
            self.ticked = time.monotonic()
        with closing(Reporter(self.name, progress.step, self.total, self.machine, log_dir)) as reporter:
            while progress.step < self.total and not progress.diverged:
                self._epoch(reporter)
        return progress

    def _epoch(self, reporter: Reporter) -> None:
        progress, stepper = self.progress, self.stepper
        end = (len(progress.history) + 1) * stepper.steps_per_epoch
        pending: list[tuple[Tensor, Tensor]] = []
        for outcome in stepper.steps(progress.step, end):
            pending.append(outcome)
            progress.step += 1
            if self.machine.device.type == "cpu" or len(pending) == GPU_LOG_STEPS or progress.step == end:
                window, due = self._synchronise(pending)
                reporter.log(progress.step, self._summary(window))
                pending = []
                if progress.skipped_in_a_row >= DIVERGED_AFTER:
                    progress.diverged = True
                    break
                if due and progress.step < end:
                    self._save()
        metrics, _ = evaluate(stepper)
        scores = {"top1": metrics["top1"], "eval_loss": metrics["loss"]}
        progress.history.append({"epoch": len(progress.history) + 1, **self._summary(progress.epoch), **scores})
        reporter.log(progress.step, scores)
        progress.epoch = Tally()
        progress.seconds += self._tick()
        if progress.step == self.total and not math.isfinite(metrics["loss"]):
            progress.diverged = True
        if (due or progress.step == self.total) and not progress.diverged:
            self._save()

    def _tick(self) -> float:
        before, self.ticked = self.ticked, time.monotonic()
        return self.ticked - before

    def _synchronise(self, pending: list[tuple[Tensor, Tensor]]) -> tuple[Tally, bool]:
        """Share the last steps among the ranks, so that all decide alike. Also says whether a checkpoint is due."""
        progress, machine = self.progress, self.machine
        due = machine.is_main and time.monotonic() - self.saved >= machine.runtime.checkpoint_seconds
        found = self.stepper.feed.corrupt.keys() - progress.corrupt
        rows = torch.stack([torch.stack(outcome) for outcome in pending]).cpu()
        *steps, (due, any_found) = machine.sum(torch.cat([rows, torch.tensor([[due, len(found)]])])).tolist()
        window, seconds = Tally(), self._tick()
        progress.seconds += seconds
        for loss, norms in steps:
            for tally in (window, progress.epoch):
                tally.add(loss, norms / machine.ranks, seconds / len(steps))
            progress.skipped_in_a_row = 0 if math.isfinite(loss + norms) else progress.skipped_in_a_row + 1
        if any_found:
            self._note_corrupt(found)
        return window, bool(due)

    def _note_corrupt(self, found: set[int]) -> None:
        feed, progress = self.stepper.feed, self.progress
        flags = torch.zeros(len(feed.data.train), dtype=torch.int32)
        flags[[*found, *progress.corrupt]] = 1
        progress.corrupt = self.machine.sum(flags).nonzero().flatten().tolist()
        for index in sorted(found):
            warnings.warn(f"Passing over a training image: {feed.corrupt[index]}", stacklevel=1)
        limit, first = corrupt_limit(len(flags)), feed.data.train.name(progress.corrupt[0])
        require(
            len(progress.corrupt) <= limit, f"More than {limit} training images cannot be read; the first is {first}"
        )

    def _summary(self, tally: Tally) -> dict[str, float]:
        stepper, counted = self.stepper, (tally.steps - tally.skipped) or math.nan
        return {
            "lr": stepper.recipe.rate(self.progress.step - 1, stepper.steps_per_epoch),
            "loss": tally.loss / counted,
            "grad_norm": tally.grad_norm / counted,
            "loss_scale": stepper.scaler.get_scale(),
            "skipped_steps": tally.skipped,
            "images_per_second": tally.steps * stepper.recipe.batch_size / max(tally.seconds, 1e-9),
        }

    def _save(self) -> None:
        # A run in trouble must not push out its last good checkpoint.
        if self.machine.is_main and not self.progress.skipped_in_a_row:
            self.checkpoints.save(self.stepper.state(), asdict(self.progress))
            self.saved = time.monotonic()
