"""Choosing a learning rate: the one sweep and the one selection, for comparisons and for transfer."""

import math
from collections.abc import Callable, Sequence
from statistics import median_low
from typing import Any

from uvit.runs.job import Job
from uvit.runs.records import Record

HOLDOUT = 0.1  # of the training set: the validation split
LOWEST, HIGHEST = 1e-6, 10
LONGEST_TIE = 5  # rates with the same score, after which the rate is taken not to matter
PERFECT = 100  # per cent
Scores = dict[float, float | None]  # None: not run yet


def sweep(rates: Sequence[float], score: Callable[[float], float | None], extend: bool = True) -> Scores:
    """Score `rates`, and go on by factors of two for as long as an edge holds the best score, alone or in a tie."""
    scores = {rate: score(rate) for rate in rates}
    while extend and len(_best(scores)) < LONGEST_TIE:
        beyond = [rate for rate in _beyond(scores) if LOWEST <= rate <= HIGHEST]
        if not beyond:
            break
        scores |= {rate: score(rate) for rate in beyond}
    return scores


def _best(scores: Scores) -> list[float]:
    """The rates with the best score, in order; none until all have been run. If all diverged, the lowest."""
    known = [score for score in scores.values() if score is not None]
    if not known or len(known) < len(scores):
        return []
    best = sorted(rate for rate in scores if scores[rate] == max(known))
    return best[:1] if max(known) == -math.inf else best


def _beyond(scores: Scores) -> list[float]:
    """The next rate past each edge that holds the best score."""
    if not (best := _best(scores)) or scores[best[0]] == PERFECT:
        return []
    return [edge * factor for edge, factor in ((min(scores), 0.5), (max(scores), 2)) if edge in best]


def is_at_edge(scores: Scores) -> bool:
    """Whether a better rate may lie outside those that were tried."""
    return bool(_beyond(scores))


def select(scores: Scores) -> float | None:
    """The best rate, the middle one of equals; or None until all have been run."""
    return median_low(best) if (best := _best(scores)) else None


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
