"""The rule by which measurements become verdicts. It was fixed before the runs that it judges.

A claim is a list of comparisons, each a list of differences, one for each seed, that the claim expects to be positive.

- If a planned comparison has no result, the claim is "not run": no verdict comes from stopping early.
- One comparison with several seeds is judged by the 95% t interval of its paired differences.
- One comparison with one seed has no interval, and is inconclusive.
- Several comparisons are judged by a two-sided sign test at 5% on their means. Ties are left out of it, unless the
  claim is "equal or higher", when they count in its favour.
"""

from collections.abc import Sequence

import numpy as np
from scipy import stats

LEVEL = 0.05
# A comparison on fewer training images than this is shown, and judged by no claim.
TINY_SAMPLE = 1000
# "Nearly as well" allows this much less mIoU; the largest gap that the paper calls so is 0.091.
NEARLY = 0.1


def interval(differences: Sequence[float]) -> tuple[float, float] | None:
    """The 95% t interval of the mean, or None for a single seed."""
    if len(differences) < 2:
        return None
    mean, half = np.mean(differences), stats.t.ppf(1 - LEVEL / 2, len(differences) - 1) * stats.sem(differences)
    return float(mean - half), float(mean + half)


def interval_text(differences: Sequence[float], decimals: int = 2) -> str:
    bounds = interval(differences)
    return f"[{bounds[0]:+.{decimals}f}, {bounds[1]:+.{decimals}f}]" if bounds else ""


def span_text(comparisons: Sequence[Sequence[float]], decimals: int = 2) -> str:
    """The least and the greatest mean of the comparisons that have any seed."""
    means = [np.mean(differences) for differences in comparisons if differences]
    return " to ".join(dict.fromkeys(f"{mean:+.{decimals}f}" for mean in (min(means), max(means)))) if means else ""


def rank_difference(ours: float, theirs: float, columns: int) -> int:
    """The difference of two normalised ranks in singular values. One singular value is a tie."""
    difference = round((ours - theirs) * columns)
    return difference if abs(difference) > 1 else 0


def verdict(comparisons: Sequence[Sequence[float]], ties_support: bool = False) -> tuple[str, str]:
    """ "supported", "contradicted", "inconclusive" or "not run", and the evidence in words."""
    if not comparisons or not all(len(differences) for differences in comparisons):
        return "not run", f"{sum(map(bool, comparisons))} of {len(comparisons) or 1} comparisons complete"
    means = np.array([np.mean(differences) for differences in comparisons])
    if len(comparisons) == 1:
        if (bounds := interval(comparisons[0])) is None:
            return "inconclusive", f"{means[0]:+.2f}, one seed"
        word = "supported" if bounds[0] > 0 else "contradicted" if bounds[1] < 0 else "inconclusive"
        return word, f"{means[0]:+.2f} {interval_text(comparisons[0])}, {len(comparisons[0])} seeds"
    wins, losses, ties = int((means > 0).sum()), int((means < 0).sum()), int((means == 0).sum())
    favour = wins + ties * ties_support
    decided = favour + losses and stats.binomtest(favour, favour + losses).pvalue < LEVEL
    word = "inconclusive" if not decided else "supported" if favour > losses else "contradicted"
    seeds = min(map(len, comparisons))
    return word, f"{wins} for, {losses} against, {ties} tied; {'one seed' if seeds == 1 else f'{seeds} seeds'} each"
