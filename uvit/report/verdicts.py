"""The rule by which measurements become verdicts.

A claim is a list of comparisons, each a list of differences, one for each seed, that the claim expects to be positive.

- If a planned comparison has no result, the claim is "not run": no verdict comes from stopping early.
- A comparison in which a model failed to train is left out. It supports and contradicts nothing.
- If every comparison has several seeds, and all their 95% t intervals lie on one side of zero, that side wins.
- Otherwise the comparisons' means are judged by a two-sided sign test at 5%, which takes at least six. Ties are left
  out of it, unless the claim is "equal or higher", when they count in its favour.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import bdtr, stdtrit

LEVEL = 0.05
# A comparison on fewer training images than this is shown, and judged by no claim.
TINY_SAMPLE = 1000
# "Nearly as well" allows this much less mIoU; the largest gap that the paper calls so is 0.091.
NEARLY = 0.1


def interval(differences: Sequence[float]) -> tuple[float, float]:
    """The 95% t interval of the mean; NaN for a single seed."""
    if (count := len(differences)) < 2:
        return math.nan, math.nan
    half = stdtrit(count - 1, 1 - LEVEL / 2) * np.std(differences, ddof=1) / math.sqrt(count)
    return float(np.mean(differences) - half), float(np.mean(differences) + half)


def rank_difference(difference: float, columns: int) -> int:
    """A difference of normalised ranks, in singular values. One singular value is a tie."""
    count = round(difference * columns)
    return count if abs(count) > 1 else 0


def verdict(comparisons: Sequence[Sequence[float]], ties_support: bool = False) -> str:
    """ "supported", "contradicted" or "inconclusive"."""
    means = np.array([np.mean(each) for each in comparisons])
    bounds = [interval(each) for each in comparisons]
    if bounds and (all(low > 0 for low, _ in bounds) or all(high < 0 for _, high in bounds)):
        return "supported" if means[0] > 0 else "contradicted"
    wins, losses = int((means >= 0 if ties_support else means > 0).sum()), int((means < 0).sum())
    if wins + losses and 2 * bdtr(min(wins, losses), wins + losses, 0.5) < LEVEL:
        return "supported" if wins > losses else "contradicted"
    return "inconclusive"
