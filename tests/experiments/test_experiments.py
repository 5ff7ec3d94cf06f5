import re
from dataclasses import replace

import pytest
from harness import ROOT, asked, class_folders, runs_of, tiny_job

from uvit.cli.flags import SegmentOptions, TransferOptions
from uvit.experiments.committed import publish
from uvit.experiments.paper import EXPERIMENTS, PUBLIC_VIT, entries
from uvit.experiments.presets import BUDGETS
from uvit.experiments.selection import Selection
from uvit.models.spec import count_parameters
from uvit.report.collect import collect
from uvit.runs.comparison import known_jobs
from uvit.runs.job import describe
from uvit.runs.records import Results, read_record
from uvit.runs.workspace import Workspace
from uvit.system.errors import UvitError

THREE_HEADS = "train-vit-6x3x57-"  # the ViT of FFN ratio 2, before matching kept the number of heads


def test_ids_stay_where_they_are():
    jobs = [
        asked(dataset="cifar10"),
        asked(dataset="cifar10", epochs=100, warmup_epochs=10),
        asked(budget="paper", scale="base"),
        asked(budget="laptop", arch="vit", lr=5e-4, holdout=0.1),
        asked(TransferOptions, budget="paper", dataset="stl10"),
        asked(SegmentOptions, dataset="voc", weights=PUBLIC_VIT),
    ]
    assert [job.id for job in jobs] == [
        "train-uvit-6x4x128-cifar10-s0-1868e2b435",
        "train-uvit-6x4x128-cifar10-s0-c963d81fc4",
        "train-uvit-12x16x1280-imagenet1k-s0-1148f63daf",
        "train-vit-6x4x48-cifar100-s0-57c885fae7",
        "probe-uvit-12x8x640-imagenet1k-stl10-s0-a5830800a6",
        "masks-google-vit-base-patch16-224-voc-s0-7c5c943858",
    ]


@pytest.mark.parametrize("recipe", ["toy", "large"])
def test_a_warm_up_in_epochs_is_not_stretched_and_replaces_the_recipes(recipe):
    settings = {"dataset": "cifar10", "recipe": recipe, "epochs": 50, "warmup_epochs": 10}
    assert asked(**settings).recipe.warmup_length(390) == 3900
    assert asked(**settings, warmup_steps=7).recipe.warmup_length(390) == 7


def test_schedules_suit_a_small_data_set(tmp_path):
    class_folders(tmp_path / "data/mine")
    assert asked(budget="paper", scale="small", dataset="mine").recipe.warmup_length(steps_per_epoch=1) == 30
    assert asked(budget="paper", scale="small", dataset="mine", warmup_steps=900).recipe.warmup_length(1) == 900
    assert asked(budget="paper", scale="small", dataset="imagenet1k").recipe.warmup_length(312) == 10_000
    tuned = [asked(TransferOptions, budget="laptop", method="finetune", dataset=name) for name in ("mine", "cifar10")]
    assert [job.recipe.epochs for job in tuned] == [15, 3]


def test_a_setting_makes_another_job_and_a_preset_does_not():
    changes = [{}, {"seed": 1}, {"lr": 1e-3}, {"epochs": 3}, {"batch_size": 32}, {"arch": "xvit"}, {"dropout": 0.2}]
    changes += [{"qk_norm": True}, {"optimizer": "muon"}]
    assert len({tiny_job(**change).id for change in changes}) == len(changes)
    spelt_out = {"depth": 6, "heads": 4, "dim": 128, "dataset": "cifar10", "recipe": "toy", "optimizer": "adamw"}
    assert asked(**spelt_out, epochs=200).id == asked(budget="paper", dataset="cifar10").id


def test_each_flag_of_the_recipe_reaches_the_job():
    flags = {"optimizer": "muon", "split_qkv": True, "decay_on": "matrices", "clip_norm": 2, "min_lr": 0, "mixup": 0.3}
    job = asked(dataset="cifar10", init="fan_in", cutmix=0.5, **flags)
    plain = asked(dataset="cifar10")
    mixed = replace(plain.recipe.augmentation, mixup=0.3, cutmix=0.5)
    changed = {"optimizer": "muon", "split_qkv": True, "decay_all": False, "clip_norm": 2, "min_lr": 0}
    assert job.recipe == replace(plain.recipe, augmentation=mixed, **changed)
    assert job.model == replace(plain.model, init="fan_in")
    assert asked(dataset="cifar10", clip_norm=0, decay_on="all", mixup=0) == plain and asked(clip_norm=0) != asked()
    with pytest.raises(UvitError, match="is text, so mixup"):
        asked(dataset="sums", mixup=1)


def test_any_field_of_the_recipe_can_be_set_for_a_whole_comparison():
    chosen = Selection(BUDGETS["demo"], Workspace(), archs=("vit", "uvit"), changes={"label_smoothing": 0.2})
    jobs = known_jobs(entries("compare", chosen), lambda job: None)
    assert len(jobs) == 6 and {job.recipe.label_smoothing for job in jobs} == {0.2}
    with pytest.raises(UvitError, match="label_smothing"):
        entries("compare", replace(chosen, changes={"label_smothing": 0.2}))


def test_the_study_of_qk_norm_turns_it_off_on_text_too():
    listed = entries("qk_norm", Selection(BUDGETS["demo"], Workspace(), scales=("base",), datasets=("sums",)))
    found = {(entry.method, entry.job.model.qk_norm) for entry in listed}
    assert found == {("Without QK-norm", None), ("With QK-norm", True)}


@pytest.mark.parametrize(
    ("flags", "published"),
    [
        ({"dataset": "cifar10", "seed": 7}, True),
        ({"dataset": "cifar10", "epochs": 2}, False),
        ({"dataset": "cifar10", "lr": 1e-3}, False),
        ({"budget": "laptop", "lr": 1.6e-2, "holdout": 0.1}, True),
        ({"budget": "laptop", "lr": 3e-3, "holdout": 0.1}, False),
        ({"budget": "laptop", "dataset": "shapes"}, False),
    ],
)
def test_only_an_experiments_records_are_ones_to_commit(flags, published):
    assert publish(asked(**flags)).published == published


def test_the_papers_table5_run():
    job = asked(budget="paper", arch="uvit", scale="base", dataset="imagenet1k")
    model, recipe = job.model, job.recipe
    assert (model.shape, model.img_size, model.patch_size, model.pre_logits) == ("12x16x1280", 224, 16, False)
    assert (recipe.epochs, recipe.batch_size, recipe.lr, recipe.weight_decay) == (300, 4096, 3e-3, 0.3)
    doubled = asked(budget="paper", scale="large", dataset="inat2021").recipe
    assert (doubled.batch_size, doubled.lr) == (8192, 6e-3)
    assert asked(TransferOptions, budget="paper", method="finetune").recipe.precision == "fp16"


def test_a_single_laptop_run_takes_the_rate_that_its_models_sweep_chose():
    tuned = runs_of(results=ROOT / "results", datasets=("cifar100",)).query("seed == 0")
    assert tuned.rate_from.tolist() == ["sweep"] * 6 and not tuned.failed.any()
    for run in tuned.itertuples():
        assert asked(budget="laptop", arch=run.job.model.arch, scale=run.scale).id == run.record.id


def test_tiny_imagenet_takes_the_rates_of_cifar100_and_says_so():
    runs = runs_of(results=ROOT / "results").query("seed == 0")
    tuned, borrowed = (runs[runs.dataset == name] for name in ("cifar100", "tiny_imagenet"))
    assert borrowed.lr.tolist() == tuned.lr.tolist() and borrowed.rate_from.tolist() == ["CIFAR-100"] * 6
    assert {(job.model.img_size, job.model.patch_size, job.recipe.epochs) for job in borrowed.job} == {(64, 8, 10)}


def test_a_path_asks_for_the_same_job_as_a_name(tmp_path):
    root = class_folders(tmp_path / "data/pets")
    jobs = [tiny_job(dataset=given) for given in ("pets", "pets/", str(root))]
    assert len({job.id for job in jobs}) == 1 and str(tmp_path) not in str(describe(jobs[2]))


@pytest.mark.parametrize(
    "flags",
    [
        {"dim": 100_000},
        {"depth": 100_000},
        {"img_size": 100_000},
        {"mlp_ratio": 0},
        {"epochs": 0},
        {"mixup": -1},
        {"lr": float("nan")},
    ],
)
def test_absurd_flags_are_refused(flags):
    with pytest.raises(UvitError, match="must be"):
        asked(**flags)


def test_a_comparison_matches_the_first_model_on_the_real_classes_and_gives_all_one_sweep(tmp_path):
    class_folders(tmp_path / "data/many", train=200, test=5, classes=[f"c{index}" for index in range(200)])
    chosen = Selection(BUDGETS["demo"], Workspace(), datasets=("many",), archs=("vit", "uvit", "vit-ffn1"))
    first, *others = entries("compare", chosen)
    for entry in others:
        size = sum(parameter.numel() for parameter in entry.job.model.build(200).parameters())
        assert size == pytest.approx(count_parameters(first.job.model, 200), rel=0.05)
        assert (entry.rates, entry.seeds, entry.job.recipe) == (first.rates, first.seeds, first.job.recipe)


def test_models_with_rates_of_their_own_are_still_swept_alike():
    chosen = Selection(BUDGETS["laptop"], Workspace(), archs=("uvit", "vit", "xvit"))
    listed = entries("compare", chosen) + entries("compare", replace(chosen, archs=("vit", "uvit")))
    assert len({entry.job.recipe.lr for entry in listed}) > 1
    assert {entry.rates for entry in listed} == {(2e-3, 4e-3, 8e-3)}


def test_every_committed_record_is_shown_by_an_experiment_and_names_its_code():
    workspace, shown = Workspace(results_dir=ROOT / "results"), set()
    copies = [], [read_record(next(ROOT.glob("results/records/*.a097e1a5.json"))).data]  # the second is in JPEG
    for budget in ("laptop", "paper"):
        for name in EXPERIMENTS:
            frames = [frame for copy in copies for frame in collect(name, Selection(BUDGETS[budget], workspace), copy)]
            for record in (record for frame in frames for record in frame.record if record):
                shown |= {record.name, (record.parent or {}).get("name")}
    for path in Results(ROOT / "results").paths():
        if path.parent.name == "records":
            record = read_record(path)
            assert path.stem in shown or path.stem.startswith(THREE_HEADS), path.name
            assert record.run["commit"], path.name


def test_the_manual_gives_the_fingerprints_of_the_committed_records_images():
    copies = [read_record(path).copies.own for path in (ROOT / "results/records").glob("*.json")]
    recorded = {copy["fingerprint"][:8] for copy in copies if copy and "eval_images" in copy}
    assert set(re.findall(r"`([0-9a-f]{8})`", (ROOT / "docs/datasets.md").read_text("utf-8"))) == recorded


@pytest.mark.parametrize("budget", BUDGETS)
def test_the_claim_on_weights_is_judged_on_pairs_that_share_a_learning_rate(budget):
    listed = entries("spread", Selection(BUDGETS[budget], Workspace()))
    assert len(listed) == 6 and len({(entry.group, entry.job.parent.recipe) for entry in listed}) == 3
