"""Telling the user how a training goes: a bar in a terminal or Jupyter, lines in a log, and accelerate's trackers."""

import time
from pathlib import Path

from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers
from tqdm.auto import tqdm

from uvit.system.errors import require
from uvit.training.machine import Machine

LINE_SECONDS = 60


class Reporter:
    def __init__(self, name: str, first: int, total: int, machine: Machine, log_dir: Path) -> None:
        self.name = name
        self.first = first
        self.total = total
        self.machine = machine
        self.started = self.last_line = time.monotonic()
        self.shown: dict[str, str] = {}
        self.tracker = None
        if wanted := machine.runtime.log_with:
            require(wanted in map(str, get_available_trackers()), f"--log-with {wanted} needs `pip install {wanted}`")
            if machine.is_main:
                settings = {"logging_dir": log_dir} if wanted == "tensorboard" else {"name": name}
                self.tracker = LOGGER_TYPE_TO_CLASS[wanted](name if wanted == "tensorboard" else "uvit", **settings)
                self.tracker.start()
        hidden = None if machine.is_main and machine.bar else True  # None: hidden unless someone is watching
        self.bar = tqdm(desc=name, initial=first, total=total, unit="step", leave=False, disable=hidden, smoothing=0.02)

    def log(self, step: int, values: dict[str, float]) -> None:
        values = {name: value for name, value in values.items() if value is not None}
        if self.tracker:
            self.tracker.log(values, step=step)
        self.shown |= {name: f"{values[name]:.4g}" for name in ("loss", "top1", "images_per_second") if name in values}
        self.bar.set_postfix(self.shown, refresh=False)
        self.bar.update(step - self.bar.n)
        now = time.monotonic()
        if self.bar.disable and now - self.last_line > LINE_SECONDS:
            left = tqdm.format_interval((now - self.started) / (step - self.first) * (self.total - step))
            numbers = ", ".join(f"{name} {value:.4g}" for name, value in values.items())
            self.machine.say(f"{self.name}: step {step} of {self.total}, {left} left, {numbers}")
            self.last_line = now

    def close(self) -> None:
        self.bar.close()
        if self.tracker:
            self.tracker.finish()
