"""Choosing a learning rate: the one sweep and the one selection, for comparisons and for transfer."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from uvit.runs.job import Job
from uvit.runs.records import Record

HOLDOUT = 0.1  # of the training set: the validation split
LOWEST, HIGHEST = 1e-6, 10
Scores = dict[float, float | None]  # None: not run yet


def sweep(rates: Sequence[float], score: Callable[[float], float | None], extend: bool = True) -> Scores:
    """Score `rates`, and go on by factors of two for as long as the best of them lies on an edge."""
    scores = {rate: score(rate) for rate in rates}
    while extend and (best := select(scores)):
        beyond = best / 2 if best == min(scores) else best * 2 if best == max(scores) else math.nan
        is_tied = list(scores.values()).count(scores[best]) > 1 and scores[best] != -math.inf
        if is_tied or not LOWEST <= beyond <= HIGHEST:
            break
        scores[beyond] = score(beyond)
    return scores


def select(scores: Scores) -> float | None:
    """The best rate, the lowest of equals; or None until all have been run."""
    known = {rate: score for rate, score in sorted(scores.items()) if score is not None}
    return max(known, key=known.__getitem__) if len(known) == len(scores) else None


def validation_score(metrics: dict[str, Any], text: bool = False) -> float:
    """Accuracy, or for text the negated loss. A diverged run has neither."""
    return -metrics.get("loss", math.inf) if text else metrics.get("top1", -math.inf)


def trial(job: Job, rate: float) -> Job:
    """The training that scores `rate` for `job`: seed 0, on the validation split."""
    return job.with_seed(0).at_rate(rate, HOLDOUT)


def sweep_of(job: Job, rates: Sequence[float], find: Callable[[Job], Record | None]) -> Scores:
    """How far the sweep of a training has come, by the records that `find` knows."""

    def score(rate: float) -> float | None:
        record = find(trial(job, rate))
        return validation_score(record.metrics, text=bool(job.model and job.model.context)) if record else None

    return sweep(rates, score)
