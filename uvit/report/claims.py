"""The paper's five claims and our own questions, as comparisons that are expected to be positive."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from uvit.experiments.presets import BUDGETS
from uvit.report.leads import paired, with_statistics
from uvit.report.verdicts import NEARLY

MAIN_SETS = [budget.table5[0] for budget in BUDGETS.values()]


@dataclass(frozen=True)
class Part:
    text: str
    experiments: tuple[str, ...]
    compare: Callable[[pd.DataFrame], pd.DataFrame]  # from runs to leads
    ties_support: bool = False


def _lead(model: str = "uViT", baseline: str = "ViT", metric: str = "top1", method: str | None = None) -> Callable:
    return lambda runs: paired(runs if method is None else runs[runs.method == method], model, baseline, metric)


def _mask_margins(runs: pd.DataFrame) -> pd.DataFrame:
    leads = paired(runs, "uViT", "ViT", "miou")
    best = runs[runs.model.isin(["uViT", "ViT"])].groupby("data").miou.max()
    blob = runs[runs.model == "Centred blob"].groupby("data").miou.max()
    margins = [{seed: lead + NEARLY for seed, lead in each.items()} for each in leads.by_seed]
    return with_statistics(leads.assign(by_seed=margins, untestable=leads.data.map(blob) > leads.data.map(best)))


def _spread(runs: pd.DataFrame, ffn: bool) -> pd.DataFrame:
    """How much wider uViT's W_V and W_O are than ViT's, or narrower than its FFN's: 100 × log of the ratio."""

    def log_std(run: pd.Series) -> float:
        if run.record is None:
            return np.nan
        matrices = ("W_in", "W_out") if ffn and run.model == "ViT" else ("W_V", "W_O")
        stds = [[layer[name]["std"] for name in matrices] for layer in run.record.details["layers"]]
        return (-100 if ffn else 100) * np.log(np.mean(stds, axis=0)).mean()

    return paired(runs.assign(spread=runs.apply(log_std, axis=1)), "uViT", "ViT", "spread")


def _at_size(runs: pd.DataFrame, main: bool, scale: str = "small") -> pd.DataFrame:
    return paired(runs[(runs.dataset.isin(MAIN_SETS) == main) & (runs.group == scale)], "uViT", "ViT")


def _fall(before: pd.DataFrame, after: pd.DataFrame, share: float = 1.0) -> pd.DataFrame:
    """`share` of the leads `before`, less the leads `after`, seed by seed on each copy that has both."""
    both = before.merge(after, on=["dataset", "fingerprint", "group"], suffixes=("", "_after"))
    by_seed = [
        {seed: share * first[seed] - second[seed] for seed in first if seed in second}
        for first, second in zip(both.by_seed, both.by_seed_after, strict=True)
    ]
    states = {"complete": both.complete & both.complete_after, "failed": both.failed | both.failed_after}
    return with_statistics(both.assign(by_seed=by_seed, **states))


def _shrinkage(runs: pd.DataFrame, main: bool) -> pd.DataFrame:
    return _fall(_at_size(runs, main).assign(group=""), _at_size(runs, main, "large").assign(group=""))


def _under_muon(runs: pd.DataFrame, main: bool = True) -> pd.DataFrame:
    runs = runs[(runs.group == BUDGETS[runs.attrs["budget"]].control_scale) == main]
    return _fall(_lead(method="AdamW")(runs), _lead(method="Muon")(runs), share=0.5)


def over_the_best_rival(runs: pd.DataFrame) -> pd.DataFrame:
    """uViT's lead over the rival that is best on the validation split, on each copy on which all are tuned."""
    found = []
    for _, rows in runs[runs.method == ""].groupby("data", sort=False):
        if (rows.rate_from == "sweep").all():
            rival = rows[rows.model != "uViT"].sort_values("validation").model.iloc[-1]
            found.append(paired(rows, "uViT", rival).assign(rival=rival))
    return pd.concat(found, ignore_index=True) if found else paired(runs[:0], "uViT", "ViT")


TOY = "table2", "table6"
WEIGHTS = ("spread",)
TABLE5 = ("table5",)
CONTROLS = ("controls",)
GELU_HELPS = Part("uViT is more accurate than xViT (points)", TOY, _lead(baseline="xViT"))
LEAD_SHRINKS = Part("That lead shrinks by the largest size (points)", TABLE5, partial(_shrinkage, main=True))
CLAIMS = {
    "1. The GELU on the values raises accuracy, and does not lower rank": [
        GELU_HELPS,
        Part("Its pre-head rank is no lower (singular values)", TOY, _lead("uViT", "xViT", "rank_pre_head"), True),
        Part("Its post-head rank is no lower (singular values)", TOY, _lead("uViT", "xViT", "rank_post_head"), True),
    ],
    "2. uViT's attention segments nearly as well as ViT's": [
        Part(f"It is within {NEARLY} of ViT (mIoU lead + {NEARLY})", ("table3",), _mask_margins),
    ],
    "3. uViT's weights lie between ViT's attention and FFN weights": [
        Part("They are wider than ViT's attention weights (log %)", WEIGHTS, partial(_spread, ffn=False)),
        Part("They are narrower than ViT's FFN weights (log %)", WEIGHTS, partial(_spread, ffn=True)),
    ],
    "4. uViT transfers better than ViT": [
        Part("It wins linear probes (points)", ("table4",), _lead(method="probe")),
        Part("It wins fine-tunings (points)", ("table4",), _lead(method="finetune")),
    ],
    "5. uViT beats ViT when small, and the lead shrinks with size": [
        Part("It leads at the smallest size (points)", TABLE5, partial(_at_size, main=True)),
        LEAD_SHRINKS,
        Part("It leads on other data too (points)", TABLE5, partial(_at_size, main=False)),
        Part("That lead shrinks too (points)", TABLE5, partial(_shrinkage, main=False)),
    ],
}
QUESTIONS = {
    "Planned": [
        Part("uViT leads the best of its tuned rivals (points)", CONTROLS, over_the_best_rival),
        Part("Muon takes away over half of uViT's lead (points beyond half)", ("muon",), _under_muon),
        Part("It does at the other sizes too (points beyond half)", ("muon",), partial(_under_muon, main=False)),
        Part("On text, uViT's block has a lower loss than the Transformer (nats)", ("text",), _lead(metric="loss")),
    ],
    "Exploratory": [
        Part("The GELU helps: uViT over xViT (points)", CONTROLS, _lead("uViT", "xViT", method="")),
        Part("The split matters: FFN ratio 1 over 4 (points)", CONTROLS, _lead("ViT, FFN ratio 1")),
        Part("uViT beats a ViT with GELU on its values (points)", CONTROLS, _lead("uViT", "ViT, GELU on values")),
        Part("The GELU is better before the mixing (points)", CONTROLS, _lead("uViT", "uViT, GELU after mixing")),
    ],
}


def parts_of(number: int) -> list[Part]:
    """Those of the claim with this number."""
    return next(parts for claim, parts in CLAIMS.items() if claim.startswith(f"{number}."))
