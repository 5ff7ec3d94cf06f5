"""The README's findings and table, computed from the records."""

import re
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from uvit.experiments.presets import BUDGETS
from uvit.experiments.selection import Selection
from uvit.report.claims import GELU_HELPS, LEAD_SHRINKS, TOY, over_the_best_rival, parts_of
from uvit.report.judging import judge, overall
from uvit.report.leads import best_of_each, paired, span
from uvit.report.runs import collect, reported
from uvit.runs.workspace import Workspace
from uvit.system.storage import write_atomically

BLOCK = re.compile(r"(?<=<!-- (findings|headline) -->\n).*?(?=<!-- /\1 -->)", re.DOTALL)
PAIRS = {"small": "smallest", "base": "middle", "large": "largest"}
TRENDS = {
    "supported": "The lead shrinks as the models grow, as the paper says.",
    "contradicted": "The paper has the lead vanish as the models grow, and ours widens.",
    "inconclusive": "The paper has the lead vanish as the models grow, and we see no clear trend.",
    "not run": "Whether the lead shrinks as the models grow is not measured yet.",
}
RunsOf = Callable[..., pd.DataFrame]


def _sound(leads: pd.DataFrame) -> pd.DataFrame:
    return best_of_each(leads).query("complete and not failed and not tiny")


def _size(runs_of: RunsOf) -> Iterator[str]:
    leads = _sound(paired(runs_of("table5").query("dataset == 'cifar100'"), "uViT", "ViT"))
    if len(leads):
        verb = "do" if (leads.low > 0).all() else "seem to" if (leads.lead > 0).all() else "do not always"
        rates = "with each at its own best learning rate" if leads.tuned.all() else "at preset learning rates"
        shrinks = judge(LEAD_SHRINKS, runs_of)[0]
        yield (
            f"**Under the paper's optimiser, AdamW, small uViTs {verb} beat ViTs of their size**, {rates}: "
            f"on CIFAR-100, by {span(leads, 1)} points. "
            + (TRENDS[shrinks.verdict] if len(shrinks.leads) else TRENDS["not run"])
        )


def _optimiser(runs_of: RunsOf) -> Iterator[str]:
    leads = paired(runs_of("muon"), "uViT", "ViT")
    muon = _sound(leads[leads.method == "Muon"])
    adamw = leads[leads.method == "AdamW"].merge(muon[["data", "group"]]).query("complete and not failed")
    if len(muon) and len(adamw) == len(muon):
        halved = muon.set_index("group").lead.le(adamw.set_index("group").lead / 2)
        fate = "at least halves" if halved.all() else "does not always halve"
        if (behind := muon.high < 0).any():
            fate = "reverses" if behind.all() else "can reverse"
        each = ", ".join(f"{lead.lead:+.1f} for the {PAIRS[lead.group]} pair" for lead in muon.itertuples())
        yield f"**Another optimiser {fate} that lead.** Under Muon, with both models tuned again, it is {each}."


def _gelu(runs_of: RunsOf) -> Iterator[str]:
    def wins(leads: pd.DataFrame) -> str:
        return f"{(leads.lead > 0).sum()} of {len(leads)} pairs, by {span(leads, 1)} points"

    verdict, _, small = judge(GELU_HELPS, runs_of)[0]
    if len(small):
        start = "The GELU on the values helps." if verdict == "supported" else "Whether the GELU helps is open."
        yield f"**{start}** In our small runs uViT beats xViT, the same model without it, in {wins(small)}."
    ours = pd.concat([runs_of(table, "paper") for table in TOY], ignore_index=True)
    theirs = pd.concat(map(reported, TOY))
    if len(leads := _sound(paired(ours, "uViT", "xViT"))):
        both = ours.merge(leads[["data", "group"]]).merge(theirs, on=["dataset", "group", "model"])
        yield (
            f"Under [the paper's own protocol](notebooks/table2.ipynb) it wins {wins(leads)}, and all our scores are "
            f"within {np.ceil(10 * (both.top1_x - both.top1_y).abs().max()) / 10} points of its Tables 2 and 6."
        )
        if lower := (_sound(paired(ours, "uViT", "xViT", "rank_pre_head")).lead < 0).sum():
            yield f"But uViT's pre-head rank, never the lower one in the paper, is lower in {lower} of those pairs."


def _baselines(runs_of: RunsOf) -> Iterator[str]:
    for lead in _sound(over_the_best_rival(runs_of("controls"))).itertuples():
        fate = "still leads" if lead.low > 0 else "trails" if lead.high < 0 else "has no clear lead"
        yield (
            f"**Against its [best tuned rival](notebooks/controls.ipynb) under AdamW, uViT {fate}.** At the middle "
            f"size that is “{lead.rival}”, and the lead is {lead.lead:+.1f} points (95% interval {lead.low:+.1f} to "
            f"{lead.high:+.1f})."
        )
    if len(text := _sound(paired(runs_of("text"), "uViT", "ViT", "loss"))):
        yield (
            f"On [text](notebooks/text.ipynb), which the paper leaves untried, uViT's block beats the Transformer "
            f"at {(text.lead > 0).sum() or 'none'} of {len(text)} sizes."
        )


def _other_claims(runs_of: RunsOf) -> Iterator[str]:
    maps, weights, transfer = (overall(parts_of(claim), runs_of) for claim in (2, 3, 4))
    yield f"**Its other claims** are, on attention maps, {maps}; on weights, {weights}; on transfer, {transfer}."


def _headline(runs_of: RunsOf) -> Iterator[str]:
    def score(rows: pd.DataFrame) -> str:
        return "failed" if rows.failed.any() else "not run" if rows.top1.isna().any() else f"{rows.top1.mean():.1f}"

    def cell(leads: pd.DataFrame) -> str:
        finished = len(leads) and leads.complete.all()
        return "failed" if leads.failed.any() else f"{leads.lead.item():+.1f}" if finished else "not run"

    runs = runs_of("table5").query("dataset == 'cifar100'")
    adamw = paired(runs, "uViT", "ViT")
    muon = paired(runs_of("muon").query("method == 'Muon'"), "uViT", "ViT")
    claimed = paired(reported("table5").query("dataset == 'imagenet1k'"), "uViT", "ViT").set_index("group").lead
    yield "| Pair | Our data | ViT top-1 | uViT top-1 | Our lead | Under Muon | Lead reported on ImageNet-1k |"
    yield "| --- | --- | ---: | ---: | ---: | ---: | ---: |"
    for lead in best_of_each(adamw).itertuples():
        both, *leads = (rows[(rows.data == lead.data) & (rows.group == lead.group)] for rows in (runs, adamw, muon))
        vit, uvit = score(both[both.model == "ViT"]), score(both[both.model == "uViT"])
        pair = PAIRS[lead.group].capitalize()
        ours = " | ".join(map(cell, leads))
        yield f"| {pair} | {lead.data} | {vit} | {uvit} | {ours} | {claimed[lead.group]:+.2f} |"


def with_results(readme: str, workspace: Workspace) -> str:
    @cache
    def runs_of(experiment: str, budget: str = "laptop") -> pd.DataFrame:
        return collect(experiment, Selection(BUDGETS[budget], workspace)).query("stage == 'final'")

    parts = _gelu, _size, _optimiser, _baselines, _other_claims
    findings = [f"- {words}" for part in parts if (words := " ".join(part(runs_of)))]
    blocks = {"findings": findings, "headline": list(_headline(runs_of))}
    return BLOCK.sub(lambda found: "\n".join(blocks[found[1]]) + "\n", readme)


def update_readme(path: Path, workspace: Workspace) -> None:
    write_atomically(path, with_results(path.read_text("utf-8"), workspace).encode())
