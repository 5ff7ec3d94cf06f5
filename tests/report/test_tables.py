import csv
import io
import json
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from harness import ROOT, execute, invent, pair_of, put, run_notebook, runs_of, saved_rows
from matplotlib.figure import Figure
from PIL import Image
from scipy import stats
from sklearn.metrics import jaccard_score

from uvit import report
from uvit.experiments.paper import entries
from uvit.experiments.presets import BUDGETS
from uvit.experiments.selection import Selection
from uvit.report import Table, comparison, footnotes
from uvit.report.collect import collect
from uvit.report.style import write
from uvit.runs.workspace import Workspace

AWKWARD = r"=my_set & 50% $x$ <b>#1<b> \input{a}, [é] ~^--"
SCORES = pair_of([30.0, 31.0, 29.5], [33.0, 33.5, 33.0])


def table(runs, **options):
    return report.results_table("", runs, ["top1"], "ViT", **options)


def rows_of(runs, **options):
    return list(csv.DictReader(io.StringIO(table(runs, **options).csv())))


def small(**chosen):
    return runs_of(scales=("small",), datasets=("cifar100",), **chosen)


def test_table5_saves_and_plots_scipys_interval(drawn):
    invent(SCORES, swept=True)
    run_notebook("table5", until="results_table")
    vit, uvit, *others = saved_rows("table5_laptop")
    low, high = stats.ttest_rel([33, 33.5, 33], [30, 31, 29.5]).confidence_interval()
    assert (vit["Top-1"], vit["Top-1 SD"], vit["Seeds"], vit["Epochs"]) == ("30.17", "0.76", "3", "20")
    assert (uvit["Lead over ViT"], uvit["95% low"], uvit["95% high"]) == ("+3.00", f"{low:+.2f}", f"{high:+.2f}")
    assert {row["Top-1"] for row in others} == {"not run"}
    (figure,) = drawn
    _, missing, lead, _ = figure.axes
    (bar,) = (segment for segment in lead.collections[0].get_segments() if len(segment))
    assert list(bar[:, 1]) == pytest.approx([low, high]) and missing.texts[0].get_text() == "not run"
    assert "100,000 training and 10,000 evaluation images (Parquet), not checked" in table(small()).latex()


def test_the_committed_tables_give_the_scores_in_the_records():
    scores = {}
    for path in ROOT.glob("results/records/train-*-cifar100-*.json"):
        job, metrics = (json.loads(path.read_bytes())[key] for key in ("job", "metrics"))
        model, recipe = job["model"], job["recipe"]
        usual = (recipe["epochs"], recipe["weight_decay"], recipe["augmentation"]["mixup"]) == (20, 1e-3, 0)
        if usual and not {"holdout", "qk_norm", "clip_norm"} & {*job, *model, *recipe}:
            key = model["arch"], model["embed_dim"], recipe.get("optimizer", "adamw"), recipe["lr"]
            scores.setdefault(key, []).append(metrics.get("top1"))
    rows = saved_rows("muon_laptop", ROOT / "paper_figures")
    for row in rows:
        key = row["Model"].lower(), int(row["Shape"].split("x")[-1]), row["Method"].lower(), float(row["Learning rate"])
        assert row["Top-1"] == f"{np.mean(scores[key]):.2f}"
    assert len(rows) == 12


def test_table3_saves_scipys_bootstrap_of_the_records_images(drawn):
    def images(model):
        (path,) = ROOT.glob(f"results/records/masks-{model}-tiny_imagenet-ecssd-*.json")
        record = json.loads(path.read_bytes())
        return pd.DataFrame(record["details"]["per_image"]).to_numpy(), record["metrics"]

    def scores(table):
        tn, fp, fn, tp, ap = table.sum(0)
        truth, guess, counts = [0, 0, 1, 1], [0, 1, 0, 1], [tn, fp, fn, tp]
        miou = jaccard_score(truth, guess, sample_weight=counts, average="macro")
        return np.array([miou, (tn + tp) / sum(counts), ap / len(table)])

    run_notebook("table3", until="score_table", results_dir=ROOT / "results")
    (vit, _), (uvit, recorded) = images("vit-6x4x48"), images("uvit-6x4x80")
    (own,) = (row for row in saved_rows("table3_laptop_intervals") if row["Model"] == "uViT base")
    (lead,) = (row for row in saved_rows("table3_laptop_leads") if row["Against"] == "ViT base")
    headings = {"mIoU": "miou", "Pixel accuracy": "pixel_acc", "mAP": "map"}
    assert [own[heading] for heading in headings] == [f"{recorded[metric]:.3f}" for metric in headings.values()]
    for row, statistic in ((own, lambda at: scores(uvit[at])), (lead, lambda at: scores(uvit[at]) - scores(vit[at]))):
        options = {"n_resamples": 500, "method": "percentile", "random_state": 1, "vectorized": False}
        ends = stats.bootstrap([np.arange(len(vit))], statistic, **options).confidence_interval
        for end in ("low", "high"):
            saved = [float(row[f"{heading} {end}"]) for heading in headings]
            assert saved == pytest.approx(list(getattr(ends, end)), abs=0.0015)


def test_the_vit_beside_table_2_is_marked_as_ours_and_has_no_reported_column(drawn, tmp_path):
    invent(pair_of([55.0], [58.5]), "toy_vit", "paper", scales=())
    run_notebook("table2", until="table2_vit")
    rows = [row for row in saved_rows("table2_vit") if row["Data"] == "CIFAR-100†"]
    assert [(row["Method"], row["Shape"], row["Lead over ViT"]) for row in rows] == [
        (method, *model) for method in ("AdamW", "Muon") for model in (("6x4x76", ""), ("6x4x128", "+3.50"))
    ]
    latex = (tmp_path / "figures/table2_vit.tex").read_text()
    assert "Ours, not in the paper" in latex and "reported" not in latex and "own models" not in latex


def test_a_table_shows_one_copy_and_names_the_others(drawn):
    invent(SCORES, swept=True)
    invent(pair_of([50.0], [49.0]), swept=True, copy="b", data={"train_images": 600, "eval_images": 100})
    for copy, label, lead, other in ((None, "", "+3.00", "b"), ("b" * 8, " (tiny sample)", "-1.00", "a")):
        names = run_notebook("table5", until="results_table", copy=copy, scale="small", datasets="cifar100")
        _, uvit = saved_rows("table5_laptop")
        assert (uvit["Data"], uvit["Lead over ViT"]) == (f"CIFAR-100†{label}", lead)
        assert table(names["runs"]).notes[0].endswith(f"`copy` can name: {other * 8}.")


def test_masks_that_have_the_name_of_the_training_set_are_another_data_set():
    workspace = Workspace()
    chosen = Selection(BUDGETS["demo"], workspace, ("small",), changes={"epochs": 1})
    job = entries("table3", chosen)[0].job
    record = execute(job)
    runs, _ = collect("table3", chosen, [workspace.facts(job), workspace.facts(job.parent)])
    assert job.dataset == job.parent.dataset and runs.miou.iloc[0] == record.metrics["miou"]


def test_runs_count_only_at_the_rate_that_a_finished_sweep_on_their_copy_chose():
    invent(SCORES)
    assert [row["Top-1"] for row in rows_of(small())] == ["not run", "not run"]
    invent(pair_of([1.0], [1.0]), swept=True, copy="b")
    assert [row["Top-1"] for row in rows_of(small())] == ["1.00", "1.00"]


def test_two_means_cover_the_same_seeds_and_no_seed_goes_unnamed():
    invent(SCORES | {("ViT", 5): 60.0, ("ViT", 6): 30.5, ("uViT", 6): 33.5, ("uViT", 7): None}, swept=True)
    vit, uvit = rows_of(small())
    assert (vit["Top-1"], uvit["Top-1"], uvit["Lead over ViT"], vit["Seeds"]) == ("30.25", "33.25", "+3.00", "4")
    failed, unpaired = table(small()).notes
    assert "uViT 6x4x40 on CIFAR-100†, seed 7" in failed and "ViT 6x4x24 on CIFAR-100†, seed 5: 60" in unpaired


def test_a_model_with_fewer_seeds_than_its_rivals_gets_the_baselines_mean_on_those():
    invent(SCORES | {("xViT", 1): 28.0}, "compare", swept=True, archs=("vit", "uvit", "xvit"))
    vit, uvit, xvit = rows_of(runs_of("compare", scales=("small",), archs=("vit", "uvit", "xvit")))
    assert (vit["Top-1"], uvit["ViT on these seeds"]) == ("30.17", "")
    assert (xvit["Top-1"], xvit["ViT on these seeds"], xvit["Lead over ViT"]) == ("28.00", "31.00", "-3.00")


def test_a_sweeps_table_counts_its_own_images_and_marks_stalled_runs():
    report.use_parameters(results_dir=ROOT / "results")
    latex = report.sweep_table(report.sweeps("table5")).latex()
    assert "45,000 training and 5,000 validation images" in latex and "50,000" not in latex
    assert "6.36{*}" in latex and "8.44{*}" in latex and "35.06 &" in latex


def test_a_table_names_what_was_not_trained_in_fp32():
    invent(SCORES, swept=True)
    runs = small()
    runs = runs.assign(precision=runs.precision.mask(runs.model == "uViT", "fp16"))
    assert table(runs).notes == ["Trained in fp16 mixed precision: uViT 6x4x40 on CIFAR-100†."]


def test_a_comparison_names_its_settings_its_mismatch_and_files_of_its_own():
    def compared(**changes):
        return runs_of("compare", "demo", scales=("small",), archs=("uvit", "vit"), changes=changes)

    runs = compared(optimizer="muon", batch_size=48)
    blocks = comparison.blocks_table(runs, "uViT")
    assert all(
        "optimizer muon" in text and "batch" in text and "size 48" in text for text in (blocks.csv(), blocks.latex())
    )
    uvit, vit = (sum(each.numel() for each in job.model.build(10).parameters()) for job in runs.job[runs.seed == 0])
    assert abs(vit / uvit - 1) > 0.05 and f"ViT has {abs(vit / uvit - 1):.1%}" in blocks.notes[0]
    stems = [comparison.file_stem(each) for each in (runs, compared(), compared(epochs=3), compared())]
    assert len(set(stems)) == 3 and "muon" in stems[0]
    assert "epochs 3" in footnotes.all_settings(compared(epochs=3))


def test_reported_and_measured_stand_apart():
    invent(SCORES, swept=True)
    invent({("ViT", 0): 12.0}, budget="paper", datasets=("imagenet1k",))
    rows = rows_of(runs_of(budget="paper"), beside_paper=True)[:2]
    assert [(row["Model"], row["Top-1 reported"], row["Top-1 measured"]) for row in rows] == [
        ("ViT", "53.64", "12.00"),
        ("uViT", "67.11", "not run"),
    ]


def test_a_users_name_stays_text(tmp_path):
    invent(SCORES, swept=True, datasets=(AWKWARD,), data={"classes": 10})
    runs, pieces, parser = runs_of(datasets=(AWKWARD,), scales=("small",)), [], HTMLParser()
    parser.handle_data = pieces.append
    parser.feed(table(runs)._repr_html_())
    assert AWKWARD in pieces and rows_of(runs)[0]["Data"] == f"'{AWKWARD}"
    first, second = (write(tmp_path / "figure", report.rate_curves(runs), runs) for _ in range(2))
    assert first == second


def test_a_figure_keeps_its_files_until_its_pixels_change(tmp_path):
    def saved(height):
        figure = Figure((1, 1))
        figure.subplots().plot([0, 1, height])
        return write(tmp_path / "figure", figure)["png"]

    rounded = Image.open(io.BytesIO(first := saved(2))).point(lambda level: max(level - 2, 0))
    rounded.save(path := tmp_path / "figure.png", compress_level=1)
    repacked = path.read_bytes()
    assert saved(2) == path.read_bytes() == repacked != first
    assert saved(2.02) == path.read_bytes() != repacked
    path.write_bytes(first[:200])
    assert saved(2) == path.read_bytes() == first


def test_what_builds_on_a_failed_run_has_failed_too():
    runs, trainings = runs_of("table4", results=ROOT / "results"), runs_of(results=ROOT / "results")
    failed = set(trainings.id[trainings.failed])
    assert all(run.failed == (run.job.parent.id in failed) for run in runs.itertuples() if run.record)


def test_curves_are_the_records():
    pair = runs_of("table6", results=ROOT / "results").head(2)
    history = json.loads((ROOT / f"results/records/{pair.name.iloc[0]}.json").read_text())["history"]
    xvit, uvit = report.learning_curves(pair).axes[0].lines
    assert list(xvit.get_ydata()) == [epoch["loss"] for epoch in history] and uvit.get_label() == "uViT 6x4x128"


def test_a_title_marks_the_model_that_was_not_run(tmp_path):
    for path in ROOT.glob("results/records/histograms-uvit-6x4x80-*"):
        put(tmp_path / "results/records" / path.name, path.read_bytes())
    first, second = report.weight_densities(runs_of("figure3", seeds=(0,))).get_suptitle().split(" and ", 1)
    assert first.endswith("(not run)") and second.startswith("uViT") and "not run" not in second


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex and pdftotext")
def test_the_latex_compiles(tmp_path):
    awkward = Table("", pd.DataFrame({"Data": ["a", "[b] *", AWKWARD]})).latex()
    tables = [awkward, *(path.read_text() for path in sorted(ROOT.glob("paper_figures/*.tex")))]
    body = "\\clearpage\n".join(tables)
    put(
        tmp_path / "all.tex",
        rf"\documentclass{{article}}\usepackage{{booktabs,graphicx}}\begin{{document}}{body}\end{{document}}",
    )
    subprocess.run(["pdflatex", "-halt-on-error", "all.tex"], cwd=tmp_path, check=True, capture_output=True)
    text = " ".join(subprocess.check_output(["pdftotext", "all.pdf", "-"], cwd=tmp_path, text=True).split())
    assert r"& 50% $x$ <b>#1<b> \input{a}," in text and "[b] *" in text
