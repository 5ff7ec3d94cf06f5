import json

import pandas as pd
import pytest
from harness import ROOT, code_of, invent, pair_of, run_notebook, runs_of, saved_rows
from scipy import stats

from uvit import report

VIT, UVIT = [30.0, 31.0, 29.5], [33.0, 33.5, 33.0]


@pytest.fixture
def rule():
    """The notebook's cells that define the rule."""
    names = run_notebook("claims", until="report.setup()")
    for cell in code_of("claims"):
        if "def verdict(" in cell or "def judge(" in cell:
            exec(cell, names)
    return names


def margins(pairs):
    cells = {("data", str(pair), seed): each for pair, seeds in enumerate(pairs) for seed, each in enumerate(seeds)}
    return pd.Series(cells).rename_axis(["data", "scale", "seed"])


def judged(rule, **chosen):
    rule["judge"]("claim", "", {"laptop": runs_of(datasets=("cifar100",), **chosen)}, rule["lead"], above=0)
    return rule["judged"]["claim"]["rows"].loc["laptop"]


def test_the_rule(rule):
    for pairs, word in [
        ([[1.9, 2.0, 2.3]], "supported"),
        ([[-1.9, -2.0, -2.3]], "contradicted"),
        ([[1.9, 2.0, 2.3], [4.0, 4.1, 4.2]], "supported"),
        ([[1.9, 2.0, 2.3], [0.2, 1.0, 2.5]], "inconclusive"),
        ([[50.0]], "inconclusive"),
        ([[1.0]] * 5 + [[0.0]], "inconclusive"),
        ([[1.0]] * 6, "supported"),  # p = 2 / 64
        ([[-1.0]] * 8 + [[1.0]], "contradicted"),  # p = 20 / 512
        ([[1.0]] * 7 + [[-1.0]], "inconclusive"),  # p = 18 / 256
    ]:
        assert rule["verdict"](margins(pairs)) == word
    assert rule["verdict"](margins([[1.0]] * 5 + [[0.0]]), ties_agree=True) == "supported"


def test_a_pair_waits_for_its_planned_seeds_and_not_run_means_no_runs(rule):
    assert judged(rule).Verdict == "not run"
    invent(pair_of(VIT, UVIT[:2]), swept=True)
    assert judged(rule).Verdict == "incomplete"
    invent({("uViT", 2): UVIT[2], ("ViT", 9): None})
    assert judged(rule).Verdict == "supported so far" and judged(rule).Evidence.startswith("1 of 3 pairs run")
    assert judged(rule, scales=("small",)).Verdict == "supported"


def test_a_tiny_sample_decides_nothing(rule):
    invent(pair_of(VIT, UVIT), swept=True, data={"train_images": 300, "eval_images": 100})
    assert judged(rule, scales=("small",)).Verdict == "incomplete"


@pytest.mark.parametrize(
    ("uvit", "losses", "word"),
    [
        (UVIT, [4.2, 3.9, 3.7, 3.8, 3.4, 3.5], "supported"),
        (UVIT, [4.606, 4.606, 4.605, 4.605, 4.604, 4.604], "incomplete"),
        ([33.0, None, 33.0], [], "incomplete"),
    ],
    ids=["trained", "flat", "diverged"],
)
def test_a_pair_with_a_run_that_failed_supports_nothing(rule, uvit, losses, word):
    invent(pair_of(VIT, uvit), swept=True, losses={("uViT", 1): losses})
    assert judged(rule, scales=("small",)).Verdict == word


def test_the_best_rival_is_picked_on_the_validation_split(drawn, capsys):
    for model in runs_of("controls").model.unique():
        validation, finals = {"uViT": (40, UVIT), "ViT, FFN ratio 1": (25, VIT)}.get(model, (20, [50.0, 50.0, 50.1]))
        for lr, top1 in {2e-3: validation - 1, 4e-3: validation, 8e-3: validation - 1}.items():
            invent({(model, 0): top1}, "controls", lr=lr, holdout=0.1, scales=())
        invent({(model, seed): top1 for seed, top1 in enumerate(finals)}, "controls", lr=4e-3, scales=())
    run_notebook("controls", until="best rival")
    assert (
        "best rival is ViT, FFN ratio 1. uViT's lead is +3.00 (95% interval +1.76 to +4.24)" in capsys.readouterr().out
    )


def test_the_verdicts_follow_from_the_files(drawn, monkeypatch):
    monkeypatch.setenv("UVIT_RESULTS_DIR", str(ROOT / "results"))
    names = run_notebook("claims")
    scores = {}
    for path in ROOT.glob("results/records/train-*.json"):
        record = json.loads(path.read_bytes())
        model, recipe = record["job"]["model"], record["job"]["recipe"]
        if model["pre_logits"] and model["arch"] != "vit" and recipe["epochs"] == 200 and "optimizer" not in recipe:
            shape = f"{model['depth']}x{model['num_heads']}x{model['embed_dim']}"
            if record["job"]["seed"] == 0:
                scores[record["job"]["dataset"], shape, model["arch"]] = record["metrics"]["top1"]
    printed = pd.read_csv(ROOT / "results/reported.csv").query("metric == 'top1' and table in (2, 6)")
    printed = {(row.dataset, row.depth_heads_dim, row.model.lower()): row.value for row in printed.itertuples()}
    points = {tuple(point) for line in next(iter(drawn)).axes[0].lines[:2] for point in line.get_xydata()}
    assert points == {(printed[key], top1) for key, top1 in scores.items()}

    leads = [top1 - scores[data, shape, "xvit"] for (data, shape, arch), top1 in scores.items() if arch == "uvit"]
    paper, laptop = ({row["Claim"][:2]: row for row in saved_rows(name)} for name in ("claims_paper", "claims"))
    assert paper["1a"]["Measured"].startswith(f"{len(leads)} of 12 pairs run")
    assert paper["1a"]["Measured"].endswith(f"{min(leads):+.2f} to {max(leads):+.2f}")
    assert paper["4a"]["Reported"].startswith("11 agree, 1 disagrees") and paper["4a"]["Verdict"] == "not run"
    assert paper["5b"]["Reported"].endswith(f"{(77.18 - 77.33) - (67.11 - 53.64):+.2f}")
    assert paper["2."]["Reported"].endswith(f"{0.538 - 0.629:+.3f} to -0.031"), "the paper has uViT behind"
    assert [row["Budget"] for row in saved_rows("verdicts")][:4] == ["paper"] * 3 + ["laptop"]

    runs = report.runs("table5").query("dataset == 'cifar100'").set_index(["scale", "model"]).top1
    small, large = (runs[size]["uViT"].to_numpy() - runs[size]["ViT"].to_numpy() for size in ("small", "large"))
    low, high = stats.ttest_rel(large, small).confidence_interval()
    assert f"(95% interval {low:+.2f} to {high:+.2f})" in laptop["5b"]["Measured"]
    assert {row["Question"][:7]: row["Answer"] for row in saved_rows("questions")}["On text"] == "no"

    toy = pd.DataFrame({"model": ["uViT", "xViT"] * 3, "seed": [0, 0, 1, 1, 2, 2], "rank": [33, 30, 31, 30, 28, 30]})
    toy = toy.assign(data="a", scale="6x4x128", planned=True, tiny=False, rank_pre_head=toy["rank"] / 128)
    assert names["rank_lead"](toy, "rank_pre_head").tolist() == [3, 0, -2], "one singular value is a tie"
