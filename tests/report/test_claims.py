from functools import partial

import pytest
from harness import ROOT, invent, pair_of, runs_of
from scipy import stats

from uvit.report.claims import CLAIMS, QUESTIONS
from uvit.report.judging import judge, verdict_table
from uvit.report.readme import with_results
from uvit.report.verdicts import verdict
from uvit.runs.workspace import Workspace

(ACCURACY, *_), (MASKS,), _, _, (SMALLEST, SHRINKS, *_) = CLAIMS.values()
BEST_RIVAL, MUON, MUON_ELSEWHERE, _ = QUESTIONS["Planned"]
VIT, UVIT = [30.0, 31.0, 29.5], [33.0, 33.5, 33.0]


def verdicts(part, **options):
    return [each.verdict for each in judge(part, partial(runs_of, **options))]


@pytest.mark.parametrize(
    ("comparisons", "word"),
    [
        ([[1.9, 2.0, 2.3]], "supported"),
        ([[-1.9, -2.0, -2.3]], "contradicted"),
        ([[1.9, 2.0, 2.3], [4.0, 4.1, 4.2]], "supported"),
        ([[1.9, 2.0, 2.3], [0.2, 1.0, 2.5]], "inconclusive"),
        ([[50.0]], "inconclusive"),
        ([[1.0]] * 5 + [[0.0]], "inconclusive"),
        ([], "inconclusive"),
    ],
)
def test_the_rule(comparisons, word):
    assert verdict(comparisons) == word


def test_the_sign_test_is_scipys():
    for wins in range(2, 14):
        for losses in range(wins):
            decided = stats.binomtest(wins, wins + losses).pvalue < 0.05
            assert verdict([[1.0]] * wins + [[-1.0]] * losses) == ("supported" if decided else "inconclusive")


def test_a_claim_waits_for_every_planned_seed_and_more_evidence_never_erases_it():
    invent(pair_of(VIT, UVIT), copy="c", data={"train_images": 600})
    invent(pair_of(VIT, UVIT[:2]), data={"layout": "JPEG Parquet"})
    assert verdicts(SMALLEST) == ["not run"]
    invent({("uViT", 2): UVIT[2]}, data={"layout": "JPEG Parquet"})
    assert verdicts(SMALLEST) == ["supported"]
    invent({("ViT", 0): 50.0, ("ViT", 9): None}, copy="b", data={"official": True})
    invent({("ViT", 9): None}, data={"layout": "JPEG Parquet"})
    assert verdicts(SMALLEST) == ["supported"]
    invent(pair_of([50.0, 50.0, 50.1], UVIT), copy="b", data={"official": True})
    assert verdicts(SMALLEST) == ["contradicted", "supported"]


def test_all_24_official_runs_give_a_verdict_beside_a_pair_on_another_copy():
    scores = pair_of([70.0], [75.0], ("xViT", "uViT"))
    invent({("xViT", 0): 60.0}, "table2", "paper", "b", datasets=("cifar10",))
    for table in ("table2", "table6"):
        invent(scores, table, "paper", data={"official": True}, datasets=())
    (judged,) = judge(ACCURACY, partial(runs_of, budget="paper"))
    assert (judged.verdict, len(judged.leads)) == ("supported", 12)


@pytest.mark.parametrize(
    ("uvit", "losses", "word"),
    [
        ([30.0, 31.1, 29.5], [4.2, 3.9, 3.7, 3.8, 3.4, 3.5], "supported"),
        ([10.0, 11.1, 9.5], [4.2, 4.0, 4.1, 4.2, 4.0, 3.9], "inconclusive"),
        ([1.0, 2.1, 0.5], [4.606, 4.606, 4.605, 4.605, 4.604, 4.604], "inconclusive"),
        ([30.0, None, 29.5], [], "inconclusive"),
    ],
    ids=["trained", "stalled", "flat", "diverged"],
)
def test_a_run_that_failed_to_train_supports_nothing(uvit, losses, word):
    invent(pair_of(VIT, UVIT))
    invent(pair_of(VIT, uvit), scales=("large",), losses={("uViT", 1): losses})
    assert (verdicts(SMALLEST), verdicts(SHRINKS)) == (["supported"], [word])


def test_what_builds_on_a_failed_run_has_failed_too():
    runs, trainings = runs_of("table4", results=ROOT / "results"), runs_of(results=ROOT / "results")
    failed = {record.id for record in trainings.record[trainings.failed]}
    assert all(run.failed == (run.job.parent.id in failed) for run in runs.itertuples() if run.record)


def test_masks_are_not_testable_while_a_blob_beats_every_model():
    runs = runs_of("table3", results=ROOT / "results")
    for blob, untestable in ((1.0, True), (0.0, False)):
        changed = runs.assign(miou=runs.miou.mask(runs.model == "Centred blob", blob))
        assert (
            judge(MASKS, lambda _, changed=changed: changed)[0].verdict == "not testable at this size"
        ) == untestable


def tune(model, validation, finals, experiment="controls"):
    for lr, top1 in {2e-3: validation - 1, 4e-3: validation, 8e-3: validation - 1}.items():
        invent({(model, 0): top1}, experiment, lr=lr, holdout=0.1, scales=())
    invent({(model, seed): top1 for seed, top1 in enumerate(finals)}, experiment, lr=4e-3, scales=())


def test_the_best_rival_is_picked_on_the_validation_split_once_all_are_tuned():
    tune("uViT", 40, UVIT)
    for model in ("ViT", "ViT, FFN ratio 2", "xViT", "ViT, GELU on values"):
        tune(model, 20, [50.0, 50.0, 50.1])
    tune("ViT, FFN ratio 1", 25, VIT)
    assert verdicts(BEST_RIVAL) == ["not run"]
    tune("uViT, GELU after mixing", 20, VIT)
    (judged,) = judge(BEST_RIVAL, runs_of)
    assert (judged.verdict, judged.leads.rival.item(), judged.leads.lead.item()) == ("supported", "ViT, FFN ratio 1", 3)
    readme = with_results((ROOT / "README.md").read_text(), Workspace())
    assert "uViT still leads" in readme and "+3.0 points (95% interval +1.8 to +4.2)" in readme


def under_muon(lead, scale, copy="a"):
    invent(pair_of([40.0] * 3, [40 + lead] * 3), "muon", copy=copy, method="Muon", scales=(scale,))


@pytest.mark.parametrize(("lead", "word"), [(0.2, "supported"), (1.5, "inconclusive"), (2.8, "contradicted")])
def test_muon_must_take_away_half_the_lead(lead, word):
    invent(pair_of(VIT, UVIT), scales=("base",))
    assert verdicts(MUON) == ["not run"]
    under_muon(0, "base", copy="b")
    assert verdicts(MUON) == ["not run"], "those runs are on another copy"
    under_muon(lead, "base")
    assert (verdicts(MUON), verdicts(MUON_ELSEWHERE)) == ([word], ["not run"])


@pytest.mark.parametrize(
    ("small", "large", "word", "fate"),
    [
        (-0.5, -1.0, "supported", "reverses"),
        (-0.5, 9.0, "inconclusive", "can reverse"),
        (0.5, 4.0, "supported", "at least halves"),
        (0.5, 9.0, "inconclusive", "does not always halve"),
    ],
)
def test_under_muon_each_pair_is_held_to_its_own_lead(small, large, word, fate):
    invent(pair_of(VIT, UVIT))
    invent(pair_of(VIT, [40.0, 41.1, 39.4]), scales=("large",))
    under_muon(small, "small")
    assert verdicts(MUON_ELSEWHERE) == ["not run"]
    under_muon(large, "large")
    (judged,) = judge(MUON_ELSEWHERE, runs_of)
    assert (judged.verdict, judged.leads.lead.tolist()) == (word, pytest.approx([3 / 2 - small, 10 / 2 - large]))
    readme = with_results((ROOT / "README.md").read_text(), Workspace())
    assert f"optimiser {fate} that" in readme
    assert f"{small:+.1f} for the smallest pair, {large:+.1f} for the largest" in readme
    assert f"| +3.0 | {small:+.1f} | +13.47 |" in readme and f"| +10.0 | {large:+.1f} | -0.15 |" in readme


def test_the_readme_gives_the_largest_gap_to_table_2():
    invent({("xViT", 0): 78.0, ("uViT", 0): 83.0}, "table2", "paper", scales=(), datasets=("cifar10",))
    readme = with_results((ROOT / "README.md").read_text(), Workspace())
    assert "wins 3 of 3 pairs, by +5.0 points" in readme and f"within {85.60 - 83:.1f} points" in readme


def test_the_papers_own_numbers_are_read_as_it_states_them():
    cells = verdict_table("", CLAIMS, runs_of, "laptop").cells.set_index("Part")
    assert cells.Reported["It wins linear probes (points)"].startswith("11 for, 1 against")
    assert cells.Reported["It leads at the smallest size (points)"] == f"{67.11 - 53.64:+.2f}"
    assert set(cells.Verdict) == {"not run"}


def test_the_readme_follows_from_the_records():
    readme = (ROOT / "README.md").read_text()
    assert with_results(readme, Workspace(results_dir=ROOT / "results")) == readme
    invent(pair_of(UVIT, VIT))
    invent(pair_of(VIT, [None] * 3), scales=("large",))
    changed = with_results(readme, Workspace())
    assert "do not always beat" in changed and "| 33.2 | 30.2 | -3.0 | not run |" in changed
    assert "| 30.2 | failed | failed |" in changed
