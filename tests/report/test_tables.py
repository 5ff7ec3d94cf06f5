import csv
import io
import json
import shutil
import subprocess
from html.parser import HTMLParser

import pandas as pd
import pytest
from harness import ROOT, asked, invent, pair_of, put, runs_of
from scipy import stats

from uvit.report import Study, Table, finding, lead_against_size, learning_curves, results_table, weight_densities
from uvit.report.style import finish, panels, render

AWKWARD = r"=my_set & 50% $x$ <b>#1<b> \input{a}, [é] ~^--"
SCORES = pair_of([30.0, 31.0, 29.5], [33.0, 33.5, 33.0])


def table(runs, **options):
    return results_table("", runs, ["top1"], "ViT", **options)


def rows_of(runs, **options):
    return list(csv.DictReader(io.StringIO(table(runs, **options).csv())))


def test_means_spread_and_the_paired_interval():
    invent(SCORES)
    vit, uvit, *others = rows_of(runs_of())
    low, high = stats.ttest_rel([33, 33.5, 33], [30, 31, 29.5]).confidence_interval()
    assert (vit["Top-1"], vit["Top-1 SD"], vit["Seeds"], vit["Epochs"]) == ("30.17", "0.76", "3", "20")
    assert (uvit["Lead over ViT"], uvit["95% low"], uvit["95% high"]) == ("+3.00", f"{low:+.2f}", f"{high:+.2f}")
    assert {row["Top-1"] for row in others} == {"not run"}
    assert "100,000 training and 10,000 evaluation images (Parquet), not checked" in table(runs_of()).notes[0]
    assert f"is +3.00, 95% interval {low:+.2f} to {high:+.2f}, 3 seeds." in finding(runs_of(), "uViT", "ViT")


def test_copies_of_the_data_are_never_paired_and_no_seed_is_dropped():
    invent({("uViT", 0): 40.0}, copy="b", data={"train_images": 600})
    invent({("ViT", 0): 30.0, ("ViT", 1): None, ("ViT", 5): 32.0})
    rows = [row for row in rows_of(runs_of()) if row["Top-1"] != "not run"]
    assert [(row["Data"], row["Top-1"], row["Seeds"], row["Failed"]) for row in rows] == [
        ("CIFAR-100†", "31.00", "3", "1"),
        ("CIFAR-100† (tiny sample)", "40.00", "1", ""),
    ]
    assert "Lead over ViT" not in rows[0]


def test_a_rate_chosen_on_one_copy_is_not_applied_to_another():
    for lr, top1 in {2e-3: 1, 4e-3: 2, 8e-3: 3, 1.6e-2: 2}.items():
        invent(pair_of([top1], [top1]), lr=lr, holdout=0.1)
    for copy in "ab":
        invent(pair_of([20.0], [21.0]), lr=4e-3, copy=copy)
        invent(pair_of([30.0], [31.0]), lr=8e-3, copy=copy)
    rows = [row for row in rows_of(runs_of(scales=("small",))) if row["Model"] == "ViT" and row["Seeds"] == "1"]
    assert [(row["Data"], row["Learning rate"], row["Rate from"], row["Top-1"]) for row in rows] == [
        ("CIFAR-100† aaaaaaaa", "0.008", "sweep", "30.00"),
        ("CIFAR-100† bbbbbbbb", "0.004", "preset", "20.00"),
    ]


def test_single_runs_stand_in_until_there_is_a_sweep():
    invent(SCORES)
    vit, uvit = rows_of(runs_of(scales=("small",), datasets=("cifar100",)))
    single = [asked(budget="laptop", scale="small", arch=arch).recipe.lr for arch in ("vit", "uvit")]
    assert [(float(row["Learning rate"]), row["Rate from"], row["Seeds"]) for row in (vit, uvit)] == [
        (rate, "preset", "3") for rate in single
    ]


def test_a_copy_that_has_only_a_sweep_is_not_given_the_validation_splits_size():
    invent(pair_of([1.0], []), lr=4e-3, holdout=0.1, data={"train_images": 45_000, "eval_images": 5_000})
    assert table(runs_of()).notes[0].startswith("CIFAR-100†: 50,000 training images (Parquet)")


def test_a_table_names_what_was_not_trained_in_fp32():
    runs = runs_of("readings", "paper", ROOT / "results")
    halves = [run for run in runs.itertuples() if run.record and run.record.run["precision"] == "bf16"]
    (note,) = [note for note in results_table("", runs, ["top1"], "xViT").notes if note.startswith("Trained in bf16")]
    assert halves and all(f"{run.model} {run.shape} on {run.data}" in note for run in halves)
    assert note.count(" on ") == len(halves) < runs.record.count()


def test_reported_and_measured_stand_apart():
    invent(SCORES)
    invent({("ViT", 0): 12.0}, budget="paper", datasets=("imagenet1k",))
    rows = rows_of(runs_of(budget="paper"), beside_paper=True)[:2]
    assert [(row["Model"], row["Top-1 reported"], row["Top-1 measured"]) for row in rows] == [
        ("ViT-S", "53.64", "12.00"),
        ("uViT-S", "67.11", "not run"),
    ]


def test_a_users_name_stays_text():
    invent(SCORES, datasets=(AWKWARD,), data={"classes": 10})
    runs, pieces, parser = runs_of(datasets=(AWKWARD,)), [], HTMLParser()
    parser.handle_data = pieces.append
    parser.feed(table(runs)._repr_html_())
    assert AWKWARD in pieces and rows_of(runs)[0]["Data"] == f"'{AWKWARD}"
    for kind in ("pdf", "png"):
        assert render(lead_against_size(runs), kind) == render(lead_against_size(runs), kind)


def test_the_two_models_of_a_pair_stand_at_one_size():
    invent(SCORES)
    vit, uvit = lead_against_size(runs_of(scales=("small",))).axes[0].lines
    assert list(vit.get_xdata()) == list(uvit.get_xdata())


def test_an_empty_panel_leaves_its_neighbour_a_scale():
    _, ((full,), (empty,)) = panels(2, 1, 4, "", "", sharey="col")
    full.semilogy([1, 1000])
    finish(empty)
    assert full.get_yscale() == "log" and {10, 100} <= set(full.get_yticks())
    assert full.get_yticklabels() and not empty.get_yticklabels()


def test_every_panel_with_scores_has_both_scales_when_others_are_not_run():
    runs = runs_of("table4", results=ROOT / "results")
    runs.loc[(runs.method == "probe") | (runs.model == "uViT"), ["status", "top1"]] = "not run", None
    (drawn,) = (axes for axes in lead_against_size(runs[runs.data == runs.data.iloc[0]]).axes if axes.has_data())
    assert drawn.get_yticklabels() and drawn.get_xticklabels()


def test_curves_are_the_records_and_pass_over_a_tiny_sample():
    runs = runs_of("table6", results=ROOT / "results")
    first = runs[(runs.status == "done") & ~runs.tiny].iloc[0]
    history = json.loads((ROOT / f"results/records/{first.record.name}.json").read_text())["history"]
    xvit, uvit = learning_curves(runs).axes[0].lines
    assert list(xvit.get_ydata()) == [epoch["loss"] for epoch in history] and uvit.get_label() == "uViT 6x4x128"


def test_a_title_marks_the_model_that_was_not_run(tmp_path):
    shutil.copytree(ROOT / "results/records", tmp_path / "results/records", ignore=shutil.ignore_patterns("*-vit-*"))
    first, second = weight_densities(Study({}).pair("figure3")).get_suptitle().split(" and ", 1)
    assert first.endswith("(not run)") and second.startswith("uViT") and "not run" not in second


def test_a_finding_counts_one_singular_value_as_a_tie():
    invent(pair_of([1], [1], ("xViT", "uViT")), "table2", datasets=())
    runs = runs_of("table2")
    extra = dict(zip(runs.index[runs.model == "uViT"], (3, 2, 1, 0, -1, -2), strict=True))
    runs["rank_pre_head"] = [(30 + extra.get(run.Index, 0)) / run.job.model.embed_dim for run in runs.itertuples()]
    assert "ahead of xViT in 2 of 6 comparisons, and tied in 3. Its lead is -2 to +3" in finding(
        runs, "uViT", "xViT", "rank_pre_head"
    )


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex and pdftotext")
def test_the_latex_compiles(tmp_path):
    awkward = Table("", pd.DataFrame({"Data": ["a", "[b] *", AWKWARD]})).latex()
    tables = [awkward, *(path.read_text() for path in sorted(ROOT.glob("paper_figures/*.tex")))]
    body = "\\clearpage\n".join(tables)
    put(
        tmp_path / "all.tex",
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}",
    )
    subprocess.run(["pdflatex", "-halt-on-error", "all.tex"], cwd=tmp_path, check=True, capture_output=True)
    text = " ".join(subprocess.check_output(["pdftotext", "all.pdf", "-"], cwd=tmp_path, text=True).split())
    assert r"& 50% $x$ <b>#1<b> \input{a}," in text and "[b] *" in text
