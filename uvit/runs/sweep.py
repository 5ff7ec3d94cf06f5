"""Choosing hyperparameters: the one search, for comparisons and for transfer.

A trial is a dict of overrides, such as {"lr": 0.004, "weight_decay": 0.1}, scored on the validation split.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import median_low
from typing import Any

from uvit.runs.job import Job
from uvit.runs.overrides import override_recipe

HOLDOUT = 0.1  # of the training set: the validation split
LONGEST_TIE = 5  # trials with the same score, after which a setting is taken not to matter
PERFECT = 100  # per cent
Trial = dict[str, float]
Point = tuple[float, ...]  # a trial's values, in the order of the axes


@dataclass(frozen=True)
class Axis:
    """A setting to search. It has the first of `values` until its turn comes."""

    name: str
    values: tuple[float, ...]
    factor: float | None = None  # of each step beyond `values`; without one, the search stays within them
    lowest: float = 0.0
    highest: float = math.inf


def learning_rates(rates: Sequence[float], extend: bool = True) -> Axis:
    return Axis("lr", tuple(rates), 2 if extend else None, lowest=1e-6, highest=10)


def starting_trials(axes: Sequence[Axis]) -> int:
    """How many trials it takes to try each of the axes' values once."""
    return 1 + sum(len(axis.values) - 1 for axis in axes)


class Search:
    """Sweeps one axis after another, each from the best trial so far, and past an edge while that scores best.

    `score` gives None for a trial that has not run yet, and the search then stops there. With `length`, a finished
    search has that many trials: it is cut short, or it spends the rest on the neighbours of its best trials.
    """

    def __init__(self, axes: Sequence[Axis], score: Callable[[Trial], float | None], length: int | None = None) -> None:
        self.axes = axes
        self._score = score
        self._scores: dict[Point, Any] = {}
        point = tuple(axis.values[0] for axis in axes)
        for index, axis in enumerate(axes):
            # Trials are kept back for the axes that are still to come.
            limit = length and length - (starting_trials(axes[index + 1 :]) - 1)
            self._try([_moved(point, index, value) for value in axis.values], limit)
            while len(leaders := self._leaders()) < LONGEST_TIE and not self._is_perfect():
                if not self._try([each for leader in leaders for each in self._neighbours(leader, index)], limit):
                    break
            if not leaders:
                return
            point = median_low(leaders)
        while length and self._leaders() and self._try(self._beside_the_best(), length):
            pass

    @property
    def trials(self) -> list[Trial]:
        """Those that have run, and those that can run now."""
        return [self._trial(point) for point in self._scores]

    def score(self, trial: Trial) -> float | None:
        return self._scores[tuple(trial.values())]

    @property
    def best(self) -> Trial | None:
        """The best trial, the middle one of equals; or None until the search has finished."""
        return self._trial(median_low(leaders)) if (leaders := self._leaders()) else None

    @property
    def is_at_edge(self) -> bool:
        """Whether a better value of some setting may lie outside those that were tried."""
        for index, axis in enumerate(self.axes):
            tried = {point[index] for point in self._scores}
            edges = {max(tried), min(tried)} - {axis.lowest} if len(tried) > 1 else set()
            if any(leader[index] in edges for leader in self._leaders()):
                return not self._is_perfect()
        return False

    def _trial(self, point: Point) -> Trial:
        return {axis.name: value for axis, value in zip(self.axes, point, strict=True)}

    def _try(self, points: list[Point], limit: int | None) -> bool:
        """Score the new ones, until there are `limit` trials in all. Returns whether there were any."""
        new = [point for point in dict.fromkeys(points) if point not in self._scores]
        new = new[: max(0, limit - len(self._scores))] if limit else new
        self._scores |= {point: self._score(self._trial(point)) for point in new}
        return bool(new)

    def _leaders(self) -> list[Point]:
        """The trials with the best score, in order; none while one has yet to run. If all diverged, the lowest."""
        if None in self._scores.values():
            return []
        top = max(self._scores.values())
        leaders = sorted(point for point, score in self._scores.items() if score == top)
        return leaders[:1] if top == -math.inf else leaders

    def _is_perfect(self) -> bool:
        return PERFECT in self._scores.values()

    def _neighbours(self, point: Point, index: int) -> list[Point]:
        """One step down and one step up an axis."""
        axis = self.axes[index]
        values = sorted({*axis.values, *(other[index] for other in self._scores)})
        if axis.factor:
            beyond = values[0] / axis.factor, values[-1] * axis.factor
            values = sorted({*values, *(value for value in beyond if axis.lowest <= value <= axis.highest)})
        place = values.index(point[index])
        return [_moved(point, index, values[other]) for other in (place - 1, place + 1) if 0 <= other < len(values)]

    def _beside_the_best(self) -> list[Point]:
        """The untried neighbours of the best trial that has any."""
        for point in sorted(self._scores, key=lambda each: -self._scores[each]):
            around = [each for index in range(len(self.axes)) for each in self._neighbours(point, index)]
            if untried := [each for each in around if each not in self._scores]:
                return untried
        return []


def _moved(point: Point, index: int, value: float) -> Point:
    return (*point[:index], value, *point[index + 1 :])


def validation_score(metrics: dict[str, Any], text: bool = False) -> float:
    """Accuracy, or for text the negated loss. A diverged run has neither."""
    return -metrics.get("loss", math.inf) if text else metrics.get("top1", -math.inf)


def with_overrides(job: Job, overrides: Trial) -> Job:
    assert job.recipe
    return replace(job, recipe=override_recipe(job.recipe, overrides))


def trial_job(job: Job, trial: Trial) -> Job:
    """The training that scores `trial` for `job`: seed 0, on the validation split."""
    return replace(with_overrides(job.with_seed(0), trial), holdout=HOLDOUT)
