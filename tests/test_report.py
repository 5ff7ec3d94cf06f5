import csv
import io
import json
import shutil
import subprocess
from html.parser import HTMLParser

import nbformat
import pandas as pd
import pytest
from harness import ROOT, finish, put, start
from scipy import stats

from uvit import locations
from uvit.errors import UvitError
from uvit.jobs.records import Record, Results
from uvit.paper.budgets import BUDGETS
from uvit.paper.experiments import Selection, entries
from uvit.paper.verdicts import rank_difference, verdict
from uvit.report.claims import CLAIMS, claims_table, judge
from uvit.report.formats import Table
from uvit.report.headline import BLOCK, headline
from uvit.report.model_plots import layer_profiles, weight_densities
from uvit.report.reproduce import NOTEBOOKS
from uvit.report.runs import collect
from uvit.report.study import Study
from uvit.report.style import render
from uvit.report.tables import budget_table, findings, paper_table
from uvit.report.training_plots import lead_against_size, learning_curves

AWKWARD = r"=my_set & 50% $x$ <b>#1</b> \input{a}, [é] ~^--"
SMALL = {("ViT", 0): 30.0, ("ViT", 1): 31.0, ("ViT", 2): 29.5, ("uViT", 0): 33.0, ("uViT", 1): 33.5, ("uViT", 2): 33.0}


def invent(folder, scores, budget="laptop", dataset="cifar100", copy="a", images=50_000, losses=None, halves=None):
    """Made-up records of Table 5's smallest pair. None is a diverged run."""
    results = Results(folder)
    chosen = Selection(BUDGETS[budget], results, ("small",), (dataset,), tuple({seed for _, seed in scores}))
    data = {"name": dataset, "fingerprint": copy * 64, "layout": "Parquet", "official": False, "classes": 100}
    for entry in entries("table5", chosen):
        if (key := (entry.model, entry.job.seed)) in scores:
            outcome = {"metrics": {"top1": scores[key]}} if scores[key] else {"metrics": {}, "status": "diverged"}
            outcome["history"] = [{"loss": loss} for loss in (losses or {}).get(key, ())]
            facts = data | {"train_images": images, "eval_images": 10_000}
            name = results.free_name(entry.job, copy * 8)
            run = {"finished": name, "precision": (halves or {}).get(key, "fp32")}
            job = {"id": entry.job.id, "job": entry.job.description(), "run": run}
            results.write(Record(name=name, data=facts, **job, **outcome), published=False)
    return collect("table5", Selection(BUDGETS[budget], results, datasets=(dataset,)))


def rows_of(table):
    return list(csv.DictReader(io.StringIO(table.csv())))


def test_means_spread_and_the_paired_interval(tmp_path):
    table = budget_table("", invent(tmp_path, SMALL), ["top1"], "ViT")
    vit, uvit, *others = rows_of(table)
    low, high = stats.ttest_rel([33, 33.5, 33], [30, 31, 29.5]).confidence_interval()
    assert (vit["Top-1"], vit["Top-1 SD"], vit["Seeds"], vit["Epochs"]) == ("30.17", "0.76", "3", "20")
    assert (uvit["Model"], uvit["Lead over ViT"], uvit["95% interval"]) == (
        "uViT",
        "+3.00",
        f"[{low:+.2f}, {high:+.2f}]",
    )
    assert {row["Top-1"] for row in others} == {"not run"}
    assert "50,000 training and 10,000 evaluation images, not the official copy" in table.notes[0]


def test_copies_of_the_data_are_never_paired_and_no_seed_is_dropped(tmp_path):
    invent(tmp_path, {("ViT", 0): 30.0, ("ViT", 1): None, ("ViT", 5): 32.0})
    runs = invent(tmp_path, {("uViT", 0): 40.0}, copy="b", images=600)
    rows = [row for row in rows_of(budget_table("", runs, ["top1"], "ViT")) if row["Top-1"] != "not run"]
    assert [(row["Data"], row["Top-1"]) for row in rows] == [
        ("CIFAR-100† aaaaaaaa", "31.00 (1 diverged)"),
        ("CIFAR-100† (tiny sample) bbbbbbbb", "40.00"),
    ]
    assert "Lead over ViT" not in rows[0]


@pytest.mark.parametrize(
    ("scores", "halves", "said"),
    [
        ({}, {}, []),
        (SMALL, {}, []),
        (SMALL, {("uViT", 0): "bf16", ("uViT", 1): "bf16"}, ["Trained in bf16: uViT 6x4x40 on CIFAR-100†."]),
    ],
)
def test_a_table_names_what_was_not_trained_in_fp32(tmp_path, scores, halves, said):
    table = budget_table("", invent(tmp_path, scores, halves=halves), ["top1"], "ViT")
    assert [note for note in table.notes if note.startswith("Trained in")] == said


def test_reported_and_measured_stand_apart(tmp_path):
    invent(tmp_path, SMALL)
    runs = invent(tmp_path, {("ViT", 0): 12.0}, "paper", "imagenet1k")
    rows = rows_of(paper_table("", runs, ["top1"], "ViT"))[:2]
    assert [(row["Model"], row["Top-1 reported"], row["Top-1 measured"]) for row in rows] == [
        ("ViT-S", "53.64", "12.00"),
        ("uViT-S", "67.11", "not run"),
    ]


def test_a_users_name_stays_text(tmp_path):
    runs, pieces = invent(tmp_path, SMALL, dataset=AWKWARD), []
    table, parser = budget_table("", runs, ["top1"], "ViT"), HTMLParser()
    parser.handle_data = pieces.append
    parser.feed(table._repr_html_())
    assert AWKWARD in pieces and rows_of(table)[0]["Data"] == f"'{AWKWARD}"
    for kind in ("pdf", "png"):
        assert render(lead_against_size(runs), kind) == render(lead_against_size(runs), kind)


@pytest.mark.parametrize(
    ("datasets", "shown"), [(("svhn", "stl10"), "stl10"), (("svhn",), "svhn"), (("not_run", "svhn"), "svhn")]
)
def test_curves_show_a_tiny_sample_only_for_want_of_more(datasets, shown):
    runs = collect("table6", Selection(BUDGETS["laptop"], Results(ROOT / "results"), datasets=datasets))
    (file,) = ROOT.glob(f"results/records/train-xvit-6x4x128-{shown}-s0-*.json")
    losses = [epoch["loss"] for epoch in json.loads(file.read_text())["history"]]
    xvit, uvit = learning_curves(runs).axes[0].lines
    assert list(xvit.get_ydata()) == losses and uvit.get_label() == "uViT 6x4x128"


def test_layer_profiles_show_the_whole_scale_and_uniform_attention():
    figure = layer_profiles(Study(budget="laptop", results_dir=ROOT / "results").pair("layers"))
    assert [low <= 0 and high >= 1 for low, high in (axes.get_ylim() for axes in figure.axes)] == [True] * 4
    (uniform,) = (line for line in figure.axes[0].lines if "Uniform" in line.get_label())
    assert list(uniform.get_ydata()) == [1 / 17] * 2  # 16 patches of 8 px, and [CLS]


def test_a_figure_says_how_many_images_were_measured_and_describes_its_data_once():
    study = Study(budget="laptop", results_dir=ROOT / "results")
    figure = layer_profiles(study.pair("layers"))
    assert figure.get_suptitle() == "xViT 6x4x128 and uViT 6x4x128, on 256 evaluation images"
    assert figure.get_supxlabel().count("CIFAR-10") == 1
    assert all("models trained on CIFAR-100" in about for about in study.runs("table4").about)


@pytest.mark.parametrize(
    ("experiment", "draw", "missing"), [("layers", layer_profiles, "xvit"), ("figure3", weight_densities, "vit")]
)
def test_a_title_marks_the_model_that_was_not_run(tmp_path, experiment, draw, missing):
    shutil.copytree(ROOT / "results/records", tmp_path / "records", ignore=shutil.ignore_patterns(f"*-{missing}-*"))
    first, second = draw(Study(budget="laptop", results_dir=tmp_path).pair(experiment)).get_suptitle().split(" and ")
    assert first.endswith("(not run)") and second.startswith("uViT") and "not run" not in second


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
    text = subprocess.check_output(["pdftotext", "all.pdf", "-"], cwd=tmp_path, text=True)
    assert r"& 50% $x$ <b>#1</b> \input{a}," in text and "[b] *" in text


@pytest.mark.parametrize(
    ("comparisons", "word"),
    [
        ([[1.9, 2.0, 2.3]], "supported"),
        ([[-1.9, -2.0, -2.3]], "contradicted"),
        ([[0.2, 1.0, 2.5]], "inconclusive"),
        ([[50.0]], "inconclusive"),
        ([[1.0]] * 6, "supported"),
        ([[1.0]] * 5 + [[0.0]], "inconclusive"),
        ([[1.0]] * 9 + [[]], "not run"),
    ],
)
def test_the_rule_for_verdicts(comparisons, word):
    assert verdict(comparisons)[0] == word


def test_one_singular_value_is_a_tie():
    assert [rank_difference(ours, 0.375, 128) for ours in (0.383, 0.367, 0.391)] == [0, 0, 2]


def test_a_finding_counts_one_singular_value_as_a_tie():
    runs = Study(budget="laptop", results_dir=ROOT / "results").runs("table2")
    extra = dict(zip(runs.index[runs.model == "uViT"], (3, 2, 1, 0, -1, -2), strict=True))
    runs["rank_pre_head"] = [(30 + extra.get(run.Index, 0)) / run.job.model.embed_dim for run in runs.itertuples()]
    assert "ahead of xViT in 2, and tied in 3, of the 6" in findings(runs, "rank_pre_head", "uViT", "xViT")


def test_a_claim_waits_for_every_planned_seed(tmp_path):
    (claim,) = [claim for claim in CLAIMS if "main data set" in claim.text]
    two_seeds = invent(tmp_path / "two", {k: v for k, v in SMALL.items() if k[1] < 2})
    assert judge(claim, two_seeds) == ("0 of 1 comparisons complete; +2.75 so far", "not run")
    assert judge(claim, invent(tmp_path / "all", SMALL))[1] == "supported"
    assert judge(claim, invent(tmp_path / "tiny", SMALL, images=600))[1] == "not run"


def test_a_stalled_run_counts_and_is_marked_wherever_it_shows(tmp_path):
    losses = {("ViT", 0): [4.2, 3.9, 3.7, 3.8, 3.4, 3.5], ("uViT", 1): [4.2, 4.0, 4.1, 4.2, 4.0, 3.9]}
    runs = invent(tmp_path, SMALL, losses=losses)
    table = budget_table("", runs, ["top1"], "ViT")
    assert [(row["Stalled"], row["Lead over ViT"]) for row in rows_of(table)[:2]] == [("", ""), ("1", "+3.00")]
    assert "failure to train" in table.notes[-1] and "stalled in 1 of" in findings(runs, "top1", "uViT", "ViT")
    (claim,) = [claim for claim in CLAIMS if "main data set" in claim.text]
    assert judge(claim, runs)[1] == "supported (stalled runs)"
    assert judge(claim, runs.assign(stalled=runs.group == "large"))[1] == "supported"
    assert "3 seeds; **uViT stalled** |" in headline(Results(tmp_path))


def test_a_finding_names_its_seeds(tmp_path):
    runs = invent(tmp_path / "all", SMALL)
    sentence = findings(runs, "top1", "uViT", "ViT")
    assert sentence.endswith("1 of the 1 comparisons run (3 planned), with 3 seeds each. Its lead is +3.00.")
    low, high = stats.ttest_1samp([3, 2.5, 3.5], 0).confidence_interval()
    for rows, ending in ((runs, f"[{low:+.2f}, {high:+.2f}], from 3 seeds."), (runs[runs.seed == 0], "one seed.")):
        assert findings(rows[rows.group == "small"], "top1", "uViT", "ViT").endswith(ending)


def test_the_papers_own_numbers_are_read_as_it_states_them():
    cells = claims_table(Study().runs, "laptop").cells.set_index("Claim")
    assert cells.Reported["4. It wins linear probes (points)"].startswith("11 for, 1 against")
    assert cells.Reported["5. It leads at the smallest size, on the main data set (points)"] == f"{67.11 - 53.64:+.2f}"
    assert set(cells["Verdict,\nlaptop budget"]) == {"not run"}


def test_parameters_arrive_as_text():
    study = Study(budget="laptop", seeds="0, 2", scale="small,large", datasets=["svhn"], train="false", layers=3)
    chosen = study.chosen
    assert (chosen.seeds, chosen.scales, chosen.datasets) == ((0, 2), ("small", "large"), ("svhn",))
    assert (study.trains, study.layers) == (False, (3,))


@pytest.mark.parametrize(
    ("given", "valid"),
    [
        ({"budget": "laptp"}, "demo, laptop, paper"),
        ({"scale": "huge"}, "small, base, large"),
        ({"datasets": "cifar11"}, "cifar10, cifar100"),
        ({"seeds": "one"}, "whole numbers"),
        ({"train": "maybe"}, "true, yes"),
    ],
)
def test_a_bad_value_names_the_valid_ones(given, valid):
    with pytest.raises(UvitError, match=valid):
        Study(**given)


def test_only_the_defaults_reach_the_committed_figures(monkeypatch):
    for name in ("UVIT_FIGURES_DIR", "UVIT_RESULTS_DIR"):
        monkeypatch.delenv(name)
    assert Study(budget="laptop", scale=None, train=False).folder == locations.home() / "paper_figures"
    for given in ({"budget": "demo"}, {"scale": "base"}, {"seeds": 0}, {"train": True}):
        assert Study(**given).folder == locations.home() / "paper_figures/local"


def papermill(tmp_path, *arguments, expected=0):
    return finish(
        start("-m", "papermill", "notebooks/table5.ipynb", tmp_path / "out.ipynb", *arguments, cwd=ROOT), expected
    )


def test_papermill_as_typed_trains_nothing_and_prints_the_commands(tmp_path):
    papermill(tmp_path, "-p", "scale", "base")
    assert {row["Shape"] for row in csv.DictReader((tmp_path / "figures/table5.csv").open())} == {
        "12x12x768",
        "12x16x1280",
    }
    assert "uvit/pretrain.py --budget paper --arch uvit --scale base" in (tmp_path / "out.ipynb").read_text()
    assert not (tmp_path / "results").exists()


def test_a_misspelt_parameter_fails(tmp_path):
    assert "no parameter 'scael'; the valid ones are budget, scale" in papermill(
        tmp_path, "-p", "scael", "base", expected=1
    )


def test_a_failing_notebook_fails_the_report_which_is_still_written(tmp_path):
    invent(tmp_path / "results", SMALL)
    next((tmp_path / "results/local").iterdir()).write_text("{")
    output = finish(start("-m", "uvit.cli", "reproduce", "table1", "table5", "--report-dir", tmp_path), 1)
    assert "table5 failed" in output and "is not a whole record" in (tmp_path / "index.html").read_text()
    assert 'href="table5.html"' in (tmp_path / "table1.html").read_text()


@pytest.mark.parametrize(
    ("scores", "cell"),
    [
        ({}, "not run"),
        ({("uViT", 0): 33.0, ("uViT", 1): 34.0}, "CIFAR-100†: 33.50, not run; no lead yet"),
        ({("ViT", 0): 30.0}, "CIFAR-100†: not run, 30.00; no lead yet"),
        ({("uViT", 0): 33.0, ("ViT", 1): 30.0}, "CIFAR-100†: 33.00, 30.00; no lead yet"),
        ({("uViT", 0): 33.0, ("ViT", 0): 30.0}, "CIFAR-100†: 33.00, 30.00; **+3.00**, one seed"),
    ],
)
def test_the_headline_shows_a_model_whose_partner_has_not_run(tmp_path, scores, cell):
    invent(tmp_path, scores)
    assert headline(Results(tmp_path)).splitlines()[2].endswith(f"| not run | {cell} |")


def test_the_readme_headline_follows_from_the_records():
    assert BLOCK.search((ROOT / "README.md").read_text())[0] == headline(Results(ROOT / "results"))


def test_committed_notebooks_are_executed_and_name_no_machine():
    assert {path.stem for path in ROOT.glob("notebooks/*.ipynb")} == set(NOTEBOOKS)
    for name in NOTEBOOKS:
        notebook = nbformat.read(ROOT / f"notebooks/{name}.ipynb", 4)
        assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code"), name
        assert not any(path in json.dumps(notebook) for path in (f"{ROOT}/", "site-packages", "/tmp/")), name
