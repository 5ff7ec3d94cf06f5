"""The mean of paired differences, with its interval."""

import numpy as np
import pandas as pd
from scipy.special import stdtrit


def mean_and_interval(differences: pd.Series) -> pd.DataFrame:
    """Over the index level `seed`: the `mean`, its 95% t interval from `low` to `high`, and the number of `seeds`."""
    settings = [name for name in differences.index.names if name != "seed"]
    by_setting = differences.astype(float).groupby(settings, sort=False, observed=True)
    mean, seeds = by_setting.mean(), by_setting.count()
    half = stdtrit(seeds - 1, 0.975) * by_setting.std() / np.sqrt(seeds)
    return pd.DataFrame({"mean": mean, "low": mean - half, "high": mean + half, "seeds": seeds})


def lead_in_words(lead: pd.Series, style: str = "+.2f") -> str:
    """For a row of `mean_and_interval`."""
    if not lead["seeds"]:
        return "no result"
    interval = f"95% interval {lead['low']:{style}} to {lead['high']:{style}}" if lead["seeds"] > 1 else "one seed"
    return f"{lead['mean']:{style}} ({interval})"
