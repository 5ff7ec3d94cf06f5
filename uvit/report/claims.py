"""The paper's claims as comparisons, each expected to be positive. `uvit.paper.verdicts` judges them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from uvit.paper.budgets import BUDGETS
from uvit.paper.experiments import EXPERIMENTS
from uvit.paper.verdicts import NEARLY, span_text, verdict
from uvit.report.formats import Table
from uvit.report.runs import METRICS, STALLED, paired, paired_ranks, reported

Comparisons = list[list[float]]


@dataclass(frozen=True)
class Claim:
    text: str
    experiments: tuple[str, ...]
    compare: Callable[[pd.DataFrame], Comparisons]
    ties_support: bool = False


def _leads(runs: pd.DataFrame, metric: str = "top1", model: str = "uViT", baseline: str = "ViT") -> Comparisons:
    return list(paired(runs, metric, model, baseline).values())


def _mask_margins(runs: pd.DataFrame) -> Comparisons:
    return [[lead + NEARLY for lead in leads] for leads in _leads(runs, "miou")]


def _rank_leads(runs: pd.DataFrame, side: str) -> Comparisons:
    return list(paired_ranks(runs, f"rank_{side}_head", "uViT", "xViT").values())


def _spread_leads(runs: pd.DataFrame, ffn: bool) -> Comparisons:
    """By how many percent uViT's matrices are wider than ViT's own, or narrower than its FFN's, in mean std."""
    leads: Comparisons = []
    for ours, theirs in (("W_V", "W_in" if ffn else "W_V"), ("W_O", "W_out" if ffn else "W_O")):
        stds = [
            np.mean([layer[ours if model == "uViT" else theirs]["std"] for layer in record.details["layers"]])
            if record
            else np.nan
            for model, record in zip(runs.model, runs.record, strict=True)
        ]
        logs = _leads(runs.assign(log_std=np.log(stds)), "log_std")
        leads += [[(-100 if ffn else 100) * float(np.expm1(each)) for each in seeds] for seeds in logs]
    return leads


def _table5_part(runs: pd.DataFrame, main: bool) -> pd.DataFrame:
    first = BUDGETS[runs.attrs.get("budget", "paper")].table5[0]
    return runs[(runs.dataset == first) == main]


def _small_lead(runs: pd.DataFrame, main: bool) -> Comparisons:
    return _leads(_table5_part(runs, main).query("group == 'small'"))


def _shrinkage(runs: pd.DataFrame, main: bool) -> Comparisons:
    """The lead at the smallest size less the lead at the largest, seed by seed."""
    leads = []
    for _, rows in _table5_part(runs, main).groupby("data", sort=False):
        top1 = rows.pivot(index="seed", columns=["group", "model"], values="top1")
        small, large = (top1[scale]["uViT"] - top1[scale]["ViT"] for scale in ("small", "large"))
        leads.append((small - large).dropna().tolist())
    return leads


def _control(text: str, model: str, baseline: str = "ViT", group: str = "shared rate") -> Claim:
    def compare(runs: pd.DataFrame) -> Comparisons:
        return _leads(runs[runs.group == group], "top1", model, baseline)

    return Claim(f"{text} (points)", ("controls",), compare)


TOY, WEIGHTS, TABLE5 = ("table2", "table6"), ("figure5", "figure3", "figure6"), ("table5",)
CLAIMS = [
    Claim("1. uViT is more accurate than xViT (points)", TOY, partial(_leads, baseline="xViT")),
    Claim("1. Its pre-head rank is no lower (singular values)", TOY, partial(_rank_leads, side="pre"), True),
    Claim("1. Its post-head rank is no lower (singular values)", TOY, partial(_rank_leads, side="post"), True),
    Claim(f"2. Its attention segments nearly as well as ViT's (mIoU lead + {NEARLY})", ("table3",), _mask_margins),
    Claim("3. Its weights are wider than ViT's attention weights (%)", WEIGHTS, partial(_spread_leads, ffn=False)),
    Claim("3. Its weights are narrower than ViT's FFN weights (%)", WEIGHTS, partial(_spread_leads, ffn=True)),
    Claim("4. It wins linear probes (points)", ("table4",), lambda runs: _leads(runs[runs.method == "probe"])),
    Claim("4. It wins fine-tunings (points)", ("table4",), lambda runs: _leads(runs[runs.method == "finetune"])),
    Claim("5. It leads at the smallest size, on the main data set (points)", TABLE5, partial(_small_lead, main=True)),
    Claim("5. That lead shrinks by the largest size (points)", TABLE5, partial(_shrinkage, main=True)),
    Claim("5. It leads at the smallest size, on other data (points)", TABLE5, partial(_small_lead, main=False)),
    Claim("5. That lead shrinks too (points)", TABLE5, partial(_shrinkage, main=False)),
    _control("Primary control: uViT leads ViT, each at its best rate", "uViT", group="best rates"),
    _control("Exploratory: the GELU helps, uViT over xViT", "uViT", "xViT"),
    _control("Exploratory: width helps, a wide and shallow ViT over ViT", "Wide, shallow ViT"),
    _control("Exploratory: the split matters, FFN ratio 1 over 4", "ViT, FFN ratio 1"),
    _control("Exploratory: the FFN has to go, uViT over ViT with GELU on values", "uViT", "ViT, GELU on values"),
    _control("Exploratory: the place matters, GELU before mixing over after", "uViT", "uViT, GELU after mixing"),
]


def _in_the_paper(claim: Claim) -> str:
    if not claim.experiments[0].startswith("table"):
        return "figures only" if claim.experiments == WEIGHTS else "not tested"
    comparisons = claim.compare(pd.concat(map(reported, claim.experiments)))
    wins, losses = (sum(sign * difference > 0 for (difference,) in comparisons) for sign in (1, -1))
    counts = f"{wins} for, {losses} against, {len(comparisons) - wins - losses} tied; " * (len(comparisons) > 1)
    return counts + span_text(comparisons)


def judge(claim: Claim, runs: pd.DataFrame) -> tuple[str, str]:
    """The evidence and the verdict. A diverged run scores zero, and a missing seed leaves its comparison open."""
    runs = runs[~runs.tiny].assign(top1=lambda rows: rows.top1.mask(rows.status == "diverged", 0.0))
    comparisons = claim.compare(runs)
    if not any(comparisons):
        return "", "not run"
    planned = claim.compare(runs.assign(**dict.fromkeys(METRICS, 0.0)))
    whole = [found if len(found) == len(wanted) else [] for found, wanted in zip(comparisons, planned, strict=True)]
    word, evidence = verdict(whole, claim.ties_support)
    evidence = f"mean {evidence}" if evidence[0] in "+-" else evidence
    healthy = runs.copy()
    healthy.loc[runs.stalled, [*METRICS, "record"]] = None
    warning = " (stalled runs)" * (claim.compare(healthy) != comparisons)
    if word == "not run":
        return f"{evidence}; {span_text(comparisons)} so far{warning}", word
    return evidence + f"; {span_text(comparisons)}" * (len(comparisons) > 1), word + warning


def claims_table(runs_of: Callable[[str, str], pd.DataFrame], budget: str) -> Table:
    """`runs_of(experiment, budget)` gives the runs."""
    budgets, needed = dict.fromkeys(("paper", budget)), {name for claim in CLAIMS for name in claim.experiments}
    # The rates come first, since they decide which jobs the primary control has.
    runs = {(name, each): runs_of(name, each) for name in EXPERIMENTS if name in {"rates", *needed} for each in budgets}
    rows = []
    for claim in CLAIMS:
        row = {"Claim": claim.text, "Reported": _in_the_paper(claim)}
        for each in budgets:
            joined = pd.concat([runs[name, each] for name in claim.experiments], ignore_index=True)
            joined.attrs = {"budget": each}
            row[f"Measured,\n{each} budget"], row[f"Verdict,\n{each} budget"] = judge(claim, joined)
        rows.append(row)
    cells = pd.DataFrame(rows)
    notes = [f"{each.capitalize()} budget: {BUDGETS[each].caveat}" for each in budgets]
    notes += ["Every number is a difference that the claim expects to be positive. Brackets hold a 95% t interval."]
    notes += ["Exploratory rows are not corrected for their number."]
    notes += [STALLED] * any("stalled" in cell for row in rows for cell in row.values())
    return Table("The paper's claims, and the verdict at each budget.", cells.loc[:, (cells != "").any()], notes)
