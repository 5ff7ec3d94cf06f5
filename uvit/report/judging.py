"""From a claim's comparisons to its verdict, on each copy of the data."""

from collections.abc import Callable
from typing import NamedTuple

import pandas as pd

from uvit.experiments.presets import BUDGETS
from uvit.report.claims import WEIGHTS, Part
from uvit.report.formats import Table
from uvit.report.leads import best_copies, evidence
from uvit.report.runs import reported
from uvit.report.verdicts import verdict

RunsOf = Callable[[str], pd.DataFrame]  # an experiment's runs


class Judgement(NamedTuple):
    verdict: str
    evidence: str
    leads: pd.DataFrame  # those that count


def judge(part: Part, runs_of: RunsOf) -> list[Judgement]:
    """On the best copy of each data set, and then on the lesser copies that have a verdict of their own."""
    leads = part.compare(pd.concat(map(runs_of, part.experiments), ignore_index=True))
    # A copy that one of the experiments has never seen cannot complete them all.
    groups = [leads.groupby(keys).group.transform("nunique") for keys in (["dataset"], ["dataset", "fingerprint"])]
    leads = leads.assign(complete=leads.complete & (groups[0] == groups[1]))
    best = best_copies(leads)
    lesser = leads.drop(best.index).groupby(["dataset", "fingerprint"], sort=False)
    others = [_judgement(rows, part) for _, rows in lesser]
    return [_judgement(best, part), *(each for each in others if each.verdict != "not run")]


def _judgement(leads: pd.DataFrame, part: Part) -> Judgement:
    leads = leads[~leads.tiny]
    words = []
    if len(sound := leads.query("seeds > 0 and not failed")):
        words.append(f"{evidence(sound)}, on {', '.join(sound.data.unique())}.")
    if failed := leads.failed.sum():
        words.append(f"Left out, since a model failed to train: {failed}.")
    if leads.empty or not leads.complete.all():
        complete = [f"Complete: {leads.complete.sum()} of {len(leads)}."] if words else []
        return Judgement("not run", " ".join(words + complete), sound)
    if "untestable" in leads and leads.untestable.all():
        return Judgement("not testable at this size", "A centred blob segments better than every model.", sound)
    return Judgement(verdict(sound.differences.tolist(), part.ties_support), " ".join(words), sound)


def overall(parts: list[Part], runs_of: RunsOf) -> str:
    """The verdict on a claim, from those on its parts."""
    found = {judge(part, runs_of)[0].verdict for part in parts}
    if len(found) == 1:
        return found.pop()
    if "contradicted" in found:
        return "mixed" if "supported" in found else "partly contradicted"
    return "partly supported" if "supported" in found else "inconclusive"


def _in_the_paper(part: Part) -> str:
    if not part.experiments[0].startswith("table"):
        return "figures only" if part.experiments == WEIGHTS else ""
    return evidence(part.compare(pd.concat(map(reported, part.experiments), ignore_index=True)), seeds=False)


def verdict_table(caption: str, claims: dict[str, list[Part]], runs_of: RunsOf, budget: str) -> Table:
    rows = [
        (claim.partition(".")[0], part.text, _in_the_paper(part), judged.evidence, judged.verdict)
        for claim, parts in claims.items()
        for part in parts
        for judged in judge(part, runs_of)
    ]
    cells = pd.DataFrame(rows, columns=["Claim", "Part", "Reported", "Measured", "Verdict"])
    notes = ["Every number is a difference that the claim expects to be positive."]
    notes += ["† marks data that is not checked against its official release."]
    return Table(f"{caption} {BUDGETS[budget].notice}", cells.loc[:, (cells != "").any()], notes)
